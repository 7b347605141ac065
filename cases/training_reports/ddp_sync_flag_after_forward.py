"""An accumulation loop sets DDP's require_backward_grad_sync between forward and backward, but
DDP reads it in forward. The last micro-batch of each step is therefore never reduced.

Report: karpathy/build-nanogpt#30
"""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

RANKS = 2
REPAIRED = "--repaired" in sys.argv

MICRO_BATCHES = 4


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = DistributedDataParallel(
        nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 20))
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    data = torch.Generator().manual_seed(1 + dist.get_rank())
    for step in range(5):
        optimizer.zero_grad()
        for micro in range(MICRO_BATCHES):
            tokens = torch.randint(20, (4, 9), generator=data)
            last = micro == MICRO_BATCHES - 1
            if REPAIRED:
                model.require_backward_grad_sync = last
            logits = model(tokens[:, :-1])
            loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()) / MICRO_BATCHES
            model.require_backward_grad_sync = last
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        print(f"rank {dist.get_rank()} step {step}: loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
