"""Whether the outputs and gradients have the right values. `diagnosis` names the check."""

from dataclasses import dataclass, field, replace

import torch

from conformance.checks.contract import holds
from conformance.dtypes import SINGLE_ROUNDOFF
from conformance.facts import Fact
from conformance.judging.case_result import (
    CaseResult,
    Failed,
    Failure,
    Measurement,
    Passed,
    Reason,
    Unjudged,
)
from conformance.judging.diagnosis import diagnose
from conformance.judging.evaluation import Evaluation
from conformance.oracles.comparison import Comparison
from conformance.oracles.consistency import Resolutions, self_consistency
from conformance.oracles.mismatch import Mismatch, Part, unexplained
from conformance.oracles.problem import Assessment, Problem


@dataclass
class _Values:
    """The kernel's answer, held against one problem."""

    problem: Problem
    outputs: Assessment
    gradients: Assessment = field(default_factory=Assessment)
    own: list[Mismatch] = field(default_factory=list)  # against the kernel's own forward
    resolutions: Resolutions = field(default_factory=dict)  # of those differences
    is_final: bool = False  # the forward leaves nothing more to judge

    @property
    def mismatches(self) -> list[Mismatch]:
        return self.outputs.mismatches + self.own + self.gradients.mismatches

    @property
    def agreement(self) -> dict[str, bool]:
        agreement = {self.problem.oracle_name: not unexplained(self.mismatches)}
        if unexplained(self.own) or self.resolutions:
            agreement["numerical"] = not unexplained(self.own)
        return agreement


def run(evaluation: Evaluation) -> CaseResult:
    problem = evaluation.problem
    values = best = _assess(evaluation, problem)
    facts = Fact.NONE
    if unexplained(values.mismatches):
        if problem.arithmetic.roundoff < SINGLE_ROUNDOFF:
            single = _assess(evaluation, problem.at_roundoff(SINGLE_ROUNDOFF))
            if not unexplained(single.mismatches):
                best, facts = single, Fact.FITS_FLOAT32 | _own_derivative(evaluation, values)
        if Fact.GUESSED in evaluation.facts and problem.neighbourhood.has_jump:
            facts |= Fact.BESIDE_JUMP
    otherwise = _credit(evaluation, best)
    if not values.mismatches:
        return otherwise
    failures = [_failure(evaluation, each, facts) for each in values.mismatches]
    return Failed(failures, otherwise, is_final=values.is_final, agreement=values.agreement)


def _is_differentiable(evaluation: Evaluation) -> bool:
    contract = evaluation.context.operator.contract
    return not contract or bool(holds(contract.differentiable, evaluation.case))


def _assess(evaluation: Evaluation, problem: Problem) -> _Values:
    context, answer, names = evaluation.context, evaluation.seen.answer, evaluation.names
    outputs = problem.assess_outputs(answer.outputs, exact_at_jumps=bool(context.operator.contract))
    is_waived = bool({"forward", "precision"} & set(context.allow))
    values = _Values(problem, outputs)
    values.is_final = outputs.is_singular or bool(outputs.wrong and not is_waived)
    if values.is_final or not problem.point.cotangents or not _is_differentiable(evaluation):
        return values
    if not context.has_reference:
        values.resolutions, values.own = self_consistency(problem, names)
        names = [name for name in names if all(e.name != name for e in unexplained(values.own))]
    values.gradients = problem.assess_gradients(answer, names, evaluation.options.measure)
    if not context.has_reference and not values.gradients.wrong:
        values.gradients.mismatches += _lost_to_overflow(evaluation, problem, names)
    return values


def _lost_to_overflow(evaluation: Evaluation, problem: Problem, names: list[str]) -> list[Mismatch]:
    """NaN gradients under a finite forward, which the kernel's own wider run does not have.

    The tolerance excuses the overflows of its model, and here the model is the kernel. Only
    float16 is so narrow that an honest formula leaves its range.
    """
    answer, mismatches = evaluation.seen.answer, []
    for name in names if problem.arithmetic.dtype != torch.float16 else ():
        got, truth = answer.gradients[name], problem.true_gradients[name]
        if got is None or not got.isnan().any() or not truth.abs().max() < 2.0**64:
            continue
        if all(each.isfinite().all() for each in answer.outputs.values()):
            shares = torch.where(got.isnan(), torch.inf, 0.0)
            comparison = Comparison(torch.inf, True, None, torch.zeros_like(shares), shares)
            mismatches.append(problem.mismatch((Part.GRADIENT, name), got, truth, comparison))
    return mismatches


def _own_derivative(evaluation: Evaluation, values: _Values) -> Fact:
    """Whether a float64 kernel that is not quite the reference at least fits its own forward."""
    context = evaluation.context
    is_double = Fact.DOUBLE_EXAMPLE in evaluation.facts and not context.is_narrow
    if not (is_double and context.has_reference and values.outputs.wrong):
        return Fact.NONE
    own = context.own_problem(evaluation.case, evaluation.options.samples)
    return Fact.of(SELF_CONSISTENT=not unexplained(self_consistency(own, evaluation.names)[1]))


def _failure(evaluation: Evaluation, mismatch: Mismatch, facts: Fact) -> Failure:
    failure = diagnose(evaluation, mismatch)
    if mismatch.singularity:
        return failure
    if Fact.FITS_FLOAT32 in facts and failure.check in ("forward", "gradient"):
        check = "contract" if Fact.CONTRACT in evaluation.facts else "precision"
        failure = replace(failure, check=check, detail="It is accurate to float32, not to float64.")
    facts |= Fact.of(OUTPUT=mismatch.part is Part.OUTPUT, FORWARD=failure.check == "forward")
    return replace(failure, facts=facts)


def _credit(evaluation: Evaluation, values: _Values) -> Passed | Unjudged:
    """What the tensors that were right amount to."""
    outputs, gradients = values.outputs.right.values(), values.gradients.right.values()
    is_checked = evaluation.context.has_reference or bool(values.resolutions)
    is_judged = is_checked and any(each.is_informative for each in gradients)
    resolution = max((each.resolution or 0.0 for each in gradients), default=0.0)
    if resolution:
        resolution = max(resolution, min(values.resolutions.values(), default=0.0))
    if not _is_differentiable(evaluation):
        is_judged = any(each.is_informative for each in outputs)
    if is_judged:
        share = max(each.share for each in (*outputs, *gradients))
        least = 0.0 if values.problem is evaluation.problem else SINGLE_ROUNDOFF
        measurement = Measurement(share, resolution or None, least)
        return Passed(measurement, is_final=values.is_final, agreement=values.agreement)
    reason = Reason.UNRESOLVED
    if not evaluation.seen.tracked:
        reason = Reason.NO_GRADIENT
    elif values.mismatches:
        reason = Reason.SINGULAR
    elif any(each.overflows for each in gradients):
        reason = Reason.OVERFLOW
    return Unjudged(reason, is_final=values.is_final, agreement=values.agreement)
