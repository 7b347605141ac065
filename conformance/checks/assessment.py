"""Holding the kernel's outputs and gradients against their oracles, at one precision."""

from contextlib import suppress
from dataclasses import dataclass, field, replace

import torch

from conformance.boundary import Raised
from conformance.checks.case_result import Measurement, Reason
from conformance.checks.evaluation import Evaluation
from conformance.facts import Fact
from conformance.oracles.comparison import Comparison
from conformance.oracles.consistency import by_neighbours, confirmed_share, self_consistency
from conformance.oracles.graph_parts import is_right_by_parts
from conformance.oracles.mismatch import Mismatch, Part, unexplained
from conformance.oracles.problem import Assessment, Problem

_HUGE_GRADIENT = 2.0**64  # its square leaves float32's range, so a NaN there is no surprise


@dataclass
class AnswerAssessment:
    """Which tensors of the kernel's answer are right, and how the others are wrong."""

    mismatches: list[tuple[Problem, Mismatch]] = field(default_factory=list)
    outputs: dict[str, Comparison] = field(default_factory=dict)  # those that are right
    gradients: dict[str, Comparison] = field(default_factory=dict)
    agreement: dict[str, bool] = field(default_factory=dict)  # by oracle
    is_final: bool = False  # the forward leaves nothing more to judge

    @property
    def wrong(self) -> list[Mismatch]:
        """Return the mismatches that no kink or jump explains."""
        return unexplained([mismatch for _, mismatch in self.mismatches])

    @property
    def has_wrong_output(self) -> bool:
        return any(mismatch.part is Part.OUTPUT for mismatch in self.wrong)

    def add(self, problem: Problem, mismatches: list[Mismatch]) -> None:
        self.mismatches += [(problem, mismatch) for mismatch in mismatches]


def assess(evaluation: Evaluation, problem: Problem) -> AnswerAssessment:
    """Return the assessment of the outputs and, unless those are wrong, of the gradients."""
    outputs = _assess_outputs(evaluation, problem)
    assessed = AnswerAssessment(outputs=outputs.right)
    assessed.add(problem, outputs.mismatches)
    is_waived = bool({"forward", "precision"} & set(evaluation.context.allow))
    is_other_function = bool(outputs.wrong) and not is_waived
    assessed.is_final = is_other_function or outputs.is_singular
    is_blocked = is_other_function or (outputs.is_singular and not evaluation.avoids_jumps)
    if not is_blocked and problem.point.cotangents and evaluation.is_differentiable:
        assess_gradients = _against_itself if problem.is_own else _against_reference
        assess_gradients(evaluation, problem, evaluation.names, assessed)
    assessed.agreement = {problem.oracle_name: not assessed.wrong} | assessed.agreement
    return assessed


def measurement_of(evaluation: Evaluation, assessed: AnswerAssessment) -> Measurement:
    """Return how much is proved by the tensors that were right."""
    outputs, gradients = assessed.outputs, assessed.gradients
    evidence = gradients if evaluation.is_differentiable else outputs
    is_judged = any(right.is_informative for right in evidence.values())
    return Measurement(
        unjudged=None if is_judged else _why_unjudged(evaluation, assessed),
        share=max((right.share for right in (*outputs.values(), *gradients.values())), default=0),
        inputs=evaluation.names if evaluation.is_differentiable else [],
        resolutions={
            name: right.resolution for name, right in evidence.items() if right.resolution
        },
        zeros={name for name, right in gradients.items() if right.is_zero},
        outputs={name for name, right in outputs.items() if right.is_informative or right.is_zero},
    )


def _why_unjudged(evaluation: Evaluation, assessed: AnswerAssessment) -> Reason:
    if evaluation.is_differentiable and not evaluation.seen.tracked:
        return Reason.NO_GRADIENT
    if assessed.mismatches:
        return Reason.WRONG if assessed.wrong else Reason.SINGULAR
    if any(comparison.overflows for comparison in assessed.gradients.values()):
        return Reason.OVERFLOW
    return Reason.UNRESOLVED


def _assess_outputs(evaluation: Evaluation, problem: Problem) -> Assessment:
    is_measured = evaluation.options.measure and not evaluation.is_differentiable
    compared_in, comparisons = evaluation.right_outputs or (None, {})
    if compared_in is problem and not is_measured:
        return Assessment(dict(comparisons))
    is_exact_at_jumps = evaluation.context.has_contract
    return problem.assess_outputs(evaluation.seen.answer.outputs, is_exact_at_jumps, is_measured)


def _against_reference(
    evaluation: Evaluation, problem: Problem, names: list[str], assessed: AnswerAssessment
) -> None:
    """Record how the gradients compare with the reference's, or where it has none, the kernel's."""
    answer, case = evaluation.seen.answer, evaluation.case
    unreferenced = _without_reference(evaluation, problem, names)
    referenced = [name for name in names if name not in unreferenced]
    gradients = problem.assess_gradients(answer, referenced, evaluation.options.measure)
    assessed.gradients |= gradients.right
    assessed.add(problem, gradients.mismatches)
    # Where the reference's gradient is not finite and the kernel's is, differences must judge.
    if not (evaluation.context.has_contract or case.is_extreme):
        unreferenced += [
            name
            for name, comparison in gradients.right.items()
            if comparison.is_partial and problem.filled(answer)[name].isfinite().all()
        ]
    if not unreferenced:
        return
    own = evaluation.own_problem()
    own = own.at_roundoff(max(own.arithmetic.least_roundoff, problem.arithmetic.roundoff))
    with suppress(Raised):  # then these inputs stay unjudged
        has_same_outputs = own.truth.outputs.keys() == answer.outputs.keys()
        if has_same_outputs and not own.assess_outputs(answer.outputs).mismatches:
            _against_itself(evaluation, own, unreferenced, assessed)


