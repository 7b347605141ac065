"""The trainer's step function clears gradients only on request and the loop does not ask, so
every step also applies the gradients of all earlier batches.

Report: tenstorrent/tt-blacksmith#711
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

RANKS = 1
REPAIRED = "--repaired" in sys.argv


def optimizer_step(optimizer, clear=False):
    optimizer.step()
    if clear:
        optimizer.zero_grad()


def main():
    torch.manual_seed(0)
    embedding = nn.Embedding(20, 8).requires_grad_(False)
    head = nn.Linear(8, 20).requires_grad_(False)
    adapter = nn.Sequential(nn.Linear(8, 2, bias=False), nn.Linear(2, 8, bias=False))
    nn.init.zeros_(adapter[1].weight)
    optimizer = torch.optim.AdamW(adapter.parameters(), lr=1e-2)
    for step in range(5):
        tokens = torch.randint(20, (4, 9))
        hidden = embedding(tokens[:, :-1])
        logits = head(hidden + adapter(hidden))
        loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        optimizer_step(optimizer, clear=REPAIRED)
        print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
