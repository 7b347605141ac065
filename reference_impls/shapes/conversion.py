"""The same values in other memory, in another dtype, on another device or outside the graph."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function

from conformance import Contract, Draw, Floats, Operator
from conformance.dtypes import ALL, dtype_name, is_inexact
from reference_impls.analytic import Array, Derivation, selection
from reference_impls.transformable import transformable

_operator = partial(Operator, family="shapes", order=2)


class Clone(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        return g


@transformable
def clone(x: Tensor) -> Tensor:
    return Clone.apply(x)


class Detach(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        y = x.detach()
        ctx.mark_non_differentiable(y)
        return y

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        return None


@transformable
def detach(x: Tensor) -> Tensor:
    return Detach.apply(x)


def _identity_analytic(x: Array, **_: Any) -> Derivation:
    return selection(lambda x: x, x=x)


def _any_tensor(draw: Draw) -> dict[str, Any]:
    return {"x": Floats(draw.shape("x"))}


def convert(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`, without its warning about dropping an imaginary part."""
    keeps_imaginary = dtype.is_complex or dtype == torch.bool
    return (tensor if keeps_imaginary else tensor.real).to(dtype)


class Cast(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.dtype = x.dtype
        y = convert(x, dtype)
        # The real part of a complex tensor is a view, which a change of dtype must not return.
        return y.clone() if x.is_complex() and dtype == x.dtype.to_real() else y

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        return convert(g, ctx.dtype), None


@transformable
def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return Cast.apply(x, dtype)


def _cast_analytic(x: Array, dtype: torch.dtype) -> Derivation:
    if not is_inexact(dtype):
        whole = x != 0 if dtype == torch.bool else np.trunc(x.real).astype(np.int64)
        return whole, lambda: {"x": np.zeros_like(x)}
    y = x.astype(np.complex128) if dtype.is_complex else x.real
    return y, lambda g: {"x": g.astype(x.dtype) if np.iscomplexobj(x) else g.real}


def _cast_domain(draw: Draw) -> dict[str, Any]:
    widest = torch.complex128 if draw.dtype.is_complex else torch.float64
    targets = {dtype_name(dtype): dtype for dtype in (widest, *ALL, torch.int64, torch.bool)}
    return _any_tensor(draw) | {"dtype": draw.option("dtype", targets)}


class ToDevice(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, device: torch.device, non_blocking: bool) -> Tensor:
        ctx.device = x.device
        return x.to(device, non_blocking=non_blocking)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        # Always blocking: autograd would read a copy to the CPU before it had arrived.
        return g.to(ctx.device), None, None


@transformable
def to_device(x: Tensor, device: torch.device | str, non_blocking: bool = False) -> Tensor:
    return ToDevice.apply(x, torch.device(device), non_blocking)


def _to_device_domain(draw: Draw) -> dict[str, Any]:
    device = draw.option("device", {"the same": draw.device, "the CPU": "cpu"})
    non_blocking = draw.option("non_blocking", [False, True])
    # A non-blocking copy to the CPU holds nothing until its caller synchronises.
    draw.require(device == draw.device or not non_blocking)
    return _any_tensor(draw) | {"device": device, "non_blocking": non_blocking}


OPERATORS = [
    _operator(
        "clone",
        clone,
        domain=_any_tensor,
        framework=lambda x: torch.clone(x),
        analytic=_identity_analytic,
        contract=Contract(),
        formula="dx = g",
    ),
    _operator(
        "detach",
        detach,
        domain=_any_tensor,
        framework=lambda x: x.detach(),
        analytic=lambda x: (x, lambda g: {"x": np.zeros_like(x)}),
        contract=Contract(view=True, differentiable=False),
        formula="no gradient",
    ),
    _operator(
        "cast",
        cast,
        domain=_cast_domain,
        framework=lambda x, dtype: x.to(dtype),
        analytic=_cast_analytic,
        contract=Contract(
            view=lambda x, dtype: None if dtype == x.dtype else False,
            differentiable=lambda x, dtype: is_inexact(dtype),
        ),
        formula="dx = g in the dtype of x (its real part if x is real)",
    ),
    _operator(
        "to_device",
        to_device,
        domain=_to_device_domain,
        framework=lambda x, device, non_blocking=False: x.to(device, non_blocking=non_blocking),
        analytic=_identity_analytic,
        contract=Contract(view=None),
        formula="dx = g on the device of x",
    ),
]
