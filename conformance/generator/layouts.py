"""The layouts that a tensor can have in memory, with NaN in every gap and margin."""

import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch

from conformance.dtypes import INTEGER_OF_SIZE, is_inexact

CONTIGUOUS = "contiguous"
EXACT = "alone in its storage"
FAR = "spread past offset 2**31"
MISALIGNED = "offset"
SELF_OVERLAPPING = ("expanded", "expanded over rows", "expanded over columns", "overlapping")
LAYOUTS = (
    CONTIGUOUS,
    "transposed",
    "permuted",
    "channels-last",
    "stepped",
    "padded",
    MISALIGNED,
    *SELF_OVERLAPPING,
    "a conjugate view",
    EXACT,
)
_MARGIN = 1024  # elements after the last one
_ROW_PADDING = 8
_ODD_OFFSET = 67  # it spoils every alignment
_placed: weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[int, int]] = (
    weakref.WeakKeyDictionary()
)


@dataclass(frozen=True)
class Layout:
    """Where a tensor's entries lie in its storage."""

    name: str
    strides: tuple[int, ...]
    offset: int = 0
    conjugate: bool = False

    def storage_size(self, shape: tuple[int, ...]) -> int:
        if self.name == EXACT:
            return math.prod(shape)
        # A kernel that takes the tensor for contiguous then reads NaN, and does not crash.
        return self.offset + max(_span(shape, self.strides), math.prod(shape)) + _MARGIN


@lru_cache(maxsize=1024)
def _span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """Return how many elements lie from the first entry to the last."""
    reach = sum((extent - 1) * step for extent, step in zip(shape, strides, strict=True))
    return 0 if 0 in shape else reach + 1


def _dense(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """Return strides without gaps, for axes listed from the slowest to the fastest."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


@lru_cache(maxsize=1024)
def find_layout(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Layout:
    """Return the named layout, or the contiguous one where this shape or dtype cannot have it."""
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
            return Layout(name, _dense([*shape[:-1], shape[-1] + _ROW_PADDING], axes))
        case _ if name == MISALIGNED:
            return Layout(name, plain, offset=_ODD_OFFSET)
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
    return _span(tensor.shape, tensor.stride())


def memory_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return a flat view from its first entry to its last, gaps included."""
    return tensor.as_strided([span_of(tensor)], [1])


def fit_values(values: torch.Tensor, layout: Layout) -> torch.Tensor:
    """Return the values, with the entries that will share an address made equal."""
    if layout.name not in SELF_OVERLAPPING or not values.numel():
        return values
    return values.flatten().as_strided(values.shape, layout.strides).contiguous()


def place(values: torch.Tensor, layout: Layout, gap: float = math.nan) -> torch.Tensor:
    """Return a copy of the values in this layout, with `gap` in the rest of its storage."""
    return _buffer_and_view(values, layout, gap)[1]


def _buffer_and_view(
    values: torch.Tensor, layout: Layout, gap: float
) -> tuple[torch.Tensor, torch.Tensor]:
    shape, itemsize = values.shape, values.itemsize
    if layout.name == FAR:  # filling gigabytes of gaps would commit them
        buffer = values.new_empty(layout.storage_size(shape))
    else:
        filler = gap if is_inexact(values.dtype) else 0
        buffer = values.new_full((layout.storage_size(shape),), filler)
    span = _span(shape, layout.strides)
    _placed[buffer.untyped_storage()] = layout.offset * itemsize, span * itemsize
    view = buffer.as_strided(shape, layout.strides, layout.offset)
    view = view.conj() if layout.conjugate else view
    if 0 in layout.strides:  # torch refuses to write to an expanded tensor
        distinct = tuple(slice(None) if stride else slice(1) for stride in layout.strides)
        view[distinct].copy_(values[distinct])
    else:
        view.copy_(values)
    return buffer, view.detach()


def own_bytes(storage: torch.UntypedStorage) -> tuple[int, int]:
    """Return the first byte and the size of a storage, without the margins of a placed tensor."""
    return _placed.get(storage, (0, storage.nbytes()))


class Placed:
    """A tensor in a buffer of its own, which can tell afterwards what was written to it."""

    def __init__(self, values: torch.Tensor, layout: Layout) -> None:
        self._shape, self._layout = values.shape, layout
        buffer, self.tensor = _buffer_and_view(values, layout, math.nan)
        self._length, self._bytes = buffer.numel(), buffer.nbytes
        # Bits are compared, since NaN equals nothing. A far-spread tensor is too large to watch.
        self._bits = buffer.view(INTEGER_OF_SIZE[min(buffer.itemsize, 8)])
        self._before = None if layout.name == FAR else self._bits.clone()

    @property
    def is_resized(self) -> bool:
        return self._bits.untyped_storage().nbytes() != self._bytes

    def changes(self) -> tuple[bool, bool]:
        """Return whether the values, and whether the gaps, have changed since the last call."""
        if self._before is None or self.is_resized or torch.equal(self._bits, self._before):
            return False, False
        changed = (self._bits != self._before).view(self._length, -1).any(-1)
        self._before = self._bits.clone()
        entries = changed.as_strided(self._shape, self._layout.strides, self._layout.offset)
        has_changed_values = bool(entries.any())
        entries.fill_(False)
        return has_changed_values, bool(changed.any())
