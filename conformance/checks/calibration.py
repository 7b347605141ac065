"""What the first case shows of a kernel and its reference. Each step returns a new context."""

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
from conformance.execution.function import Function, floating, same_values
from conformance.execution.isolation import generator_state, seed_generators
from conformance.execution.observation import Observation, observe
from conformance.execution.torch_function import STYLES
from conformance.execution.wide_run import Substitutes, draws_in, dtype_constants
from conformance.generator.case import Case
from conformance.oracles.choices import FreeChoices
from conformance.oracles.consistency import measured_roundoff
from conformance.oracles.problem import Problem
from conformance.trees import Tensors

_REPEATS = 3  # calls under one seed, of which one must give the first call's outputs again
# Two runs resemble each other within this share of the norm, plus this much.
_RESEMBLING_SHARE, _RESEMBLING_FLOOR = 1 / 4, 1e-3


def fit_reference_precision(context: Context, case: Case) -> Context:
    """Return the context with the widest dtype that the reference takes.

    The dtypes are tried from float64 down to the tested one. If the reference raises in that too,
    its error is passed on.
    """
    if context.operator.discovered.has_interpreted_reference and not context.is_double:
        unrounded = context.with_reference_widening(precision=torch.float64, is_unrounded=True)
        with suppress(Raised):
            unrounded.reference(case).outputs(case.inputs)
            return unrounded
    for precision in _precisions(context):
        context = context.with_reference_widening(precision=precision)
        try:
            context.reference(case).outputs(case.inputs)
            break
        except Raised:
            if precision == context.dtype.to_real():
                raise
    return context


def fit_style(context: Context, case: Case) -> tuple[Context, Observation]:
    """Return the context with the first style in which the kernel does not raise, and that run.

    If it raises in all of them, the run is the one in the default style.
    """
    refusals = []
    for style in STYLES:
        styled = replace(context, style=style)
        seen = observe(styled.kernel(case), case)
        if not seen.raised:
            return styled, seen
        refusals.append(seen)
    return context, refusals[0]


def calibrate(context: Context, seen: Observation) -> Context:
    """Return the context with all that can be learnt from a case that the kernel has accepted."""
    case, context = seen.case, replace(context, is_calibrated=True, memo=Memo())
    contract = context.operator.contract
    if contract:  # it promises to return its gradients, and outputs as wide as its inputs
        context = context.with_style(writes_grad=False)
        context = replace(context, reference_style=context.style)
    if context.needs_no_calibration:
        return context
    finest = min((roundoff(tensor.dtype) for tensor in case.cotangents.values()), default=0)
    has_narrow_outputs = not contract and finest > context.arithmetic.roundoff
    # These outputs come from contiguous copies, since `seen` may be wrong for its layout.
    has_drawn, outputs = seeded_forward(context.kernel(case), case)
    outputs = outputs or seen.answer.outputs
    context = context.with_traits(
        is_random=has_drawn,
        output_roundoff=finest if has_narrow_outputs else 0.0,
        written_gradients=frozenset(seen.written_gradients),
        unchecked_indices=_unchecked_indices(context),
    )
    if seen.written_gradients:  # `autograd.grad` skips a node that it sees no way from to them
        context = context.with_style(backward=True)
    if _reads_requires_grad(context, case, outputs):
        context = context.with_style(needs_graph=True)
    context = _fit_draws(context, case)
    if context.operator.framework:
        context = _fit_reference(context, case, outputs)
    if context.traits.draws_differ or not context.has_reference:
        repeats = (seeded_forward(context.kernel(case), case)[1] for _ in range(_REPEATS))
        # A repeat that raises has no outputs, and is not blamed here.
        is_repeatable = any(not again or resembles(again, outputs) for again in repeats)
        context = context.with_traits(is_unrepeatable=not is_repeatable)
    context = _fit_kernel_precision(context, case, outputs)
    if context.operator.framework:
        constants = _constants(context, case, context.eager(case), context.reference(case))
        context = context.with_reference_widening(constants=constants)
    return context


def seeded_forward(function: Function, case: Case) -> tuple[bool, Tensors]:
    """Return whether a forward uses random numbers that our seed fixes, and its outputs.

    If it raises, it counts as not random and has no outputs.
    """
    seed_generators(function.seed, function.device)
    before = generator_state(function.device)
    try:
        outputs, _ = function.vjp(function.copies(case.inputs), case.wrt)
    except Raised:
        return False, {}
    has_drawn = case.call.takes_seed or generator_state(function.device) != before
    return has_drawn, {name: output.detach() for name, output in outputs.items()}


def is_random(function: Function, case: Case) -> bool:
    """Return whether a forward uses random numbers that our seed fixes."""
    return seeded_forward(function, case)[0]


def resembles(outputs: Tensors, expected: Tensors) -> bool:
    """Return whether two runs give the same outputs, so loosely that no rounding matters."""
    for name, tensor in floating(expected).items():
        if name not in outputs or outputs[name].shape != tensor.shape:
            return False
        is_finite = widen(tensor).isfinite()
        wanted = widen(tensor).where(is_finite, 0)
        got = widen(outputs[name]).where(is_finite, 0).nan_to_num(0, 0, 0)
        if (wanted - got).norm() > _RESEMBLING_SHARE * wanted.norm() + _RESEMBLING_FLOOR:
            return False
    return True


