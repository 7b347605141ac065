"""Laying values out in memory, with NaN in every gap and margin."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from conformance.dtypes import is_inexact

CONTIGUOUS = "contiguous"
EXACT = "alone in its storage"
FAR = "spread past offset 2**31"
SELF_OVERLAPPING = ("expanded", "expanded over rows", "expanded over columns", "overlapping")
LAYOUTS = (
    CONTIGUOUS,
    "transposed",
    "permuted",
    "channels-last",
    "stepped",
    "padded",
    "offset",
    *SELF_OVERLAPPING,
    "a conjugate view",
    EXACT,
)
_MARGIN = 1024


@dataclass(frozen=True)
class Layout:
    name: str
    strides: tuple[int, ...]
    offset: int = 0
    conjugate: bool = False

    def span(self, shape: Sequence[int]) -> int:
        """How many elements lie from the first to the last."""
        reach = sum((extent - 1) * step for extent, step in zip(shape, self.strides, strict=True))
        return 0 if 0 in shape else reach + 1

    def storage_size(self, shape: Sequence[int]) -> int:
        if self.name == EXACT:
            return math.prod(shape)
        # Room for a kernel that takes the tensor for dense, so that it reads NaN and lives.
        return self.offset + max(self.span(shape), math.prod(shape)) + _MARGIN


def _dense(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """Strides without gaps, for axes listed from the slowest to the fastest."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def find_layout(name: str, shape: Sequence[int], dtype: torch.dtype) -> Layout:
    """The named layout, or the contiguous one where this shape or dtype cannot have it."""
    rank = len(shape)
    axes = list(range(rank))
    plain = _dense(shape, axes)
    match name:
        case "transposed" if rank >= 2:
            return Layout(name, _dense(shape, [*axes[:-2], rank - 1, rank - 2]))
        case "permuted" if rank >= 3:
            return Layout(name, _dense(shape, [1, 0, *axes[2:]]))
        case "channels-last" if rank >= 4:
            return Layout(name, _dense(shape, [0, *axes[2:], 1]))
        case "stepped" if rank >= 1:
            return Layout(name, tuple(2 * stride for stride in plain))
        case "padded" if rank >= 2:
            return Layout(name, _dense([*shape[:-1], shape[-1] + 8], axes))
        case "offset":
            return Layout(name, plain, offset=67)
        case "expanded" if rank >= 1:
            return Layout(name, (0,) * rank)
        case "expanded over rows" if rank >= 2:
            return Layout(name, (0, *plain[1:]))
        case "expanded over columns" if rank >= 2:
            return Layout(name, (*_dense(shape[:-1], axes[:-1]), 0))
        case "overlapping" if rank >= 2:
            windows = [*shape[:-2], max(shape[-2] + shape[-1] - 1, 1)]
            return Layout(name, (*_dense(windows, axes[:-1]), 1))
        case "a conjugate view" if dtype.is_complex:
            return Layout(name, plain, conjugate=True)
        case _ if name == FAR and rank >= 1 and shape[0] >= 3:
            # Each stride fits 32 bits, and only the product with an index does not.
            return Layout(name, (max(plain[0], 2**31 // (shape[0] - 1) + 64), *plain[1:]))
    return Layout(EXACT if name == EXACT else CONTIGUOUS, plain)


def layout_of(example: torch.Tensor) -> Layout:
    plain = find_layout(CONTIGUOUS, example.shape, example.dtype)
    if example.is_contiguous() and not example.is_conj():
        return plain
    return Layout("laid out as the example", example.stride(), conjugate=example.is_conj())


def span_of(tensor: torch.Tensor) -> int:
    return Layout("", tensor.stride()).span(tensor.shape)


def memory_of(tensor: torch.Tensor) -> torch.Tensor:
    """All from its first entry to its last, gaps included."""
    return tensor.as_strided([span_of(tensor)], [1])


def fit_values(values: torch.Tensor, layout: Layout) -> torch.Tensor:
    """Make equal the entries that will share an address."""
    if layout.name not in SELF_OVERLAPPING or not values.numel():
        return values
    return values.flatten().as_strided(values.shape, layout.strides).contiguous()


class Placed:
    """A tensor in a buffer of its own, which remembers what was in it."""

    def __init__(self, values: torch.Tensor, layout: Layout, gap: float = math.nan) -> None:
        self._shape, self._layout = values.shape, layout
        size = layout.storage_size(values.shape)
        self._buffer = values.new_empty(size)
        # Filling gigabytes of gaps would commit them, so a far-spread tensor goes unwatched.
        watched = layout.name != FAR
        if watched:
            self._buffer.fill_(gap if is_inexact(values.dtype) else 0)
        distinct = tuple(slice(None) if stride else slice(1) for stride in layout.strides)
        stored = values.conj() if layout.conjugate else values
        self._view(self._buffer)[distinct] = stored[distinct]
        self._before = self._buffer.clone() if watched else None
        view = self._view(self._buffer)
        self.tensor = (view.conj() if layout.conjugate else view).detach()
        self._bytes = self._buffer.untyped_storage().nbytes()

    def _view(self, buffer: torch.Tensor) -> torch.Tensor:
        return buffer.as_strided(self._shape, self._layout.strides, self._layout.offset)

    @property
    def is_resized(self) -> bool:
        return self._buffer.untyped_storage().nbytes() != self._bytes

    def changes(self) -> tuple[bool, bool]:
        """Whether the values, and whether the gaps or margins, changed since the last call."""
        if self._before is None or self.is_resized or not self._bytes:
            return False, False
        now, before = self._buffer.view(torch.uint8), self._before.view(torch.uint8)
        if torch.equal(now, before):
            return False, False
        changed = (now != before).view(self._buffer.numel(), -1).any(-1)
        self._before = self._buffer.clone()
        inside = bool(self._view(changed).any())
        self._view(changed).fill_(False)
        return inside, bool(changed.any())
