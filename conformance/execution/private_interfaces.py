"""Self-tests of those private interfaces of torch whose change would raise no error.

If one of them changed, a check or an audit would see less, and would pass what it had not seen.
"""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch

from conformance.errors import InternalError, one_line
from conformance.execution import graph

Probes = Mapping[str, Callable[[], bool]]  # by what each shows can be seen


def require(probes: Probes) -> None:
    """Raise `InternalError` unless every probe returns True.

    They run on a thread of their own, which has none of the caller's modes and settings.
    """
    with ThreadPoolExecutor(1) as pool:
        for what, probe in probes.items():
            run = pool.submit(probe)
            error = run.exception()
            if error or not run.result():
                why = f" ({one_line(error)})" if error else ""
                raise InternalError(
                    f"the internals of torch {torch.__version__} differ from those that "
                    f"gradconform is written for, and it cannot see {what}{why}"
                ) from error


@cache
def require_graph_interfaces() -> None:
    """Test, once, how a graph is read."""
    require(
        {
            "the calls of an autograd.Function": _sees_forwards,
            "the calls of backward": _sees_backwards,
            "backwards that are written in C++": _sees_native_nodes,
            "the backwards of torch.library operators": _sees_operators,
        }
    )


def probe_leaf() -> torch.Tensor:
    return torch.ones(2, dtype=torch.float32, device="cpu", requires_grad=True)


class Probe(torch.autograd.Function):
    """The square, as a hand-written node."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(tensor)
        return tensor * tensor

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        return 2 * ctx.saved_tensors[0] * cotangents[0]


def _sees_forwards() -> bool:
    with graph.function_calls() as calls:
        output = Probe.apply(probe_leaf())
    return [call.function for call in calls] == [Probe] and bool(graph.saved_by(output.grad_fn))


def _sees_backwards() -> bool:
    """No backward runs here, since the first would cost a forked child its own."""
    seen: list[graph.Backward] = []
    with graph.around_backwards(seen.append):
        probe_leaf().sum().backward()
    return [backward.accumulates for backward in seen] == [True]


def _node_of_operator(has_backward: bool) -> Any:
    with torch.library._scoped_library("gradconform_probe", "FRAGMENT") as library:
        name = library.define(f"copy_{has_backward:d}(Tensor x) -> Tensor")
        library.impl(name, lambda tensor: tensor.detach().clone(), "CPU")
        if has_backward:
            torch.library.register_autograd(f"{library.ns}::{name}", Probe.backward, lib=library)
        return getattr(torch.ops.gradconform_probe, name)(probe_leaf()).grad_fn


def _sees_native_nodes() -> bool:
    stock = probe_leaf().sin().grad_fn
    return graph.is_native(_node_of_operator(has_backward=False)) and not graph.is_native(stock)


def _sees_operators() -> bool:
    registered = graph.registered_with(graph.function_of(_node_of_operator(has_backward=True)))
    return registered is not None and registered.backward is Probe.backward