def _precisions(context: Context) -> list[torch.dtype]:
    """Return the dtypes that a wide run may have, from the widest down to the tested one."""
    tested = context.dtype.to_real()
    wider = [wide for wide in (torch.float64, torch.float32) if roundoff(wide) < roundoff(tested)]
    return [*wider, tested]


def _unchecked_indices(context: Context) -> tuple[int, ...]:
    """Return the largest index in each tensor that a raw kernel holds besides its arguments.

    Such indices keep their values, however short the axes of a case become.
    """
    operator, discovered = context.operator, context.operator.discovered
    # A reference runs first, and refuses what is out of range.
    is_guarded = context.has_reference and not discovered.has_raw_reference
    if is_guarded or not (discovered.is_raw and operator.example):
        return ()
    buffers = (buffer for module in operator.held_modules for buffer in Module.buffers(module))
    return tuple(
        int(tensor.max())
        for tensor in (*discovered.captured, *buffers)
        if tensor.dtype in (torch.int32, torch.int64) and is_ordinary(tensor)
        if tensor.ndim and tensor.numel()
    )


def _reads_requires_grad(context: Context, case: Case, outputs: Tensors) -> bool:
    """Return whether the forward raises, or gives other outputs, if no input needs a gradient."""
    try:
        untracked = context.kernel(case).outputs(case.inputs)
    except Raised:
        return True
    if context.operator.discovered.adapters:
        return False  # an adapter holds its plain calls against its differentiated ones itself
    return not all(same_values(untracked.get(name), outputs[name]) for name in outputs)


def _fit_draws(context: Context, case: Case) -> Context:
    """Return the context with whether kernel and reference draw numbers in the tested dtype.

    This also covers a kernel that seeds a generator of its own, and so does not count as random.
    """
    tested = context.dtype.to_real()
    with suppress(Raised):
        draws_narrow = draws_in(tested, context.kernel(case), case.inputs)
        context = context.with_widening(draws_narrow=draws_narrow)
        if context.operator.framework:
            draws_narrow = draws_in(tested, context.eager(case), case.inputs)
            context = context.with_reference_widening(draws_narrow=draws_narrow)
    return context


def _fit_reference(context: Context, case: Case, outputs: Tensors) -> Context:
    """Return the context with the reference's style, and whether it draws as the kernel does."""
    has_drawn, expected = seeded_forward(context.reference(case), case)
    context = context.with_traits(draws_differ=has_drawn and not resembles(expected, outputs))
    for style in STYLES:
        with suppress(Raised):
            styled = replace(context, reference_style=style)
            styled.reference(case).answer(case.inputs, case.cotangents, case.differentiable)
            return styled
    return replace(context, reference_style=STYLES[0])


def _fit_kernel_precision(context: Context, case: Case, outputs: Tensors) -> Context:
    """Return the context with the widest run in which the kernel is still the same function."""
    tested = context.dtype.to_real()
    if context.operator.discovered.is_interpreted and not context.is_double:
        unrounded = context.with_precision(torch.float64).with_widening(is_unrounded=True)
        problem = unrounded.own_problem(case, 0)
        with suppress(Raised):
            if _is_same_function(unrounded, case, problem, outputs):
                return _fit_real_roundoff(unrounded, case, problem)
    attempts = [(precision, False) for precision in _precisions(context)]
    if tested == torch.float32:
        attempts.insert(1, (torch.float64, True))
    for precision, promotes in attempts:
        context = context.with_precision(precision).with_widening(promotes=promotes, constants=None)
        constants = _constants(context, case, context.kernel(case), context.wide_kernel(case))
        context = context.with_widening(constants=constants)
        problem = context.own_problem(case, 0)
        with suppress(Raised):
            if _is_same_function(context, case, problem, outputs):
                return _fit_real_roundoff(context, case, problem)
            if precision != tested and not promotes:
                context = context.with_traits(stray_precision=precision)
    return context


def _is_same_function(context: Context, case: Case, problem: Problem, outputs: Tensors) -> bool:
    """Return whether a wider run resembles the plain one, if need be with the same free choices."""
    if resembles(problem.truth.outputs, outputs):
        return True
    choices = FreeChoices.of(partial(context.kernel(case).outputs, case.inputs))
    return choices is not None and resembles(choices.followed_in(problem).truth.outputs, outputs)


def _fit_real_roundoff(context: Context, case: Case, problem: Problem) -> Context:
    """Return the context with the roundoff that differences measure in the kernel's wide run."""
    if case.differentiable and any(cotangent.numel() for cotangent in case.cotangents.values()):
        with suppress(Raised):  # a forward may insist on inputs that require a gradient
            measured = measured_roundoff(problem.model, problem, context.widening.real_roundoff)
            return context.with_widening(real_roundoff=measured)
    return context


def _constants(context: Context, case: Case, plain: Function, wide: Function) -> Substitutes | None:
    """Return the constants, such as an `eps`, that a function picks by the dtype of its inputs."""
    if wide.precision != context.dtype.to_real():
        with suppress(Raised):
            return dtype_constants(plain, wide, case.inputs, case.cotangents, case.differentiable)
    return None
