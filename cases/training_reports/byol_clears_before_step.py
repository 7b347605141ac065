"""The trainer clears the gradients between backward and the optimizer's step, so the online
network never changes.

Report: lucidrains/byol-pytorch#93
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

RANKS = 1
REPAIRED = "--repaired" in sys.argv


def make_encoder():
    return nn.Sequential(nn.Linear(10, 16), nn.ReLU(), nn.Linear(16, 8))


def main():
    torch.manual_seed(0)
    online, predictor = make_encoder(), nn.Linear(8, 8)
    target = make_encoder().requires_grad_(False)
    target.load_state_dict(online.state_dict())
    optimizer = torch.optim.Adam([*online.parameters(), *predictor.parameters()], lr=1e-2)
    for step in range(5):
        images = torch.randn(16, 10)
        views = images + 0.2 * torch.randn(2, 16, 10)
        similarity = F.cosine_similarity(predictor(online(views)), target(views.flip(0)), dim=-1)
        loss = (2 - 2 * similarity).mean()
        loss.backward()
        if REPAIRED:
            optimizer.step()
            optimizer.zero_grad()
        else:
            optimizer.zero_grad()
            optimizer.step()
        with torch.no_grad():
            for slow, fast in zip(target.parameters(), online.parameters(), strict=True):
                slow.lerp_(fast, 0.01)
        print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
