"""The embedding is frozen, so no input of the reentrantly checkpointed blocks requires a
gradient. The adapters inside them get none, while the head's adapter keeps the loss
differentiable.

Report: locuslab/open-unlearning#178
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

RANKS = 1
REPAIRED = "--repaired" in sys.argv


class Adapted(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.base = nn.Linear(inputs, outputs).requires_grad_(False)
        self.down = nn.Linear(inputs, 2, bias=False)
        self.up = nn.Linear(2, outputs, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, hidden):
        return self.base(hidden) + self.up(self.down(hidden))


def main():
    torch.manual_seed(0)
    embedding = nn.Embedding(20, 8).requires_grad_(False)
    blocks = nn.ModuleList(nn.Sequential(Adapted(8, 8), nn.GELU()) for _ in range(2))
    head = Adapted(8, 20)
    trainable = [p for p in [*blocks.parameters(), *head.parameters()] if p.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=1e-2)
    for step in range(5):
        tokens = torch.randint(20, (4, 9))
        hidden = embedding(tokens[:, :-1])
        if REPAIRED:
            hidden.requires_grad_()
        for block in blocks:
            hidden = hidden + checkpoint(block, hidden, use_reentrant=True)
        loss = F.cross_entropy(head(hidden).flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
