"""Completing a declaration with what its example really touches, and with what it returns."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from conformance.declaration.draw import EXAMPLE
from conformance.declaration.operator import Operator
from conformance.declaration.specs import Initial
from conformance.dtypes import widen
from conformance.errors import UsageError
from conformance.execution.function import floating, snapshot
from conformance.execution.isolation import held_generators
from conformance.execution.torch_function import STYLES, TorchFunction
from conformance.execution.touched import Touched, state_of, touched_by
from conformance.generator.call import specify_call
from conformance.generator.case import Case
from conformance.generator.recipe import Recipe
from conformance.inference.callables import known_names
from conformance.inference.supplied import drops_tangents, supplied_modes, takes_func_transforms
from conformance.trees import Tensors


def discover(operator: Operator, example: Case) -> tuple[Operator, Touched]:
    """The operator with its further parameters and state, and the kernel's first forward."""
    theirs = _run(operator.framework, example) if operator.framework else Touched()
    ours = _run(operator.implementation, example)
    names, taken = known_names(operator.implementation), set(example.call.slot_of)

    def name_for(value: object, otherwise: str) -> str:
        stem = names.get(id(value), otherwise)
        name = next(each for each in _numbered(stem) if each not in taken)
        taken.add(name)
        return name

    given = [*operator.held_modules, *ours.modules, *theirs.modules]
    taken |= set(operator.modules)
    known = {each for root in operator.held_modules for each in root.modules()}
    modules = {
        name_for(each, type(each).__name__.lower()): each
        for each in ours.modules
        if state_of(each) and known.isdisjoint(each.modules())
    }
    held = [*operator.held_modules, *modules.values()]
    owned = {id(each) for root in held for each in state_of(root)}
    free = {
        name_for(each, "captured"): each
        for key, each in ours.tensors.items()
        if key not in owned and (each.requires_grad or key in ours.written)
        if each.numel()  # an empty one is there to shape the graph, and must keep its flag
    }
    # A stand-in has taken its place in the module, so the call has reached it by another way.
    homes = {name: table[key] for table, key, name in example.call.homes}
    free |= {name: each for name, each in homes.items() if id(each) in ours.tensors}
    known_opaque = set(map(id, operator.discovered.opaque.values()))
    opaque = {name_for(e, "captured"): e for e in ours.opaque if id(e) not in known_opaque}
    read = [*(ours.tensors | theirs.tensors).values()]
    operator = replace(operator, modules={**operator.modules, **modules}).with_discovered(
        other_modules=tuple(dict.fromkeys(given)),
        free_tensors=free,
        opaque={**operator.discovered.opaque, **opaque},
        generators=tuple(held_generators(dict.fromkeys(given))),
        captured=(*operator.discovered.captured, *(each for each in read if id(each) not in owned)),
        supplied_modes=supplied_modes(ours),
        drops_tangents=drops_tangents(ours),
        takes_func_transforms=takes_func_transforms(ours),
        differentiable_outputs=_differentiable(operator, ours, theirs),
    )
    slots = specify_call(operator, Recipe(0, EXAMPLE), example.call.draw.dtype, "cpu").slots
    _validate(operator, set(slots), set(ours.outputs))
    # A reference that has weights of its own agrees only at their present values.
    unshared = [
        name
        for name, slot in slots.items()
        if operator.framework and name not in example.call.slots
        if id(slot.spec.example) not in theirs.tensors
    ]
    if operator.framework and theirs.outputs:
        constants = (k for k, v in example.call.slots.items() if isinstance(v.spec, Initial))
        unshared += [name for name in constants if name not in theirs.used]
    return operator.with_discovered(unshared=frozenset(unshared)), ours


def with_backward_reads(operator: Operator, example: Case) -> Operator:
    """The same operator, knowing the parameters that only its backward reaches by another way.

    This runs a backward, so it has to wait until the kernel's very first one has been judged.
    """
    homes = {name: table[key] for table, key, name in example.call.homes}
    if not homes:
        return operator
    inputs, function = (
        snapshot(example.inputs),
        TorchFunction(operator.implementation, example.call),
    )

    def both_ways() -> Tensors:
        outputs, pullback = function.vjp(inputs, example.wrt)
        pullback(snapshot(floating(outputs)))
        return {}

    read = touched_by(both_ways, inputs, operator.held_modules).tensors
    free = {name: each for name, each in homes.items() if id(each) in read}
    return (
        operator.with_discovered(free_tensors={**operator.discovered.free_tensors, **free})
        if free
        else operator
    )


def _run(fn: Callable[..., Any], case: Case) -> Touched:
    for style in STYLES[::2]:
        inputs = snapshot(case.inputs)
        function = TorchFunction(fn, case.call, style)
        forward = partial(_outputs, function, inputs, case.wrt)
        touched = touched_by(forward, inputs, case.call.operator.held_modules)
        touched.opaque_outputs = function.opaque_outputs
        if touched.outputs:
            break
    return touched


def _outputs(function: TorchFunction, inputs: Tensors, wrt: Sequence[str]) -> Tensors:
    return function.vjp(inputs, wrt)[0]


def _numbered(stem: str) -> Iterator[str]:
    yield stem
    yield from (f"{stem}_{number}" for number in range(2, 2**31))


def _differentiable(operator: Operator, ours: Touched, theirs: Touched) -> frozenset[str]:
    """The outputs that must carry a gradient, even if the kernel detaches them."""
    if operator.framework:
        names = {name for name, each in theirs.outputs.items() if each.requires_grad}
    elif operator.discovered.recorded:  # a model returns detached values for its logs
        names = {name for name, each in ours.outputs.items() if each.requires_grad}
    else:
        finite = {k for k, v in floating(ours.outputs).items() if widen(v).isfinite().all()}
        names = finite - ours.marked
    declared = () if operator.surrogate is True else operator.surrogate
    return frozenset(names.difference(declared))


def _validate(operator: Operator, inputs: set[str], outputs: set[str]) -> None:
    shown = ", ".join(sorted(inputs))
    for name in operator.discovered.parameter_specs.keys() - inputs:
        raise UsageError(
            f"the domain describes a tensor `{name}`, but the example's are {shown}. "
            f"For a string option, write {name}=[...]"
        )
    for name in () if operator.surrogate is True else operator.surrogate:
        if name not in inputs | outputs and outputs:
            raise UsageError(f"surrogate names `{name}`, but the example's tensors are {shown}")
