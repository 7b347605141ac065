"""Descriptions of tensor arguments. A domain returns these where the call takes tensors."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass

import torch

from conformance.dtypes import is_inexact
from conformance.errors import UsageError

# Value patterns that are drawn only where a domain asks for them.
EXTREMES = ("infinite", "nan", "subnormal", "near overflow", "vast range", "tiny", "huge")


@dataclass(frozen=True, eq=False)
class Spec:
    """One object is one tensor: a spec that appears twice passes the same tensor twice."""

    # Extents, or inside a `Domain` a pattern such as "... rows 3". None keeps the example's.
    shape: str | Sequence[int] | None = None
    _: KW_ONLY
    example: torch.Tensor | None = None  # what generated values should resemble
    pinned: bool = False  # use only the example's own rows, repeated or cut to size
    layouts: Sequence[str] | None = None  # None is every layout
    # Maps generated values into the domain, such as `lambda t: t.softmax(-1)`.
    transform: Callable[[torch.Tensor], torch.Tensor] | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Floats(Spec):
    """A tensor in the tested dtype. Values lie strictly between the bounds."""

    low: float | None = None
    high: float | None = None
    zeros: bool | None = None  # whether exact zeros are drawn; by default, if the bounds hold 0
    constant: bool = False  # takes no gradient
    real: bool = False  # stays real when the tested dtype is complex
    symmetric: bool = False  # Hermitian in its last two axes, and differentiated as such
    dtype: torch.dtype | None = None  # instead of the tested dtype
    extremes: Sequence[str] = ()  # any of EXTREMES

    def __post_init__(self) -> None:
        if self.low is not None and self.high is not None and not self.low < self.high:
            raise UsageError(f"Floats needs low < high, got {self.low} and {self.high}")
        if unknown := set(self.extremes) - set(EXTREMES):
            raise UsageError(f"unknown extremes {sorted(unknown)}; choose from {EXTREMES}")


@dataclass(frozen=True, eq=False, kw_only=True)
class Indices(Spec):
    """Integers with low <= value < high. Inside a `Domain`, `high` may name an extent."""

    high: int | str
    low: int = 0
    unique: bool = False  # no value twice along the last axis
    ignore: int | None = None  # a marker for missing entries, such as -100
    dtype: torch.dtype = torch.int64


@dataclass(frozen=True, eq=False, kw_only=True)
class Mask(Spec):
    """A boolean tensor."""


def spec_kind(tensor: torch.Tensor) -> type[Spec]:
    if tensor.dtype == torch.bool:
        return Mask
    return Floats if is_inexact(tensor.dtype) else Indices
