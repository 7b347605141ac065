"""Joining tensors along an axis, and cutting one into pieces."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function

from conformance import Contract, Draw, Floats, Operator
from reference_impls.along import shape_and_dim, with_extent
from reference_impls.analytic import Array, Derivation, selection
from reference_impls.shapes.conversion import convert
from reference_impls.transformable import transformable

_operator = partial(Operator, family="shapes", order=2)


class Cat(Function):
    @staticmethod
    def forward(ctx: Any, dim: int, *tensors: Tensor) -> Tensor:
        ctx.dim, ctx.pieces = dim, [(piece.shape, piece.dtype) for piece in tensors]
        return torch.cat(tensors, dim)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        # Torch lets a piece of shape (0,) join tensors of any rank.
        extents = [0 if shape == (0,) else shape[ctx.dim] for shape, _ in ctx.pieces]
        slices = zip(g.split(extents, ctx.dim), ctx.pieces, ctx.needs_input_grad[1:], strict=True)
        return None, *(
            convert(part.reshape(shape), dtype) if needed else None
            for part, (shape, dtype), needed in slices
        )


@transformable
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return Cat.apply(dim, *tensors)


def _cat_analytic(tensors: Sequence[Array], dim: int = 0) -> Derivation:
    return selection(lambda tensors: np.concatenate(tensors, dim), tensors=tensors)


def _cat_domain(draw: Draw) -> dict[str, Any]:
    shape, dim = shape_and_dim(draw, plain_extent=4)
    first = Floats(shape)
    second, third, empty, also_empty = (
        Floats(with_extent(shape, dim, extent))
        for extent in (draw.extent("extent of the second piece", 2), 1, 0, 0)
    )
    lists = {
        "two": [first, second],
        "one": [first],
        "three": [first, second, third],
        "with empty pieces": [empty, first, also_empty, second],
        "one given twice": [first, second, first],
    }
    return {"tensors": draw.option("pieces", lists), "dim": dim}


class Chunk(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, chunks: int, dim: int) -> tuple[Tensor, ...]:
        ctx.dim = dim
        return tuple(x.chunk(chunks, dim))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        # Autograd supplies the zeros for unused outputs.
        return torch.cat(cotangents, ctx.dim), None, None


@transformable
def chunk(x: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    return Chunk.apply(x, chunks, dim)


def _chunk_analytic(x: Array, chunks: int, dim: int = 0) -> Derivation:
    n = x.shape[dim]
    size = -(-n // chunks)
    cuts = list(range(size, n, size)) if n else [0] * (chunks - 1)
    return selection(lambda x: tuple(np.split(x, cuts, dim)), x=x)


def _chunk_domain(draw: Draw) -> dict[str, Any]:
    shape, dim = shape_and_dim(draw)
    # Of 7 entries, 3 chunks leave a short last piece, and 5 or 9 give fewer pieces than asked for.
    return {"x": Floats(shape), "chunks": draw.option("chunks", [3, 1, 2, 5, 7, 9]), "dim": dim}


OPERATORS = [
    _operator(
        "cat",
        cat,
        domain=_cat_domain,
        framework=lambda tensors, dim=0: torch.cat(tensors, dim),
        analytic=_cat_analytic,
        contract=Contract(refuses=lambda tensors, **_: tensors[0].ndim == 0),
        formula="dtensors = consecutive slices of g",
    ),
    _operator(
        "chunk",
        chunk,
        domain=_chunk_domain,
        framework=lambda x, chunks, dim=0: tuple(torch.chunk(x, chunks, dim)),
        analytic=_chunk_analytic,
        contract=Contract(view=True, refuses=lambda x, **_: x.ndim == 0),
        formula="dx = cat(cotangents, dim), with zeros for unused outputs",
    ),
]
