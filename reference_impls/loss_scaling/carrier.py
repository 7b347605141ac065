"""The scale S that travels with a cotangent g, which then stands for g/S."""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.autograd import Function

from reference_impls.common import wide
from reference_impls.transformable import Implementation

_TAG = "loss_scale_and_version"


class MissingScale(RuntimeError):
    """A cotangent arrived without its scale."""


def uncompiled(fn: Implementation) -> Implementation:
    """A compiled backward would lose the scale. `compiler.disable` alone is slow to import."""

    @wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        eager = torch.compiler.disable(fn) if torch.compiler.is_compiling() else fn
        return eager(*args, **kwargs)

    return cast(Implementation, call)


def require_positive(name: str, value: float) -> float:
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value!r}")
    return float(value)


def with_scale(grad: Tensor, scale: float) -> Tensor:
    """An alias of `grad` that carries `scale`."""
    alias = grad.view_as(grad)
    setattr(alias, _TAG, (require_positive("a loss scale", scale), alias._version))
    return alias


def scale_or_none(grad: Tensor) -> float | None:
    scale, version = getattr(grad, _TAG, (None, None))
    # Autograd may add a second cotangent into the first, which leaves the tag but not its meaning.
    return scale if version == grad._version else None


def carried_scale(grad: Tensor) -> float:
    scale = scale_or_none(grad)
    if scale is None:
        raise MissingScale(
            "this cotangent carries no loss scale: start one with loss_scale, pass stock layers "
            "through keep_scale, and fork a tensor with scaled_branch"
        )
    return scale


def rescaled(tensor: Tensor, times: float = 1.0, over: float = 1.0) -> Tensor:
    """tensor*times/over in float32 or wider, even by factors that float32 cannot hold."""
    if times == over:
        return wide(tensor)
    ratio = times / over
    if 2.0**-126 <= ratio <= 2.0**127:
        return wide(tensor) * ratio
    return (tensor.double() / over * times).to(wide(tensor).dtype)


class Boundary(Function):
    """A cast, or an alias, whose backward is the given function of the cotangent."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, dtype: torch.dtype, on_backward: Callable[[Tensor], Tensor]
    ) -> Tensor:
        ctx.on_backward = on_backward
        return x.view_as(x) if dtype == x.dtype else x.to(dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.on_backward(grad), None, None


@uncompiled
def loss_scale(x: Tensor, scale: float, dtype: torch.dtype | None = None) -> Tensor:
    """The identity. Backward multiplies by `scale`, and the cotangent carries it from there on.

    With a wider `dtype` for the loss, the cotangent is scaled before it is rounded to x's dtype.
    """
    require_positive("scale", scale)
    narrow = x.dtype

    def start(grad: Tensor) -> Tensor:
        return with_scale(rescaled(grad, scale).to(narrow), scale * (scale_or_none(grad) or 1))

    return Boundary.apply(x, dtype or x.dtype, start)


@uncompiled
def unscale(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The entry of a scaled network, in `dtype`. Backward divides by the carried scale."""
    own = x.dtype

    def stop(grad: Tensor) -> Tensor:
        return rescaled(grad, over=carried_scale(grad)).to(own)

    return Boundary.apply(x, dtype or own, stop)


@uncompiled
def keep_scale(layer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`layer(x)` for a stock layer without parameters, with the scale handed across it."""
    if isinstance(layer, nn.Module) and any(each.requires_grad for each in layer.parameters()):
        raise ValueError(
            f"{type(layer).__name__} has trainable parameters, whose gradients would stay scaled"
        )
    scale = math.nan

    def take(grad: Tensor) -> Tensor:
        nonlocal scale
        scale = carried_scale(grad)
        return grad

    def give(grad: Tensor) -> Tensor:
        return with_scale(grad, scale)

    # The copy lets the layer work in place, which autograd forbids on the boundary's alias.
    y = layer(Boundary.apply(x, x.dtype, give).clone())
    return Boundary.apply(y, y.dtype, take)
