"""Train a small transformer with DistributedDataParallel over gloo.

    GLOO_SOCKET_IFNAME=lo torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 \\
        ddp_run.py [--fault]

--fault runs the forward pass on the unwrapped model (model.module), so DDP never reduces the
gradients across ranks. It affects all parameters: each rank trains on its own shard of the data
and the replicas drift apart.
"""

import argparse
from contextlib import nullcontext
from itertools import islice

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

VOCAB = 64
LENGTH = 16
WIDTH = 32
ACCUMULATION = 2
IGNORE = -100


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(VOCAB, WIDTH)
        self.positions = nn.Embedding(LENGTH, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCAB)

    def forward(self, ids):
        length = ids.size(1)
        mask = nn.Transformer.generate_square_subsequent_mask(length)
        x = self.tokens(ids) + self.positions(torch.arange(length))
        for layer in self.layers:
            x = layer(x, src_mask=mask, is_causal=True)
        return self.head(self.norm(x))


def make_dataset(count):
    generator = torch.Generator().manual_seed(1)
    tokens = torch.randint(1, VOCAB, (count, LENGTH + 1), generator=generator)
    padding = torch.arange(LENGTH) >= torch.randint(4, LENGTH + 1, (count, 1), generator=generator)
    return TensorDataset(
        tokens[:, :-1].masked_fill(padding, 0), tokens[:, 1:].masked_fill(padding, IGNORE)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--fault", action="store_true", help="plant the fault")
    args = parser.parse_args()

    dist.init_process_group("gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()
    # Dropout differs between ranks; DDP broadcasts the initial weights from rank 0.
    torch.manual_seed(rank)
    model = DistributedDataParallel(LanguageModel())
    forward = model.module if args.fault else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    dataset = make_dataset(80)
    sampler = DistributedSampler(dataset, seed=0)
    loader = DataLoader(dataset, batch_size=4, sampler=sampler)

    step = 0
    for epoch in range(2):
        sampler.set_epoch(epoch)
        batches = iter(loader)
        while window := list(islice(batches, ACCUMULATION)):
            tokens = sum((labels != IGNORE).sum() for _, labels in window)
            dist.all_reduce(tokens)
            total = torch.zeros(())
            for i, (ids, labels) in enumerate(window):
                with nullcontext() if i == len(window) - 1 else model.no_sync():
                    logits = forward(ids)
                    loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
                    # DDP averages over ranks, but `tokens` already counts those of all ranks.
                    (loss * world_size / tokens).backward()
                total += loss.detach() / tokens
            norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            dist.all_reduce(total)
            if rank == 0:
                print(f"step {step}: loss {total.item():.4f}, grad norm {norm.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
