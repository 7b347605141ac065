"""Operators whose index names one entry at a time: gather and scatter."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function

from conformance import Contract, Draw, Floats, Indices, Operator
from reference_impls.along import extent_along, shape_and_dim, with_extent
from reference_impls.analytic import Array, Derivation, selection
from reference_impls.common import Scalar, wide, wrap_dim
from reference_impls.indexing.derivations import Pick, overwriting
from reference_impls.shapes import clone
from reference_impls.transformable import transformable

_operator = partial(Operator, family="indexing", order=2)


class Gather(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, index: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        ctx.dim, ctx.shape = dim, x.shape
        return x.gather(dim, index)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        (index,) = ctx.saved_tensors
        terms = wide(g)
        dx = terms.new_zeros(ctx.shape).scatter_add_(ctx.dim, index, terms)
        return dx.to(g.dtype), None, None


@transformable
def gather(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return Gather.apply(x, dim, index)


class Scatter(Function):
    """Joins `x` and `src` along `dim`, and reads each result from its origin in that pool.

    No two results share an origin, so nothing depends on the order in which a device works.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, index: Tensor, src: Tensor, in_place: bool) -> Any:
        ctx.src_shape, ctx.dim = src.shape, wrap_dim(dim, x.ndim)
        _check_scatter(x, ctx.dim, index, src)
        dim, n = ctx.dim, extent_along(x.shape, dim)
        index = torch.atleast_1d(index)
        reached = _corner(x, with_extent(index.shape, dim, n))
        pool = torch.cat([reached, _corner(src, index.shape)], dim)
        places = torch.arange(pool.shape[dim], device=x.device)
        places = places.view(with_extent((1,) * pool.ndim, dim, len(places))).expand(pool.shape)
        unwritten, writes = places.split([n, index.shape[dim]], dim)
        origins = unwritten.scatter_reduce(dim, index, writes, "amax")
        ctx.save_for_backward(origins)
        ctx.pool_shape = pool.shape
        if not in_place:
            return _overlay(x, pool.gather(dim, origins))
        reached.copy_(pool.gather(dim, origins))
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        (origins,) = ctx.saved_tensors
        dim, n = ctx.dim, origins.shape[ctx.dim]
        dpool = g.new_zeros(ctx.pool_shape).scatter_(dim, origins, _corner(g, origins.shape))
        dx = dsrc = None
        if ctx.needs_input_grad[0]:
            dx = _overlay(g, dpool.narrow(dim, 0, n))
        if ctx.needs_input_grad[3]:
            zeros = g.new_zeros(()).expand(ctx.src_shape)
            dsrc = _overlay(zeros, dpool.narrow(dim, n, dpool.shape[dim] - n))
        return dx, None, None, dsrc, None


class ScatterScalar(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, index: Tensor, value: Scalar) -> Tensor:
        ctx.save_for_backward(index)
        ctx.dim = dim
        ctx.mark_dirty(x)
        return x.scatter_(dim, index, value)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        (index,) = ctx.saved_tensors
        return g.scatter(ctx.dim, index, 0), None, None, None


def scatter_(x: Tensor, dim: int, index: Tensor, src: Tensor | Scalar) -> Tensor:
    if isinstance(src, Tensor):
        return Scatter.apply(x, dim, index, src, True)
    return ScatterScalar.apply(x, dim, index, src)


@transformable
def scatter(x: Tensor, dim: int, index: Tensor, src: Tensor | Scalar) -> Tensor:
    if isinstance(src, Tensor):
        return Scatter.apply(x, dim, index, src, False)
    return ScatterScalar.apply(clone(x), dim, index, src)


def _corner(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """The view of this shape that starts at the tensor's first entry."""
    return torch.atleast_1d(tensor)[tuple(map(slice, shape))]


def _overlay(background: Tensor, corner: Tensor) -> Tensor:
    """`background` with its corner replaced. Neither argument is changed."""
    if corner.shape == background.shape:
        return corner
    whole = background.clone()
    _corner(whole, corner.shape).copy_(corner)
    return whole


def _check_scatter(x: Tensor, dim: int, index: Tensor, src: Tensor) -> None:
    if src.dtype != x.dtype:
        raise TypeError(f"src must be {x.dtype} like x, got {src.dtype}")
    of_x, of_index, of_src = (tuple(each.shape) or (1,) for each in (x, index, src))
    if not len(of_x) == len(of_index) == len(of_src) or any(
        extent > of_src[axis] or (axis != dim and extent > of_x[axis])
        for axis, extent in enumerate(of_index)
    ):
        raise ValueError(
            f"index {of_index} must fit in src {of_src}, and in x {of_x} except on dim {dim}"
        )


def _entries(dim: int, index: Array) -> Pick:
    coordinates: list[Array] = list(np.indices(index.shape, sparse=True))
    if coordinates:
        coordinates[dim] = index
    return lambda x: x[tuple(coordinates)]


def _scatter_analytic(x: Array, dim: int, index: Array, src: Array | Scalar) -> Derivation:
    def used(src: Any) -> Array:
        return src[tuple(map(slice, index.shape))] if np.ndim(src) else src

    return overwriting(x, _entries(dim, index), "src", src, trim=used)


def _gather_domain(draw: Draw) -> dict[str, Any]:
    shape, dim = shape_and_dim(draw)
    n = extent_along(shape, dim)
    count = draw.extent("indices", 4) if n else 0
    shorter = tuple(extent - (extent > 1) for extent in shape)
    forms = {
        "like x off dim": with_extent(shape, dim, count),
        "shorter than x off dim": with_extent(shorter, dim, count),
        "longer than x on dim": with_extent(shape, dim, n + count),
    }
    index = Indices(draw.option("shape of index", forms), high=max(n, 1))
    return {"x": Floats(shape), "dim": dim, "index": index}


def _scatter_domain(draw: Draw) -> dict[str, Any]:
    call = _gather_domain(draw)
    shape = call["index"].shape
    sources = {
        "like index": Floats(shape),
        "larger than index": Floats(tuple(extent + 1 for extent in shape)),
        "a Python scalar": -1.5,
    }
    return call | {"src": draw.option("src", sources)}


OPERATORS = [
    _operator(
        "gather",
        gather,
        domain=_gather_domain,
        framework=lambda x, dim, index: torch.gather(x, dim, index),
        analytic=lambda x, dim, index: selection(_entries(dim, index), x=x),
        contract=Contract(),
        formula="dx = scatter_add(0, dim, index, g)",
    ),
    _operator(
        "scatter",
        scatter,
        domain=_scatter_domain,
        framework=lambda x, dim, index, src: torch.scatter(x, dim, index, src),
        analytic=_scatter_analytic,
        contract=Contract(in_place=scatter_),
        formula="dx = g zeroed where written; dsrc = win * gather(g, dim, index), zero-padded",
        framework_caveat=(
            "Where a destination is named twice, torch leaves the winner undefined and also "
            "credits the overwritten sources. Its backward raises if src is larger than index."
        ),
    ),
]
