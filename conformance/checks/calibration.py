"""What the first case shows of a kernel and its reference. Each step returns a new context."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch.nn import Module

from conformance.boundary import Raised
from conformance.checks.context import Context
from conformance.checks.reuse import Memo
from conformance.dtypes import roundoff, widen
from conformance.execution.dispatch import is_ordinary
from conformance.execution.function import Function, floating
from conformance.execution.isolation import generator_state, seed_generators
from conformance.execution.observation import Observation, observe, same_values
from conformance.execution.torch_function import STYLES
from conformance.execution.wide_run import draws_in, dtype_constants
from conformance.generator.case import Case
from conformance.oracles.choices import FreeChoices
from conformance.oracles.consistency import measured_roundoff
from conformance.oracles.problem import Problem
from conformance.trees import Tensors


def fit_reference_precision(context: Context, case: Case) -> Context:
    """Raises what the reference raises in the tested dtype, if it takes no precision at all."""
    for precision in _precisions(context):
        context = replace(context, reference_precision=precision)
        try:
            context.reference(case).outputs(case.inputs)
            break
        except Raised:
            if precision == context.dtype.to_real():
                raise
    return context


def fit_style(context: Context, case: Case) -> tuple[Context, Observation]:
    """The first way of driving the kernel in which it does not raise, and what it did there."""
    refusals = []
    for style in STYLES:
        styled = replace(context, style=style)
        observation = observe(styled.kernel(case), case)
        if not observation.raised:
            return styled, observation
        refusals.append(observation)
    return context, refusals[0]


def calibrate(context: Context, seen: Observation) -> Context:
    case, operator = seen.case, context.operator
    context = replace(context, is_calibrated=True, memo=Memo())
    if operator.contract:
        style = replace(context.style, writes_grad=False)
        context = replace(context, style=style, reference_style=style)
    if operator.analytic and operator.contract:
        return context  # its author promises float64, and a closed form that draws the same numbers
    finest = min((roundoff(each.dtype) for each in case.cotangents.values()), default=0)
    is_narrowed = not operator.contract and finest > context.arithmetic.roundoff
    # On plain copies, since `seen` may be wrong for its layout.
    is_random, plain = draws(context.kernel(case), case)
    plain = plain or seen.answer.outputs
    context = replace(
        context,
        written_gradients=frozenset(seen.written_gradients),
        output_roundoff=finest if is_narrowed else 0.0,
        is_random=is_random,
    )
    if seen.written_gradients:  # `autograd.grad` skips a node that it sees no way from to them
        context = replace(context, style=replace(context.style, backward=True))
    if _reads_requires_grad(context, case, plain):
        context = replace(context, style=replace(context.style, needs_graph=True))
    context = _fit_indices(context, case)
    context = _fit_draws(context, case)  # also a kernel that seeds a generator of its own
    if operator.framework:
        context = _fit_reference(context, case, plain)
    if context.draws_differ or not context.has_reference:
        repeats = (draws(context.kernel(case), case)[1] for _ in range(3))
        is_repeatable = any(not each or resembles(each, plain) for each in repeats)
        context = replace(context, is_unrepeatable=not is_repeatable)
    return _fit_reference_constants(_fit_kernel_precision(context, case, plain), case)


def _reads_requires_grad(context: Context, case: Case, plain: Tensors) -> bool:
    """Return whether the forward raises, or gives other outputs, if no input needs a gradient."""
    with suppress(Raised):
        outputs = context.kernel(case).outputs(case.inputs)
        # An adapter holds its plain calls against its differentiated ones itself.
        is_same = all(same_values(outputs.get(name), each) for name, each in plain.items())
        return not (is_same or context.operator.discovered.adapters)
    return True


def _precisions(context: Context) -> Iterator[torch.dtype]:
    own = context.dtype.to_real()
    yield from (each for each in (torch.float64, torch.float32) if roundoff(each) < roundoff(own))
    yield own


def draws(function: Function, case: Case) -> tuple[bool, Tensors]:
    """Whether a forward draws from the seeded generators or is given its own, and its outputs."""
    seed_generators(function.seed, function.device)
    before = generator_state(function.device)
    try:
        outputs, _ = function.vjp(function.copies(case.inputs), case.wrt)
    except Raised:
        return False, {}
    has_drawn = case.call.takes_seed or generator_state(function.device) != before
    return has_drawn, {name: each.detach() for name, each in outputs.items()}


def _fit_indices(context: Context, case: Case) -> Context:
    """Indices that are no argument keep their values, whatever becomes of the extents."""
    operator = context.operator
    buffers = (each for module in operator.held_modules for each in Module.buffers(module))
    held = [
        each
        for each in (*operator.discovered.captured, *buffers)
        if each.dtype in (torch.int32, torch.int64) and is_ordinary(each)
        if each.ndim and each.numel()
    ]
    # A reference runs first, and refuses what is out of range.
    is_checked = not operator.discovered.is_raw or (
        context.has_reference and not operator.discovered.has_raw_reference
    )
    if is_checked or not (held and operator.example):
        return context
    return replace(context, unchecked_indices=tuple(int(each.max()) for each in held))


def _fit_draws(context: Context, case: Case) -> Context:
    own = context.dtype.to_real()
    with suppress(Raised):
        context = replace(
            context, kernel_draws_narrow=draws_in(own, context.kernel(case), case.inputs)
        )
        if context.operator.framework:
            is_narrow = draws_in(own, context.eager(case), case.inputs)
            context = replace(context, reference_draws_narrow=is_narrow)
    return context


def _fit_reference(context: Context, case: Case, plain: Tensors) -> Context:
    is_random, outputs = draws(context.reference(case), case)
    context = replace(context, draws_differ=is_random and not resembles(outputs, plain))
    for style in STYLES:
        with suppress(Raised):
            styled = replace(context, reference_style=style)
            styled.reference(case).answer(case.inputs, case.cotangents, case.differentiable)
            return styled
    return replace(context, reference_style=STYLES[0])


def _fit_kernel_precision(context: Context, case: Case, plain: Tensors) -> Context:
    ways = [(each, False) for each in _precisions(context)]
    if context.dtype.to_real() == torch.float32:
        ways.insert(1, (torch.float64, True))
    for precision, promotes in ways:
        context = replace(context, kernel_precision=precision, kernel_roundoff=roundoff(precision))
        context = replace(context, kernel_promotes=promotes, kernel_constants=None)
        context = _fit_kernel_constants(context, case)
        problem = context.own_problem(case, 0)
        with suppress(Raised):
            if _is_same_function(context, case, problem, plain):
                break
            if precision != context.dtype.to_real() and not promotes:
                context = replace(context, stray_precision=precision)
    else:
        return context
    if any(each.numel() for each in case.cotangents.values()) and case.differentiable:
        with suppress(Raised):  # a forward may insist on inputs that require a gradient
            real = measured_roundoff(problem.model, problem, context.kernel_roundoff)
            return replace(context, kernel_roundoff=real)
    return context


def _is_same_function(context: Context, case: Case, problem: Problem, plain: Tensors) -> bool:
    """Return whether a wider run resembles the plain one, if need be with the same free choices."""
    if resembles(problem.truth.outputs, plain):
        return True
    choices = FreeChoices.of(partial(context.kernel(case).outputs, case.inputs))
    return choices is not None and resembles(choices.followed_in(problem).truth.outputs, plain)


def _fit_kernel_constants(context: Context, case: Case) -> Context:
    if context.kernel_precision != context.dtype.to_real():
        with suppress(Raised):
            point = case.inputs, case.cotangents, case.differentiable
            found = dtype_constants(context.kernel(case), context.wide_kernel(case), *point)
            return replace(context, kernel_constants=found)
    return context


def _fit_reference_constants(context: Context, case: Case) -> Context:
    if context.reference_precision != context.dtype.to_real() and context.operator.framework:
        with suppress(Raised):
            point = case.inputs, case.cotangents, case.differentiable
            found = dtype_constants(context.eager(case), context.reference(case), *point)
            return replace(context, reference_constants=found)
    return context


def resembles(first: Tensors, second: Tensors) -> bool:
    """The same function, to the precision of the coarsest dtype and with room to spare."""
    for name, tensor in floating(second).items():
        if name not in first or first[name].shape != tensor.shape:
            return False
        finite = widen(tensor).isfinite()
        wide, other = (widen(t).where(finite, 0).nan_to_num(0, 0, 0) for t in (tensor, first[name]))
        if (wide - other).norm() > wide.norm() / 4 + 1e-3:
            return False
    return True
