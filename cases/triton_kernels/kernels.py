"""Example Triton kernels. Each faulty class differs from its right parent in one mistake."""

import torch
import triton
import triton.language as tl
from torch.autograd import Function

BLOCK = 128
EPS = 1e-5


@triton.jit
def _swiglu_forward(gate_ptr, up_ptr, out_ptr, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_ptr + at, at < count, 0).to(tl.float32)
    up = tl.load(up_ptr + at, at < count, 0).to(tl.float32)
    tl.store(out_ptr + at, gate * tl.sigmoid(gate) * up, at < count)


@triton.jit
def _swiglu_backward(grad_ptr, gate_ptr, up_ptr, dgate_ptr, dup_ptr, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    grad = tl.load(grad_ptr + at, at < count, 0).to(tl.float32)
    gate = tl.load(gate_ptr + at, at < count, 0).to(tl.float32)
    up = tl.load(up_ptr + at, at < count, 0).to(tl.float32)
    opening = tl.sigmoid(gate)
    tl.store(dgate_ptr + at, grad * up * opening * (1 + gate * (1 - opening)), at < count)
    tl.store(dup_ptr + at, grad * gate * opening, at < count)


class Swiglu(Function):
    @staticmethod
    def forward(ctx, gate, up):
        if gate.shape != up.shape:
            raise ValueError("gate and up must have one shape")
        gate, up = gate.contiguous(), up.contiguous()
        ctx.save_for_backward(gate, up)
        out = torch.empty_like(gate)
        _swiglu_forward[(triton.cdiv(gate.numel(), BLOCK),)](gate, up, out, gate.numel(), BLOCK)
        return out

    @staticmethod
    def backward(ctx, grad):
        return _launch_swiglu_backward(ctx, grad.contiguous(), triton.cdiv(grad.numel(), BLOCK))


def _launch_swiglu_backward(ctx, grad, programs):
    gate, up = ctx.saved_tensors
    dgate, dup = torch.empty_like(gate), torch.empty_like(up)
    _swiglu_backward[(programs,)](grad, gate, up, dgate, dup, gate.numel(), BLOCK)
    return dgate, dup


class SwigluRoundsTheGridDown(Swiglu):
    @staticmethod
    def backward(ctx, grad):
        return _launch_swiglu_backward(ctx, grad.contiguous(), max(grad.numel() // BLOCK, 1))


class SwigluTakesAnyCotangent(Swiglu):
    @staticmethod
    def backward(ctx, grad):
        return _launch_swiglu_backward(ctx, grad, triton.cdiv(grad.numel(), BLOCK))


def swiglu_launchers(is_faulty):
    """A raw pair, with no autograd. The fault takes the cotangent for contiguous."""

    def forward(gate, up):
        if gate.shape != up.shape:
            raise ValueError("gate and up must have one shape")
        gate, up = gate.contiguous(), up.contiguous()
        out = torch.empty_like(gate)
        _swiglu_forward[(triton.cdiv(gate.numel(), BLOCK),)](gate, up, out, gate.numel(), BLOCK)
        return out, (gate, up)

    def backward(saved, grad):
        grad, count = grad if is_faulty else grad.contiguous(), grad.numel()
        gradients = tuple(map(torch.empty_like, saved))
        _swiglu_backward[(triton.cdiv(count, BLOCK),)](grad, *saved, *gradients, count, BLOCK)
        return gradients

    return forward, backward


@triton.jit
def _load_row(pointer, row, width, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    return tl.load(pointer + row * width + columns, columns < width, 0).to(tl.float32)


@triton.jit
def _store_row(pointer, row, width, values, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    tl.store(pointer + row * width + columns, values, columns < width)


@triton.jit
def _rms_norm_forward(x_ptr, weight_ptr, y_ptr, width, eps, WIDTH: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    x = _load_row(x_ptr, row, width, WIDTH)
    unit = x / tl.sqrt(tl.sum(x * x) / width + eps)
    _store_row(y_ptr, row, width, unit * _load_row(weight_ptr, 0, width, WIDTH), WIDTH)


@triton.jit
def _rms_norm_backward(
    grad_ptr, x_ptr, weight_ptr, dx_ptr, terms_ptr, width, divisor, eps, WIDTH: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    x, grad = _load_row(x_ptr, row, width, WIDTH), _load_row(grad_ptr, row, width, WIDTH)
    rms = tl.sqrt(tl.sum(x * x) / width + eps)
    unit, scaled = x / rms, grad * _load_row(weight_ptr, 0, width, WIDTH)
    _store_row(dx_ptr, row, width, (scaled - unit * tl.sum(scaled * unit) / divisor) / rms, WIDTH)
    _store_row(terms_ptr, row, width, grad * unit, WIDTH)


class RmsNorm(Function):
    @staticmethod
    def forward(ctx, x, weight):
        width = x.shape[-1]
        if weight.shape != (width,) or not 0 < width <= 2**14:
            raise ValueError("the weight must have one entry for each of at most 16,384 columns")
        x, weight = x.contiguous(), weight.contiguous()
        ctx.save_for_backward(x, weight)
        y = torch.empty_like(x)
        _rms_norm_forward[(x.numel() // width,)](
            x, weight, y, width, EPS, triton.next_power_of_2(width)
        )
        return y

    @staticmethod
    def backward(ctx, grad):
        return _launch_rms_norm_backward(ctx, grad, grad.new_empty(grad.shape), grad.shape[-1])


def _launch_rms_norm_backward(ctx, grad, dx, divisor):
    x, weight = ctx.saved_tensors
    width = len(weight)
    terms = x.new_empty(x.numel() // width, width, dtype=torch.float32)
    _rms_norm_backward[(len(terms),)](
        grad.contiguous(), x, weight, dx, terms, width, divisor, EPS, triton.next_power_of_2(width)
    )
    return dx, terms.sum(0).to(weight.dtype)


class RmsNormAveragesOverTheBlock(RmsNorm):
    @staticmethod
    def backward(ctx, grad):
        padded = triton.next_power_of_2(grad.shape[-1])
        return _launch_rms_norm_backward(ctx, grad, grad.new_empty(grad.shape), padded)


class RmsNormOverwritesCotangent(RmsNorm):
    @staticmethod
    def backward(ctx, grad):
        return _launch_rms_norm_backward(ctx, grad, grad.contiguous(), grad.shape[-1])
