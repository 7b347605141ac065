"""The check of whether outputs and gradients have the right values.

`assessment` holds the answer against its oracles. If it is wrong there, this module tries the
readings that the policy may accept: with the kernel's own free choices, beside a jump, and at a
coarser precision. `diagnosis` then names the check to which each remaining mismatch belongs.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from conformance.boundary import Raised
from conformance.checks.assessment import AnswerAssessment, assess, measurement_of
from conformance.checks.case_result import CaseResult, Failed, Failure, Passed
from conformance.checks.diagnosis import diagnose
from conformance.checks.evaluation import Evaluation
from conformance.checks.replicas import describe_ranks
from conformance.checks.reuse import are_same
from conformance.dtypes import SINGLE_ROUNDOFF, roundoff
from conformance.execution.observation import rerun
from conformance.facts import Fact
from conformance.generator.axes import cotangent_of
from conformance.generator.layouts import layout_of
from conformance.oracles.choices import FreeChoices
from conformance.oracles.consistency import self_consistency
from conformance.oracles.mismatch import Mismatch, Part, unexplained
from conformance.oracles.problem import Problem


def check_values(evaluation: Evaluation) -> CaseResult:
    """Return a failure for each wrong tensor, and how closely the others were seen to be right."""
    assessed = assess(evaluation, evaluation.problem)
    if assessed.mismatches and evaluation.renew_truth():
        assessed = assess(evaluation, evaluation.problem)
    assessed = _beside_jumps(evaluation, _with_free_choices(evaluation, assessed))
    # This is the assessment that counts if the policy excuses every mismatch.
    best, least_roundoff, facts = _at_coarser_precision(evaluation, assessed)
    for right in (best.outputs, best.gradients):
        for name, comparison in list(right.items()):
            if comparison.needs and not evaluation.allows(comparison.needs):
                del right[name]  # it then counts as unjudged
    measurement = replace(measurement_of(evaluation, best), least_roundoff=least_roundoff)
    passed = Passed(measurement=measurement, is_final=best.is_final, agreement=best.agreement)
    if not assessed.mismatches:
        return passed
    return Failed(
        [_failure(evaluation, *pair, facts) for pair in assessed.mismatches],
        otherwise=passed,
        measurement=measurement_of(evaluation, assessed),
        is_final=assessed.is_final,
        agreement=assessed.agreement,
    )


def _with_free_choices(evaluation: Evaluation, assessed: AnswerAssessment) -> AnswerAssessment:
    """Return the assessment by an oracle that makes the kernel's free choices, if they matter."""
    problem = evaluation.problem
    differs_from_oracle = any(not mismatch.is_of_wide_run for mismatch in assessed.wrong)
    if not differs_from_oracle or problem.oracle is not problem.model:
        return assessed
    with suppress(Raised):
        if choices := FreeChoices.of(partial(rerun, evaluation.kernel(), evaluation.case)):
            following = choices.followed_in(problem)
            followed = assess(evaluation, following)
            has_changed = not are_same(problem.truth.outputs, following.truth.outputs)
            if (has_changed or not followed.wrong) and evaluation.allows(Fact.FREE_CHOICE):
                evaluation.problem, evaluation.choices = following, choices
                return followed
    return assessed


def _beside_jumps(evaluation: Evaluation, assessed: AnswerAssessment) -> AnswerAssessment:
    """Return the assessment of the gradients that pass through no jump, if one is in the way."""
    at_jumps = [
        (problem, mismatch)
        for problem, mismatch in assessed.mismatches
        if mismatch.singularity is Fact.JUMP
    ]
    doubted = [mismatch for _, mismatch in at_jumps]
    if Fact.UNSEEN_ZERO in evaluation.facts:
        doubted += assessed.wrong
    if assessed.has_wrong_output or not (doubted and evaluation.is_differentiable):
        return assessed
    if not _rerun_without_jumps(evaluation, doubted):
        return assessed
    beside = assess(evaluation, evaluation.problem)
    # A cotangent of zero does not stop an infinite slope from spreading as NaN.
    if evaluation.problem.neighbourhood.jumps_behind(is_finite=False):
        were_wrong = {mismatch.name for mismatch in assessed.wrong}
        for position, (problem, mismatch) in enumerate(beside.mismatches):
            if not mismatch.is_finite and mismatch.name not in were_wrong:
                beside.mismatches[position] = problem, replace(mismatch, singularity=Fact.JUMP)
    beside.mismatches += at_jumps
    return beside


