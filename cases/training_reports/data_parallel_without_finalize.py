"""The framework reduces gradients in an explicit call after the forward and backward passes.
The training loop leaves that call out, so each rank steps on its local gradients.

Report: NVIDIA/Megatron-LM#1685
"""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

RANKS = 2
REPAIRED = "--repaired" in sys.argv


def forward_backward(model, micro_batches):
    total = 0.0
    for tokens in micro_batches:
        logits = model(tokens[:, :-1])
        loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()) / len(micro_batches)
        loss.backward()
        total += loss.item()
    return total


def finalize_gradients(model):
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
        parameter.grad /= dist.get_world_size()


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(20, 12), nn.LayerNorm(12), nn.Linear(12, 20))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    data = torch.Generator().manual_seed(1 + dist.get_rank())
    for step in range(5):
        optimizer.zero_grad()
        loss = forward_backward(model, [torch.randint(20, (8, 9), generator=data)])
        if REPAIRED:
            finalize_gradients(model)
        optimizer.step()
        print(f"rank {dist.get_rank()} step {step}: loss {loss:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
