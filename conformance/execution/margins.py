"""Margins on both sides of what a kernel allocates, in which a stray store shows."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from conformance.execution.dispatch import (
    ALLOCATORS,
    beneath_other_modes,
    is_custom_operator,
    is_faking,
    is_plain,
    never_compiled,
    run_under,
    storage_of,
)
from conformance.subclasses import has_own_dispatch

# A kernel commonly goes on to write the results of these primitives through a pointer.
_FILLED = frozenset(
    """
    _to_copy clone full full_like new_full new_ones new_zeros ones ones_like zeros zeros_like
    """.split()
)
_ELEMENTS = 1024  # on each side, which also keeps the alignment
# In every floating dtype these bytes make a small number, so an atomic addition changes them too.
_PATTERN = 1


@dataclass(frozen=True, eq=False)
class Allocation:
    """One tensor's memory, between its two margins."""

    buffer: torch.Tensor  # of bytes
    margin: int  # bytes
    shape: tuple[int, ...]
    storage: torch.UntypedStorage  # the tensor's own

    def overwritten_side(self) -> str:
        """Return "before" or "after" if a margin has changed, and else nothing."""
        sides = {"after": self.buffer[-self.margin :], "before": self.buffer[: self.margin]}
        return next((side for side, margin in sides.items() if (margin != _PATTERN).any()), "")

    def holds(self, tensor: torch.Tensor | None) -> bool:
        """Return whether the tensor lies in this memory."""
        return tensor is not None and is_plain(tensor) and storage_of(tensor) == self.storage._cdata


class Margins(TorchDispatchMode):
    """A dispatch mode that puts margins around allocations, and tells `on_allocation`."""

    def __init__(self, on_allocation: Callable[[Allocation], None] | None = None) -> None:
        super().__init__()
        self._on_allocation = on_allocation

    def active(self) -> AbstractContextManager[None]:
        return beneath_other_modes(self)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # a compiled kernel must stay compiled

    @never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if is_faking():
            return func(*args, **kwargs)
        if any(map(has_own_dispatch, types)):
            return NotImplemented
        if is_custom_operator(func):
            return run_under(self, func, args, kwargs)
        if name == "resize_" and is_plain(args[0]) and not args[0].untyped_storage().resizable():
            if math.prod(args[1]) > args[0].numel():
                args[0].set_(args[0].clone())  # it gives up its margins, in order to grow
        result = func(*args, **kwargs)
        is_allocated = name in ALLOCATORS or name in _FILLED
        if is_allocated and not func._schema.is_mutable and _can_move(result):
            self._move(result)
        return result

    def _move(self, tensor: torch.Tensor) -> None:
        """Give the tensor a storage inside a larger one, so that its offset stays the same."""
        own, margin = tensor.untyped_storage(), _ELEMENTS * tensor.itemsize
        size = own.nbytes() + 2 * margin
        buffer = torch.full([size], _PATTERN, dtype=torch.uint8, device=tensor.device)
        storage = buffer.untyped_storage()[margin : size - margin]
        storage.copy_(own)
        tensor.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
        if self._on_allocation:
            self._on_allocation(Allocation(buffer, margin, tuple(tensor.shape), storage))


def _can_move(tensor: torch.Tensor) -> bool:
    # An empty tensor is there to be resized.
    return is_plain(tensor) and bool(tensor.numel()) and not tensor.is_quantized
