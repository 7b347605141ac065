"""The check of a kernel that draws other random numbers than its oracle.

The two must then agree in distribution, and the kernel's gradient must fit its own forward.
"""

from contextlib import suppress

from conformance.boundary import Raised
from conformance.checks.calibration import is_random
from conformance.checks.case_result import (
    CaseResult,
    Failed,
    Failure,
    Passed,
    Reason,
    Unjudged,
    output_subject,
)
from conformance.checks.evaluation import Evaluation
from conformance.execution.function import floating
from conformance.execution.transforms import LaidOut
from conformance.facts import Fact
from conformance.oracles.distribution import SEEDS, Difference, Draws
from conformance.oracles.mismatch import Part, index_of
from conformance.oracles.problem import Problem


def check_draws(evaluation: Evaluation) -> CaseResult:
    """Compare distributions over many seeds, if chance is why the outputs are not the oracle's."""
    context, case, options = evaluation.context, evaluation.case, evaluation.options
    if context.needs_no_calibration:
        return Passed()
    if not _differing_outputs(evaluation, evaluation.problem):
        needs_own_mask = _may_hide_other_mask(evaluation) and evaluation.allows(Fact.OTHER_DRAWS)
        return _use_own_mask(evaluation) if needs_own_mask else Passed()
    allowed = _allowances(evaluation)
    kernel, oracle = LaidOut(evaluation.kernel(), case.layouts), evaluation.problem.model
    is_kernel_random = context.traits.is_unrepeatable or is_random(kernel, case)
    if not (is_kernel_random and is_random(oracle, case)):
        return Passed()  # the values are simply wrong, as the next check will say
    samples = Draws((kernel, oracle), case.inputs, evaluation.seen.answer.outputs)
    if samples.are_constant(_differing_outputs(evaluation, evaluation.problem)):
        return Passed()  # numbers are drawn, but not for these outputs
    # It takes hundreds of calls, so where the masks never match only some cases get it.
    never_matches = context.traits.draws_differ and case.is_contiguous
    is_due = options.state or options.poison or not never_matches
    if is_due and (difference := samples.difference(allowed)):
        return Failed([_failure(evaluation, difference)], is_final=True)
    claim = "The output is not the oracle's under one seed"
    failure = Failure("forward", "output", claim, facts=Fact.OTHER_DRAWS)
    return Failed([failure], _use_own_mask(evaluation), is_final=True)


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


def _use_own_mask(evaluation: Evaluation) -> Passed | Unjudged:
    """Have the later checks hold the kernel to itself, run so that it draws the same again."""
    wide = evaluation.context.with_widening(keeps_layouts=True)
    for context in (wide, wide.with_precision(wide.dtype.to_real())):
        with suppress(Raised):
            problem = context.own_problem(evaluation.case, evaluation.options.samples)
            if not _differing_outputs(evaluation, problem):
                evaluation.problem = problem
                return Passed()
    return Unjudged(Reason.UNREPEATABLE, is_final=True)


def _failure(evaluation: Evaluation, difference: Difference) -> Failure:
    name, position, (ours, theirs) = difference
    output, what = evaluation.seen.answer.outputs[name], "its entries have a mean size of"
    if position is not None:
        entry = position // 2 if output.is_complex() else position
        what = f"entry {list(index_of(entry, output.shape))} has a mean of"
    other = "the reference" if evaluation.context.has_reference else "a contiguous, wider run"
    detail = f"Over {SEEDS} seeds {what} {ours:.4g}, and in {other} {theirs:.4g}."
    claim = f"{output_subject(name)} has the wrong distribution"
    return Failure("forward", name, claim, detail=detail, facts=Fact.FORWARD)
