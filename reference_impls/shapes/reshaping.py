"""The same row-major elements in another shape."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np
from torch import Tensor
from torch.autograd import Function

from conformance import Contract, Draw, Floats, Operator
from reference_impls.analytic import Array, Derivation, selection
from reference_impls.transformable import transformable


class View(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, shape: tuple[int, ...], may_copy: bool) -> Tensor:
        ctx.shape = x.shape
        return (x.contiguous() if may_copy else x).view(shape)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        return g.reshape(ctx.shape), None, None


@transformable
def view(x: Tensor, shape: Sequence[int]) -> Tensor:
    return View.apply(x, tuple(shape), False)


@transformable
def resize(x: Tensor, shape: Sequence[int]) -> Tensor:
    """A view of a contiguous `x`, and otherwise a copy. It never changes the element count."""
    if _miscounts(x, shape):
        wanted = prod(extent for extent in shape if extent != -1)
        count = f"a multiple of {wanted}" if -1 in shape else wanted
        raise ValueError(
            f"cannot resize shape {tuple(x.shape)} ({x.numel()} elements) "
            f"to {tuple(shape)} ({count} elements)"
        )
    return View.apply(x, tuple(shape), True)


def _miscounts(x: Tensor, shape: Sequence[int]) -> bool:
    known = prod(extent for extent in shape if extent != -1)
    if -1 in shape:
        return known == 0 or x.numel() % known != 0
    return known != x.numel()


def _cannot_be_viewed(x: Tensor, shape: Sequence[int]) -> bool:
    # `reshape` copies exactly when the strides allow no view.
    return _miscounts(x, shape) or x.detach().reshape(shape).data_ptr() != x.data_ptr()


def _analytic(x: Array, shape: Sequence[int]) -> Derivation:
    return selection(lambda x: np.reshape(x, shape), x=x)


def _domain(draw: Draw) -> dict[str, Any]:
    shape = draw.shape("x")
    count = prod(shape)
    targets = {
        "extents reversed": shape[::-1],
        "flat": (count,),
        "flat, by -1": (-1,),
        "unchanged": shape,
        "with unit axes": (1, *shape, 1),
        "without unit axes": tuple(extent for extent in shape if extent != 1),
        "-1 first": (-1, *shape[:1]),
        "-1 in the middle": (1, -1, *shape[-1:]),
        "one element too many": (count + 1,),
    }
    return {"x": Floats(shape), "shape": draw.option("shape", targets)}


_operator = partial(
    Operator,
    family="shapes",
    order=2,
    domain=_domain,
    analytic=_analytic,
    formula="dx = reshape(g, x.shape)",
)
OPERATORS = [
    _operator(
        "view",
        view,
        framework=lambda x, shape: x.view(shape),
        contract=Contract(view=True, refuses=_cannot_be_viewed),
    ),
    _operator(
        "resize",
        resize,
        framework=lambda x, shape: x.reshape(shape),
        contract=Contract(view=lambda x, shape: x.is_contiguous(), refuses=_miscounts),
    ),
]
