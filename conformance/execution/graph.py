"""Reading autograd's graph, and seeing the calls that put hand-written nodes into it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.autograd.function import _SingleLevelFunction

from conformance.trees import leaves, map_leaves


def node_name(node: Any) -> str:
    """A hand-written node is the user's `ctx`, on which any attribute may have been set."""
    return type(node).name(node)


def nodes_behind(tensors: Iterable[torch.Tensor]) -> Iterator[Any]:
    pending: list[Any] = [each.grad_fn for each in tensors]
    visited: set[Any] = {None}
    while pending:
        if (node := pending.pop()) not in visited:
            visited.add(node)
            pending += [successor for successor, _ in node.next_functions]
            yield node


def leaves_behind(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """The tensors in which their gradients would accumulate."""
    tensors = list(tensors)
    own = [each for each in tensors if each.requires_grad and each.is_leaf]
    nodes = (each for each in nodes_behind(tensors) if node_name(each).endswith("AccumulateGrad"))
    return own + [each.variable for each in nodes]


class FunctionCall(NamedTuple):
    function: Any  # an `autograd.Function`
    arguments: tuple[Any, ...]  # copies, from before the call
    sources: list[torch.Tensor]  # the leaves that its backward reaches


@contextmanager
def function_calls() -> Iterator[list[FunctionCall]]:
    """Records each call that is given a tensor with a gradient.

    An `apply` on the base class also sees custom operators, and aliases that were bound earlier.
    """
    calls: list[FunctionCall] = []

    def copied(_: str, leaf: Any) -> Any:
        is_tensor = isinstance(leaf, torch.Tensor)
        return leaf.detach().clone().requires_grad_(leaf.requires_grad) if is_tensor else leaf

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        tensors = [each for _, each in leaves(args) if isinstance(each, torch.Tensor)]
        if torch.is_grad_enabled() and (sources := leaves_behind(tensors)):
            calls.append(FunctionCall(cls, map_leaves(copied, args), sources))
        return super(_SingleLevelFunction, cls).apply(*args, **kwargs)

    base: Any = _SingleLevelFunction
    base.apply = classmethod(apply)
    try:
        yield calls
    finally:
        del base.apply
