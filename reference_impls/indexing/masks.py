"""Operators that address entries by a boolean mask, which broadcasts with `x`."""

from functools import partial
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function

from conformance import Contract, Draw, Floats, Mask, Operator
from reference_impls.along import Shape
from reference_impls.analytic import Array, Derivation, selection
from reference_impls.common import Scalar, unbroadcast
from reference_impls.indexing.writing import require_scalar
from reference_impls.shapes import clone, expand
from reference_impls.transformable import transformable

_operator = partial(Operator, family="indexing", order=2)


def _broadcast_copy(x: Tensor, mask: Tensor) -> Tensor:
    return clone(expand(x, np.broadcast_shapes(x.shape, mask.shape)))


def _check_fits(x: Tensor, mask: Tensor) -> None:
    if np.broadcast_shapes(x.shape, mask.shape) != x.shape:
        raise ValueError(f"in place, mask {tuple(mask.shape)} must broadcast to x {tuple(x.shape)}")


class MaskedFill(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor, value: Scalar) -> Tensor:
        require_scalar(value)
        _check_fits(x, mask)
        ctx.save_for_backward(mask)
        ctx.mark_dirty(x)
        return x.masked_fill_(mask, value)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        (mask,) = ctx.saved_tensors
        return g.masked_fill(mask, 0), None, None


def masked_fill_(x: Tensor, mask: Tensor, value: Scalar) -> Tensor:
    return MaskedFill.apply(x, mask, value)


@transformable
def masked_fill(x: Tensor, mask: Tensor, value: Scalar) -> Tensor:
    return masked_fill_(_broadcast_copy(x, mask), mask, value)


class MaskedSelect(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor) -> Tensor:
        ctx.save_for_backward(mask)
        ctx.shape = x.shape
        return x.masked_select(mask)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        (mask,) = ctx.saved_tensors
        joint = g.new_zeros(np.broadcast_shapes(ctx.shape, mask.shape))
        return unbroadcast(joint.masked_scatter_(mask, g), ctx.shape), None


@transformable
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    return MaskedSelect.apply(x, mask)


class MaskedScatter(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
        _check_fits(x, mask)
        # Left to torch, this would be an assertion on a CUDA device, after a partial write.
        if _source_is_short(x, mask, source):
            raise ValueError(
                f"the mask selects {_selected(x, mask)} entries, but source has {source.numel()}"
            )
        ctx.save_for_backward(mask)
        ctx.source_shape = source.shape
        ctx.mark_dirty(x)
        return x.masked_scatter_(mask, source)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        (mask,) = ctx.saved_tensors
        dx = dsource = None
        if ctx.needs_input_grad[0]:
            dx = g.masked_fill(mask, 0)
        if ctx.needs_input_grad[2]:
            used = g.masked_select(mask)
            unused = g.new_zeros(ctx.source_shape.numel() - len(used))
            dsource = torch.cat([used, unused]).view(ctx.source_shape)
        return dx, None, dsource


def masked_scatter_(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    return MaskedScatter.apply(x, mask, source)


@transformable
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    return masked_scatter_(_broadcast_copy(x, mask), mask, source)


def _selected(x: Tensor, mask: Tensor) -> int:
    return int(mask.expand(np.broadcast_shapes(x.shape, mask.shape)).count_nonzero())


def _source_is_short(x: Tensor, mask: Tensor, source: Tensor) -> bool:
    return source.numel() < _selected(x, mask)


def _masked_fill_analytic(x: Array, mask: Array, value: Scalar) -> Derivation:
    return selection(lambda x, value: np.where(mask, value, x), x=x, value=value)


def _masked_select_analytic(x: Array, mask: Array) -> Derivation:
    return selection(lambda x: np.extract(*np.broadcast_arrays(mask, x)), x=x)


def _masked_scatter_analytic(x: Array, mask: Array, source: Array) -> Derivation:
    def write(x: Array, source: Array) -> Array:
        y, chosen = map(np.array, np.broadcast_arrays(x, mask))
        y[chosen] = source.ravel()[: chosen.sum()]
        return y

    return selection(write, x=x, source=source)


def _masking(draw: Draw) -> dict[str, Any]:
    joint = draw.shape("joint")
    return {
        "x": Floats(draw.broadcastable("x", joint)),
        "mask": Mask(draw.broadcastable("mask", joint)),
    }


def _masked_scatter_domain(draw: Draw) -> dict[str, Any]:
    call = _masking(draw)
    joint: Shape = np.broadcast_shapes(call["x"].shape, call["mask"].shape)
    forms = {
        "like the result": joint,
        "flat": (prod(joint),),
        "longer, in another shape": (2, prod(joint) // 2 + 2),
        "one element": (),
        "empty": (0,),
    }
    return call | {"source": Floats(draw.option("shape of source", forms))}


OPERATORS = [
    _operator(
        "masked_fill",
        masked_fill,
        domain=lambda draw: _masking(draw) | {"value": draw.option("value", [-1.5, 0, 2])},
        framework=lambda x, mask, value: torch.masked_fill(x, mask, value),
        analytic=_masked_fill_analytic,
        contract=Contract(in_place=masked_fill_),
        formula="dx = unbroadcast(g zeroed under mask, x)",
    ),
    _operator(
        "masked_select",
        masked_select,
        domain=_masking,
        framework=lambda x, mask: torch.masked_select(x, mask),
        analytic=_masked_select_analytic,
        contract=Contract(),
        formula="dx = unbroadcast(masked_scatter(0, mask, g), x)",
    ),
    _operator(
        "masked_scatter",
        masked_scatter,
        domain=_masked_scatter_domain,
        framework=lambda x, mask, source: torch.masked_scatter(x, mask, source),
        analytic=_masked_scatter_analytic,
        contract=Contract(in_place=masked_scatter_, refuses=_source_is_short),
        formula="dx = unbroadcast(g zeroed under mask, x); dsource = g[mask], zero-padded",
    ),
]
