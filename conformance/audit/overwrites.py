"""Seeing whether what a kernel saves, or a gradient on its way, is overwritten before its use.

A raw kernel does not move a tensor's version counter, so autograd cannot see that.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from conformance.audit.recorded_calls import RecordingErrors
from conformance.audit.samples import LateComparisons, is_readable, sample
from conformance.execution.dispatch import never_compiled, storage_of
from conformance.execution.graph import node_name, running_node, saved_by

SHARING_NODE = "AddBackward0"  # the stock node that hands one tensor to two others


class SavedSamples:
    """Samples of what a node saves. It holds no tensor, so a checkpoint still frees them."""

    def __init__(self, node: Any, arguments_and_outputs: Any) -> None:
        # A separate `setup_context` has yet to choose among the arguments and outputs.
        candidates = [*(node.to_save or arguments_and_outputs), *vars(node).values()]
        tensors = filter(is_readable, filter(torch.is_tensor, candidates))
        self._samples = {_view_key(tensor): sample(tensor) for tensor in tensors}

    def compare(self, node: Any, late: LateComparisons, note: Callable[[str], None]) -> None:
        """Have `note` told the name of each saved tensor that has changed since the forward."""
        for name, tensor in saved_by(node).items():
            before = self._samples.get(_view_key(tensor)) if is_readable(tensor) else None
            if before is not None:
                late.if_different(before, sample(tensor), partial(note, name))


def _view_key(tensor: torch.Tensor) -> Hashable:
    return storage_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


@dataclass(eq=False)
class _PendingGradient:
    storage: int
    sample: torch.Tensor
    consumer: Any
    hook: Any = None


class PendingGradients:
    """The gradients that one node has returned, and that the next has not yet taken."""

    def __init__(self, errors: RecordingErrors, late: LateComparisons) -> None:
        self.errors, self.late = errors, late
        # Each tensor is held, so that autograd accumulates into a copy and not into it.
        self._gradients: dict[_PendingGradient, torch.Tensor] = {}

    @never_compiled
    def add(self, gradients: Iterable[torch.Tensor | None], _: Any = None) -> None:
        """Watch the gradients that the running node returns. This can serve as its hook."""
        with self.errors.caught():
            edges = running_node().next_functions
            for (consumer, _), tensor in zip(edges, gradients, strict=False):
                if consumer is not None and tensor is not None and is_readable(tensor):
                    self._hold(tensor, consumer)

    def _hold(self, tensor: torch.Tensor, consumer: Any) -> None:
        gradient = _PendingGradient(storage_of(tensor), sample(tensor), consumer)
        gradient.hook = type(consumer).register_prehook(consumer, partial(self._follow, gradient))
        self._gradients[gradient] = tensor

    @never_compiled
    def _follow(self, gradient: _PendingGradient, _: Any) -> None:
        """Release a gradient that its consumer is about to take, and watch any view it returns."""
        storage = gradient.storage

        def is_view(tensor: torch.Tensor | None) -> bool:
            return tensor is not None and is_readable(tensor) and storage_of(tensor) == storage

        @never_compiled
        def watch_views(results: Iterable[torch.Tensor | None], _: Any) -> None:
            hook.remove()
            self.add([tensor if is_view(tensor) else None for tensor in results])

        hook = type(gradient.consumer).register_hook(gradient.consumer, watch_views)
        self._release(gradient)

    def _release(self, gradient: _PendingGradient) -> None:
        gradient.hook.remove()
        self._gradients.pop(gradient, None)  # a leaf takes over a gradient that nobody else holds

    def resample(self, note: Callable[[str], None] | None = None) -> None:
        """Take new samples, and have `note` told the consumer of each that has changed."""
        node = running_node()  # its own are no longer pending, whichever hook is the first to run
        for gradient, tensor in list(self._gradients.items()):
            if gradient.consumer is not node and is_readable(tensor):
                before, gradient.sample = gradient.sample, sample(tensor)
                if note:
                    consumer = node_name(gradient.consumer).rpartition("::")[2]
                    self.late.if_different(before, gradient.sample, partial(note, consumer))

    def clear(self) -> None:
        for gradient in list(self._gradients):
            self._release(gradient)
