"""From the forward of a hand-written node to the kernel that a user would name, and its call."""

import sys
from collections.abc import Callable, Hashable
from traceback import walk_stack
from typing import Any, NamedTuple

from conformance.execution.graph import Forward
from conformance.findings.location import place_of, registered_with

_OPERATORS = "torch._library.autograd"
_COMPILER = ("torch._dynamo", "torch._functorch", "torch._higher_order_ops")


class KernelCall(NamedTuple):
    """A call that is about to run, with the step's own tensors."""

    identity: Hashable  # the same for classes that one function defines anew on each call
    name: str
    place: str
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def is_compiled(forward: Forward) -> bool:
    return forward.function.__module__.startswith(_COMPILER)


def kernel_call(forward: Forward) -> KernelCall | None:
    """Return the call behind a forward, or None for torch's own Functions, as a checkpoint."""
    function = forward.function
    if function.__name__.startswith("GeneratedBackwardFor_"):
        return _operator_call(function)
    if function.__module__.partition(".")[0] == "torch":
        return None
    place = place_of(function.vjp if "vjp" in vars(function) else function.backward)
    identity = function.__module__, function.__qualname__, place
    arguments = forward.arguments, forward.keywords
    return KernelCall(identity, function.__name__, place, function.apply, *arguments)


def _operator_call(function: Any) -> KernelCall:
    """Return the call of a `torch.library` operator from the stack, where it is not flattened."""
    caller = next(
        frame.f_locals
        for frame, _ in walk_stack(sys._getframe())
        if frame.f_code.co_name == "autograd_impl" and frame.f_globals["__name__"] == _OPERATORS
    )
    scope = registered_with(function)
    operator, place = scope["op"], place_of(scope["info"]._backward_fn)
    name = operator._schema.name
    return KernelCall(operator, name, place, operator, caller["args"], caller["keyword_only_args"])
