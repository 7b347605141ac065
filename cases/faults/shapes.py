"""Kernels that are wrong at some ranks, axes, broadcasts or sizes."""

import torch
from torch.autograd import Function

from cases.faults.sound import (
    LayerNorm,
    Linear,
    RmsNorm,
    RowMax,
    Softmax,
    delayed,
    layer_norm_gradients,
    linear_scan,
    place,
    reverse_scan,
    rms_norm_gradients,
    rows,
)


class LayerNormFlattensTrailingAxes(LayerNorm):
    @staticmethod
    def backward(ctx, grad):
        trailing = tuple(range(1, grad.ndim))
        return layer_norm_gradients(ctx, grad, lambda each: each.mean(trailing, keepdim=True))


class SoftmaxSumsAxisOne(Softmax):
    @staticmethod
    def backward(ctx, grad):
        ctx.dim = 1
        return Softmax.backward(ctx, grad)


class SoftmaxLosesNegativeAxis(Softmax):
    @staticmethod
    def backward(ctx, grad):
        (y,) = ctx.saved_tensors
        inner = (grad * y).sum(ctx.dim)
        return y * (grad - (inner.unsqueeze(ctx.dim) if ctx.dim >= 0 else inner)), None


class Cumsum(Function):
    @staticmethod
    def forward(ctx, x, dim):
        ctx.dim = dim
        return x.cumsum(dim)

    @staticmethod
    def backward(ctx, grad):
        return grad.flip(ctx.dim).cumsum(ctx.dim).flip(ctx.dim), None


class CumsumMissesNegativeAxis(Cumsum):
    @staticmethod
    def backward(ctx, grad):
        flipped = [axis for axis in range(grad.ndim) if axis == ctx.dim]
        return grad.flip(flipped).cumsum(ctx.dim).flip(flipped), None


class Fmod(Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a.fmod(b)

    @staticmethod
    def backward(ctx, grad):
        return _fmod_gradients(*ctx.saved_tensors, grad, torch.Tensor.sum_to_size)


class FmodKeepsOneCopy(Fmod):
    @staticmethod
    def backward(ctx, grad):
        return _fmod_gradients(*ctx.saved_tensors, grad, _first_copy)


def _fmod_gradients(a, b, grad, unbroadcast):
    quotient = ((a - a.fmod(b)) / b).round()
    return unbroadcast(grad, a.shape), unbroadcast(-grad * quotient, b.shape)


def _first_copy(grad, shape):
    return grad[(0,) * (grad.ndim - len(shape)) + tuple(map(slice, shape))]


class Product(Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a * b

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        return (grad * b).sum_to_size(a.shape), (grad * a).sum_to_size(b.shape)


class ProductAveragesCopies(Product):
    @staticmethod
    def backward(ctx, grad):
        return tuple(each * (each.numel() / grad.numel()) for each in Product.backward(ctx, grad))


class GatedScan(Function):
    @staticmethod
    def forward(ctx, x, gate):
        states = linear_scan(x.clone(), gate)
        ctx.save_for_backward(gate, states)
        return states

    @staticmethod
    def backward(ctx, grad):
        gate, states = ctx.saved_tensors
        grad_x = reverse_scan(grad, gate)
        return grad_x, grad_x * delayed(states, 1, 0)


class GatedScanLosesTheCarry(GatedScan):
    """A last block of fewer than 64 steps does not load the state that enters it."""

    @staticmethod
    def backward(ctx, grad):
        grad_x, grad_gate = GatedScan.backward(ctx, grad)
        if tail := grad.shape[-1] % 64:
            grad_gate[..., -tail] = 0
        return grad_x, grad_gate


class LinearSkipsTheLastRows(Linear):
    """The bias gradient runs over `max(rows // 32, 1)` blocks of 32 rows."""

    @staticmethod
    def backward(ctx, grad):
        covered = max(len(rows(grad)) // 32, 1) * 32
        return *Linear.backward(ctx, grad)[:2], rows(grad)[:covered].sum(0)


class LayerNormLastBlockOnly(LayerNorm):
    @staticmethod
    def backward(ctx, grad):
        def mean(each):
            for block in each.split(1024, -1):
                total = block.sum(-1, keepdim=True)
            return total / each.shape[-1]

        return layer_norm_gradients(ctx, grad, mean)


class RowMaxByteIndex(RowMax):
    @staticmethod
    def backward(ctx, grad):
        x, _, position = ctx.saved_tensors
        return place(x, position.to(torch.uint8).long(), grad)


def _running_total(terms, dtype):
    """Four programs each add their share of the rows, one at a time, to a total in `dtype`."""
    padded = torch.nn.functional.pad(terms, (0, 0, 0, -len(terms) % 4))
    totals = terms.new_zeros(4, terms.shape[1], dtype=dtype)
    for step in padded.view(len(padded) // 4, 4, terms.shape[1]):
        totals += step
    return totals.sum(0)


class RmsNormSumsInInputDtype(RmsNorm):
    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return rms_norm_gradients(x, weight, grad, lambda terms: _running_total(terms, x.dtype))


class LinearSumsBiasInInputDtype(Linear):
    @staticmethod
    def backward(ctx, grad):
        return *Linear.backward(ctx, grad)[:2], _running_total(rows(grad), grad.dtype)
