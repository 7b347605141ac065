"""What cannot be declared without calling the kernel: lazy and hidden parameters, collectives."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch

from conformance.boundary import Raised, Stage, users_code
from conformance.devices import device_among
from conformance.dtypes import is_inexact
from conformance.errors import UsageError, one_line
from conformance.execution.function import Pullback, snapshot
from conformance.execution.graph import leaves_behind
from conformance.execution.isolation import isolated, seed_generators
from conformance.execution.touched import Touched, state_of, touched_by
from conformance.inference.callables import modules_of
from conformance.subclasses import is_opaque, is_wrapper
from conformance.trees import Tensors, leaves, map_leaves, output_tensors, tensors_among


def device_of(fn: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str:
    given = [each for _, each in leaves((args, kwargs, modules_of(fn)))]
    given = [each for each in given if not (torch.is_tensor(each) and is_wrapper(each))]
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


def both_ways_once(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> None:
    def both_ways() -> Tensors:
        outputs = _call(fn, args, kwargs, is_tracked=True)
        sources = {str(at): each for at, each in enumerate(leaves_behind(outputs.values()))}
        Pullback(sources, outputs)(snapshot(outputs))
        return {}

    with isolated(device_of(fn, args, kwargs)):
        touched_by(both_ways, {}, ())


def _call(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    is_tracked: bool = False,
) -> Tensors:
    is_marked = any(not is_opaque(e) and e.requires_grad for e in tensors_among((args, kwargs)))

    def copied(_: str, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor) or is_opaque(leaf):
            return leaf
        is_variable = leaf.requires_grad if is_marked else is_inexact(leaf.dtype)
        return leaf.detach().requires_grad_(is_tracked and is_variable).clone()

    args, kwargs = map_leaves(copied, (args, kwargs))
    with users_code(Stage.FORWARD):
        return output_tensors(fn(*args, **kwargs))