def _rerun_without_jumps(evaluation: Evaluation, doubted: Sequence[Mismatch]) -> bool:
    """Run the case again with no cotangent where an output jumps, and return whether that worked.

    No gradient then passes through a jump, so none can be excused by one.
    """
    case, problem = evaluation.case, evaluation.problem
    jumps = problem.neighbourhood.jumps_behind(is_finite=False)
    if not jumps and all(mismatch.part is Part.GRADIENT for mismatch in doubted):
        return False
    cotangents = {name: tensor for name, tensor in case.cotangents.items() if name not in jumps}
    # A NaN survives a cotangent of zero, so only leaving the whole output out can clear it.
    if not cotangents or all(mismatch.is_finite for mismatch in doubted):
        for name, is_jump in jumps.items():
            cotangent = case.cotangents[name]
            cotangents[name] = cotangent.masked_fill(is_jump.to(cotangent.device), 0)
    if not any(cotangent.any() for cotangent in cotangents.values()):
        return False
    layouts = {cotangent_of(name): layout_of(case.cotangents[name]) for name in jumps}
    case = replace(case, cotangents=cotangents, layouts=case.layouts | layouts)
    try:
        answer = rerun(evaluation.kernel(), case)
    except Raised:  # a backward may insist on a cotangent for every output
        return False
    evaluation.seen = replace(evaluation.seen, case=case, answer=answer)
    evaluation.problem = replace(problem, point=problem.point._replace(cotangents=cotangents))
    evaluation.avoids_jumps = True
    return True


def _at_coarser_precision(
    evaluation: Evaluation, assessed: AnswerAssessment
) -> tuple[AnswerAssessment, float, Fact]:
    """Return the assessment at a coarser roundoff, that roundoff, and the facts that say so.

    Float64 is tried as float32, and an unasked float32 as the example's half precision. If that
    does not make a wrong answer right, the given assessment is returned.
    """
    context, problem = evaluation.context, evaluation.problem
    if assessed.wrong and problem.arithmetic.roundoff < SINGLE_ROUNDOFF:
        single = assess(evaluation, problem.at_roundoff(SINGLE_ROUNDOFF))
        if not single.wrong:
            is_consistent = assessed.has_wrong_output and _fits_own_forward(evaluation)
            facts = Fact.FITS_FLOAT32 | Fact.of(SELF_CONSISTENT=is_consistent)
            return single, SINGLE_ROUNDOFF, facts
    elif assessed.wrong and context.is_widened and context.operator.example:
        half_roundoff = roundoff(context.operator.example[0])
        half = assess(evaluation, problem.at_roundoff(half_roundoff))
        if not half.wrong:
            return half, half_roundoff, Fact.FITS_EXAMPLE
    return assessed, 0.0, Fact.NONE


def _fits_own_forward(evaluation: Evaluation) -> bool:
    """Return whether a float64 kernel that is not quite the reference has its own derivative."""
    context = evaluation.context
    is_double = Fact.DOUBLE_EXAMPLE in evaluation.facts and not context.is_narrow
    if not (is_double and context.has_reference):
        return False
    _, mismatches = self_consistency(evaluation.own_problem(), evaluation.names)
    return not unexplained(mismatches)


def _failure(evaluation: Evaluation, problem: Problem, mismatch: Mismatch, facts: Fact) -> Failure:
    """Return a mismatch as a failure of the check that it belongs to, with all its facts."""
    failure = diagnose(evaluation, problem, mismatch)
    if mismatch.singularity:
        return failure
    ranks = describe_ranks(evaluation, problem, mismatch)
    failure = replace(failure, detail=f"{ranks} {failure.detail}".strip())
    if Fact.FITS_FLOAT32 in facts and failure.check in ("forward", "gradient"):
        check = "contract" if evaluation.context.has_contract else "precision"
        failure = replace(failure, check=check, detail="It is accurate to float32, not to float64.")
    is_missing = mismatch.part is Part.GRADIENT and (mismatch.got is None or not mismatch.got.any())
    facts |= Fact.of(
        FORWARD=failure.check == "forward",
        ROUNDED=failure.check == "precision" or evaluation.context.is_narrow,
        UNMARKED=is_missing and mismatch.name in evaluation.case.unmarked,
        BESIDE_JUMP=Fact.UNSEEN_ZERO in evaluation.facts and _is_beside_jump(problem, mismatch),
    )
    return failure.having(facts)


def _is_beside_jump(problem: Problem, mismatch: Mismatch) -> bool:
    """Return whether the tensor is an output that jumps somewhere, or a gradient through one."""
    if mismatch.part is Part.OUTPUT:
        return bool(problem.neighbourhood.jumps(mismatch.name).any())
    return bool(problem.neighbourhood.jumps_behind(mismatch.is_finite))
