"""Attention, softmax and norms. Each faulty Function inherits from its repair."""

import math

import torch
from torch import Tensor
from torch.autograd import Function

from cases.faults.unseen.layers import widen


def _scores(q, k, scale, causal, window):
    lag = torch.arange(q.shape[-2])[:, None] - torch.arange(k.shape[-2])
    hidden = ((lag < 0) & bool(causal)) | (lag.abs() > window)
    return (q @ k.mT * scale).masked_fill(hidden, -math.inf)


def _attend(q, k, v, *settings):
    return _scores(q, k, *settings).softmax(-1) @ v


class Attention(Function):
    @staticmethod
    def forward(ctx, q, k, v, *settings):
        ctx.save_for_backward(q, k, v)
        ctx.settings = settings
        return _attend(q, k, v, *settings)

    @staticmethod
    def recompute(q, k, v, scale, causal, window):
        weights = _scores(q, k, scale, causal, window).softmax(-1)
        return weights, weights @ v

    @classmethod
    def backward(cls, ctx, grad):
        q, k, v = ctx.saved_tensors
        weights, out = cls.recompute(q, k, v, *ctx.settings)
        ds = weights * (grad @ v.mT - (grad * out).sum(-1, keepdim=True)) * ctx.settings[0]
        return ds @ k, ds.mT @ q, weights.mT @ grad, None, None, None


class AttentionBackwardAlwaysCausal(Attention):
    @staticmethod
    def recompute(q, k, v, scale, causal, window):
        weights, out = Attention.recompute(q, k, v, scale, causal, window)
        return weights.tril(), out


class WindowAttentionBackwardUnmasked(Attention):
    @staticmethod
    def recompute(q, k, v, scale, causal, window):
        return Attention.recompute(q, k, v, scale, False, math.inf)


def _run_attention(function, q, k, v, *settings):
    if q.dim() != 4 or not q.shape == k.shape == v.shape:
        raise ValueError("expected three tensors of one shape (batch, heads, length, width)")
    run = function.apply if function else _attend
    return run(*widen(q, k, v), *settings).to(q.dtype)


def attention_from(function=None):
    def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool, sm_scale: float):
        return _run_attention(function, q, k, v, sm_scale, causal, math.inf)

    return attention


def window_attention_from(function=None):
    def sliding_window_attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        window_size: int = 512,
        causal: bool = True,
        softmax_scale: float | None = None,
    ):
        if window_size < 0:
            raise ValueError("window_size must not be negative")
        scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
        return _run_attention(function, q, k, v, scale, causal, window_size)

    return sliding_window_attention


def _softmax(x, temperature):
    return (x / temperature).softmax(-1)


class Softmax(Function):
    @staticmethod
    def forward(ctx, x, temperature):
        out = _softmax(x, temperature)
        ctx.save_for_backward(out)
        ctx.temperature = temperature
        return out

    @staticmethod
    def backward(ctx, grad):
        (out,) = ctx.saved_tensors
        return out * (grad - (grad * out).sum(-1, keepdim=True)) / ctx.temperature, None


class SoftmaxCopiesItsCotangent(Softmax):
    @staticmethod
    def backward(ctx, grad):
        return grad.clone(), None


def softmax_from(function=None):
    def softmax(input: Tensor, temperature: float = 1.0):
        if temperature <= 0:
            raise ValueError("temperature must be positive")
        run = function.apply if function else _softmax
        return run(*widen(input), temperature).to(input.dtype)

    return softmax


def _moments(x, dims, eps):
    mean = x.mean(dims, keepdim=True)
    return mean, ((x - mean).square().mean(dims, keepdim=True) + eps).rsqrt()


def _through_moments(grad, unit, rstd, dims):
    along = (grad * unit).mean(dims, keepdim=True)
    return rstd * (grad - grad.mean(dims, keepdim=True) - unit * along)


def _group_norm(x, weight, bias, eps):
    """`x` is (batch, groups, channels of a group, positions)."""
    mean, rstd = _moments(x, (2, 3), eps)
    return (x - mean) * rstd * weight + bias


