"""Shape, view and conversion operators."""

from reference_impls.shapes import axes, conversion, joining, reshaping, tiling
from reference_impls.shapes.axes import permute, squeeze, squeeze_, transpose, unsqueeze
from reference_impls.shapes.conversion import cast, clone, detach, to_device
from reference_impls.shapes.joining import cat, chunk
from reference_impls.shapes.reshaping import resize, view
from reference_impls.shapes.tiling import expand, repeat, unfold

OPERATORS = [
    operator
    for module in (axes, reshaping, tiling, joining, conversion)
    for operator in module.OPERATORS
]
__all__ = [
    "OPERATORS",
    "cast",
    "cat",
    "chunk",
    "clone",
    "detach",
    "expand",
    "permute",
    "repeat",
    "resize",
    "squeeze",
    "squeeze_",
    "to_device",
    "transpose",
    "unfold",
    "unsqueeze",
    "view",
]
