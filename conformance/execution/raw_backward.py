"""What each hand-written backward returned, before autograd silently repaired it."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch

_MOST_NODES = 200


class RawBackward:
    def __init__(self) -> None:
        self.repaired: list[str] = []  # gradients of the wrong shape or dtype
        self.unneeded: list[str] = []  # gradients computed for inputs that require none
        self._nodes: list[Any] = []

    def watch(self, outputs: Iterable[torch.Tensor]) -> None:
        pending: list[Any] = [output.grad_fn for output in outputs]
        visited: set[Any] = {None}
        while pending and len(visited) < _MOST_NODES:
            node = pending.pop()
            if node in visited:
                continue
            visited.add(node)
            pending += [successor for successor, _ in node.next_functions]
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                vars(node)["apply"] = partial(self._apply, node)
                self._nodes.append(node)

    def release(self) -> None:
        while self._nodes:
            del vars(self._nodes.pop())["apply"]

    def _apply(self, node: Any, *cotangents: Any) -> Any:
        result = type(node).apply(node, *cotangents)
        edges = (edge for edge in node.next_functions if edge[0] is not None)
        returned = result if isinstance(result, tuple) else (result,)
        for position, (needed, gradient) in enumerate(
            zip(node.needs_input_grad, returned, strict=False)
        ):
            successor, number = next(edges, (None, 0)) if needed else (None, 0)
            if not isinstance(gradient, torch.Tensor):
                continue
            where = f"{node.name()} returns for its argument {position}"
            if successor is None:
                # Passing a cotangent on costs nothing.
                if not any(gradient is cotangent for cotangent in cotangents):
                    self.unneeded.append(f"{where} a gradient that was not asked for")
                continue
            wanted = successor._input_metadata[number]
            if (tuple(gradient.shape), gradient.dtype) != (tuple(wanted.shape), wanted.dtype):
                self.repaired.append(
                    f"{where} a gradient of shape {tuple(gradient.shape)} in {gradient.dtype}, "
                    f"which autograd turns into {tuple(wanted.shape)} in {wanted.dtype}"
                )
        return result