class GroupNorm(Function):
    @staticmethod
    def forward(ctx, x, weight, bias, eps):
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return _group_norm(x, weight, bias, eps)

    @staticmethod
    def of_channels(statistic, group_size):
        return statistic

    @classmethod
    def backward(cls, ctx, grad):
        x, weight = ctx.saved_tensors
        mean, rstd = _moments(x, (2, 3), ctx.eps)
        dx = _through_moments(grad * weight, (x - mean) * rstd, rstd, (2, 3))
        mean, rstd = (cls.of_channels(s, x.shape[2]) for s in (mean, rstd))
        dw = (grad * (x - mean) * rstd).sum((0, 3))
        return dx, dw[..., None], grad.sum((0, 3))[..., None], None


class GroupNormPicksGroupByRemainder(GroupNorm):
    @staticmethod
    def of_channels(statistic, group_size):
        groups = statistic.shape[1]
        return statistic[:, torch.arange(groups * group_size).view(groups, group_size) % groups, 0]


def group_norm_from(function=None):
    def group_norm(
        input: Tensor,
        num_groups: int,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
    ):
        x, w, b = widen(input, weight, bias)
        batch, channels, *rest = x.shape
        w, b = x.new_ones(channels) if w is None else w, x.new_zeros(channels) if b is None else b
        if num_groups < 1 or channels % num_groups or not w.shape == b.shape == (channels,):
            raise ValueError("the groups, the weight and the bias must fit the channels")
        split = num_groups, channels // num_groups
        x = x.reshape(batch, *split, math.prod(rest))
        run = function.apply if function else _group_norm
        out = run(x, w.reshape(*split, 1), b.reshape(*split, 1), eps)
        return out.reshape(input.shape).to(input.dtype)

    return group_norm


class BatchNorm(Function):
    @staticmethod
    def forward(ctx, x, weight, bias, frozen, eps):
        ctx.save_for_backward(x, weight)
        ctx.frozen, ctx.eps = frozen, eps
        mean, rstd = frozen or _moments(x, (0, 2), eps)
        return (x - mean) * rstd * weight[:, None] + bias[:, None]

    @staticmethod
    def follows_batch(ctx):
        return ctx.frozen is None

    @classmethod
    def backward(cls, ctx, grad):
        x, weight = ctx.saved_tensors
        mean, rstd = ctx.frozen or _moments(x, (0, 2), ctx.eps)
        unit, scaled = (x - mean) * rstd, grad * weight[:, None]
        batch = cls.follows_batch(ctx)
        dx = _through_moments(scaled, unit, rstd, (0, 2)) if batch else scaled * rstd
        return dx, (grad * unit).sum((0, 2)), grad.sum((0, 2)), None, None


class BatchNormAlwaysTrains(BatchNorm):
    @staticmethod
    def follows_batch(ctx):
        return True


class BatchNorm1d(torch.nn.BatchNorm1d):
    def __init__(self, function, num_features: int, eps: float = 1e-5, momentum: float = 0.1):
        super().__init__(num_features, eps, momentum)
        self.function = function

    def forward(self, input: Tensor):
        if input.dim() not in (2, 3) or input.shape[1] != self.num_features:
            raise ValueError("expected (batch, features) or (batch, features, length)")
        x, weight, bias = widen(input, self.weight, self.bias)
        x, frozen = x if x.dim() == 3 else x[..., None], None
        if self.training:
            if x.shape[0] * x.shape[2] < 2:
                raise ValueError("training needs more than one value for each feature")
            self.num_batches_tracked.add_(1)
            var, mean = torch.var_mean(x.detach(), (0, 2))
            self.running_mean.lerp_(mean.to(self.running_mean), self.momentum)
            self.running_var.lerp_(var.to(self.running_var), self.momentum)
        else:
            # Copies, since a later training step updates the buffers in place.
            mean, var = (t.to(x, copy=True)[:, None] for t in (self.running_mean, self.running_var))
            frozen = mean, (var + self.eps).rsqrt()
        out = self.function.apply(x, weight, bias, frozen, self.eps)
        return out.reshape(input.shape).to(input.dtype)
