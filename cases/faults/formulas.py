"""Backwards that compute the wrong thing: formulas, cotangent values, conjugates, second order."""

import math

import torch
from torch.autograd import Function

from cases.faults import eager
from cases.faults.sound import (
    Attention,
    LayerNorm,
    RmsNorm,
    Swiglu,
    TokenLosses,
    rms_norm_gradients,
    row_mean,
)


class LayerNormMeanTwice(LayerNorm):
    @staticmethod
    def backward(ctx, grad):
        _, scale, weight = ctx.saved_tensors
        grad_x, grad_weight, grad_bias = LayerNorm.backward(ctx, grad)
        return grad_x - scale * row_mean(grad * weight), grad_weight, grad_bias


class RmsNormNoWeightGradient(RmsNorm):
    @staticmethod
    def backward(ctx, grad):
        return RmsNorm.backward(ctx, grad)[0], None


class TanhGelu(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return eager.tanh_gelu(x)

    @staticmethod
    def backward(ctx, grad):
        return grad * _gelu_slope(*ctx.saved_tensors, cubic_slope=3 * 0.044715)


class TanhGeluForgetsThePower(TanhGelu):
    @staticmethod
    def backward(ctx, grad):
        return grad * _gelu_slope(*ctx.saved_tensors, cubic_slope=0.044715)


def _gelu_slope(x, cubic_slope):
    scale = math.sqrt(2 / math.pi)
    tanh = torch.tanh(scale * (x + 0.044715 * x**3))
    return (1 + tanh + x * (1 - tanh**2) * scale * (1 + cubic_slope * x**2)) / 2


class SwigluSwapped(Swiglu):
    @staticmethod
    def backward(ctx, grad):
        return Swiglu.backward(ctx, grad)[::-1]


class TokenLossesFirstUpstream(TokenLosses):
    @staticmethod
    def backward(ctx, grad):
        return TokenLosses.backward(ctx, grad[:1].expand_as(grad))


class AttentionDropsLse(Attention):
    @staticmethod
    def backward(ctx, grad, grad_lse):
        return Attention.backward(ctx, grad, torch.zeros_like(grad_lse))


class SquaredError(Function):
    @staticmethod
    def forward(ctx, prediction, target):
        error = prediction - target
        ctx.save_for_backward(error)
        return error.square().mean()

    @staticmethod
    def backward(ctx, grad):
        (error,) = ctx.saved_tensors
        slope = 2 * grad * error / error.numel()
        return slope, -slope


class SquaredErrorAssumesItIsLast(SquaredError):
    @staticmethod
    def backward(ctx, grad):
        return SquaredError.backward(ctx, torch.ones_like(grad))


class AddRmsNorm(Function):
    """Returns the normalised sum, and the sum for the next residual connection."""

    @staticmethod
    def forward(ctx, x, residual, weight):
        output, total = eager.add_rms_norm(x, residual, weight)
        ctx.save_for_backward(total, weight)
        return output, total

    @staticmethod
    def backward(ctx, grad, grad_total):
        grad_x, grad_weight = rms_norm_gradients(*ctx.saved_tensors, grad)
        return grad_x + grad_total, grad_x + grad_total, grad_weight


class AddRmsNormDropsTheStream(AddRmsNorm):
    @staticmethod
    def backward(ctx, grad, grad_total):
        return AddRmsNorm.backward(ctx, grad, 0)


class Matmul(Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return torch.mm(a, b)

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        return grad @ b.mH, a.mH @ grad


class MatmulUnconjugated(Matmul):
    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        return grad @ b.mT, a.mT @ grad


class Sine(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos().conj()


class SineUnconjugated(Sine):
    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos()


class Sinh(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        ctx.cosh = x.cosh()
        return x.sinh()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cosh()


class SinhKeepsItsSlope(Sinh):
    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.cosh


class Silu(Function):
    @staticmethod
    def forward(ctx, x):
        opening = x.sigmoid()
        ctx.save_for_backward(x, opening)
        return x * opening

    @staticmethod
    def backward(ctx, grad):
        x, _ = ctx.saved_tensors
        return grad * x.sigmoid() * (1 + x * (-x).sigmoid())


class SiluReusesItsSigmoid(Silu):
    """Only a part of the second derivative is lost, so it is wrong and not zero."""

    @staticmethod
    def backward(ctx, grad):
        x, opening = ctx.saved_tensors
        return grad * opening * (1 + x * (1 - opening))
