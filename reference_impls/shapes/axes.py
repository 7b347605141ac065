"""Views that reorder, drop or insert axes."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function

from conformance import Contract, Draw, Floats, Operator
from reference_impls.analytic import Array, Derivation, selection
from reference_impls.transformable import transformable

_operator = partial(Operator, family="shapes", order=2)


class Transpose(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim0: int, dim1: int) -> Tensor:
        ctx.dims = dim0, dim1
        return x.transpose(dim0, dim1)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        return g.transpose(*ctx.dims), None, None


@transformable
def transpose(x: Tensor, dim0: int, dim1: int) -> Tensor:
    return Transpose.apply(x, dim0, dim1)


def _transpose_analytic(x: Array, dim0: int, dim1: int) -> Derivation:
    return selection(lambda x: np.swapaxes(x, dim0, dim1) if x.ndim else x, x=x)


def _transpose_domain(draw: Draw) -> dict[str, Any]:
    shape = draw.shape("x", plain_rank=3)
    rank = max(len(shape), 1)
    dim0 = draw.option("dim0", [0, *range(-rank, rank)])
    return {"x": Floats(shape), "dim0": dim0, "dim1": draw.dim("dim1", rank)}


class Permute(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dims: tuple[int, ...]) -> Tensor:
        y = x.permute(dims)
        ctx.inverse = sorted(range(x.ndim), key=lambda axis: dims[axis] % x.ndim)
        return y

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        return g.permute(ctx.inverse), None


@transformable
def permute(x: Tensor, dims: Sequence[int]) -> Tensor:
    return Permute.apply(x, tuple(dims))


def _permute_domain(draw: Draw) -> dict[str, Any]:
    # Only from rank 3 on can a permutation differ from its inverse.
    shape = draw.shape("x", plain_rank=3)
    rank = len(shape)
    axes = tuple(range(rank))
    cycle = axes[1:] + axes[:1]
    orders = {
        "a cycle": cycle,
        "the opposite cycle": axes[-1:] + axes[:-1],
        "reversed": axes[::-1],
        "unchanged": axes,
        "a cycle, negative": tuple(axis - rank for axis in cycle),
        "a cycle, mixed signs": tuple(axis - rank * (axis % 2) for axis in cycle),
    }
    return {"x": Floats(shape), "dims": draw.option("dims", orders)}


class Squeeze(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int | None, in_place: bool) -> Tensor:
        ctx.shape = x.shape
        dims = () if dim is None else (dim,)
        if in_place:
            ctx.mark_dirty(x)
            return x.squeeze_(*dims)
        return x.squeeze(*dims)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        return g.reshape(ctx.shape), None, None


@transformable
def squeeze(x: Tensor, dim: int | None = None) -> Tensor:
    return Squeeze.apply(x, dim, False)


def squeeze_(x: Tensor, dim: int | None = None) -> Tensor:
    if x._base is not None:
        # Autograd derives a changed view's gradient from its base, and takes no backward that
        # alters its shape.
        return x.squeeze_() if dim is None else x.squeeze_(dim)
    return Squeeze.apply(x, dim, True)


def _squeeze_analytic(x: Array, dim: int | None = None) -> Derivation:
    if dim is None or x.ndim == 0:
        return selection(lambda x: np.squeeze(x), x=x)
    return selection(lambda x: np.squeeze(x, dim) if x.shape[dim] == 1 else x, x=x)


def _squeeze_domain(draw: Draw) -> dict[str, Any]:
    shape = draw.shape("x")
    padded = {
        "first and last": (1, *shape, 1),
        "second": (*shape[:1], 1, *shape[1:]),
        "none": shape,
        "one, alone": (1,),
        "none, at rank 0": (),
    }
    shape = draw.option("unit axes", padded)
    rank = max(len(shape), 1)
    return {"x": Floats(shape), "dim": draw.option("dim", [None, *range(-rank, rank)])}


class Unsqueeze(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int) -> Tensor:
        ctx.dim = dim
        return x.unsqueeze(dim)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        return g.squeeze(ctx.dim), None


@transformable
def unsqueeze(x: Tensor, dim: int) -> Tensor:
    return Unsqueeze.apply(x, dim)


def _unsqueeze_domain(draw: Draw) -> dict[str, Any]:
    shape = draw.shape("x")
    return {"x": Floats(shape), "dim": draw.dim("dim", len(shape) + 1)}


OPERATORS = [
    _operator(
        "transpose",
        transpose,
        domain=_transpose_domain,
        framework=lambda x, dim0, dim1: torch.transpose(x, dim0, dim1),
        analytic=_transpose_analytic,
        contract=Contract(view=True),
        formula="dx = transpose(g, dim0, dim1)",
    ),
    _operator(
        "permute",
        permute,
        domain=_permute_domain,
        framework=lambda x, dims: torch.permute(x, dims),
        analytic=lambda x, dims: selection(lambda x: np.transpose(x, dims), x=x),
        contract=Contract(view=True),
        formula="dx = permute(g, inverse of dims)",
    ),
    _operator(
        "squeeze",
        squeeze,
        domain=_squeeze_domain,
        framework=lambda x, dim=None: x.squeeze() if dim is None else x.squeeze(dim),
        analytic=_squeeze_analytic,
        contract=Contract(view=True, in_place=squeeze_),
        formula="dx = reshape(g, x.shape)",
    ),
    _operator(
        "unsqueeze",
        unsqueeze,
        domain=_unsqueeze_domain,
        framework=lambda x, dim: torch.unsqueeze(x, dim),
        analytic=lambda x, dim: selection(lambda x: np.expand_dims(x, dim), x=x),
        contract=Contract(view=True),
        formula="dx = squeeze(g, dim)",
    ),
]
