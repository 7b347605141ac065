"""layer_norm and rms_norm, both over the last axis."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from conformance import Draw, Floats
from reference_impls import analytic
from reference_impls.analytic import Array, Derivation
from reference_impls.common import unbroadcast, wide
from reference_impls.transformable import transformable
from reference_impls.transformer.family import batch_shape, declare, optional


def _normalize(x: Tensor, eps: float, centered: bool) -> tuple[Tensor, Tensor]:
    """The normalised rows, and the reciprocal of what each was divided by."""
    x = wide(x)
    if centered:
        x = x - x.mean(-1, keepdim=True)
    reciprocal = ((x * x).mean(-1, keepdim=True) + eps).rsqrt()
    return x * reciprocal, reciprocal


class Norm(torch.autograd.Function):
    """Layer norm is RMS norm of centred rows."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centered: bool
    ) -> Tensor:
        if x.ndim == 0:
            raise ValueError("x needs at least one axis to normalise over")
        for name, vector in {"weight": weight, "bias": bias}.items():
            if vector is not None and vector.shape != x.shape[-1:]:
                raise ValueError(
                    f"{name} has shape {tuple(vector.shape)}, but rows of x are {x.shape[-1]} long"
                )
        ctx.eps, ctx.centered = eps, centered
        ctx.bias_dtype = None if bias is None else bias.dtype
        ctx.save_for_backward(x, weight)
        y, _ = _normalize(x, eps, centered)
        if weight is not None:
            y *= weight
        if bias is not None:
            y += bias
        return y.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        grad = wide(grad)
        d_x = d_weight = d_bias = None
        if needs_x or needs_weight:
            # Recomputed, because statistics kept from the forward would be constants to a
            # second derivative.
            normal, reciprocal = _normalize(x, ctx.eps, ctx.centered)
        if needs_x:
            h = grad if weight is None else grad * weight
            d_x = torch.addcmul(h, normal, (h * normal).mean(-1, keepdim=True), value=-1)
            if ctx.centered:
                d_x -= h.mean(-1, keepdim=True)
            d_x = d_x.mul_(reciprocal).to(x.dtype)
        if needs_weight:
            d_weight = unbroadcast(grad * normal, x.shape[-1:]).to(weight.dtype)
        if needs_bias:
            d_bias = unbroadcast(grad, x.shape[-1:]).to(ctx.bias_dtype)
        return d_x, d_weight, d_bias, None, None


@transformable
def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    return Norm.apply(x, weight, bias, eps, True)


@transformable
def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    return Norm.apply(x, weight, None, eps, False)


def _layer_norm_framework(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    if weight is None and bias is not None:  # Without a weight, torch's double backward raises.
        weight = torch.ones_like(bias)
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def _row_mean(x: Array) -> Array:
    return x.sum(-1, keepdims=True) / max(x.shape[-1], 1)


def _rms_norm_analytic(x: Array, weight: Array | None = None, eps: float = 1e-6) -> Derivation:
    gain = 1.0 if weight is None else weight
    rms = np.sqrt(_row_mean(x * x) + eps)

    def pullback(g: Array) -> dict[str, Array]:
        gradients = {"x": g * gain / rms - x * _row_mean(g * gain * x) / rms**3}
        if weight is not None:
            gradients["weight"] = analytic.unbroadcast(g * x / rms, weight.shape)
        return gradients

    return x / rms * gain, pullback


def _layer_norm_analytic(
    x: Array, weight: Array | None = None, bias: Array | None = None, eps: float = 1e-5
) -> Derivation:
    y, rms_pullback = _rms_norm_analytic(x - _row_mean(x), weight, eps)

    def pullback(g: Array) -> dict[str, Array]:
        gradients = dict(rms_pullback(g))
        gradients["x"] -= _row_mean(gradients["x"])
        if bias is not None:
            gradients["bias"] = analytic.unbroadcast(g, bias.shape)
        return gradients

    return (y if bias is None else y + bias), pullback


def _domain(draw: Draw, vectors: list[str], usual_eps: float) -> dict[str, Any]:
    shape = (*batch_shape(draw), draw.extent("width"))
    return {
        "x": Floats(shape),
        **{name: optional(draw, name, shape[-1:]) for name in vectors},
        # Only a large eps shows whether the backward puts it in the right place.
        "eps": draw.option("eps", [usual_eps, 1e-8, 0.25]),
    }


LAYER_NORM = declare(
    "layer_norm",
    layer_norm,
    domain=lambda draw: _domain(draw, ["weight", "bias"], 1e-5),
    framework=_layer_norm_framework,
    analytic=_layer_norm_analytic,
    formula="r = 1/√(var(x) + eps); n = r * (x - mean(x)); h = g * weight; "
    "dx = r * (h - mean(h) - n * mean(h * n)); dweight = Σ g * n; dbias = Σ g",
)

RMS_NORM = declare(
    "rms_norm",
    rms_norm,
    domain=lambda draw: _domain(draw, ["weight"], 1e-6),
    framework=lambda x, weight=None, eps=1e-6: F.rms_norm(x, x.shape[-1:], weight, eps),
    analytic=_rms_norm_analytic,
    formula="r = 1/√(mean(x²) + eps); n = r * x; h = g * weight; "
    "dx = r * (h - n * mean(h * n)); dweight = Σ g * n",
)
