"""Kernels whose formula is right, but that misuse memory, state or the graph."""

import torch
from torch import nn
from torch.autograd import Function

from cases.faults import eager
from cases.faults.formulas import Silu
from cases.faults.pointers import store
from cases.faults.sound import Linear, RmsNorm, Softmax, TokenLosses, rows


class RmsNormOverwritesCotangent(RmsNorm):
    @staticmethod
    def backward(ctx, grad):
        grad_x, grad_weight = RmsNorm.backward(ctx, grad)
        return store(grad.contiguous(), grad_x), grad_weight


class TokenLossesOverwriteLogits(TokenLosses):
    @staticmethod
    def backward(ctx, grad):
        return store(ctx.saved_tensors[0].contiguous(), TokenLosses.backward(ctx, grad)[0]), None


class SoftmaxShiftsItsInput(Softmax):
    @staticmethod
    def forward(ctx, x, dim=-1):
        shifted = store(x.contiguous(), x - x.amax(dim, keepdim=True))
        return Softmax.forward(ctx, shifted, dim)


class LinearBiasFollowsWeight(Linear):
    @staticmethod
    def backward(ctx, grad):
        gradients = Linear.backward(ctx, grad)
        return gradients if ctx.needs_input_grad[1] else (gradients[0], None, None)


class FitRows(Function):
    """Pads or truncates to `limit` rows."""

    @staticmethod
    def forward(ctx, x, limit):
        ctx.shape = x.shape
        return eager.fit_rows(x, limit)

    @staticmethod
    def backward(ctx, grad):
        return _copy_rows(grad, grad.new_zeros(ctx.shape)), None


class FitRowsLeavesRowsUnwritten(FitRows):
    @staticmethod
    def backward(ctx, grad):
        return _copy_rows(grad, grad.new_empty(ctx.shape)), None


def _copy_rows(source, destination):
    destination[: len(source)] = source[: len(destination)]
    return destination


class PoolPairs(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.shape = x.shape
        return eager.pool_pairs(x)

    @staticmethod
    def backward(ctx, grad):
        return _spread_pairs(grad, grad.new_zeros(ctx.shape))


class PoolPairsLeavesTheOddColumn(PoolPairs):
    @staticmethod
    def backward(ctx, grad):
        return _spread_pairs(grad, grad.new_empty(ctx.shape))


def _spread_pairs(grad, destination):
    destination[..., : 2 * grad.shape[-1]] = grad.repeat_interleave(2, -1) / 2
    return destination


class EagerMlp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.first = nn.Parameter(torch.randn(12, 16, generator=generator) / 4)
        self.second = nn.Parameter(torch.randn(8, 12, generator=generator) / 4)

    def forward(self, x):
        return torch.tanh(x @ self.first.T) @ self.second.T


class _MlpStep(Function):
    """`keeper` holds the activations until the backward."""

    @staticmethod
    def forward(ctx, x, first, second, keeper):
        ctx.save_for_backward(x, first, second)
        ctx.keeper = keeper
        keeper["hidden"] = torch.tanh(x @ first.T)
        return keeper["hidden"] @ second.T

    @staticmethod
    def backward(ctx, grad):
        (x, first, second), hidden = ctx.saved_tensors, ctx.keeper["hidden"]
        inner = grad @ second * (1 - hidden**2)
        return inner @ first, rows(inner).T @ rows(x), rows(grad).T @ rows(hidden), None


class FusedMlp(EagerMlp):
    def forward(self, x):
        return _MlpStep.apply(x, self.first, self.second, {})


class FusedMlpKeepsActivations(EagerMlp):
    def forward(self, x):
        return _MlpStep.apply(x, self.first, self.second, vars(self))


_WORKSPACE: dict[str, torch.Tensor] = {}


class SiluReturnsItsWorkspace(Silu):
    @staticmethod
    def backward(ctx, grad):
        grad_x, last = Silu.backward(ctx, grad), _WORKSPACE.get("grad_x")
        if last is None or (last.shape, last.dtype) != (grad_x.shape, grad_x.dtype):
            _WORKSPACE["grad_x"] = torch.empty_like(grad_x)
        return store(_WORKSPACE["grad_x"], grad_x)


class Tanh(Function):
    @staticmethod
    def forward(ctx, x):
        y = x.tanh()
        ctx.slope = 1 - y * y
        return y

    @staticmethod
    def backward(ctx, grad):
        return ctx.slope * grad


class TanhScalesItsSlopeInPlace(Tanh):
    @staticmethod
    def backward(ctx, grad):
        return ctx.slope.mul_(grad).clone()
