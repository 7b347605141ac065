"""Pooling, resizing, convolution and a scan. Each faulty Function inherits from its repair."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

Sides = int | tuple[int, int]


def widen(*tensors):
    """Half precision is computed in float32. Absent tensors pass through."""
    dtype = tensors[0].dtype
    if not dtype.is_floating_point or any(t is not None and t.dtype != dtype for t in tensors):
        raise TypeError("expected tensors of one real floating dtype")
    return [t if t is None else t.to(torch.promote_types(dtype, torch.float32)) for t in tensors]


def _sides(value):
    height, width = (value, value) if isinstance(value, int) else value
    return height, width


class AvgPool(Function):
    @staticmethod
    def forward(ctx, x, kernel, stride, padding, ceil_mode, count_pad):
        ctx.axes = list(zip((-2, -1), x.shape[-2:], kernel, stride, padding, strict=True))
        ctx.count_pad = count_pad
        return F.avg_pool2d(x, kernel, stride, padding, ceil_mode, count_pad)

    @staticmethod
    def padded_count(starts, kernel, limit):
        return (starts + kernel).clamp(max=limit) - starts

    @classmethod
    def backward(cls, ctx, grad):
        for axis, size, kernel, stride, pad in ctx.axes:
            grad = grad.movedim(axis, -1)
            starts = torch.arange(grad.shape[-1]) * stride - pad
            inside = (starts + kernel).clamp(max=size) - starts.clamp(min=0)
            count = cls.padded_count(starts, kernel, size + pad) if ctx.count_pad else inside
            share, spread = grad / count, grad.new_zeros(*grad.shape[:-1], size)
            for tap in range(kernel):
                live = (starts + tap >= 0) & (starts + tap < size)
                spread = spread.index_add(-1, starts[live] + tap, share[..., live])
            grad = spread.movedim(-1, axis)
        return grad, None, None, None, None, None


class AvgPoolDividesByWholeKernel(AvgPool):
    @staticmethod
    def padded_count(starts, kernel, limit):
        return kernel


def avg_pool_from(function=None):
    def avg_pool2d(
        input: Tensor,
        kernel_size: Sides,
        stride: Sides | None = None,
        padding: Sides = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ):
        sides = map(_sides, (kernel_size, kernel_size if stride is None else stride, padding))
        run = function.apply if function else F.avg_pool2d
        return run(*widen(input), *sides, ceil_mode, count_include_pad).to(input.dtype)

    return avg_pool2d


def _sample_points(width, size, align_corners):
    """Each output's two sources, and the weight of the right one."""
    steps = torch.arange(size, dtype=torch.float64)
    if align_corners:
        points = steps * (width - 1) / max(size - 1, 1)
    else:
        points = ((steps + 0.5) * width / size - 0.5).clamp(min=0)
    left = points.long()
    return left, (left + 1).clamp(max=width - 1), points - left


def eager_upsample(input: Tensor, output_size: int, align_corners: bool = False):
    if input.dim() != 3 or input.shape[-1] < 1 or output_size < 1:
        raise ValueError("expected (batch, channels, width), and positive widths")
    (x,) = widen(input)
    left, right, part = _sample_points(x.shape[-1], output_size, align_corners)
    return (x[..., left] * (1 - part).to(x) + x[..., right] * part.to(x)).to(input.dtype)


class Upsample(Function):
    @staticmethod
    def forward(ctx, x, size, align_corners):
        ctx.geometry = x.shape[-1], size, align_corners
        return eager_upsample(x, size, align_corners)

    @staticmethod
    def reaches(sources, width, size, align_corners):
        return True

    @classmethod
    def backward(cls, ctx, grad):
        left, right, part = _sample_points(*ctx.geometry)
        dx = grad.new_zeros(*grad.shape[:-1], ctx.geometry[0])
        for sources, weight in (left, 1 - part), (right, part):
            weight = weight * cls.reaches(sources, *ctx.geometry)
            dx = dx.index_add(-1, sources, grad * weight.to(grad))
        return dx, None, None


class UpsampleScansTooFewOutputs(Upsample):
    @staticmethod
    def reaches(sources, width, size, align_corners):
        if align_corners and width > 1:
            centres = sources * (size - 1) // (width - 1)
            # The margin of 2 reproduces the shortfalls that the fix tabulates.
            return (torch.arange(size) - centres).abs() <= math.ceil(size / width) + 2
        return True


