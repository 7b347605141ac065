"""The check of whether outputs and gradients have the right values.

`_assess` holds the answer against its oracles. If it is wrong there, `check_values` tries the
readings that the policy may accept: with the kernel's own free choices, beside a jump, and at a
coarser precision. `diagnosis` then names the check to which each remaining mismatch belongs.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from conformance.boundary import Raised
from conformance.checks.case_result import Failure, Measurement, Reason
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


def check_values(evaluation: Evaluation) -> list[Failure]:
    """Return a failure for each wrong tensor, and record how closely the others are right."""
    assessed = _assess(evaluation, evaluation.problem)
    if assessed.mismatches and evaluation.renew_truth():
        assessed = _assess(evaluation, evaluation.problem)
    assessed = _beside_jumps(evaluation, _with_free_choices(evaluation, assessed))
    # This is the assessment that counts if the policy excuses every mismatch.
    best, least_roundoff, facts = _at_coarser_precision(evaluation, assessed)
    for right in (best.outputs, best.gradients):
        for name, comparison in list(right.items()):
            if comparison.needs and not evaluation.allows(comparison.needs):
                del right[name]  # it then counts as unjudged
    failures = [_failure(evaluation, *pair, facts) for pair in assessed.mismatches]
    if any(map(evaluation.stands, failures)):
        best, least_roundoff = assessed, 0.0
    elif least_roundoff:  # the later checks must not ask for more than this one did
        evaluation.problem = evaluation.problem.at_roundoff(least_roundoff)
    evaluation.measurement = _measurement_of(evaluation, best, least_roundoff)
    evaluation.agreement, evaluation.is_over = best.agreement, best.is_final
    return failures


def _assess(evaluation: Evaluation, problem: Problem) -> AnswerAssessment:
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


def _measurement_of(
    evaluation: Evaluation, assessed: AnswerAssessment, least_roundoff: float
) -> Measurement:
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
        least_roundoff=least_roundoff,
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
    is_exact_at_jumps = evaluation.context.oracle_rules_everywhere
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
    if not (evaluation.context.oracle_rules_everywhere or case.is_extreme):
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
    return not (has_gradient or evaluation.context.oracle_rules_everywhere)


def _against_itself(
    evaluation: Evaluation, problem: Problem, names: list[str], assessed: AnswerAssessment
) -> None:
    """Record how the gradients fare with no reference, by two comparisons.

    The wide run is the kernel on contiguous inputs in its widest dtype. Finite differences of its
    forward judge its gradients, which tests the formula. The case's own gradients must then equal
    the wide run's, which tests the layout, the subset and the precision.
    """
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
    formula = _for_the_formula(evaluation, problem)
    resolutions, mismatches = self_consistency(formula, derivatives) if derivatives else ({}, [])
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


def _for_the_formula(evaluation: Evaluation, problem: Problem) -> Problem:
    """Return the problem in which differences judge the wide run's gradients.

    The interpreter's wide run rounds nothing, so its formula is held to float32 in any dtype.
    """
    if not (evaluation.context.widening.is_unrounded and problem.arithmetic.dtype.itemsize == 2):
        return problem
    sharper = replace(problem, arithmetic=replace(problem.arithmetic, dtype=torch.float32))
    vars(sharper)["truth"] = problem.truth  # it is cached, and would cost another run
    return sharper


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


def _with_free_choices(evaluation: Evaluation, assessed: AnswerAssessment) -> AnswerAssessment:
    """Return the assessment by an oracle that makes the kernel's free choices, if they matter."""
    problem = evaluation.problem
    differs_from_oracle = any(not mismatch.is_of_wide_run for mismatch in assessed.wrong)
    if not differs_from_oracle or problem.oracle is not problem.model:
        return assessed
    with suppress(Raised):
        if choices := FreeChoices.of(partial(rerun, evaluation.kernel(), evaluation.case)):
            following = choices.followed_in(problem)
            followed = _assess(evaluation, following)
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
    beside = _assess(evaluation, evaluation.problem)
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
        single = _assess(evaluation, problem.at_roundoff(SINGLE_ROUNDOFF))
        if not single.wrong:
            is_consistent = assessed.has_wrong_output and _fits_own_forward(evaluation)
            facts = Fact.FITS_FLOAT32 | Fact.of(SELF_CONSISTENT=is_consistent)
            return single, SINGLE_ROUNDOFF, facts
    elif assessed.wrong and context.is_widened and context.operator.example:
        half_roundoff = roundoff(context.operator.example[0])
        half = _assess(evaluation, problem.at_roundoff(half_roundoff))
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
        check = "contract" if Fact.CONTRACT in evaluation.facts else "precision"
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
