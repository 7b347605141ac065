"""Kernels that are wrong at some values: zeros, ties, large entries, repeated indices."""

import torch
from torch.autograd import Function

from cases.faults import eager
from cases.faults.sound import RmsNorm, RowMax, delayed, inverse_rms, reverse_scan, row_mean, rows


class Lookup(Function):
    @staticmethod
    def forward(ctx, table, index):
        ctx.save_for_backward(table, index)
        return table[index]

    @staticmethod
    def backward(ctx, grad):
        table, index = ctx.saved_tensors
        return torch.zeros_like(table).index_put_((index,), grad, accumulate=True), None


class LookupOverwrites(Lookup):
    @staticmethod
    def backward(ctx, grad):
        table, index = ctx.saved_tensors
        return torch.zeros_like(table).index_put_((index,), grad), None


class Gather(Function):
    @staticmethod
    def forward(ctx, x, index):
        ctx.save_for_backward(index)
        ctx.shape = x.shape
        return x.gather(-1, index)

    @staticmethod
    def backward(ctx, grad):
        return grad.new_zeros(ctx.shape).scatter_add_(-1, *ctx.saved_tensors, grad), None


class GatherOverwrites(Gather):
    @staticmethod
    def backward(ctx, grad):
        return grad.new_zeros(ctx.shape).scatter_(-1, *ctx.saved_tensors, grad), None


class Cumprod(Function):
    @staticmethod
    def forward(ctx, x):
        y = x.cumprod(-1)
        ctx.save_for_backward(x, y)
        return y

    @staticmethod
    def backward(ctx, grad):
        x, y = ctx.saved_tensors
        return delayed(y, 1, 1) * reverse_scan(grad, x)


class CumprodDivides(Cumprod):
    @staticmethod
    def backward(ctx, grad):
        x, y = ctx.saved_tensors
        return ((grad * y).flip(-1).cumsum(-1).flip(-1) / x).where(x != 0, 0)


class RowNorm(Function):
    @staticmethod
    def forward(ctx, x):
        norm = eager.row_norm(x)
        ctx.save_for_backward(x, norm)
        return norm

    @staticmethod
    def backward(ctx, grad):
        x, norm = ctx.saved_tensors
        return x * (grad / norm).where(norm > 0, 0)[..., None]


class RowNormDividesByZero(RowNorm):
    @staticmethod
    def backward(ctx, grad):
        x, norm = ctx.saved_tensors
        return x * (grad / norm)[..., None]


class RowMaxPaysEveryTie(RowMax):
    @staticmethod
    def backward(ctx, grad):
        x, peak, _ = ctx.saved_tensors
        return grad[..., None] * (x == peak[..., None])


class Maximum(Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return torch.maximum(a, b)

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        return grad * (a >= b), grad * (b > a)


class MaximumPaysBoth(Maximum):
    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        return grad * (a >= b), grad * (b >= a)


class RmsNormRecoversItsInput(RmsNorm):
    """Saves memory by keeping the output, which the next layer keeps anyway."""

    @staticmethod
    def forward(ctx, x, weight):
        scale = inverse_rms(x)
        y = x * scale * weight
        ctx.save_for_backward(y, scale, weight)
        return y

    @staticmethod
    def backward(ctx, grad):
        y, scale, weight = ctx.saved_tensors
        unit = y / weight
        return scale * (grad * weight - unit * row_mean(grad * y)), rows(grad * unit).sum(0)


class Softplus(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clamp(min=0) + (-x.abs()).exp().log1p()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].sigmoid()


class SoftplusOverflows(Softplus):
    @staticmethod
    def backward(ctx, grad):
        power = ctx.saved_tensors[0].exp()
        return grad * (power / (1 + power))
