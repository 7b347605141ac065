"""`forward`, where kernel and oracle draw other random numbers: they must agree in distribution."""

from contextlib import suppress
from dataclasses import replace

from conformance.boundary import Raised
from conformance.checks.calibration import draws
from conformance.checks.case_result import (
    CaseResult,
    Failed,
    Failure,
    Passed,
    Reason,
    Unjudged,
    subject,
)
from conformance.checks.evaluation import Evaluation
from conformance.dtypes import roundoff
from conformance.execution.function import floating
from conformance.execution.transforms import LaidOut
from conformance.facts import Fact
from conformance.oracles.distribution import SEEDS, Difference, Draws
from conformance.oracles.mismatch import Part, index_of
from conformance.oracles.problem import Problem


def run(evaluation: Evaluation) -> CaseResult:
    context, case, options = evaluation.context, evaluation.case, evaluation.options
    if context.operator.contract and context.operator.analytic:
        return Passed()  # its author promises a closed form that draws the same numbers
    allowed = _tolerances(evaluation, evaluation.problem)
    if allowed is None:
        # Where a mask meets zeros, equal outputs do not show that it is the same mask.
        may_differ = context.is_random and (context.draws_differ or not case.is_contiguous)
        has_zeros = may_differ and not all(each.all() for each in floating(case.inputs).values())
        is_own = has_zeros and evaluation.allows(Fact.OTHER_DRAWS)
        return _use_own_mask(evaluation) if is_own else Passed()
    kernel, oracle = LaidOut(context.kernel(case), case.layouts), evaluation.problem.model
    if not (context.is_unrepeatable or draws(kernel, case)[0]) or not draws(oracle, case)[0]:
        return Passed()  # then the values are simply wrong
    samples = Draws((kernel, oracle), case.inputs, evaluation.seen.answer.outputs)
    if samples.are_constant(_differing(evaluation, evaluation.problem)):
        return Passed()  # the numbers are drawn, but not for these outputs
    # It takes hundreds of calls, so where the masks never match only some cases get it.
    is_due = options.state or options.poison or not (context.draws_differ and case.is_contiguous)
    if is_due and (difference := samples.difference(allowed)):
        return Failed([_failure(evaluation, difference)], is_final=True)
    claim = "The output is not the oracle's under one seed"
    failure = Failure("forward", "output", claim, facts=Fact.OTHER_DRAWS)
    return Failed([failure], _use_own_mask(evaluation), is_final=True)


def _differing(evaluation: Evaluation, problem: Problem) -> list[str]:
    outputs, truth = evaluation.seen.answer.outputs, problem.truth.outputs
    comparisons = {
        name: problem.compare((Part.OUTPUT, name), outputs[name], truth[name]) for name in outputs
    }
    differing = [name for name in outputs if comparisons[name].is_wrong]
    if not differing:
        evaluation.right_outputs = problem, comparisons
    return differing


def _tolerances(evaluation: Evaluation, problem: Problem) -> dict[str, float] | None:
    """How far rounding moves each output. None if they all match the problem's, mask and all."""
    outputs, truth = evaluation.seen.answer.outputs, problem.truth.outputs
    if not _differing(evaluation, problem):
        return None
    allowed = dict.fromkeys(outputs, 0.0)
    for name, got in outputs.items():
        each = problem.compare((Part.OUTPUT, name), got, truth[name], measure=True).allowed
        allowed[name] = 0.0 if each is None else 2 * each.nan_to_num(0, 0).max().item()
    return allowed


def _use_own_mask(evaluation: Evaluation) -> Passed | Unjudged:
    """Have the later checks hold the kernel to itself, run so that it draws the same again."""
    context = replace(evaluation.context, keeps_layouts=True)
    own = context.dtype.to_real()
    for each in (context, replace(context, kernel_precision=own, kernel_roundoff=roundoff(own))):
        with suppress(Raised):
            problem = each.own_problem(evaluation.case, evaluation.options.samples)
            if _tolerances(evaluation, problem) is None:
                evaluation.problem = problem
                return Passed()
    return Unjudged(Reason.UNREPEATABLE, is_final=True)


def _failure(evaluation: Evaluation, difference: Difference) -> Failure:
    name, position, (ours, theirs) = difference
    output, what = evaluation.seen.answer.outputs[name], "its entries have a mean size of"
    if position is not None:
        index = index_of(position // (1 + output.is_complex()), output.shape)
        what = f"entry {list(index)} has a mean of"
    other = "the reference" if evaluation.context.has_reference else "a contiguous, wider run"
    detail = f"Over {SEEDS} seeds {what} {ours:.4g}, and in {other} {theirs:.4g}."
    claim = f"{subject((Part.OUTPUT, name))} has the wrong distribution"
    return Failure("forward", name, claim, detail=detail, facts=Fact.FORWARD)
