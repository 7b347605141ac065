"""The denoiser is taken out of its DDP wrapper before the training loop, so no gradients are
exchanged and each rank trains a model of its own.

Report: kohya-ss/sd-scripts#924
"""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

RANKS = 2
REPAIRED = "--repaired" in sys.argv


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    wrapped = DistributedDataParallel(nn.Sequential(nn.Linear(9, 16), nn.SiLU(), nn.Linear(16, 8)))
    optimizer = torch.optim.AdamW(wrapped.parameters(), lr=1e-2)
    denoiser = wrapped if REPAIRED else wrapped.module
    data = torch.Generator().manual_seed(1 + dist.get_rank())
    for step in range(5):
        latents = torch.randn(8, 8, generator=data)
        noise = torch.randn(8, 8, generator=data)
        level = torch.rand(8, 1, generator=data)
        noisy = (1 - level).sqrt() * latents + level.sqrt() * noise
        loss = F.mse_loss(denoiser(torch.cat([noisy, level], -1)), noise)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"rank {dist.get_rank()} step {step}: loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
