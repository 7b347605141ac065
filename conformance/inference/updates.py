"""Which inputs a call is there to overwrite, so that their new values are part of its answer."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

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

    Those are buffers, and the arguments of a call that returns nothing. Beside outputs, a reference
    may overwrite an argument out of mere convenience, so there the kernel must write it too.
    """
    reference, draw = operator.framework, example.call.draw
    if reference is None or operator.discovered.named_reference or operator.discovered.adapters:
        return operator
    slots = specify_call(operator, example.recipe, draw.dtype, draw.device).slots
    buffers = {name for name, slot in slots.items() if slot.role == "buffer"}
    arguments = {name for name, slot in slots.items() if slot.role == "argument"}
    constants = {name for name in arguments if not slots[name].is_differentiable}
    due = buffers if has_outputs else buffers | arguments
    if not (due or constants):
        return operator
    watched = operator.with_discovered(updated=tuple(due | constants))
    example = build_case(watched, example.recipe, draw.dtype, draw.device)
    written = _written(reference, example)
    updated = written & due
    if written - due:
        updated |= written & _written(operator.implementation, example)
    for case in _with_other_options(example) if due else ():
        updated |= _written(reference, case) & due
    return operator.with_discovered(updated=tuple(name for name in slots if name in updated))


def _written(fn: Callable[..., Any], case: Case) -> set[str]:
    """Return the watched inputs that a call changes. One that changes its shape is a cache."""
    with suppress(Raised):
        outputs = TorchFunction(fn, case.call).outputs(case.inputs)
        pairs = {k: (outputs[k], v) for k, v in case.inputs.items() if k in outputs}
        return {k for k, (a, b) in pairs.items() if a.shape == b.shape and not same_values(a, b)}
    return set()


def _with_other_options(example: Case) -> Iterator[Case]:
    """Yield a case for each value of each option, since `training`, say, may ask for writes."""
    operator, dtype, device = (
        example.call.operator,
        example.call.draw.dtype,
        example.call.draw.device,
    )
    with suppress(OutsideDomain):
        for axis in specify_call(operator, Recipe(0), dtype, device).draw.axes.values():
            for label in axis.others if axis.kind == Kind.OPTION else ():
                with suppress(OutsideDomain):
                    yield build_case(operator, Recipe(0, {axis.name: label}), dtype, device)