def _without_reference(evaluation: Evaluation, problem: Problem, names: list[str]) -> list[str]:
    """Return the inputs about whose gradient the reference says nothing."""
    context, truth = evaluation.context, problem.truth.gradients
    if is_forward_only(evaluation, problem):
        return list(names)
    unshared = context.operator.discovered.unshared
    declared = [name for name in names if name in unshared or context.is_surrogate(name)]
    # Nobody has asked the reference for the gradient of an unmarked input, so it may have none.
    missing = [name for name in names if truth[name] is None and name not in declared]
    return declared + [name for name in missing if name in evaluation.case.unmarked]


def is_forward_only(evaluation: Evaluation, problem: Problem) -> bool:
    """Return whether the reference gives no gradient at all, and so judges the forward alone."""
    has_gradient = any(gradient is not None for gradient in problem.truth.gradients.values())
    return not (has_gradient or evaluation.context.has_contract)


def _against_itself(
    evaluation: Evaluation, problem: Problem, names: list[str], assessed: AnswerAssessment
) -> None:
    """Record whether the kernel's wide run fits its own forward, and this run fits that one."""
    answer, options = evaluation.seen.answer, evaluation.options
    may_take_parts = options.by_parts and not evaluation.context.traits.written_gradients
    if not options.differences or (may_take_parts and is_right_by_parts(problem)):
        gradients = problem.assess_gradients(answer, names)
        if not gradients.mismatches:
            for name, comparison in gradients.right.items():
                assessed.gradients[name] = replace(comparison, resolution=None)
            assessed.add(problem, _lost_to_overflow(evaluation, problem, names))
            return
    surrogates = [name for name in names if evaluation.context.is_surrogate(name)]
    derivatives = [name for name in names if name not in surrogates]
    resolutions, mismatches = self_consistency(problem, derivatives) if derivatives else ({}, [])
    if resolutions or unexplained(mismatches):
        assessed.agreement["numerical"] = not unexplained(mismatches)
    # A surrogate need not be the derivative, but must be finite where its neighbours are.
    not_finite = [name for name in surrogates if not problem.true_gradients[name].isfinite().all()]
    mismatches += [nearby for nearby in by_neighbours(problem, not_finite) if not nearby.is_finite]
    refuted = {mismatch.name for mismatch in unexplained(mismatches)}
    unrefuted = [name for name in names if name not in refuted]
    gradients = problem.assess_gradients(answer, unrefuted, options.measure)
    mismatches += gradients.mismatches
    if not gradients.wrong:
        mismatches += _lost_to_overflow(evaluation, problem, unrefuted)
    assessed.add(problem, mismatches)
    # Agreeing with itself shows nothing, unless differences have resolved that gradient.
    for name, comparison in gradients.right.items():
        if name in surrogates or (comparison.is_zero and (resolutions or surrogates)):
            assessed.gradients[name] = comparison
        elif name in resolutions:
            resolution = resolutions[name]
            assessed.gradients[name] = _resolved(evaluation, problem, name, comparison, resolution)


def _resolved(
    evaluation: Evaluation, problem: Problem, name: str, comparison: Comparison, resolution: float
) -> Comparison:
    """Return a gradient's comparison, with no finer a resolution than differences have had."""
    if comparison.resolution:
        return replace(comparison, resolution=max(comparison.resolution, resolution))
    got = evaluation.seen.answer.gradients[name]
    if evaluation.options.measure and got is not None:
        if share := confirmed_share(problem, name, got):
            return replace(comparison, resolution=share, is_informative=True)
    return comparison


def _lost_to_overflow(evaluation: Evaluation, problem: Problem, names: list[str]) -> list[Mismatch]:
    """Return the gradients that are NaN under a finite forward, though not in the wide run.

    The allowance excuses the overflows of its model, and here the model is the kernel itself.
    """
    answer, mismatches = evaluation.seen.answer, []
    for name in names:
        got, truth = answer.gradients[name], problem.true_gradients[name]
        if got is None or not got.isnan().any() or not truth.abs().max() < _HUGE_GRADIENT:
            continue
        if all(output.isfinite().all() for output in answer.outputs.values()):
            shares = torch.where(got.isnan(), torch.inf, 0.0)
            comparison = Comparison(torch.inf, True, None, torch.zeros_like(shares), shares)
            mismatch = problem.mismatch((Part.GRADIENT, name), got, truth, comparison)
            in_half = Fact.of(HALF_OVERFLOW=problem.arithmetic.dtype == torch.float16)
            mismatches.append(replace(mismatch, singularity=in_half))
    return mismatches
