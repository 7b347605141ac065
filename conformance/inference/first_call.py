"""The two things that cannot be declared without calling the kernel: lazy and hidden parameters."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch

from conformance.boundary import Raised, Stage, users_code
from conformance.devices import device_among
from conformance.errors import UsageError, one_line
from conformance.execution.isolation import isolated, seed_generators
from conformance.execution.touched import Touched, state_of, touched_by
from conformance.inference.callables import modules_of
from conformance.trees import Tensors, leaves, map_leaves, output_tensors


def device_of(fn: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str:
    given = [each for _, each in leaves((args, kwargs, modules_of(fn)))]
    given += [v for each in given if isinstance(each, torch.nn.Module) for v in state_of(each)]
    return device_among(each for each in given if not getattr(each, "is_meta", False))


def initialised(fn: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """`fn`, with its lazy modules shaped by the example. If it is a module, that is a copy."""
    given = [each for _, each in leaves((args, kwargs)) if isinstance(each, torch.nn.Module)]
    modules = [*modules_of(fn).values(), *given]
    if not any(torch.nn.parameter.is_lazy(each) for root in modules for each in state_of(root)):
        return fn
    fn = copy.deepcopy(fn) if isinstance(getattr(fn, "__self__", fn), torch.nn.Module) else fn
    try:
        with isolated(device := device_of(fn, args, kwargs)):
            seed_generators(0, device)
            _call(fn, args, kwargs)
    except Raised as raised:
        error = one_line(raised.error)
        raise UsageError(f"the lazy module raises on the example: {error}") from raised.error
    return fn


def forward_once(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Touched:
    with isolated(device_of(fn, args, kwargs)):
        return touched_by(lambda: _call(fn, args, kwargs), {}, ())


def _call(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Tensors:
    def copied(_: str, leaf: Any) -> Any:
        return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf

    args, kwargs = map_leaves(copied, (args, kwargs))
    with users_code(Stage.FORWARD):
        return output_tensors(fn(*args, **kwargs))
