"""Stock torch functions, each written once with a fused operator and once from smaller ones."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F


@dataclass(frozen=True)
class Family:
    name: str
    fused: Callable
    composite: Callable
    shapes: Callable  # from a number of rows and a width to the shape of each argument

    def kernels(self, dtype):
        """Every correct way to compute it in this dtype, by name."""
        found = {"fused": self.fused, "composite": self.composite}
        if dtype == torch.float32:
            return found | {f"{k}, column-major": column_major(v) for k, v in found.items()}
        return found | {f"{k} in float32": in_float32(v) for k, v in found.items()}


def in_float32(kernel):
    return lambda *args: kernel(*(each.float() for each in args)).to(args[0].dtype)


def column_major(kernel):
    """Other strides take torch through other loops, which add in another order."""
    return lambda first, *others: kernel(first.mT.contiguous().mT, *others)


def softmax(x):
    exponentials = (x - x.amax(-1, keepdim=True).detach()).exp()
    return exponentials / exponentials.sum(-1, keepdim=True)


def log_softmax(x):
    return x - x.logsumexp(-1, keepdim=True)


def layer_norm(x, weight, bias):
    centred = x - x.mean(-1, keepdim=True)
    return rms_norm(centred, weight) + bias


def rms_norm(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weight


def targets(logits):
    return torch.arange(len(logits)) * 7 % logits.shape[-1]


def token_losses(logits):
    return logits.logsumexp(-1) - logits.gather(-1, targets(logits)[:, None])[:, 0]


def attention(q, k, v, is_causal=False):
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    return scores.softmax(-1) @ v


def one(rows, width):
    return [(rows, width)]


def heads(rows, width):
    return [(1, 2, rows + 1, min(width, 64))] * 3


FAMILIES = [
    Family("softmax", lambda x: x.softmax(-1), softmax, one),
    Family("log_softmax", lambda x: x.log_softmax(-1), log_softmax, one),
    Family(
        "layer_norm",
        lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias),
        layer_norm,
        lambda rows, width: [(rows, width), (width,), (width,)],
    ),
    Family(
        "rms_norm",
        lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-5),
        rms_norm,
        lambda rows, width: [(rows, width), (width,)],
    ),
    Family("gelu", F.gelu, lambda x: x / 2 * (1 + (x / math.sqrt(2)).erf()), one),
    Family(
        "swiglu",
        lambda gate, up: F.silu(gate) * up,
        lambda gate, up: gate * gate.sigmoid() * up,
        lambda rows, width: [(rows, width)] * 2,
    ),
    Family("sigmoid", torch.sigmoid, lambda x: ((x / 2).tanh() + 1) / 2, one),
    Family(
        "cross_entropy",
        lambda logits: F.cross_entropy(logits, targets(logits), reduction="none"),
        token_losses,
        one,
    ),
    Family(
        "linear",
        F.linear,
        lambda x, weight, bias: x @ weight.T + bias,
        lambda rows, width: [(rows, width), (5, width), (5,)],
    ),
    Family(
        "conv1d",
        lambda x, weight: F.conv1d(x[:, None], weight[:, None]),
        lambda x, weight: (x.unfold(-1, 3, 1) @ weight.T).mT,
        lambda rows, width: [(rows, width), (2, 3)],
    ),
    Family("attention", F.scaled_dot_product_attention, attention, heads),
    Family(
        "causal attention",
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        lambda q, k, v: attention(q, k, v, is_causal=True),
        heads,
    ),
]
