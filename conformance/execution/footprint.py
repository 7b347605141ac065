"""How much memory a call takes, and whether it runs code that torch cannot vouch for."""

import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from conformance.boundary import Raised
from conformance.execution.dispatch import (
    Interceptor,
    is_custom_operator,
    is_plain,
    storage_of,
    tensors_in,
)
from conformance.execution.function import Function, floating, snapshot
from conformance.trees import Tensors

_BLANKS = ("empty", "zeros", "new_empty", "new_zeros")  # and their kin, such as `empty_like`


class Footprint(Interceptor):
    stays_local = True

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0  # bytes that its primitives held at once
        self.is_opaque = False  # it calls a foreign operator, or writes through a raw pointer
        self._live: dict[int, int] = {}
        self._held = 0
        self._blank: set[int] = set()  # storages that hold zeros, and that no primitive has seen

    def intercept(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        self.is_opaque |= is_custom_operator(primitive)
        given = [each for each in tensors_in([*args, *kwargs.values()]) if is_plain(each)]
        if not primitive.is_view and not name.startswith(_BLANKS):
            self._inspect(given)
        result = self.run(primitive, *args, **kwargs)
        known = set(map(storage_of, given))
        for each in filter(is_plain, tensors_in(result)):
            if (key := storage_of(each)) not in self._live and key not in known:
                self._live[key] = each.untyped_storage().nbytes()
                self._held += self._live[key]
                weakref.finalize(each.untyped_storage(), self._release, key)
                if name.startswith(_BLANKS):
                    each.zero_()
                    self._blank.add(key)
        self.peak = max(self.peak, self._held)
        return result

    def _inspect(self, tensors: Sequence[torch.Tensor]) -> None:
        for each in tensors:
            if storage_of(each) in self._blank:
                self._blank.remove(storage_of(each))
                self.is_opaque |= bool(each.detach().ne(0).any())

    def _release(self, key: int) -> None:
        self._held -= self._live.pop(key)
        self._blank.discard(key)


def footprint_of(
    function: Function, inputs: Tensors, wrt: Sequence[str], with_backward: bool
) -> Footprint:
    """Of one call, as far as it gets. Copying the results has them inspected too."""
    footprint, inputs = Footprint(), function.copies(inputs)
    with suppress(Raised, torch.OutOfMemoryError), footprint.active():
        outputs, pullback = function.vjp(inputs, wrt)
        kept = snapshot(floating(outputs))
        gradients = pullback(kept) if with_backward else {}
        snapshot({name: each for name, each in gradients.items() if each is not None})
    return footprint
