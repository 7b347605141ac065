"""Finding whether a call runs code that may read or write past its tensors, given other shapes."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from traceback import walk_stack
from types import FrameType
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from conformance.execution.dispatch import (
    Interceptor,
    is_custom_operator,
    is_plain,
    is_written_in_python,
    run_under,
    storage_of,
)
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
            if _is_users(sys._getframe(1)):
                for mode in _get_current_dispatch_mode_stack():  # none on an unrelated thread
                    if isinstance(mode, RawAccess):
                        mode._note()
            return take(tensor)

        with mock.patch.object(torch.Tensor, "data_ptr", watched), super().active():
            yield

    def _note(self) -> None:
        self.is_seen = True
        if self._breaks_off:
            raise BrokenOff

    def intercept(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        is_custom = is_custom_operator(primitive)
        if _is_unchecked(name) or (is_custom and not is_written_in_python(primitive)):
            self._note()
        elif is_custom:
            return self.run(run_under, self, primitive, args, kwargs)
        if self._breaks_off:
            return self.run(primitive, *args, **kwargs)
        if not primitive.is_view and not name.startswith(_BLANKS):
            self._inspect(tensors_among((args, kwargs)))
        result = self.run(primitive, *args, **kwargs)
        if name.startswith(_BLANKS) and is_plain(result):
            self._blank[storage_of(result)] = result.zero_().untyped_storage()
        return result

    def _inspect(self, tensors: Sequence[torch.Tensor]) -> None:
        """Note any of these that was left blank, and now holds what no primitive wrote."""
        for tensor in filter(is_plain, tensors):
            if self._blank.pop(storage_of(tensor), None) is not None:
                self.is_seen |= bool(tensor.detach().ne(0).any())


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
    frames = (frame for frame, _ in walk_stack(sys._getframe()))
    callers = (frame for frame in frames if not _module_of(frame).startswith(_DISPATCHING))
    caller = next(callers, None)
    return caller is not None and _is_users(caller) and name in caller.f_code.co_names


def _is_users(frame: FrameType) -> bool:
    return _module_of(frame).partition(".")[0] not in ("torch", "conformance")


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
