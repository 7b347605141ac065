"""This module finds the inputs that a call is meant to overwrite, which count as outputs."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch

from conformance.boundary import Raised
from conformance.declaration.draw import Kind, OutsideDomain
from conformance.declaration.operator import Operator
from conformance.execution.observation import same_values
from conformance.execution.torch_function import TorchFunction
from conformance.generator.call import specify_call
from conformance.generator.case import Case, build_case
from conformance.generator.recipe import Recipe


def with_updates(operator: Operator, example: Case, has_outputs: bool) -> Operator:
    """Return the operator, knowing which tensors its reference updates.

    Any write to a buffer counts, and so does one to an argument if the call returns nothing. Where
    it returns something, the reference may overwrite an argument out of mere convenience. So a
    constant argument then counts only if the kernel writes it too.
    """
    reference, draw = operator.framework, example.call.draw
    if reference is None or operator.discovered.named_reference or operator.discovered.adapters:
        return operator
    slots = specify_call(operator, example.recipe, draw.dtype, draw.device).slots
    buffers = {name for name, slot in slots.items() if slot.role == "buffer"}
    arguments = {name for name, slot in slots.items() if slot.role == "argument"}
    constants = {name for name in arguments if not slots[name].is_differentiable}
    always_counted = buffers if has_outputs else buffers | arguments
    if not (always_counted or constants):
        return operator
    watched = operator.with_discovered(updated=tuple(always_counted | constants))
    example = build_case(watched, example.recipe, draw.dtype, draw.device)
    written = _written(reference, example)
    updated = written & always_counted
    if written - always_counted:
        updated |= written & _written(operator.implementation, example)
    if always_counted:
        for case in _with_other_options(watched, draw.dtype, draw.device):
            updated |= _written(reference, case) & always_counted
    return operator.with_discovered(updated=tuple(name for name in slots if name in updated))


def _written(fn: Callable[..., Any], case: Case) -> set[str]:
    """Return the watched inputs that a call changes. One that changes its shape is a cache."""
    try:
        after = TorchFunction(fn, case.call).outputs(case.inputs)
    except Raised:
        return set()
    return {
        name
        for name, before in case.inputs.items()
        if name in after and after[name].shape == before.shape
        if not same_values(after[name], before)
    }


def _with_other_options(operator: Operator, dtype: torch.dtype, device: str) -> Iterator[Case]:
    """Yield a case for each value of each option, since `training`, say, may ask for writes."""
    with suppress(OutsideDomain):
        axes = specify_call(operator, Recipe(0), dtype, device).draw.axes.values()
        for option in [axis for axis in axes if axis.kind == Kind.OPTION]:
            for label in option.others:
                with suppress(OutsideDomain):
                    yield build_case(operator, Recipe(0, {option.name: label}), dtype, device)
