"""Before a search, a run of the example shows what the kernel touches and what it returns."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import chain, count
from typing import Any

import torch

from conformance.boundary import Raised
from conformance.declaration.draw import EXAMPLE, Kind, OutsideDomain
from conformance.declaration.operator import Operator
from conformance.declaration.specs import Initial
from conformance.dtypes import widen
from conformance.errors import UsageError
from conformance.execution.dispatch import Interceptor
from conformance.execution.fakes import has_fake, has_vmap
from conformance.execution.function import floating, same_values, snapshot
from conformance.execution.graph import registered_with
from conformance.execution.isolation import held_generators
from conformance.execution.launches.launch_log import Launch
from conformance.execution.torch_function import STYLES, TorchFunction
from conformance.execution.touched import Touched, state_of, touched_by
from conformance.generator.call import Slot, specify_call
from conformance.generator.case import Case, build_case
from conformance.generator.recipe import Recipe
from conformance.inference.callables import known_names
from conformance.inference.stated import no_such_tensor
from conformance.trees import Tensors

_BASE = torch.autograd.Function  # a subclass that inherits one of its methods lacks that rule


def discover(operator: Operator, example: Case) -> tuple[Operator, Touched]:
    """Return the operator with all that one forward has shown, and what the kernel touched."""
    reference = _run_forward(operator.framework, example) if operator.framework else Touched()
    kernel = _run_forward(operator.implementation, example)
    operator = _with_touched_state(operator, example, kernel, reference)
    functions = kernel.functions
    operator = operator.with_discovered(
        differentiable_outputs=_differentiable_outputs(operator, kernel, reference),
        supplied_modes=_supplied_modes(kernel),
        # `torch.library` has no forward rule, and gives a custom operator's output no tangent.
        drops_tangents=any(map(registered_with, functions)),
        # `torch.func.grad` refuses a Function with no `setup_context`, and any custom operator.
        takes_func_transforms=all(fn.setup_context is not _BASE.setup_context for fn in functions),
    )
    slots = specify_call(operator, Recipe(0, EXAMPLE), example.call.draw.dtype, "cpu").slots
    _validate_names(operator, sorted(slots), set(kernel.outputs))
    if operator.framework:
        operator = operator.with_discovered(unshared=_unshared(slots, example, reference))
        parameters = {name for _, _, name in example.call.homes} & {*example.wrt}
        parameters -= operator.discovered.unshared
        if reference.outputs and (unread := (parameters & kernel.used) - reference.used):
            note = f"The reference does not read `{min(unread)}`, which varies as an input does."
            operator = replace(operator, notes=(*operator.notes, note))
    return operator, kernel


def with_backward_reads(operator: Operator, example: Case) -> Operator:
    """Return the operator, knowing the parameters that its backward reaches around their module.

    This runs a backward, so it has to wait until the kernel's very first one has been judged.
    """
    if not example.call.homes:
        return operator
    inputs = snapshot(example.inputs)
    function = TorchFunction(operator.implementation, example.call)

    def forward_and_backward() -> Tensors:
        outputs, pullback = function.vjp(inputs, example.wrt)
        pullback(snapshot(floating(outputs)))
        return {}

    touched = touched_by(forward_and_backward, inputs, operator.held_modules)
    if reached := _reached_around_module(example, touched):
        return operator.with_discovered(
            free_tensors={**operator.discovered.free_tensors, **reached}
        )
    return operator


class _Launched(Interceptor):
    """An interceptor that collects the tensors that interpreted Triton launches are given."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[torch.Tensor] = []

    def before_launch(self, launch: Launch) -> None:
        self.tensors += launch.tensors


def _run_forward(fn: Callable[..., Any], case: Case) -> Touched:
    """Return what a forward touches. If it raises, it is tried again with leaves for inputs."""
    operator = case.call.operator

    def forward(function: TorchFunction, inputs: Tensors) -> Tensors:
        launched = _Launched()
        with launched.active() if operator.discovered.is_interpreted else nullcontext():
            outputs, _ = function.vjp(inputs, case.wrt)
        for tensor in launched.tensors:
            tensor.detach()  # a launch runs no primitive, and only primitives show what is read
        return outputs

    for style in (STYLES[0], STYLES[2]):
        function, inputs = TorchFunction(fn, case.call, style), snapshot(case.inputs)
        touched = touched_by(partial(forward, function, inputs), inputs, operator.held_modules)
        if touched.outputs:
            break
    return replace(touched, opaque_outputs=function.opaque_outputs)