def upsample_from(function):
    def upsample_linear1d(input: Tensor, output_size: int, align_corners: bool = False):
        return function.apply(*widen(input), output_size, align_corners).to(input.dtype)

    return upsample_linear1d


class Conv(Function):
    @staticmethod
    def forward(ctx, x, weight, bias, *geometry):
        ctx.save_for_backward(x, weight)
        ctx.geometry = geometry
        return F.conv2d(x, weight, bias, *geometry)

    @staticmethod
    def taps(weight, stride, padding, dilation, groups):
        return weight

    @classmethod
    def backward(cls, ctx, grad):
        x, weight = ctx.saved_tensors
        grad = grad.contiguous()
        taps = cls.taps(weight, *ctx.geometry)
        dx = torch.nn.grad.conv2d_input(x.shape, taps, grad, *ctx.geometry)
        dw = torch.nn.grad.conv2d_weight(x, weight.shape, grad, *ctx.geometry)
        db = grad.sum((0, 2, 3)) if ctx.needs_input_grad[2] else None
        return dx, dw, db, None, None, None, None


class ConvRunsFirstPhaseOnly(Conv):
    @staticmethod
    def taps(weight, stride, padding, dilation, groups):
        if groups > 1:
            return weight
        # A strided input gradient is one product for each phase of the taps.
        rows, columns = (s // math.gcd(s, d) for s, d in zip(stride, dilation, strict=True))
        first = torch.zeros_like(weight)
        first[..., ::rows, ::columns] = weight[..., ::rows, ::columns]
        return first


def conv_from(function=None):
    def conv2d(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sides = 1,
        padding: Sides = 0,
        dilation: Sides = 1,
        groups: int = 1,
    ):
        if input.dim() != 4 or 0 in input.shape[1:] or weight.numel() == 0:
            raise ValueError("expected a batch of non-empty images, and a non-empty weight")
        tensors = [t if t is None else t.contiguous() for t in widen(input, weight, bias)]
        sides = map(_sides, (stride, padding, dilation))
        return (function.apply if function else F.conv2d)(*tensors, *sides, groups).to(input.dtype)

    return conv2d


_BLOCK = 2048  # as in the reported kernel


def _recur(forget, inputs):
    state, states = inputs.new_zeros(inputs.shape[:-1]), []
    for gate, value in zip(forget.unbind(-1), inputs.unbind(-1), strict=True):
        state = gate * state + value
        states.append(state)
    return torch.stack(states, -1)


def _recur_backwards(gates, grad):
    return _recur(gates.flip(-1), grad.flip(-1)).flip(-1)


class ComplexScan(Function):
    @staticmethod
    def forward(ctx, forget, inputs):
        states = _recur(forget, inputs)
        ctx.save_for_backward(forget, states)
        return states

    adjoint = staticmethod(_recur_backwards)

    @classmethod
    def backward(cls, ctx, grad):
        forget, states = ctx.saved_tensors
        edge = torch.zeros_like(forget[..., :1])
        total = cls.adjoint(torch.cat([forget[..., 1:], edge + 1], -1).conj(), grad)
        return total * torch.cat([edge, states[..., :-1]], -1).conj(), total


class ComplexScanScalesTheBlock(ComplexScan):
    @staticmethod
    def adjoint(gates, grad):
        blocks, carry, decay = [], 0, 1
        for start in reversed(range(0, grad.shape[-1], _BLOCK)):
            span = slice(start, start + _BLOCK)
            # The decay belongs on the carry.
            blocks.append(_recur_backwards(gates[..., span], grad[..., span]) * decay + carry)
            carry, decay = blocks[-1][..., :1], decay * gates[..., span].prod(-1, keepdim=True)
        return torch.cat(blocks[::-1], -1)


def scan_from(function=None):
    def scan(forget: Tensor, inputs: Tensor):
        if forget.dtype not in (torch.complex64, torch.complex128):
            raise TypeError("the gates must be complex64 or complex128")
        if forget.dim() != 3 or inputs.shape != forget.shape or forget.shape[-1] == 0:
            raise ValueError("expected two tensors of one shape (batch, channels, steps > 0)")
        return (function.apply if function else _recur)(forget, inputs.to(forget.dtype))

    return scan
