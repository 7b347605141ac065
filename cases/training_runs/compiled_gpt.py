"""Train a small GPT with tied embeddings under torch.compile.

    python compiled_gpt.py [--fault]

--fault drops the chain rule's factor 3 from the cubic term in the hand-written backward of the
tanh GELU. It affects blocks.*.mlp.fc directly, and through it every parameter upstream.
"""

import argparse
import math

import torch
import torch.nn.functional as F
from torch import nn

VOCAB = 64
LENGTH = 16
WIDTH = 32
HEADS = 4
DROPOUT = 0.1
STEPS = 10
ACCUMULATION = 2

GELU_SCALE = math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715


class Gelu(torch.autograd.Function):
    """The tanh approximation of GELU, saving only its input."""

    @staticmethod
    def forward(ctx, x, fault):
        ctx.save_for_backward(x)
        ctx.fault = fault
        return 0.5 * x * (1 + torch.tanh(GELU_SCALE * (x + GELU_CUBIC * x**3)))

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        t = torch.tanh(GELU_SCALE * (x + GELU_CUBIC * x**3))
        cubic = GELU_CUBIC if ctx.fault else 3 * GELU_CUBIC
        inner = GELU_SCALE * (1 + cubic * x**2)
        return grad * (0.5 * (1 + t) + 0.5 * x * (1 - t**2) * inner), None


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.proj = nn.Linear(WIDTH, WIDTH)
        self.dropout = nn.Dropout(DROPOUT)

    def forward(self, x):
        batch, length, _ = x.shape
        q, k, v = (
            part.view(batch, length, HEADS, -1).transpose(1, 2)
            for part in self.qkv(x).split(WIDTH, dim=2)
        )
        y = F.scaled_dot_product_attention(
            q, k, v, dropout_p=DROPOUT if self.training else 0.0, is_causal=True
        )
        return self.dropout(self.proj(y.transpose(1, 2).reshape(batch, length, WIDTH)))


class MLP(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault
        self.fc = nn.Linear(WIDTH, 4 * WIDTH)
        self.proj = nn.Linear(4 * WIDTH, WIDTH)
        self.dropout = nn.Dropout(DROPOUT)

    def forward(self, x):
        return self.dropout(self.proj(Gelu.apply(self.fc(x), self.fault)))


class Block(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.ln_1 = nn.LayerNorm(WIDTH)
        self.attn = Attention()
        self.ln_2 = nn.LayerNorm(WIDTH)
        self.mlp = MLP(fault)

    def forward(self, x):
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class GPT(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.wte = nn.Embedding(VOCAB, WIDTH)
        self.wpe = nn.Embedding(LENGTH, WIDTH)
        self.dropout = nn.Dropout(DROPOUT)
        self.blocks = nn.Sequential(Block(fault), Block(fault))
        self.ln_f = nn.LayerNorm(WIDTH)
        self.lm_head = nn.Linear(WIDTH, VOCAB, bias=False)
        self.lm_head.weight = self.wte.weight
        nn.init.normal_(self.wte.weight, std=0.02)
        nn.init.normal_(self.wpe.weight, std=0.02)

    def forward(self, ids, targets):
        positions = torch.arange(ids.size(1), device=ids.device)
        x = self.dropout(self.wte(ids) + self.wpe(positions))
        logits = self.lm_head(self.ln_f(self.blocks(x)))
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def get_batch(data, size=4):
    starts = torch.randint(len(data) - LENGTH, (size,)).tolist()
    ids = torch.stack([data[i : i + LENGTH] for i in starts])
    targets = torch.stack([data[i + 1 : i + 1 + LENGTH] for i in starts])
    return ids, targets


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--fault", action="store_true", help="plant the fault")
    args = parser.parse_args()
    torch.manual_seed(0)

    data = torch.randint(VOCAB, (2048,))
    model = GPT(args.fault)
    groups = [
        {"params": [p for p in model.parameters() if p.dim() >= 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-3, betas=(0.9, 0.95))
    model = torch.compile(model)

    for step in range(1, STEPS + 1):
        total = 0.0
        for _ in range(ACCUMULATION):
            loss = model(*get_batch(data)) / ACCUMULATION
            loss.backward()
            total += loss.item()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        print(f"step {step}: loss {total:.4f}, grad norm {norm.item():.4f}")


if __name__ == "__main__":
    main()
