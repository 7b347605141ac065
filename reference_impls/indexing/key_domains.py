"""The domains of the subscript operators: every kind of key, and values that fit what it picks."""

from typing import Any, NamedTuple

import torch

from conformance import Draw, Floats, Indices, Mask
from reference_impls.along import Shape

ALL = slice(None)


class Subscript(NamedTuple):
    x: Shape
    key: Any
    picked: Shape  # the shape of x[key]; with a mask, a shape that broadcasts to it


def _subscript(draw: Draw) -> Subscript:
    n, m = draw.extent("n", 5), draw.extent("m", 3)
    count = draw.extent("indices", 4) if n else 0
    pairs = count if m else 0

    def below(extent: int, *shape: int, low: int = 0, **options: Any) -> Indices:
        return Indices(shape, low=low, high=max(extent, 1), **options)

    matrix, cube = (n, m), (n, 2, m)
    forms = {
        "an index tensor": (matrix, below(n, count), (count, m)),
        "an index tensor, on a vector": ((n,), below(n, count), (count,)),
        "negative entries": (matrix, below(n, count, low=-n), (count, m)),
        "int32 entries": (matrix, below(n, count, dtype=torch.int32), (count, m)),
        "an index matrix": (matrix, below(n, 2, count), (2, count, m)),
        "a slice, then a tensor": ((m, n), (ALL, below(n, count)), (m, count)),
        "two tensors": (matrix, (below(n, pairs), below(m, pairs)), (pairs,)),
        "broadcast tensors": (cube, (below(n, count, 1), below(2, 3)), (count, 3, m)),
        "separated tensors": (
            (3, *cube),
            (ALL, below(n, pairs), ALL, below(m, pairs)),
            (pairs, 3, 2),
        ),
        "None, Ellipsis and a tensor": ((m, n), (None, ..., below(n, count)), (1, m, count)),
        "an int and a tensor": ((2, n, m), (-1, below(n, count)), (count, m)),
        "a list with duplicates": ((n + 2, m), [1, -1, 1], (3, m)),
        "a mask of rows": (matrix, Mask((n,)), (1, m)),
        "a full mask": (matrix, Mask(matrix), (1,)),
        "a list of bools": ((3, m), [True, False, True], (2, m)),
        "a slice, then a mask": (matrix, (ALL, Mask((m,))), (n, 1)),
        "an int": ((n + 1, m), 0, (m,)),
        "an int for every axis": ((n + 1, m + 1), (-1, 0), ()),
        "everything": (matrix, ALL, matrix),
        "stepped slices": (matrix, (slice(1, None, 2), slice(-2, None)), (n // 2, min(m, 2))),
        "an empty slice": (matrix, slice(0, 0), (0, m)),
        "Ellipsis, an int and None": ((m, n + 1), (..., -1, None), (m, 1)),
        "Ellipsis, at rank 0": ((), ..., ()),
        "None, at rank 0": ((), None, (1,)),
        "a mask, at rank 0": ((), Mask(()), (1,)),
    }
    return Subscript(*draw.option("key", forms))


def _writing(draw: Draw, surplus_axes: bool) -> dict[str, Any]:
    shape, key, picked = _subscript(draw)
    values: dict[str, Any] = {
        "a tensor": Floats(draw.broadcastable("value", picked)),
        "a Python scalar": -1.5,
    }
    if surplus_axes:
        values["a tensor with surplus unit axes"] = Floats((1, 1, *values["a tensor"].shape))
    return {"x": Floats(shape), "key": key, "value": draw.option("value", values)}


def reading(draw: Draw) -> dict[str, Any]:
    shape, key, _ = _subscript(draw)
    return {"x": Floats(shape), "key": key}


def assigning(draw: Draw) -> dict[str, Any]:
    return _writing(draw, surplus_axes=True)


def adding(draw: Draw) -> dict[str, Any]:
    return _writing(draw, surplus_axes=False)
