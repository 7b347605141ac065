"""Reading autograd's graph, and seeing the calls that put hand-written nodes into it."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.autograd.function import BackwardCFunction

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

    From torch 2.14 `apply` is C code, and an alias of it cannot be patched. But every call, of a
    custom operator too, makes its node and then looks up `forward`.
    """
    calls: list[FunctionCall] = []
    patch = ExitStack()  # of the `forward` that is about to run

    def copied(_: str, leaf: Any) -> Any:
        is_tensor = isinstance(leaf, torch.Tensor)
        return leaf.detach().clone().requires_grad_(leaf.requires_grad) if is_tensor else leaf

    def watch_forward(node: Any) -> None:
        patch.close()
        function = node._forward_cls
        forward = function.forward

        def watched(*args: Any, **kwargs: Any) -> Any:
            patch.close()
            given = args[1:] if args and args[0] is node else args
            tensors = [each for _, each in leaves(given) if isinstance(each, torch.Tensor)]
            if sources := leaves_behind(tensors):
                calls.append(FunctionCall(function, map_leaves(copied, given), sources))
            return forward(*args, **kwargs)

        if torch.is_grad_enabled():
            patch.enter_context(mock.patch.object(function, "forward", staticmethod(watched)))

    with mock.patch.object(BackwardCFunction, "__init__", watch_forward), patch:
        yield calls
