"""Kernels that assume something of the strides of an input or a cotangent."""

from torch.autograd import Function

from cases.faults.formulas import Silu
from cases.faults.pointers import load, load_dense
from cases.faults.sound import Attention, RmsNorm, Swiglu, TokenLosses, rows, swiglu_gradients


class TokenLossesDenseCotangent(TokenLosses):
    @staticmethod
    def backward(ctx, grad):
        return TokenLosses.backward(ctx, load_dense(grad))


class AttentionChecksLastStride(Attention):
    @staticmethod
    def backward(ctx, grad, grad_lse):
        grad = grad if grad.stride(-1) == 1 else grad.contiguous()
        return Attention.backward(ctx, load_dense(grad), grad_lse)


class SiluDenseCotangent(Silu):
    @staticmethod
    def backward(ctx, grad):
        return Silu.backward(ctx, load_dense(grad))


class RmsNormUnitColumnStride(RmsNorm):
    @staticmethod
    def forward(ctx, x, weight):
        return RmsNorm.forward(ctx, load(x, (*x.stride()[:-1], 1)), weight)


class SwigluSavesTheStridedGate(Swiglu):
    """The forward works on a contiguous copy, but the backward is handed the original."""

    @staticmethod
    def backward(ctx, grad):
        gate, up = ctx.saved_tensors
        return swiglu_gradients(load_dense(gate), up, grad)


class Projection(Function):
    @staticmethod
    def forward(ctx, hidden, weight):
        flat = rows(hidden)
        ctx.save_for_backward(flat, weight)
        ctx.flat_requires_grad = flat.requires_grad
        return (flat @ weight.T).view(*hidden.shape[:-1], len(weight))

    @staticmethod
    def backward(ctx, grad):
        flat, weight = ctx.saved_tensors
        return grad @ weight if ctx.needs_input_grad[0] else None, rows(grad).T @ flat


class ProjectionAsksTheCopy(Projection):
    """Inside a forward, a view keeps `requires_grad` and a copy loses it."""

    @staticmethod
    def backward(ctx, grad):
        grad_hidden, grad_weight = Projection.backward(ctx, grad)
        return grad_hidden if ctx.flat_requires_grad else None, grad_weight
