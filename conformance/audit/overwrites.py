"""Seeing, on every call, what is overwritten between the time it is stored and the time it is used.

A raw kernel does not move a tensor's version counter, so autograd cannot.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from conformance.audit.copies import differ, is_readable, sample
from conformance.audit.shield import Shield
from conformance.execution.dispatch import never_compiled, storage_of
from conformance.execution.graph import node_name, running_node, saved_by

SHARING_NODE = "AddBackward0"  # the stock node that hands one tensor to two others


class Saved:
    """Samples of what a node saves. It holds no tensor, so a checkpoint still frees them."""

    def __init__(self, node: Any, arguments_and_outputs: Any) -> None:
        # A separate `setup_context` has yet to choose among the arguments and outputs.
        candidates = filter(
            torch.is_tensor, [*(node.to_save or arguments_and_outputs), *vars(node).values()]
        )
        self._samples = {_view(each): sample(each) for each in filter(is_readable, candidates)}

    def overwritten(self, node: Any) -> list[str]:
        saved = {name: each for name, each in saved_by(node).items() if is_readable(each)}
        before = {name: self._samples.get(_view(each)) for name, each in saved.items()}
        return [k for k, v in before.items() if v is not None and differ(v, sample(saved[k]))]


def _view(tensor: torch.Tensor) -> Hashable:
    return storage_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


@dataclass(eq=False)
class _Gradient:
    storage: int
    sample: torch.Tensor
    consumer: Any
    hook: Any = None


class Waiting:
    """The gradients that one node has returned, and that the next has not yet taken."""

    def __init__(self, shield: Shield) -> None:
        self.shield = shield
        self._gradients: dict[_Gradient, torch.Tensor] = {}  # held, so that autograd adds to a copy

    @never_compiled
    def add(self, gradients: Iterable[torch.Tensor | None], _: Any = None) -> None:
        """A hook for the node that returns them."""
        with self.shield():
            for (consumer, _), tensor in zip(
                running_node().next_functions, gradients, strict=False
            ):
                if consumer is not None and tensor is not None and is_readable(tensor):
                    self._hold(tensor, consumer)

    def _hold(self, tensor: torch.Tensor, consumer: Any) -> None:
        gradient = _Gradient(storage_of(tensor), sample(tensor), consumer)
        gradient.hook = type(consumer).register_prehook(consumer, partial(self._follow, gradient))
        self._gradients[gradient] = tensor

    @never_compiled
    def _follow(self, gradient: _Gradient, _: Any) -> None:
        """Its consumer is about to run, and may pass it on as a view."""
        storage = gradient.storage

        @never_compiled
        def passed_on(results: Iterable[torch.Tensor | None], _: Any) -> None:
            hook.remove()
            readable = [e if e is not None and is_readable(e) else None for e in results]
            self.add(e if e is not None and storage_of(e) == storage else None for e in readable)

        hook = type(gradient.consumer).register_hook(gradient.consumer, passed_on)
        self._release(gradient)

    def _release(self, gradient: _Gradient) -> None:
        gradient.hook.remove()
        self._gradients.pop(gradient, None)  # a leaf takes over a gradient that nobody else holds

    def take_overwritten(self) -> list[str]:
        """The nodes whose gradients have changed since the last time of asking."""
        node = running_node()  # its own are no longer waiting, whichever hook is the first to run
        held = [(k, v) for k, v in list(self._gradients.items()) if k.consumer is not node]
        changed = [k for k, v in held if is_readable(v) and differ(k.sample, sample(v))]
        for each in changed:
            self._release(each)
        return [node_name(each.consumer).rpartition("::")[2] for each in changed]

    def clear(self) -> None:
        for each in list(self._gradients):
            self._release(each)
