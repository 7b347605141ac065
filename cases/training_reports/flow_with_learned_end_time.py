"""A continuous flow learns the root of its end time, but the integration interval is built with
torch.tensor, so that parameter never gets a gradient.

Report: rtqichen/ffjord#4
"""

import sys

import torch
from torch import nn

RANKS = 1
REPAIRED = "--repaired" in sys.argv

SOLVER_STEPS = 4


class Flow(nn.Module):
    def __init__(self):
        super().__init__()
        self.field = nn.Linear(3, 3)
        self.root_of_end = nn.Parameter(torch.tensor(0.8))

    def forward(self, points):
        end = self.root_of_end.square()
        times = torch.stack([torch.zeros(()), end]) if REPAIRED else torch.tensor([0.0, end])
        width = (times[1] - times[0]) / SOLVER_STEPS
        log_volume = torch.zeros(len(points))
        for _ in range(SOLVER_STEPS):
            velocity = torch.tanh(self.field(points))
            divergence = (1 - velocity.square()) @ self.field.weight.diagonal()
            points = points + width * velocity
            log_volume = log_volume + width * divergence
        return points, log_volume


def main():
    torch.manual_seed(0)
    flow = Flow()
    optimizer = torch.optim.Adam(flow.parameters(), lr=1e-2)
    for step in range(5):
        optimizer.zero_grad()
        latent, log_volume = flow(2 * torch.randn(32, 3) + 1)
        loss = (latent.square().sum(-1) / 2 - log_volume).mean()
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
