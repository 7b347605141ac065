"""Reading autograd's graph, and seeing the calls that put hand-written nodes into it."""

import inspect
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.autograd.function import BackwardCFunction

from conformance.dtypes import is_inexact
from conformance.execution.dispatch import never_compiled
from conformance.subclasses import is_opaque
from conformance.trees import Tensors, leaves, map_leaves, tensors_among

# Calls of torch that give away a tensor's memory, and the starts of those that read no value.
POINTERS = ("data_ptr", "untyped_storage", "__dlpack__")
SHAPE_ONLY = (
    *("new_empty", "new_zeros", "new_ones", "new_full"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "rand"),
)


def node_name(node: Any) -> str:
    """Return a node's name. It asks the class, since the user may have set `ctx.name`."""
    return type(node).name(node)


def function_of(node: Any) -> Any:
    """Return the `autograd.Function` that made this node, or None if none did."""
    return getattr(type(node), "_forward_cls", None)


class Registration(NamedTuple):
    operator: Any
    backward: Callable[..., Any]


def registered_with(function: Any) -> Registration | None:
    """Return what lies behind a Function, if `torch.library` has generated it."""
    if not function.__name__.startswith("GeneratedBackwardFor_"):
        return None
    scope = inspect.getclosurevars(function.backward).nonlocals
    if "orig_backward" in scope:  # it takes lists of tensors
        scope = inspect.getclosurevars(scope["orig_backward"]).nonlocals
    return Registration(scope["op"], scope["info"]._backward_fn)


def node_of(tensor: torch.Tensor) -> Any:
    """Return a tensor's `grad_fn`. A view from under `no_grad` may raise for that, and has none."""
    try:
        return tensor.grad_fn
    except RuntimeError:
        return None


def nodes_behind(tensors: Iterable[torch.Tensor]) -> Iterator[Any]:
    """Yield once each node of the graph that leads to these tensors."""
    pending: list[Any] = [tensor.grad_fn for tensor in tensors]
    visited: set[Any] = {None}
    while pending:
        node = pending.pop()
        if node not in visited:
            visited.add(node)
            pending += [successor for successor, _ in node.next_functions]
            yield node


