"""A kernel outside autograd, as an ordinary differentiable function of torch tensors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial, wraps
from typing import Any, NamedTuple

import torch

from conformance.trees import map_leaves, tensors_among

Maybe = list[torch.Tensor | None]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Forward(NamedTuple):
    """Its lists follow the order of the tensors in a call's arguments, or in its output."""

    output: Any
    pullback: Callable[[Maybe], Maybe]  # an unused output has None for a cotangent
    detached: Collection[int] = ()  # the outputs that take no cotangent


class Adapter(ABC):
    """`function` is what users and the engine call. It has the kernel's name and signature."""

    has_double_backward = False
    survives_fork = True
    runs_elsewhere = False  # in other processes, which neither a tracer nor a crash crosses

    def __init__(self, kernel: Callable[..., Any], backward: Any = None) -> None:
        self.kernel, self.backward = kernel, backward
        # A result may exist more than once, as on each rank. Calls return the chosen replica,
        # and note those that are not the same bit for bit.
        self.replica, self.differing = 0, set[int]()

        @wraps(kernel, updated=())
        def function(*args: Any, **kwargs: Any) -> Any:
            return self(*args, **kwargs)

        vars(function)["adapter"] = self
        self.function: Callable[..., Any] = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given = args, kwargs
        finish, *outputs = Bridge.apply(Start(self, given), *tensors_among(given))
        return finish(outputs)

    @abstractmethod
    def forward(self, arguments: Arguments, needed: Sequence[bool]) -> Forward:
        """`needed` says which of the tensors require a gradient."""

    @abstractmethod
    def construction(self) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
        """A call that makes `function` again, for a reproducer or another process."""

    def replica_name(self, replica: int) -> str:
        """Words such as "on rank 1"."""
        raise NotImplementedError

    def has_own_rules(self, arguments: Arguments) -> bool:
        """Whether any of this call's backward may be written by hand."""
        return True


def adapter_of(fn: Any) -> Adapter | None:
    adapter = getattr(fn, "__dict__", {}).get("adapter")
    return adapter if isinstance(adapter, Adapter) and adapter.function is fn else None


def users_function(fn: Any) -> Any:
    """The one whose name and parameters these are."""
    return adapter.kernel if (adapter := adapter_of(fn)) else fn


def filled(tree: Any, values: Iterable[Any]) -> Any:
    """The same tree, with these in place of its tensors."""
    rest = iter(values)
    return map_leaves(lambda _, leaf: next(rest) if torch.is_tensor(leaf) else leaf, tree)


def with_zeros(cotangents: Maybe, outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    pairs = zip(cotangents, outputs, strict=True)
    return [torch.zeros_like(output) if each is None else each for each, output in pairs]


class Start:
    """The first argument of `Bridge`: all of a call that autograd need not see."""

    def __init__(self, adapter: Adapter, arguments: Arguments) -> None:
        self.adapter, self.arguments = adapter, arguments


def _finish(forward: Forward, outputs: Sequence[torch.Tensor]) -> Any:
    kept = (each.detach() if at in forward.detached else each for at, each in enumerate(outputs))
    return filled(forward.output, kept)


class Bridge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, start: Start, *tensors: torch.Tensor) -> Any:
        adapter = start.adapter
        forward = adapter.forward(filled(start.arguments, tensors), ctx.needs_input_grad[1:])
        ctx.has_double_backward, ctx.users_backward = adapter.has_double_backward, adapter.backward
        ctx.set_materialize_grads(False)
        ctx.pullback = forward.pullback
        # The pullback may hold an output, which would then hold this node, and never be freed.
        return partial(_finish, forward), *(e.detach() for e in tensors_among(forward.output))

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        if torch.is_grad_enabled() and not ctx.has_double_backward:
            raise RuntimeError("this backward runs outside autograd, and has none of its own")
        return None, *ctx.pullback(list(cotangents[1:]))
