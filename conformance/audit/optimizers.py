"""Seeing the steps of every optimizer, and torch's clipping, whichever framework calls them."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from traceback import walk_stack
from typing import Any
from unittest import mock

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from conformance.execution.dispatch import is_tracing, never_compiled

OnOptimizer = Callable[[Optimizer], None]


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


@contextmanager
def around_steps(on_gradients: OnOptimizer, on_update: OnOptimizer) -> Iterator[None]:
    """Call one function when an optimizer has its gradients, and one when it has used them.

    With a closure, it has them each time that returns. A step within a step is part of that one.
    """

    @never_compiled
    def before(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _is_nested() or is_tracing():
            return None
        if callable(closure := kwargs.get("closure")):
            return args, kwargs | {"closure": partial(evaluate, optimizer, closure)}
        if len(args) > 1 and callable(args[1]):
            return (optimizer, partial(evaluate, optimizer, args[1]), *args[2:]), kwargs
        on_gradients(optimizer)
        return None

    def evaluate(optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        loss = closure()
        on_gradients(optimizer)
        return loss

    @never_compiled
    def after(optimizer: Optimizer, *_: Any) -> None:
        if not (_is_nested() or is_tracing()):
            on_update(optimizer)

    with register_optimizer_step_pre_hook(before), register_optimizer_step_post_hook(after):
        yield


def _is_nested() -> bool:
    """Return whether the step whose hook is calling lies within another."""
    step = sys._getframe(2)
    return sum(frame.f_code is step.f_code for frame, _ in walk_stack(step)) > 1


@contextmanager
def after_calls(owner: type, method: str, handle: Callable[[Any], None]) -> Iterator[None]:
    """Call `handle` with each object on which this method has just been called."""
    own = getattr(owner, method)

    def watched(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = own(instance, *args, **kwargs)
        handle(instance)
        return result

    with mock.patch.object(owner, method, watched):
        yield


@contextmanager
def around_clipping(
    handle: Callable[[list[torch.Tensor], Callable[[], Any]], Any],
) -> Iterator[None]:
    """Let `handle(parameters, run)` make each call of torch's clipping functions.

    A script may hold them under any name. But each is a wrapper, whose inner function is replaced.
    """

    def watched(own: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
        tensors = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        return handle(tensors, partial(own, tensors, *args, **kwargs))

    with ExitStack() as stack:
        for wrapper in (torch.nn.utils.clip_grads_with_norm_, torch.nn.utils.clip_grad_value_):
            for cell in wrapper.__closure__ or ():
                stack.callback(setattr, cell, "cell_contents", cell.cell_contents)
                cell.cell_contents = partial(watched, cell.cell_contents)
        yield
