"""softmax, gelu and swiglu."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from conformance import Domain, Draw, Floats
from reference_impls.analytic import Array, Derivation
from reference_impls.common import wide
from reference_impls.transformable import transformable
from reference_impls.transformer.family import declare

_TANH_SCALE = math.sqrt(2 / math.pi)
_TANH_CUBIC = 0.044715


def softmax_vjp(probabilities: Tensor, grad: Tensor, dim: int) -> Tensor:
    weighted = probabilities * grad
    return torch.addcmul(weighted, probabilities, weighted.sum(dim, keepdim=True), value=-1)


class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int) -> Tensor:
        y = torch.softmax(x, dim)
        ctx.dim = dim
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (y,) = ctx.saved_tensors
        return softmax_vjp(wide(y), wide(grad), ctx.dim).to(y.dtype), None


@transformable
def softmax(x: Tensor, dim: int = -1) -> Tensor:
    return Softmax.apply(x, dim)


def _softmax_analytic(x: Array, dim: int = -1) -> Derivation:
    axis = dim if x.ndim else None
    powers = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    y = powers / powers.sum(axis, keepdims=True)
    return y, lambda g: {"x": y * (g - (g * y).sum(axis, keepdims=True))}


def _softmax_domain(draw: Draw) -> dict[str, Any]:
    shape = draw.shape("x")
    return {"x": Floats(shape), "dim": draw.option("dim", [-1, *range(-len(shape), len(shape))])}


SOFTMAX = declare(
    "softmax",
    softmax,
    domain=_softmax_domain,
    framework=lambda x, dim=-1: torch.softmax(x, dim),
    analytic=_softmax_analytic,
    formula="dx = y * (g - sum(g * y, dim))",
)


class Gelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, approximate: str) -> Tensor:
        ctx.approximate = approximate
        ctx.save_for_backward(x)
        return F.gelu(x, approximate=approximate)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        x = wide(ctx.saved_tensors[0])
        if ctx.approximate == "tanh":
            # (1 + tanh z) / 2 is sigmoid(2z), which does not cancel in the left tail.
            square = x * x
            gate = square.mul(2 * _TANH_SCALE * _TANH_CUBIC).add_(2 * _TANH_SCALE).mul(x).sigmoid_()
            rate = square.mul(6 * _TANH_SCALE * _TANH_CUBIC).add_(2 * _TANH_SCALE)
            slope = torch.addcmul(gate, torch.addcmul(gate, gate, gate, value=-1) * x, rate)
        else:
            z = x * -math.sqrt(0.5)
            bell = (z * z).neg_().exp_()
            slope = z.erfc().mul_(0.5).addcmul_(x, bell, value=1 / math.sqrt(2 * math.pi))
        return slope.mul_(grad).to(grad.dtype), None


@transformable
def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate must be 'none' or 'tanh', got {approximate!r}")
    return Gelu.apply(x, approximate)


def _gelu_analytic(x: Array, approximate: str = "none") -> Derivation:
    if approximate == "tanh":
        tanh = np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x * x * x))
        cdf = (1 + tanh) / 2
        density = (1 - tanh**2) * np.sqrt(2 / np.pi) * (1 + 3 * 0.044715 * x**2) / 2
    else:
        cdf = np.vectorize(math.erfc, otypes=[float])(-x / np.sqrt(2)) / 2
        density = np.exp(-(x**2) / 2) / np.sqrt(2 * np.pi)
    return x * cdf, lambda g: {"x": g * (cdf + x * density)}


GELU = declare(
    "gelu",
    gelu,
    domain=lambda draw: {
        "x": Floats(draw.shape("x")),
        "approximate": draw.option("approximate", ["none", "tanh"]),
    },
    framework=lambda x, approximate="none": F.gelu(x, approximate=approximate),
    analytic=_gelu_analytic,
    formula="dx = g * (Φ(x) + x * Φ'(x)), where Φ is the normal CDF or its tanh approximation",
)


class Swiglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(wide(gate)).mul_(up).to(gate.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        gate, up = ctx.saved_tensors
        sigmoid = wide(gate).sigmoid()
        silu = sigmoid * gate
        d_gate = d_up = None
        if ctx.needs_input_grad[0]:
            slope = torch.addcmul(silu, silu, sigmoid, value=-1).add_(sigmoid)
            d_gate = slope.mul_(up).mul_(grad).to(gate.dtype)
        if ctx.needs_input_grad[1]:
            d_up = (silu * grad).to(up.dtype)
        return d_gate, d_up


@transformable
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up."""
    if gate.shape != up.shape:
        raise ValueError(f"gate has shape {tuple(gate.shape)}, but up has {tuple(up.shape)}")
    return Swiglu.apply(gate, up)


def _swiglu_analytic(gate: Array, up: Array) -> Derivation:
    s = np.exp(-np.logaddexp(0, -gate))
    return gate * s * up, lambda g: {"gate": g * up * s * (1 + gate * (1 - s)), "up": g * gate * s}


SWIGLU = declare(
    "swiglu",
    swiglu,
    domain=Domain(gate="... width", up="... width"),
    framework=lambda gate, up: F.silu(gate) * up,
    analytic=_swiglu_analytic,
    formula="s = sigmoid(gate); dgate = g * up * s * (1 + gate * (1 - s)); dup = g * gate * s",
)
