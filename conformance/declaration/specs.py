"""Descriptions of tensor arguments. A domain returns these where the call takes tensors."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch

from conformance.dtypes import is_inexact
from conformance.errors import UsageError

# Value patterns that are drawn only where a domain asks for them.
EXTREMES = ("infinite", "nan", "subnormal", "near overflow", "vast range", "tiny", "huge")


@dataclass(frozen=True, eq=False)
class Spec:
    """The description of one tensor. A spec that appears twice passes the same tensor twice."""

    # Extents, or inside a `Domain` a pattern such as "... rows 3". None keeps the example's.
    shape: str | Sequence[int] | None = None
    _: KW_ONLY
    example: torch.Tensor | None = None  # what generated values should resemble
    pinned: bool = False  # use only the example's own rows, repeated or cut to size
    layouts: Sequence[str] | None = None  # None is every layout
    # Maps generated values into the domain, such as `lambda t: t.softmax(-1)`.
    transform: Callable[[torch.Tensor], torch.Tensor] | None = None
    optional: bool = False  # inside a `Domain`: None is passed too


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


@dataclass(frozen=True, eq=False, kw_only=True)
class Offsets(Spec):
    """A vector that rises from 0 to `total`, and so cuts packed rows into segments.

    Inside a `Domain`, `total` may name an extent.
    """

    total: int | str
    longest: str | Sequence[str] = ()  # the options that hold the length of the longest segment
    dtype: torch.dtype = torch.int32

    def __post_init__(self) -> None:
        axes = self.shape.split() if isinstance(self.shape, str) else self.shape
        if axes is not None and (len(axes) != 1 or "..." in axes):
            raise UsageError(f"Offsets has one axis, not the shape {self.shape!r}")

    @property
    def longest_names(self) -> Sequence[str]:
        return [self.longest] if isinstance(self.longest, str) else self.longest


@dataclass(frozen=True, eq=False, kw_only=True)
class Initial(Floats):
    """A buffer or a frozen parameter that still holds the zeros or ones that it began with."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Positive(Floats):
    """An input whose bounds are only what its example shows. Some cases go beyond them."""


def spec_kind(tensor: torch.Tensor) -> type[Spec]:
    """Return the kind of spec that describes tensors of this one's dtype."""
    if tensor.dtype == torch.bool:
        return Mask
    return Floats if is_inexact(tensor.dtype) else Indices


class Pattern:
    """The places of a sparse matrix's values. It is no container, so that nothing varies it."""

    def __init__(self, example: torch.Tensor) -> None:
        self.size, is_coo = list(example.shape), example.layout == torch.sparse_coo
        self.indices = (
            [example.indices()] if is_coo else [example.crow_indices(), example.col_indices()]
        )


@dataclass
class Sparse:
    """A sparse input that needs a gradient, which is checked as the vector of its stored values."""

    values: Any
    pattern: Pattern

    @classmethod
    def of(cls, example: torch.Tensor) -> "Sparse":
        plain = example.detach()
        plain = plain.coalesce() if plain.layout == torch.sparse_coo else plain
        return cls(plain.values().clone().requires_grad_(example.requires_grad), Pattern(plain))


def assembled(indices: Any, values: Any, size: Any) -> Any:
    """Return the sparse tensor of these parts, which is COO if it has one tensor of indices."""
    indices = [index.to(values.device) for index in indices]
    if len(indices) == 1:
        return torch.sparse_coo_tensor(
            indices[0], values, size, is_coalesced=True, check_invariants=True
        )
    return torch.sparse_csr_tensor(
        indices[0], indices[1], values.contiguous(), size, check_invariants=True
    )
