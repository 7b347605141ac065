"""The checks of the outputs' number, shapes, dtypes and devices, and of their distribution.

A kernel may draw other random numbers than its oracle. The two must then agree in distribution,
and the kernel's gradient must fit its own forward.
"""

from collections.abc import Iterator
from contextlib import suppress

import torch

from conformance.boundary import Raised
from conformance.checks.calibration import is_random
from conformance.checks.case_result import Failure, Reason, Symptom, output_subject
from conformance.checks.context import MEDIUM
from conformance.checks.evaluation import Evaluation, failure_of_oracle
from conformance.checks.reuse import types_of
from conformance.dtypes import is_inexact
from conformance.execution.function import floating
from conformance.execution.transforms import LaidOut
from conformance.facts import Fact
from conformance.oracles.distribution import SEEDS, Difference, Draws
from conformance.oracles.mismatch import Part, index_of
from conformance.oracles.problem import Problem
from conformance.trees import Tensors


def check_outputs(evaluation: Evaluation) -> list[Failure]:
    """Get the oracle's answer, and return a final failure if the outputs cannot be held to it."""
    context, case, outputs = evaluation.context, evaluation.case, evaluation.seen.answer.outputs
    if context.traits.is_unrepeatable and not context.has_reference:
        evaluation.give_up(Reason.UNREPEATABLE)
        return []
    try:
        truth = evaluation.problem.truth
    except Raised as raised:
        return _why_oracle_raises(evaluation, raised)
    context.memo.keep_answer(case, truth)
    failures = differing_shapes(outputs, truth.outputs) or _differing_types(evaluation)
    is_comparable = all(Fact.WIDER_OUTPUT in failure.facts for failure in failures)
    is_meant = context.oracle_rules_everywhere or case.is_extreme or evaluation.is_example
    if is_comparable and not is_meant and (name := _undefined_output(evaluation)):
        claim = f"{output_subject(name)} is not finite"
        return [Failure("forward", name, claim, facts=Fact.NOT_FINITE, is_final=True)]
    return failures


def differing_shapes(got: Tensors, expected: Tensors) -> list[Failure]:
    """Return a failure for the first output that differs in its presence, kind or shape."""
    if got.keys() != expected.keys():
        ours, theirs = (", ".join(outputs) or "no tensor" for outputs in (got, expected))
        return [_failure("output", f"The kernel returns {ours}, but the reference {theirs}")]
    for name in got:
        for describe in (_kind, _shape):
            ours, theirs = describe(got[name]), describe(expected[name])
            if ours != theirs:
                claim = f"{output_subject(name)} is {ours}, but the reference's is {theirs}"
                return [_failure(name, claim)]
    return []


def _why_oracle_raises(evaluation: Evaluation, raised: Raised) -> list[Failure]:
    """Return the kernel's wrong shapes if they are the cause, or else that there is no oracle."""
    context, case = evaluation.context, evaluation.case
    # The cotangents were cut to the kernel's outputs, which may be what does not fit.
    with suppress(Raised):
        expected = evaluation.problem.oracle.answer(case.inputs, {}, ()).outputs
        if failures := differing_shapes(evaluation.seen.answer.outputs, expected):
            return failures
    if context.has_own_closed_form:
        raise raised.error from None  # a closed form must take its own domain
    return [failure_of_oracle(context, case, raised)]


def _differing_types(evaluation: Evaluation) -> list[Failure]:
    """Return a failure for each output whose dtype or device is not the reference's.

    That takes a run of the reference in the tested dtype, which is left out if the same types have
    been right before, with the same options.
    """
    context, case, outputs = evaluation.context, evaluation.case, evaluation.seen.answer.outputs
    if not context.operator.framework or case.call.largest > MEDIUM:
        return []
    types = types_of(case, outputs, evaluation.problem.truth.outputs)
    if types in context.memo.right_types:
        return []
    try:
        eager = context.eager(case).outputs(case.inputs)
    except Raised:  # it need not take the tested dtype
        return []
    failures = []
    for name, output in outputs.items():
        expected = eager.get(name, output)
        if output.dtype != expected.dtype:
            claim = f"has dtype {output.dtype}, the reference's {expected.dtype}"
            is_wider = output.itemsize > expected.itemsize
            is_half = output.dtype in (torch.float16, torch.bfloat16) and not is_wider
            facts = Fact.of(WIDER_OUTPUT=is_wider, FITS_EXAMPLE=is_half, ROUNDED=is_half)
            failures.append(_failure(name, f"{output_subject(name)} {claim}", facts))
        if output.device != expected.device:
            claim = f"has device {output.device}, the reference's {expected.device}"
            failures.append(_failure(name, f"{output_subject(name)} {claim}"))
    if eager and not failures:
        context.memo.right_types.add(types)
    return failures


