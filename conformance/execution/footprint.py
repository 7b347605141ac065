"""Measuring how much memory a call takes."""

import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from conformance.boundary import Raised
from conformance.execution.dispatch import Interceptor, is_plain, storage_of, tensors_in
from conformance.execution.function import Function, floating, snapshot
from conformance.trees import Tensors


class Footprint(Interceptor):
    """An interceptor that adds up the storages that primitives allocate, while they live."""

    stays_local = True

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0  # bytes that its primitives held at once
        self._live: dict[int, int] = {}  # the bytes of each storage
        self._held = 0

    def intercept(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        given = list(filter(is_plain, tensors_in([*args, *kwargs.values()])))
        result = self.run(primitive, *args, **kwargs)
        known = set(map(storage_of, given))
        for tensor in filter(is_plain, tensors_in(result)):
            key = storage_of(tensor)
            if key not in self._live and key not in known:
                self._live[key] = tensor.untyped_storage().nbytes()
                self._held += self._live[key]
                weakref.finalize(tensor.untyped_storage(), self._release, key)
        self.peak = max(self.peak, self._held)
        return result

    def _release(self, key: int) -> None:
        self._held -= self._live.pop(key)


def footprint_of(
    function: Function, inputs: Tensors, wrt: Sequence[str], with_backward: bool
) -> Footprint:
    """Return the footprint of one call, as far as the call gets."""
    footprint, inputs = Footprint(), function.copies(inputs)
    with suppress(Raised, torch.OutOfMemoryError), footprint.active():
        outputs, pullback = function.vjp(inputs, wrt)
        cotangents = snapshot(floating(outputs))
        if with_backward:
            pullback(cotangents)
    return footprint
