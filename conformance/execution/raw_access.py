"""Finding code that may read or write past its tensors, and the margins that show its stores."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from traceback import walk_stack
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import (
    _disable_current_modes,
    _get_current_dispatch_mode_stack,
    _pop_mode,
    _push_mode,
)

from conformance.execution.dispatch import (
    ALLOCATORS,
    Interceptor,
    is_custom_operator,
    is_plain,
    storage_of,
)
from conformance.execution.launches.launch_log import Launch
from conformance.execution.lines import is_user_calling, is_users
from conformance.trees import tensors_among

_BLANKS = ("empty", "zeros", "new_empty", "new_zeros")  # and their kin, such as `empty_like`
# Torch's own primitives that take some shape or index on trust, however they are reached.
_UNCHECKED = frozenset(
    """
    _ctc_loss _embedding_bag _pdist_forward _sparse_coo_tensor_with_dims_and_tensors _unsafe_index
    _unsafe_index_put _weight_norm_interface segment_reduce sparse_compressed_tensor
    """.split()
)
# These leave checks to a function such as `F.batch_norm`, and so are unchecked if called by name.
_INTERNAL = ("native_", "_native_", "_batch_norm", "_scaled_dot_product", "lu_unpack", "lstm")
_CALLED_AS = {"mkldnn_rnn_layer": "lstm"}
# The modules whose frames lie between the caller of a primitive and an interceptor.
_DISPATCHING = ("conformance.execution.", "torch._ops", "torch._library", "torch.utils._")
# A kernel commonly goes on to write the results of these primitives through a pointer.
_FILLED = frozenset(
    """
    _to_copy clone full full_like new_full new_ones new_zeros ones ones_like zeros zeros_like
    """.split()
)
_ELEMENTS = 1024  # on each side, which also keeps the alignment
# In every floating dtype these bytes make a small number, so an atomic addition changes them too.
_PATTERN = 1


class BrokenOff(BaseException):
    """The call was about to run raw code. This is no `Exception`, which a kernel may catch."""


class RawAccess(Interceptor):
    """An interceptor that notes raw pointers, compiled operators and unchecked primitives.

    With `breaks_off`, it raises `BrokenOff` before the first of them runs.
    """

    stays_local = sees_collectives = True
    is_counting = False

    def __init__(self, breaks_off: bool = False) -> None:
        super().__init__()
        self.is_seen, self._breaks_off = False, breaks_off
        # An extension takes its pointers out of sight. It shows by what it writes into storages
        # that hold zeros and that no primitive has been given. They are held, to keep their ids.
        self._blank: dict[int, torch.UntypedStorage] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        take = torch.Tensor.data_ptr

        def watched(tensor: torch.Tensor) -> int:
            if is_user_calling():
                for mode in _get_current_dispatch_mode_stack():  # none on an unrelated thread
                    if isinstance(mode, RawAccess):
                        mode._note()
            return take(tensor)

        with mock.patch.object(torch.Tensor, "data_ptr", watched), super().active():
            yield

    def before_launch(self, launch: Launch) -> None:
        for tensor in launch.tensors:  # the interpreter checks what it writes there
            self._blank.pop(storage_of(tensor), None)

    def _note(self) -> None:
        self.is_seen = True
        if self._breaks_off:
            raise BrokenOff

    def intercept(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        is_custom = is_custom_operator(primitive)
        is_compiled = is_custom and primitive._schema.name not in torch._library.custom_ops.OPDEFS
        if is_compiled or _is_unchecked(name):
            self._note()
        elif is_custom:
            return self.run_inside(primitive, args, kwargs)
        if self._breaks_off:
            return self.run(primitive, *args, **kwargs)
        if not primitive.is_view and not name.startswith(_BLANKS):
            for tensor in filter(is_plain, tensors_among((args, kwargs))):
                if (blank := self._blank.pop(storage_of(tensor), None)) is not None:
                    self.is_seen |= bool(_as_bytes(blank).any())
        result = self.run(primitive, *args, **kwargs)
        if name.startswith(_BLANKS) and is_plain(result):
            self._blank[storage_of(result)] = result.untyped_storage()
            _as_bytes(result.untyped_storage()).zero_()
        return result


def _as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    """Return a storage's bytes. Torch cannot fill or compare some dtypes, such as packed ones."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class CheckedAttention(Interceptor):
    """An interceptor that refuses keys and values of unequal lengths.

    Fused attention would read past the shorter.
    """

    stays_local, is_counting = True, False

    def intercept(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name.startswith("_scaled_dot_product") and not name.endswith("backward"):
            keys, values = args[1:3]
            self.run(
                torch._check, keys.shape[-2] == values.shape[-2], lambda: "keys and values differ"
            )
        return self.run(primitive, *args, **kwargs)


def _is_unchecked(name: str) -> bool:
    """Return whether the running primitive, as it was called, trusts its arguments."""
    if name in _UNCHECKED:
        return True
    name = _CALLED_AS.get(name, name)
    if not name.startswith(_INTERNAL):
        return False
    for frame, _ in walk_stack(sys._getframe()):
        if not str(frame.f_globals.get("__name__")).startswith(_DISPATCHING):
            return is_users(frame) and name in frame.f_code.co_names
    return False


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


class Margins(Interceptor):
    """An interceptor that puts margins around allocations, and tells `on_allocation`."""

    stays_local, is_counting = True, False

    def __init__(self, on_allocation: Callable[[Allocation], None] | None = None) -> None:
        super().__init__()
        self._on_allocation = on_allocation

    @contextmanager
    def active(self) -> Iterator[None]:
        """Lie beneath the active modes, so that they see the results and not how they are made."""
        with _disable_current_modes() as others, self, ExitStack() as stack:
            for other in reversed(others):
                _push_mode(other)
                stack.callback(_pop_mode, getattr(other, "_mode_key", None))
            yield

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # a compiled kernel must stay compiled

    def intercept(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if is_custom_operator(primitive):
            return self.run_inside(primitive, args, kwargs)
        if name == "resize_" and is_plain(args[0]) and not args[0].untyped_storage().resizable():
            if math.prod(args[1]) > args[0].numel():
                args[0].set_(args[0].clone())  # it gives up its margins, in order to grow
        result = self.run(primitive, *args, **kwargs)
        is_allocated = name in ALLOCATORS or name in _FILLED
        if is_allocated and not primitive._schema.is_mutable and is_plain(result):
            if result.numel() and not result.is_quantized:  # an empty one is there to be resized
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
