"""Operators that address whole slices along one axis by a list of indices."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function

from conformance import Contract, Draw, Floats, Indices, Operator
from reference_impls.along import extent_along, shape_and_dim, with_extent
from reference_impls.analytic import Array, selection
from reference_impls.common import Scalar, wide, wrap_dim
from reference_impls.indexing.derivations import Pick, adding, overwriting
from reference_impls.indexing.writing import accumulating, last_writers, require_scalar
from reference_impls.shapes import clone
from reference_impls.transformable import transformable

_operator = partial(Operator, family="indexing", order=2)


class IndexSelect(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, index: Tensor) -> Tensor:
        # Left to torch, this would be an assertion on a CUDA device, which ends the process.
        if _has_negative(index):
            raise IndexError(f"index_select takes no negative index, got {int(index.min())}")
        ctx.save_for_backward(index)
        ctx.dim, ctx.shape = dim, x.shape
        return x.index_select(dim, index)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        (index,) = ctx.saved_tensors
        terms = wide(g)
        return terms.new_zeros(ctx.shape).index_add_(ctx.dim, index, terms).to(g.dtype), None, None


@transformable
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return IndexSelect.apply(x, dim, index)


def _has_negative(index: Tensor, **_: Any) -> bool:
    return index.numel() > 0 and bool(index.min() < 0)


class IndexAdd(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
        _check_source(x, dim, index, source)
        with accumulating(x) as total:
            total.index_add_(dim, index, wide(source))
        ctx.save_for_backward(index)
        ctx.dim = dim
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        needs_x, _, _, needs_source = ctx.needs_input_grad
        dsource = index_select(g, ctx.dim, *ctx.saved_tensors) if needs_source else None
        return g if needs_x else None, None, None, dsource


def index_add_(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return IndexAdd.apply(x, dim, index, source)


@transformable
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return index_add_(clone(x), dim, index, source)


class IndexCopy(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
        _check_source(x, dim, index, source)
        winners, lost = last_writers(index.flatten(), extent_along(x.shape, dim))
        # Every write to a destination carries the winner's value, so their order cannot matter.
        x.index_copy_(dim, index, source.index_select(dim, winners) if len(lost) else source)
        ctx.save_for_backward(index, lost)
        ctx.dim = dim
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        index, lost = ctx.saved_tensors
        dx = dsource = None
        if ctx.needs_input_grad[0]:
            dx = g.index_fill(ctx.dim, index, 0)
        if ctx.needs_input_grad[3]:
            dsource = g.index_select(ctx.dim, index).index_fill_(ctx.dim, lost, 0)
        return dx, None, None, dsource


def index_copy_(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return IndexCopy.apply(x, dim, index, source)


@transformable
def index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return index_copy_(clone(x), dim, index, source)


def _check_source(x: Tensor, dim: int, index: Tensor, source: Tensor) -> None:
    expected = with_extent(x.shape, wrap_dim(dim, x.ndim), index.numel())
    if source.shape != expected or source.dtype != x.dtype:
        raise ValueError(
            f"with {index.numel()} indices, source must be {x.dtype} of shape {expected}, "
            f"got {source.dtype} of shape {tuple(source.shape)}"
        )


class IndexFill(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, index: Tensor, value: Scalar) -> Tensor:
        require_scalar(value)
        ctx.save_for_backward(index)
        ctx.dim = dim
        ctx.mark_dirty(x)
        return x.index_fill_(dim, index, value)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        (index,) = ctx.saved_tensors
        return g.index_fill(ctx.dim, index, 0), None, None, None


def index_fill_(x: Tensor, dim: int, index: Tensor, value: Scalar) -> Tensor:
    return IndexFill.apply(x, dim, index, value)


@transformable
def index_fill(x: Tensor, dim: int, index: Tensor, value: Scalar) -> Tensor:
    return index_fill_(clone(x), dim, index, value)


def _slices(dim: int, index: Array) -> Pick:
    return lambda x: np.take(x, np.ravel(index), axis=dim) if x.ndim else x


def _addressing(draw: Draw, *kinds: str) -> dict[str, Any]:
    """`x`, `dim` and an `index`, which may also be of any of these kinds."""
    shape, dim = shape_and_dim(draw)
    n = extent_along(shape, dim)
    count = (draw.extent("indices", 4) if shape else 1) if n else 0
    below_n = partial(Indices, high=max(n, 1))
    forms = {
        "any": below_n((count,)),
        "distinct": below_n((min(count, n),), unique=True),
        "rank 0": below_n(() if n else (0,)),
        "int32": below_n((count,), dtype=torch.int32),
        "negative": below_n((count,), low=-n),
    }
    index = draw.option("index", {kind: forms[kind] for kind in ("any", "distinct", *kinds)})
    return {"x": Floats(shape), "dim": dim, "index": index}


def _with_source(draw: Draw, *kinds: str) -> dict[str, Any]:
    call = _addressing(draw, *kinds)
    (count,) = call["index"].shape
    extent = draw.option("slices of source", {"one per index": count, "one too many": count + 1})
    return call | {"source": Floats(with_extent(call["x"].shape, call["dim"], extent))}


def _miscounted(dim: int, index: Tensor, source: Tensor, **_: Any) -> bool:
    return extent_along(source.shape, dim) != index.numel()


def _index_fill_domain(draw: Draw) -> dict[str, Any]:
    return _addressing(draw, "negative", "rank 0") | {"value": draw.option("value", [-1.5, 0, 2])}


OPERATORS = [
    _operator(
        "index_select",
        index_select,
        domain=lambda draw: _addressing(draw, "int32", "rank 0", "negative"),
        framework=lambda x, dim, index: torch.index_select(x, dim, index),
        analytic=lambda x, dim, index: selection(_slices(dim, index), x=x),
        contract=Contract(refuses=_has_negative),
        formula="dx = index_add(0, dim, index, g)",
    ),
    _operator(
        "index_add",
        index_add,
        domain=lambda draw: _with_source(draw, "int32"),
        framework=lambda x, dim, index, source: torch.index_add(x, dim, index, source),
        analytic=lambda x, dim, index, source: adding(x, _slices(dim, index), "source", source),
        contract=Contract(in_place=index_add_, refuses=_miscounted),
        formula="dx = g; dsource = index_select(g, dim, index)",
    ),
    _operator(
        "index_copy",
        index_copy,
        domain=_with_source,
        framework=lambda x, dim, index, source: torch.index_copy(x, dim, index, source),
        analytic=lambda x, dim, index, source: overwriting(
            x, _slices(dim, index), "source", source
        ),
        contract=Contract(in_place=index_copy_, refuses=_miscounted),
        formula="dx = g zeroed at index; dsource = win * index_select(g, dim, index)",
        framework_caveat=(
            "Where an index repeats, torch leaves the winner undefined and also credits the "
            "overwritten slices."
        ),
    ),
    _operator(
        "index_fill",
        index_fill,
        domain=_index_fill_domain,
        framework=lambda x, dim, index, value: torch.index_fill(x, dim, index, value),
        analytic=lambda x, dim, index, value: overwriting(x, _slices(dim, index), "value", value),
        contract=Contract(in_place=index_fill_),
        formula="dx = g zeroed at index",
    ),
]
