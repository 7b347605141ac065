"""Operators that read an entry many times, so that their gradients are sums."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function

from conformance import Contract, Draw, Floats, Operator
from reference_impls.along import extent_along, shape_and_dim
from reference_impls.analytic import Array, Derivation, selection
from reference_impls.common import unbroadcast, wide, wrap_dim
from reference_impls.transformable import transformable

_operator = partial(Operator, family="shapes", order=2)


class Expand(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sizes: tuple[int, ...]) -> Tensor:
        ctx.shape = x.shape
        return x.expand(sizes)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        return unbroadcast(g, ctx.shape), None


@transformable
def expand(x: Tensor, sizes: Sequence[int]) -> Tensor:
    return Expand.apply(x, tuple(sizes))


def _expand_analytic(x: Array, sizes: Sequence[int]) -> Derivation:
    shape = [x.shape[axis] if size == -1 else size for axis, size in enumerate(sizes, -len(sizes))]
    return selection(lambda x: np.broadcast_to(x, shape).copy(), x=x)


def _copies(draw: Draw, shape: Sequence[int]) -> int:
    """An option, since growing it along with the extents would square the size of the result."""
    copies = draw.option("copies", [2, 0, 1, 3, 129, 4097])
    draw.require(copies <= 3 or copies * prod(shape) <= 2**17)
    return copies


def _expand_domain(draw: Draw) -> dict[str, Any]:
    base = draw.shape("x", max_rank=3)
    copies = _copies(draw, base)
    forms = {
        "a unit first axis": ((1, *base), (copies, *base)),
        "a unit last axis": ((*base, 1), (*base, copies)),
        "a unit second axis": ((*base[:1], 1, *base[1:]), (*base[:1], copies, *base[1:])),
        "two unit axes": ((1, *base, 1), (copies, *base, 2)),
        "a new axis": (base, (copies, *base)),
        "a scalar": ((), base),
        "nothing": (base, base),
    }
    shape, full = draw.option("expanded", forms, kind="broadcast")
    added = len(full) - len(shape)
    kept = (-1 if old == new else new for old, new in zip(shape, full[added:], strict=True))
    with_minus_one = (*full[:added], *kept)
    spellings = {
        "in full": full,
        "-1 where kept": with_minus_one,
        "new leading axes": (2, 1, *full),
        "a new leading axis, and -1": (2, *with_minus_one),
    }
    return {"x": Floats(shape), "sizes": draw.option("sizes", spellings)}


class Repeat(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, repeats: tuple[int, ...]) -> Tensor:
        if len(repeats) < x.ndim:
            raise ValueError(f"shape {tuple(x.shape)} needs {x.ndim} repeats, got {repeats}")
        ctx.shape, ctx.repeats = x.shape, repeats
        return x.repeat(repeats)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        padded = (1,) * (len(ctx.repeats) - len(ctx.shape)) + tuple(ctx.shape)
        tiles = [extent for pair in zip(ctx.repeats, padded, strict=True) for extent in pair]
        one_tile = [extent for size in padded for extent in (1, size)]
        return unbroadcast(g.reshape(tiles), one_tile).reshape(ctx.shape), None


@transformable
def repeat(x: Tensor, repeats: Sequence[int]) -> Tensor:
    return Repeat.apply(x, tuple(repeats))


def _repeat_domain(draw: Draw) -> dict[str, Any]:
    shape = draw.shape("x")
    rank = len(shape)
    each = (_copies(draw, shape), 3, 1, 1)[:rank]
    forms = {
        "one per axis": each,
        "one more than axes": (2, *each),
        "two more than axes": (2, 1, *each),
        "a new axis only": (2, *(1,) * rank),
        "all 1": (1,) * rank,
        "0 last": (*each[:-1], 0),
        "0 on a new axis": (0, *each),
        "fewer than axes": each[1:],
    }
    return {"x": Floats(shape), "repeats": draw.option("repeats", forms)}


class Unfold(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, size: int, step: int) -> Tensor:
        ctx.shape, ctx.dim, ctx.window = x.shape, wrap_dim(dim, x.ndim), (size, step)
        return x.unfold(dim, size, step)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        shape, dim = ctx.shape or (1,), ctx.dim
        read = torch.arange(shape[dim], device=g.device).unfold(0, *ctx.window).flatten()
        terms = wide(g.movedim(-1, dim + 1).flatten(dim, dim + 1) if ctx.shape else g)
        dx = terms.new_zeros(shape).index_add_(dim, read, terms)
        return dx.to(g.dtype).reshape(ctx.shape), None, None, None


@transformable
def unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    return Unfold.apply(x, dim, size, step)


def _unfold_analytic(x: Array, dim: int, size: int, step: int) -> Derivation:
    def windows(x: Array) -> Array:
        if x.ndim == 0:
            return x.reshape(1)[:size]
        starts = np.arange(0, x.shape[dim] - size + 1, step)
        taken = np.take(x, starts[:, None] + np.arange(size), axis=dim)
        return np.moveaxis(taken, dim % x.ndim + 1, -1)

    return selection(windows, x=x)


def _unfold_domain(draw: Draw) -> dict[str, Any]:
    shape, dim = shape_and_dim(draw)
    n = extent_along(shape, dim)
    windows = {
        "overlapping": (3, 1),
        "overlapping, with a stride": (3, 2),
        "abutting, with an unused tail": (2, 2),
        "with gaps": (2, 3),
        "empty": (0, 2),
        "single entries": (1, 1),
        "the whole axis": (n, 1),
        "nearly the whole axis": (max(n - 2, 0), 1),
        "a step past the end": (2, n + 1),
    }
    size, step = draw.option("windows", windows)
    return {"x": Floats(shape), "dim": dim, "size": min(size, n), "step": step}


OPERATORS = [
    _operator(
        "expand",
        expand,
        domain=_expand_domain,
        framework=lambda x, sizes: x.expand(sizes),
        analytic=_expand_analytic,
        contract=Contract(view=True),
        formula="dx = unbroadcast(g, x)",
    ),
    _operator(
        "repeat",
        repeat,
        domain=_repeat_domain,
        framework=lambda x, repeats: x.repeat(repeats),
        analytic=lambda x, repeats: selection(lambda x: np.tile(x, repeats), x=x),
        contract=Contract(refuses=lambda x, repeats: len(repeats) < x.ndim),
        formula="dx = sum of the tiles of g",
    ),
    _operator(
        "unfold",
        unfold,
        domain=_unfold_domain,
        framework=lambda x, dim, size, step: x.unfold(dim, size, step),
        analytic=_unfold_analytic,
        contract=Contract(view=True),
        formula="dx[i*step + j] += g[i, j]",
    ),
]
