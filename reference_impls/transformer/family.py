"""What the transformer operators have in common."""

from collections.abc import Sequence
from functools import partial

from conformance import Contract, Draw, Floats, Operator
from conformance.dtypes import REAL

declare = partial(Operator, family="transformer", dtypes=REAL, order=2, contract=Contract())


def batch_shape(draw: Draw) -> tuple[int, ...]:
    """The axes that `...` stands for in a `Domain`."""
    return draw.shape("batch", max_rank=3, plain_rank=1)


def optional(draw: Draw, name: str, shape: Sequence[int]) -> Floats | None:
    """A tensor that is present in the plain call."""
    return draw.option(name, {"given": Floats(shape), "None": None})
