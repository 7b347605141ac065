"""What each hand-written backward returns, before autograd silently repairs it."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch

from conformance.boundary import our_code
from conformance.execution.graph import function_of, node_name, nodes_behind
from conformance.execution.torch_function import NonLeaf

_MOST_NODES = 200  # only this many, nearest to the outputs, are watched


@dataclass(frozen=True)
class BadReturn:
    """A gradient that a backward returned in the wrong shape or dtype, or without need."""

    node: str
    position: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    wanted: tuple[tuple[int, ...], torch.dtype] | None  # None if nobody asked for it

    def __str__(self) -> str:
        where = f"{self.node} returns for its argument {self.position} a gradient"
        if self.wanted is None:
            return f"{where} that was not asked for"
        repair = "which autograd turns into {} in {}".format(*self.wanted)
        return f"{where} of shape {self.shape} in {self.dtype}, {repair}"


class RawBackward:
    """A record of the bad returns of the hand-written nodes that it watches."""

    def __init__(self) -> None:
        self.repaired: list[BadReturn] = []  # gradients of the wrong shape or dtype
        self.unneeded: list[BadReturn] = []  # gradients computed for inputs that require none
        self._nodes: list[Any] = []

    def watch(self, outputs: Iterable[torch.Tensor]) -> None:
        """Watch the hand-written nodes behind these outputs, until `release` is called."""
        for node in islice(nodes_behind(outputs), _MOST_NODES):
            if function_of(node) not in (None, NonLeaf):
                vars(node)["apply"] = partial(self._apply, node)
                self._nodes.append(node)

    def release(self) -> None:
        while self._nodes:
            del vars(self._nodes.pop())["apply"]

    def _apply(self, node: Any, *cotangents: Any) -> Any:
        result = type(node).apply(node, *cotangents)
        with our_code():
            self._inspect(node, cotangents, result if isinstance(result, tuple) else (result,))
        return result

    def _inspect(self, node: Any, cotangents: tuple[Any, ...], returned: tuple[Any, ...]) -> None:
        edges = (edge for edge in node.next_functions if edge[0] is not None)
        pairs = zip(node.needs_input_grad, returned, strict=False)
        for position, (needed, gradient) in enumerate(pairs):
            successor, number = next(edges, (None, 0)) if needed else (None, 0)
            if not isinstance(gradient, torch.Tensor):
                continue
            actual = tuple(gradient.shape), gradient.dtype
            if successor is not None:
                metadata = successor._input_metadata[number]
                wanted = tuple(metadata.shape), metadata.dtype
                if actual != wanted:
                    self.repaired.append(BadReturn(node_name(node), position, *actual, wanted))
            # Passing a cotangent on costs nothing.
            elif not any(gradient is cotangent for cotangent in cotangents):
                self.unneeded.append(BadReturn(node_name(node), position, *actual, None))