def _undefined_output(evaluation: Evaluation) -> str:
    """Return the first output that the oracle does not define, if there is one.

    Minus infinity is a value if the kernel has it too, or if it masks a score. But a function may
    also give it outside its domain, where another formula gives NaN.
    """
    problem, outputs = evaluation.problem, evaluation.seen.answer.outputs
    for name, truth in floating(problem.truth.outputs).items():
        if not truth.is_complex() and not truth.sum().isfinite():
            got = outputs[name].to(truth)
            differs = truth.isneginf() & (got != truth)
            if differs.any() and not evaluation.case.leaves_range:
                differs &= got.isnan() | ~problem.masked(name)
            if (truth.isnan() | truth.isposinf() | differs).any():
                return name
    return ""


def _failure(target: str, claim: str, facts: Fact = Fact.NONE) -> Failure:
    facts |= Fact.FORWARD
    return Failure("forward", target, claim, Symptom.IN_FORWARD, facts=facts, is_final=True)


def _shape(tensor: torch.Tensor) -> str:
    return f"of shape {tuple(tensor.shape)}"


def _kind(tensor: torch.Tensor) -> str:
    if tensor.is_complex():
        return "complex"
    return "real" if is_inexact(tensor.dtype) else "integer"


def check_draws(evaluation: Evaluation) -> Iterator[Failure]:
    """Compare distributions over many seeds, if chance is why the outputs are not the oracle's."""
    context, case, options = evaluation.context, evaluation.case, evaluation.options
    if context.needs_no_calibration:
        return
    if not _differing_outputs(evaluation, evaluation.problem):
        if _may_hide_other_mask(evaluation) and evaluation.allows(Fact.OTHER_DRAWS):
            _use_own_mask(evaluation)
        return
    allowed = _allowances(evaluation)
    kernel, oracle = LaidOut(evaluation.kernel(), case.layouts), evaluation.problem.model
    is_kernel_random = context.traits.is_unrepeatable or is_random(kernel, case)
    if not (is_kernel_random and is_random(oracle, case)):
        return  # the values are simply wrong, as the next check will say
    samples = Draws((kernel, oracle), case.inputs, evaluation.seen.answer.outputs)
    if samples.are_constant(_differing_outputs(evaluation, evaluation.problem)):
        return  # numbers are drawn, but not for these outputs
    # It takes hundreds of calls, so where the masks never match only some cases get it.
    never_matches = context.traits.draws_differ and case.is_contiguous
    is_due = options.state or options.poison or not never_matches
    if is_due and (difference := samples.difference(allowed)):
        yield _distribution_failure(evaluation, difference)
        return
    _use_own_mask(evaluation)
    claim = "The output is not the oracle's under one seed"
    yield Failure("forward", "output", claim, facts=Fact.OTHER_DRAWS, is_final=True)


def _differing_outputs(evaluation: Evaluation, problem: Problem) -> list[str]:
    """Return the outputs that are not the oracle's. If none is, keep the comparisons for reuse."""
    outputs, truth = evaluation.seen.answer.outputs, problem.truth.outputs
    comparisons = {
        name: problem.compare((Part.OUTPUT, name), outputs[name], truth[name]) for name in outputs
    }
    differing = [name for name in outputs if comparisons[name].is_wrong]
    if not differing:
        evaluation.right_outputs = problem, comparisons
    return differing


def _may_hide_other_mask(evaluation: Evaluation) -> bool:
    """Return whether equal outputs may come from different masks, as where those meet zeros."""
    traits, case = evaluation.context.traits, evaluation.case
    may_differ = traits.is_random and (traits.draws_differ or not case.is_contiguous)
    return may_differ and not all(tensor.all() for tensor in floating(case.inputs).values())


def _allowances(evaluation: Evaluation) -> dict[str, float]:
    """Return, for each output, how far apart rounding can move the two runs' entries."""
    problem, allowances = evaluation.problem, {}
    for name, got in evaluation.seen.answer.outputs.items():
        truth = problem.truth.outputs[name]
        allowed = problem.compare((Part.OUTPUT, name), got, truth, measure=True).allowed
        allowances[name] = 0.0 if allowed is None else 2 * allowed.nan_to_num(0, 0).max().item()
    return allowances


def _use_own_mask(evaluation: Evaluation) -> None:
    """Have the later checks hold the kernel to itself, run so that it draws the same again."""
    wide = evaluation.context.with_widening(keeps_layouts=True)
    for context in (wide, wide.with_precision(wide.dtype.to_real())):
        with suppress(Raised):
            problem = context.own_problem(evaluation.case, evaluation.options.samples)
            if not _differing_outputs(evaluation, problem):
                evaluation.problem = problem
                return
    evaluation.give_up(Reason.UNREPEATABLE)


def _distribution_failure(evaluation: Evaluation, difference: Difference) -> Failure:
    name, position, (ours, theirs) = difference
    output, what = evaluation.seen.answer.outputs[name], "its entries have a mean size of"
    if position is not None:
        entry = position // 2 if output.is_complex() else position
        what = f"entry {list(index_of(entry, output.shape))} has a mean of"
    other = "the reference" if evaluation.context.has_reference else "a contiguous, wider run"
    detail = f"Over {SEEDS} seeds {what} {ours:.4g}, and in {other} {theirs:.4g}."
    claim = f"{output_subject(name)} has the wrong distribution"
    return Failure("forward", name, claim, detail=detail, facts=Fact.FORWARD, is_final=True)
