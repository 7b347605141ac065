"""An adapter wraps a kernel outside autograd as a differentiable function of torch tensors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial, wraps
from typing import Any, NamedTuple

import torch

from conformance.trees import map_leaves, tensors_among

OptionalTensors = list[torch.Tensor | None]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]  # positional, and by keyword
Construction = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


class ForwardResult(NamedTuple):
    """What an adapter's forward returns. Lists follow the order of the tensors in a tree."""

    output: Any
    # Maps cotangents to gradients. An unused output has None for a cotangent.
    pullback: Callable[[OptionalTensors], OptionalTensors]
    detached: Collection[int] = ()  # the positions of the outputs that take no cotangent


class Adapter(ABC):
    """The base of all adapters. Users and the engine call `function`, which poses as the kernel."""

    has_double_backward = False
    survives_fork = True
    runs_elsewhere = False  # in other processes, which neither a tracer nor a crash crosses

    def __init__(self, kernel: Callable[..., Any], backward: Any = None) -> None:
        self.kernel, self.backward = kernel, backward
        # A result may exist in several replicas, such as one on each rank.
        self.replica = 0  # the one that calls return
        self.differing: set[int] = set()  # those that were not the same as replica 0, bit for bit

        @wraps(kernel, updated=())
        def function(*args: Any, **kwargs: Any) -> Any:
            return self(*args, **kwargs)

        vars(function)["adapter"] = self
        self.function: Callable[..., Any] = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arguments = args, kwargs
        assemble, *outputs = Bridge.apply(BridgedCall(self, arguments), *tensors_among(arguments))
        return assemble(outputs)

    @abstractmethod
    def forward(self, arguments: Arguments, needed: Sequence[bool]) -> ForwardResult:
        """Run the kernel. `needed` says which of the tensors require a gradient."""

    @abstractmethod
    def construction(self) -> Construction:
        """Return a function and its arguments, which make `function` again in a reproducer."""

    def replica_name(self, replica: int) -> str:
        """Return the words that say where a replica is, such as "on rank 1"."""
        raise NotImplementedError

    def has_own_rules(self, arguments: Arguments) -> bool:
        """Return whether any of this call's backward may be written by hand."""
        return True


def adapter_of(fn: Any) -> Adapter | None:
    """Return the adapter whose very `function` this is, or None."""
    adapter = getattr(fn, "__dict__", {}).get("adapter")
    return adapter if isinstance(adapter, Adapter) and adapter.function is fn else None


def users_function(fn: Any) -> Any:
    """Return the kernel behind an adapter's function. Any other function is returned as it is."""
    adapter = adapter_of(fn)
    return adapter.kernel if adapter else fn


def with_tensors_replaced(tree: Any, values: Iterable[Any]) -> Any:
    """Return a copy of a tree, with these values in place of its tensors."""
    remaining = iter(values)
    return map_leaves(lambda _, leaf: next(remaining) if torch.is_tensor(leaf) else leaf, tree)


def cotangent_like(output: Any, cotangents: OptionalTensors) -> Any:
    """Return the cotangents in the tree of the output, with zeros for its unused parts."""
    pairs = zip(cotangents, tensors_among(output), strict=True)
    dense = [torch.zeros_like(part) if given is None else given for given, part in pairs]
    return with_tensors_replaced(output, dense)


class BridgedCall:
    """The first argument of `Bridge`. It is no container, so nothing looks for tensors in it."""

    def __init__(self, adapter: Adapter, arguments: Arguments) -> None:
        self.adapter, self.arguments = adapter, arguments


class Bridge(torch.autograd.Function):
    """The one autograd node of an adapted call.

    It returns a function that puts the output's tree together, and then the output's tensors.
    """

    @staticmethod
    def forward(ctx: Any, call: BridgedCall, *tensors: torch.Tensor) -> Any:
        adapter, arguments = call.adapter, with_tensors_replaced(call.arguments, tensors)
        result = adapter.forward(arguments, ctx.needs_input_grad[1:])
        ctx.has_double_backward, ctx.users_backward = adapter.has_double_backward, adapter.backward
        ctx.set_materialize_grads(False)
        ctx.pullback = result.pullback
        # The pullback may hold an output, which would then hold this node, and never be freed.
        outputs = [output.detach() for output in tensors_among(result.output)]
        return partial(_assembled, result), *outputs

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        if torch.is_grad_enabled() and not ctx.has_double_backward:
            raise RuntimeError("this backward runs outside autograd, and has none of its own")
        return None, *ctx.pullback(list(cotangents[1:]))


def _assembled(result: ForwardResult, outputs: list[torch.Tensor]) -> Any:
    for position in result.detached:
        outputs[position] = outputs[position].detach()
    return with_tensors_replaced(result.output, outputs)
