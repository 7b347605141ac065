"""The kernels on which the cost of a check is measured."""

import torch
import torch.nn.functional as F
from torch import nn


def eager_rms_norm(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        scale = (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        ctx.save_for_backward(x, weight, scale)
        return x * scale * weight

    @staticmethod
    def backward(ctx, cotangent):
        x, weight, scale = ctx.saved_tensors
        normed, weighted = x * scale, cotangent * weight
        along = (weighted * normed).mean(-1, keepdim=True)
        return scale * (weighted - normed * along), (cotangent * normed).sum_to_size(weight.shape)


class RMSNormWithLostTail(RMSNorm):
    """Past the first block of 32 columns, its backward leaves out the last, partial one."""

    @staticmethod
    def backward(ctx, cotangent):
        of_x, of_weight = RMSNorm.backward(ctx, cotangent)
        if whole_blocks := of_x.shape[-1] // 32:
            of_x[..., 32 * whole_blocks :] = 0
        return of_x, of_weight


class LlamaNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        wide = x.float()
        normed = wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        return self.weight * normed.to(x.dtype)


class LlamaLayer(nn.Module):
    """A decoder layer with grouped queries. As is usual, its norms and softmax use float32."""

    def __init__(self, width=32, heads=4, key_heads=2):
        super().__init__()
        self.head_width, self.group = width // heads, heads // key_heads
        self.attention_norm, self.mlp_norm = LlamaNorm(width), LlamaNorm(width)
        self.query, self.out = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.key, self.value = (nn.Linear(width, width // self.group, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, 2 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(2 * width, width, bias=False)

    def forward(self, x, cos, sin):
        x = x + self.attend(self.attention_norm(x), cos, sin)
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))

    def attend(self, x, cos, sin):
        query, key, value = (
            projection(x).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for projection in (self.query, self.key, self.value)
        )
        query, key = (rotated(heads, cos[:, None], sin[:, None]) for heads in (query, key))
        key, value = (heads.repeat_interleave(self.group, 1) for heads in (key, value))
        scores = query @ key.mT / self.head_width**0.5
        is_future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        weights = scores.masked_fill(is_future, -torch.inf).softmax(-1, dtype=torch.float32)
        return self.out((weights.to(x.dtype) @ value).transpose(1, 2).flatten(2))


def rotated(heads, cos, sin):
    first, second = heads.chunk(2, -1)
    return heads * cos + torch.cat([-second, first], -1) * sin


def rotation_tables(batch, length, width):
    angles = torch.arange(length)[:, None] * 1e4 ** -(torch.arange(0, width, 2) / width)
    angles = angles.repeat(batch, 1, 2)
    return angles.cos(), angles.sin()
