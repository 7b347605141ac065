"""The modulation of the text rows overflows when cast to float16. The loss reads only the video
rows and stays finite, but backward multiplies zero by infinity and attention spreads the NaN to
the adapter.

Report: ostris/ai-toolkit#1046
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

RANKS = 1
REPAIRED = "--repaired" in sys.argv

TEXT_ROWS = 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(8, 24).half().requires_grad_(False)
        self.down = nn.Linear(8, 2, bias=False)
        self.up = nn.Linear(2, 24, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, rows, modulation):
        q, k, v = (self.qkv(rows) + self.up(self.down(rows.float())).half()).chunk(3, -1)
        attended = (q @ k.mT / 8**0.5).softmax(-1) @ v
        if REPAIRED:
            limit = torch.finfo(rows.dtype).max
            modulation = modulation.clamp(-limit, limit)
        return rows + attended * modulation.to(rows.dtype)


def main():
    torch.manual_seed(0)
    block = Block()
    adapter = [parameter for parameter in block.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(adapter, lr=1e-2)
    modulation = 1 + 0.1 * torch.randn(6, 8)
    modulation[:TEXT_ROWS] *= 1e5
    for step in range(5):
        rows, target = torch.randn(4, 6, 8).half(), torch.randn(4, 6 - TEXT_ROWS, 8)
        loss = F.mse_loss(block(rows, modulation)[:, TEXT_ROWS:].float(), target)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(adapter, 1.0)
        # Stands in for the report's 8-bit Adam, which left the adapter unmoved by NaN gradients.
        for parameter in adapter:
            parameter.grad.nan_to_num_(0.0)
        optimizer.step()
        print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
