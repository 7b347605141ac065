"""Right kernels that several pairs share. A faulty twin overrides one method of its sibling."""

import torch
from torch import Tensor
from torch.autograd import Function

from cases.faults.eager import EPS


def wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def rows(tensor: Tensor) -> Tensor:
    return torch.atleast_2d(tensor).flatten(0, -2)


def row_mean(tensor: Tensor) -> Tensor:
    return tensor.mean(-1, keepdim=True)


def inverse_rms(x: Tensor) -> Tensor:
    return (row_mean(x * x) + EPS).rsqrt()


class LayerNorm(Function):
    @staticmethod
    def forward(ctx, x, weight, bias):
        centered = x - row_mean(x)
        scale = inverse_rms(centered)
        unit = centered * scale
        ctx.save_for_backward(unit, scale, weight)
        return unit * weight + bias

    @staticmethod
    def backward(ctx, grad):
        return layer_norm_gradients(ctx, grad)


def layer_norm_gradients(ctx, grad, mean=row_mean):
    unit, scale, weight = ctx.saved_tensors
    scaled = grad * weight
    grad_x = scale * (scaled - mean(scaled) - unit * mean(scaled * unit))
    return grad_x, rows(grad * unit).sum(0), rows(grad).sum(0)


class RmsNorm(Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return (wide(x) * inverse_rms(wide(x)) * weight).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        return rms_norm_gradients(*ctx.saved_tensors, grad)


def rms_norm_gradients(x, weight, grad, total=lambda terms: terms.sum(0)):
    scale = inverse_rms(wide(x))
    unit, scaled = x * scale, wide(grad) * weight
    grad_x = scale * (scaled - unit * row_mean(scaled * unit))
    return grad_x.to(x.dtype), total(rows(grad * unit)).to(weight.dtype)


class TokenLosses(Function):
    """Cross entropy, with one loss for each row."""

    @staticmethod
    def forward(ctx, logits, target):
        if target.shape != logits.shape[:1]:  # `gather` would take fewer
            raise ValueError("there must be one target for each row")
        ctx.save_for_backward(logits, target)
        return -logits.log_softmax(1).gather(1, target[:, None])[:, 0]

    @staticmethod
    def backward(ctx, grad):
        logits, target = ctx.saved_tensors
        chosen = torch.zeros_like(logits).scatter_(1, target[:, None], 1)
        return (logits.softmax(1) - chosen) * grad[:, None], None


class Attention(Function):
    """Returns the output and the log-sum-exp of the scores."""

    @staticmethod
    def forward(ctx, query, key, value):
        ctx.scale = query.shape[-1] ** -0.5
        scores = query @ key.mT * ctx.scale
        weights = scores.softmax(-1)
        ctx.save_for_backward(query, key, value, weights)
        return weights @ value, scores.logsumexp(-1)

    @staticmethod
    def backward(ctx, grad, grad_lse):
        query, key, value, weights = ctx.saved_tensors
        grad_weights = grad @ value.mT
        shift = grad_lse[..., None] - (grad_weights * weights).sum(-1, keepdim=True)
        grad_scores = weights * (grad_weights + shift) * ctx.scale
        return grad_scores @ key, grad_scores.mT @ query, weights.mT @ grad


class Softmax(Function):
    @staticmethod
    def forward(ctx, x, dim=-1):
        y = x.softmax(dim)
        ctx.save_for_backward(y)
        ctx.dim = dim
        return y

    @staticmethod
    def backward(ctx, grad):
        (y,) = ctx.saved_tensors
        return y * (grad - (grad * y).sum(ctx.dim, keepdim=True)), None


class Swiglu(Function):
    @staticmethod
    def forward(ctx, gate, up):
        ctx.save_for_backward(gate, up)
        return gate * gate.sigmoid() * up

    @staticmethod
    def backward(ctx, grad):
        return swiglu_gradients(*ctx.saved_tensors, grad)


def swiglu_gradients(gate, up, grad):
    opening = gate.sigmoid()
    return grad * up * opening * (1 + gate * (1 - opening)), grad * gate * opening


class Linear(Function):
    @staticmethod
    def forward(ctx, x, weight, bias):
        ctx.save_for_backward(x, weight)
        return torch.nn.functional.linear(x, weight, bias)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, rows(grad).T @ rows(x), rows(grad).sum(0)


class RowMax(Function):
    """The first of several equal maxima takes the gradient."""

    @staticmethod
    def forward(ctx, x):
        peak, position = x.max(-1)
        ctx.save_for_backward(x, peak, position)
        return peak

    @staticmethod
    def backward(ctx, grad):
        x, _, position = ctx.saved_tensors
        return place(x, position, grad)


def place(like: Tensor, position: Tensor, values: Tensor) -> Tensor:
    return like.new_zeros(like.shape).scatter_(-1, position[..., None], values[..., None])


def linear_scan(x: Tensor, gate: Tensor) -> Tensor:
    """state[t] = gate[t] * state[t - 1] + x[t] along the last axis, by doubling."""
    step = 1
    while step < x.shape[-1]:
        x = x + gate * delayed(x, step, 0)
        gate = gate * delayed(gate, step, 1)
        step *= 2
    return x


def reverse_scan(x: Tensor, gate: Tensor) -> Tensor:
    """The transpose of `linear_scan`."""
    return linear_scan(x.flip(-1), delayed(gate.flip(-1), 1, 0)).flip(-1)


def delayed(x: Tensor, step: int, fill: float) -> Tensor:
    return torch.nn.functional.pad(x, (step, 0), value=fill)[..., : x.shape[-1]]
