"""Train a small transformer with FSDP2 in bfloat16 on a CPU mesh over gloo.

    GLOO_SOCKET_IFNAME=lo torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 \\
        fsdp_run.py [--fault]

The loss is divided by the number of tokens on all ranks, so FSDP is set to sum the gradients
instead of averaging them. The odd vocabulary gives tokens.weight and head.weight uneven shards.

--fault sets the gradient divide factor on the root module only. The setting does not reach the
separately sharded layers, which still average, so the gradients of layers.* are too small by a
factor of the world size, while those of tokens, positions, norm and head are right.
"""

import argparse

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

VOCAB = 67
LENGTH = 16
WIDTH = 32
HEADS = 4
STEPS = 10
ACCUMULATION = 2
IGNORE = -100


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm = nn.RMSNorm(WIDTH, eps=1e-5)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.mlp_norm = nn.RMSNorm(WIDTH, eps=1e-5)
        self.gate = nn.Linear(WIDTH, 85, bias=False)
        self.up = nn.Linear(WIDTH, 85, bias=False)
        self.down = nn.Linear(85, WIDTH, bias=False)

    def forward(self, x):
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        h = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(VOCAB, WIDTH)
        self.positions = nn.Embedding(LENGTH, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(2))
        self.norm = nn.RMSNorm(WIDTH, eps=1e-5)
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions(torch.arange(ids.size(1)))
        for layer in self.layers:
            x = layer(x)
        return self.head(self.norm(x)).float()


def get_batch(generator, size=4):
    tokens = torch.randint(1, VOCAB, (size, LENGTH + 1), generator=generator)
    padding = torch.arange(LENGTH) >= torch.randint(4, LENGTH + 1, (size, 1), generator=generator)
    return tokens[:, :-1].masked_fill(padding, 0), tokens[:, 1:].masked_fill(padding, IGNORE)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--fault", action="store_true", help="plant the fault")
    args = parser.parse_args()

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    torch.manual_seed(0)
    model = LanguageModel()

    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    units = [*model.layers, model]
    for unit in units:
        fully_shard(unit, mesh=mesh, mp_policy=policy)
        unit.set_force_sum_reduction_for_comms(True)  # gloo has no pre-multiplied sum
    for unit in [model] if args.fault else units:
        unit.set_gradient_divide_factor(1.0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    generator = torch.Generator().manual_seed(1 + rank)
    for step in range(1, STEPS + 1):
        window = [get_batch(generator) for _ in range(ACCUMULATION)]
        tokens = sum((labels != IGNORE).sum() for _, labels in window)
        dist.all_reduce(tokens)
        total = torch.zeros(())
        for i, (ids, labels) in enumerate(window):
            model.set_requires_gradient_sync(i == ACCUMULATION - 1)
            logits = model(ids)
            loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum") / tokens
            loss.backward()
            total += loss.detach()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0).full_tensor()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total)
        if rank == 0:
            print(f"step {step}: loss {total.item():.4f}, grad norm {norm.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