def _with_touched_state(
    operator: Operator, example: Case, kernel: Touched, reference: Touched
) -> Operator:
    """Return the operator with the modules and tensors that the calls reached, each by a name."""
    discovered, names = operator.discovered, known_names(operator.implementation)
    taken = {*example.call.slot_of, *operator.modules}

    def new_name(value: object, fallback: str = "captured") -> str:
        stem = names.get(id(value), fallback)
        candidates = chain([stem], (f"{stem}_{number}" for number in count(2)))
        name = next(candidate for candidate in candidates if candidate not in taken)
        taken.add(name)
        return name

    known = {module for root in operator.held_modules for module in root.modules()}
    new_modules = {
        new_name(module, type(module).__name__.lower()): module
        for module in kernel.modules
        if state_of(module) and known.isdisjoint(module.modules())
    }
    roots = [*operator.held_modules, *new_modules.values()]
    owned = {id(tensor) for root in roots for tensor in state_of(root)}
    free = {
        new_name(tensor): tensor
        for tensor in kernel.tensors.values()
        if id(tensor) not in owned and (tensor.requires_grad or id(tensor) in kernel.written)
        if tensor.numel()  # an empty one is there to shape the graph, and must keep its flag
    }
    known_opaque = set(map(id, discovered.opaque.values()))
    opaque = {
        new_name(tensor): tensor for tensor in kernel.opaque if id(tensor) not in known_opaque
    }
    all_modules = dict.fromkeys([*operator.held_modules, *kernel.modules, *reference.modules])
    read = (kernel.tensors | reference.tensors).values()
    return replace(operator, modules={**operator.modules, **new_modules}).with_discovered(
        other_modules=tuple(all_modules),
        free_tensors=free | _reached_around_module(example, kernel),
        opaque={**discovered.opaque, **opaque},
        generators=tuple(held_generators(all_modules)),
        captured=(*discovered.captured, *(tensor for tensor in read if id(tensor) not in owned)),
    )


def _reached_around_module(example: Case, touched: Touched) -> Tensors:
    """Return the parameters and buffers that a call read, though their module held stand-ins."""
    state = {name: table[key] for table, key, name in example.call.homes}
    return {name: tensor for name, tensor in state.items() if id(tensor) in touched.tensors}


def _unshared(slots: dict[str, Slot], example: Case, reference: Touched) -> frozenset[str]:
    """Return the state that the reference does not read. They agree only at its present values."""
    free = slots.keys() - example.call.slots.keys()
    names = {name for name in free if id(slots[name].spec.example) not in reference.tensors}
    for name, slot in example.call.slots.items():
        if slot.role != "argument" and reference.outputs and name not in reference.used:
            is_copied = any(
                _is_copy(read, slot.spec.example) for read in reference.tensors.values()
            )
            if is_copied or isinstance(slot.spec, Initial):
                names.add(name)
    return frozenset(names)


def _is_copy(tensor: torch.Tensor, original: torch.Tensor | None) -> bool:
    """Return whether a tensor is another one with the original's values, in any dtype."""
    is_other = original is not None and tensor is not original and tensor.shape == original.shape
    return is_other and same_values(tensor.detach().to(original), original)


def _differentiable_outputs(
    operator: Operator, kernel: Touched, reference: Touched
) -> frozenset[str]:
    """Return the outputs that must carry a gradient, even if the kernel detaches them."""
    detaches_on_purpose = operator.discovered.recorded is not None  # as a model does for its logs
    if operator.framework or detaches_on_purpose:
        outputs = reference.outputs if operator.framework else kernel.outputs
        names = {name for name, output in outputs.items() if output.requires_grad}
    else:
        outputs = floating(kernel.outputs)
        names = {name for name, output in outputs.items() if widen(output).isfinite().all()}
        names -= kernel.marked
    return frozenset(names if operator.surrogate is True else names - set(operator.surrogate))


def _supplied_modes(kernel: Touched) -> tuple[str, ...]:
    """Return the modes for which the kernel has a rule of its own, which are checked unasked."""
    functions, operators = kernel.functions, kernel.operators
    has_rule = {
        "jvp": any(fn.jvp is not _BASE.jvp for fn in functions),
        "vmap": any(fn.generate_vmap_rule or fn.vmap is not _BASE.vmap for fn in functions)
        or any(map(has_vmap, operators)),
        "fake": any(map(has_fake, operators)),
    }
    return tuple(mode for mode, is_supplied in has_rule.items() if is_supplied)


def _validate_names(operator: Operator, inputs: list[str], outputs: set[str]) -> None:
    """Raise UsageError if the domain or `surrogate` names a tensor that the call does not have."""
    for name in operator.discovered.parameter_specs:
        if name not in inputs:
            raise no_such_tensor(name, inputs)
    if operator.surrogate is True or not outputs:
        return
    for name in operator.surrogate:
        if name not in inputs and name not in outputs:
            shown = ", ".join(inputs)
            raise UsageError(f"surrogate names `{name}`, but the example's tensors are {shown}")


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
