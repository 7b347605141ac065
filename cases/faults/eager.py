"""The references: each operator in plain torch, as its author would write it for a test."""

import torch
import torch.nn.functional as F
from torch import Tensor

EPS = 1e-5


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], weight, bias, EPS)


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], weight, EPS)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight), total


def token_losses(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits, target, reduction="none")


def attention(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    scores = query @ key.mT * query.shape[-1] ** -0.5
    return scores.softmax(-1) @ value, scores.logsumexp(-1)


def softmax(x: Tensor, dim: int = -1) -> Tensor:
    return x.softmax(dim)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def tanh_gelu(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def lookup(table: Tensor, index: Tensor) -> Tensor:
    return table[index]


def gather(x: Tensor, index: Tensor) -> Tensor:
    return x.gather(-1, index)


def cumprod(x: Tensor) -> Tensor:
    return x.cumprod(-1)


def row_max(x: Tensor) -> Tensor:
    return x.amax(-1)


def row_norm(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1)


def gated_scan(x: Tensor, gate: Tensor) -> Tensor:
    state, states = x.new_zeros(x.shape[:-1]), []
    for entry, decay in zip(x.unbind(-1), gate.unbind(-1), strict=True):
        state = decay * state + entry
        states.append(state)
    return torch.stack(states, -1)


def fit_rows(x: Tensor, limit: int) -> Tensor:
    return torch.cat([x[:limit], x.new_zeros(max(limit - len(x), 0), *x.shape[1:])])


def pool_pairs(x: Tensor) -> Tensor:
    return F.avg_pool1d(x, 2)


def rotate_half(x: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return x * cos + rotate_half(x) * sin