def leaves_behind(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Return the leaves in which the gradients of these tensors would accumulate."""
    tensors = list(tensors)
    own = [tensor for tensor in tensors if tensor.requires_grad and tensor.is_leaf]
    return own + [node.variable for node in nodes_behind(tensors) if is_accumulator(node)]


def is_accumulator(node: Any) -> bool:
    """Return whether a node adds a gradient to the `.grad` of its `variable`."""
    return node_name(node).endswith("AccumulateGrad")


def saved_by(node: Any) -> Tensors:
    """Return what a hand-written node holds for its backward, unless hooks have packed it."""
    held = {
        f"ctx.saved_tensors[{index}]": saved.data
        for index, saved in enumerate(node._raw_saved_tensors)
        if saved.unpack_hook is None
    }
    held |= {f"ctx.{name}": value for name, value in vars(node).items()}
    return {name: value for name, value in held.items() if isinstance(value, torch.Tensor)}


def has_packed(node: Any) -> bool:
    """Return whether hooks have stored any of a node's saved tensors in a form of their own."""
    return any(saved.unpack_hook is not None for saved in node._raw_saved_tensors)


def is_native(node: Any) -> bool:
    """Return whether a node is written in C++, and is none of torch's generated ones."""
    return type(node).__name__ == "CppFunction"


def stays_in_autograd(function: Any, result: Any) -> bool:
    """Return whether autograd surely follows a call of torch on tensors that need a gradient."""
    name = getattr(function, "__name__", "")
    if name.startswith(SHAPE_ONLY):
        return True
    is_operator = isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
    packs_saved = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
    if is_operator or packs_saved or name in POINTERS:
        return False

    def is_followed(value: Any) -> bool:
        if value is None:
            return name == "__setitem__" and torch.is_grad_enabled()
        if not isinstance(value, torch.Tensor):  # whole numbers and shapes have no slope
            return isinstance(value, int | torch.Size | torch.dtype | torch.device | torch.layout)
        if not is_inexact(value.dtype):
            return name != "view"  # which would read the bits
        return torch.is_grad_enabled() and value.requires_grad and not is_native(value.grad_fn)

    return all(is_followed(value) for _, value in leaves(result))


def running_node() -> Any:
    """Return the node whose backward or hook is running, or None outside a backward."""
    return torch._C._current_autograd_node()


class Forward(NamedTuple):
    """The call of a Function's `forward`, about to be made."""

    node: Any
    function: Any  # the `autograd.Function`
    arguments: tuple[Any, ...]  # without the node
    keywords: dict[str, Any]
    run: Callable[[], Any]


@contextmanager
def around_forwards(handle: Callable[[Forward], Any]) -> Iterator[None]:
    """Let `handle` make each call of a Function's `forward` in grad mode, within the block.

    A nested use sets an outer one aside.

    From torch 2.14 `apply` is C code, and an alias of it cannot be patched. But every call, of a
    custom operator too, makes its node and then looks up `forward`. The patch lasts only from the
    one to the other, so the compiler never meets it.
    """
    patches: dict[Any, Any] = {}  # each Function's own `forward`, or None if it inherits one
    lock, made = threading.RLock(), threading.local()  # the node that this thread has just made

    @never_compiled
    def unpatch() -> None:
        with lock:
            while patches:
                function, own = patches.popitem()
                if own is None:
                    del function.forward
                else:
                    function.forward = own

    @never_compiled
    def watch_forward(node: Any) -> None:
        function = node._forward_cls

        def watched(*args: Any, **kwargs: Any) -> Any:
            unpatch()
            node, run = vars(made).pop("node", None), partial(forward, *args, **kwargs)
            if function_of(node) is not function:
                return run()  # another thread's call has met the patch
            given = args[1:] if args and args[0] is node else args
            return handle(Forward(node, function, given, kwargs, run))

        vars(made).clear()
        if torch.is_grad_enabled():
            with lock:
                unpatch()
                forward, patches[function] = function.forward, vars(function).get("forward")
                made.node, function.forward = node, staticmethod(never_compiled(watched))

    try:
        with mock.patch.object(BackwardCFunction, "__init__", watch_forward):
            yield
    finally:
        unpatch()


class Backward(NamedTuple):
    """A call of `backward` or of `autograd.grad`, about to be made."""

    roots: list[torch.Tensor]
    accumulates: bool  # into `.grad`, as only `backward` does
    run: Callable[[], Any]


@contextmanager
def around_backwards(handle: Callable[[Backward], Any]) -> Iterator[None]:
    """Let `handle` make each `backward` and `grad` in the block."""
    engine = vars(torch.autograd)["_engine_run_backward"]

    def watched(roots: Any, *args: Any, **kwargs: Any) -> Any:
        run, tensors = partial(engine, roots, *args, **kwargs), list(filter(torch.is_tensor, roots))
        return handle(Backward(tensors, kwargs["accumulate_grad"], run))

    with mock.patch.object(torch.autograd, "_engine_run_backward", never_compiled(watched)):
        yield


class FunctionCall(NamedTuple):
    """One recorded call of an `autograd.Function`."""

    function: Any  # an `autograd.Function`
    arguments: tuple[Any, ...]  # copies, from before the call
    sources: list[torch.Tensor]  # the leaves that its backward reaches


@contextmanager
def function_calls() -> Iterator[list[FunctionCall]]:
    """Yield a list that records each call of a Function on a tensor that requires a gradient."""
    calls: list[FunctionCall] = []

    def copied(_: str, leaf: Any) -> Any:
        is_tensor = isinstance(leaf, torch.Tensor) and not is_opaque(leaf)
        return leaf.detach().clone().requires_grad_(leaf.requires_grad) if is_tensor else leaf

    def record(call: Forward) -> Any:
        if sources := leaves_behind(tensors_among(call.arguments)):
            calls.append(FunctionCall(call.function, map_leaves(copied, call.arguments), sources))
        return call.run()

    with around_forwards(record):
        yield calls
