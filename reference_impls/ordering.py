"""Sorting and top-k. NaN counts as largest, and equal entries keep their order on every device."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function

from conformance import Contract, Draw, Floats, Operator
from conformance.dtypes import REAL
from reference_impls.along import extent_along, shape_and_dim
from reference_impls.analytic import Array, Derivation, selection
from reference_impls.common import wrap_dim
from reference_impls.transformable import transformable

Ordered = tuple[Tensor, Tensor] | Tensor


class Order(Function):
    """The first `k` entries in sorted order, with their indices."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, k: int, dim: int, descending: bool) -> tuple[Tensor, Tensor]:
        n = extent_along(x.shape, dim)
        if not 0 <= k <= n:
            raise ValueError(f"k must be between 0 and {n}, got {k}")
        if k == 0 and x.ndim == 0:
            raise ValueError("k must be 1 at rank 0, where the result cannot be empty")
        if k == n:
            values, indices = x.sort(dim=dim, descending=descending, stable=True)
        else:
            indices = _first_indices(x.movedim(dim, -1), k, descending).movedim(-1, dim)
            indices = indices.clone(memory_format=torch.contiguous_format)
            values = x.gather(dim, indices)
        ctx.mark_non_differentiable(indices)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(indices)
        ctx.dim, ctx.shape = dim, x.shape
        return values, indices

    @staticmethod
    def backward(ctx: Any, g: Tensor | None, _: None) -> Any:
        (indices,) = ctx.saved_tensors
        dx = None if g is None else g.new_zeros(ctx.shape).scatter_(ctx.dim, indices, g)
        return dx, None, None, None


def _first_indices(x: Tensor, k: int, descending: bool) -> Tensor:
    """The first `k` indices of a stable sort of the last axis, which is longer than `k`."""
    # One entry more shows a tie across the cut. Only rows with a tie need the full sort.
    values, indices = x.topk(k + 1, largest=descending)
    tied = (values[..., 1:] == values[..., :-1]).any(-1) | values.isnan().any(-1)
    if tied.any():
        indices[tied] = x[tied].argsort(dim=-1, descending=descending, stable=True)[..., : k + 1]
    return indices[..., :k]


@transformable
def sort(
    x: Tensor, dim: int | None = -1, descending: bool = False, *, return_indices: bool = True
) -> Ordered:
    n = extent_along(x.shape, wrap_dim(_axis(dim), x.ndim))
    return topk(x, n, dim, descending, return_indices=return_indices)


@transformable
def topk(
    x: Tensor,
    k: int,
    dim: int | None = -1,
    largest: bool = True,
    sorted: bool = True,
    *,
    return_indices: bool = True,
) -> Ordered:
    """The entries always come sorted, which is one of the orders that `sorted=False` allows."""
    if x.is_complex():
        raise TypeError(f"{x.dtype} has no order")
    return _returned(Order.apply(x, k, wrap_dim(_axis(dim), x.ndim), largest), return_indices)


def _axis(dim: int | None) -> int:
    return -1 if dim is None else dim


def _returned(pair: Any, return_indices: bool) -> Ordered:
    values, indices = pair
    return (values, indices) if return_indices else values


def _torch_sort(
    x: Tensor, dim: int | None = -1, descending: bool = False, return_indices: bool = True
) -> Ordered:
    pair = torch.sort(x, dim=_axis(dim), descending=descending, stable=True)
    return _returned(pair, return_indices)


def _torch_topk(
    x: Tensor, k: int, dim: int | None = -1, return_indices: bool = True, **options: Any
) -> Ordered:
    return _returned(torch.topk(x, k, _axis(dim), **options), return_indices)


def _sort_analytic(
    x: Array,
    dim: int | None = -1,
    descending: bool = False,
    return_indices: bool = True,
    k: int | None = None,
) -> Derivation:
    axis = -1 if dim is None else dim
    rows = np.moveaxis(np.atleast_1d(x), axis, -1)
    # NumPy puts NaN last whatever its sign, so descending order needs it as a key of its own.
    keys = (-rows, ~np.isnan(rows)) if descending else (rows,)
    indices = np.moveaxis(np.lexsort(keys)[..., :k], -1, axis)
    values, pullback = selection(
        lambda x: np.take_along_axis(x, indices, axis) if x.ndim else x, x=x
    )
    return (values, indices.reshape(values.shape)) if return_indices else values, pullback


def _topk_analytic(largest: bool = True, sorted: bool = True, **call: Any) -> Derivation:
    return _sort_analytic(descending=largest, **call)


def _ordering(draw: Draw) -> dict[str, Any]:
    shape, dim = shape_and_dim(draw)
    last_by_none = dim == -1 and draw.option("dim given as None", [False, True])
    return {
        "x": Floats(shape, extremes=("nan", "infinite")),
        "dim": None if last_by_none else dim,
        "return_indices": draw.option("return_indices", [True, False]),
    }


def _sort_domain(draw: Draw) -> dict[str, Any]:
    return _ordering(draw) | {"descending": draw.option("descending", [False, True])}


def _topk_domain(draw: Draw) -> dict[str, Any]:
    call = _ordering(draw)
    n = extent_along(call["x"].shape, _axis(call["dim"]))
    counts = {"a few": min(n, 3), "0": 0, "1": min(n, 1), "half": n // 2, "n": n}
    return call | {
        "k": draw.option("k", counts) if call["x"].shape else 1,
        "largest": draw.option("largest", [True, False]),
        "sorted": draw.option("sorted", [True, False]),
    }


_operator = partial(
    Operator,
    family="ordering",
    order=2,
    dtypes=REAL,
    contract=Contract(),
    formula="dx = scatter(0, dim, indices, g)",
)
OPERATORS = [
    _operator("sort", sort, domain=_sort_domain, framework=_torch_sort, analytic=_sort_analytic),
    _operator(
        "topk",
        topk,
        domain=_topk_domain,
        framework=_torch_topk,
        analytic=_topk_analytic,
        framework_caveat=(
            "Torch leaves undefined which of several equal entries it takes, and with "
            "sorted=False the order of all."
        ),
    ),
]
