"""Whether the outputs and gradients have the right values. `diagnosis` names the check."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from conformance.boundary import Raised
from conformance.checks.case_result import CaseResult, Failed, Failure, Measurement, Passed, Reason
from conformance.checks.contract import holds
from conformance.checks.copies_on_ranks import whereabouts
from conformance.checks.diagnosis import diagnose
from conformance.checks.evaluation import Evaluation
from conformance.checks.jumps import step_around_jumps
from conformance.dtypes import SINGLE_ROUNDOFF, roundoff
from conformance.execution.observation import rerun, same_values
from conformance.facts import Fact
from conformance.oracles.choices import FreeChoices
from conformance.oracles.comparison import Comparison
from conformance.oracles.consistency import by_neighbours, confirmed_share, self_consistency
from conformance.oracles.mismatch import Mismatch, Part, unexplained
from conformance.oracles.problem import Assessment, Problem


@dataclass
class _Values:
    """The kernel's answer, held against its oracles at one precision."""

    mismatches: list[tuple[Problem, Mismatch]] = field(default_factory=list)
    outputs: dict[str, Comparison] = field(default_factory=dict)  # the tensors that are right
    gradients: dict[str, Comparison] = field(default_factory=dict)
    agreement: dict[str, bool] = field(default_factory=dict)
    is_final: bool = False  # the forward leaves nothing more to judge

    @property
    def wrong(self) -> list[Mismatch]:
        return unexplained([each for _, each in self.mismatches])

    def add(self, problem: Problem, mismatches: list[Mismatch]) -> None:
        self.mismatches += [(problem, each) for each in mismatches]


def run(evaluation: Evaluation) -> CaseResult:
    values = best = _assess_beside_jumps(evaluation, _assess_with_choices(evaluation))
    context, problem, facts, least = evaluation.context, evaluation.problem, Fact.NONE, 0.0
    if values.wrong and problem.arithmetic.roundoff < SINGLE_ROUNDOFF:
        single = _assess(evaluation, problem.at_roundoff(SINGLE_ROUNDOFF))
        if not single.wrong:
            best, least = single, SINGLE_ROUNDOFF
            facts = Fact.FITS_FLOAT32 | _own_derivative(evaluation, values)
    elif values.wrong and context.is_widened and context.operator.example:
        unit = roundoff(context.operator.example[0])
        if not (half := _assess(evaluation, problem.at_roundoff(unit))).wrong:
            best, least, facts = half, unit, Fact.FITS_EXAMPLE
    for right in (best.outputs, best.gradients):
        for name in [k for k, v in right.items() if v.needs and not evaluation.allows(v.needs)]:
            del right[name]  # it then counts as unjudged
    measurement = replace(_measure(evaluation, best), least_roundoff=least)
    passed = Passed(measurement=measurement, is_final=best.is_final, agreement=best.agreement)
    if not values.mismatches:
        return passed
    return Failed(
        [_failure(evaluation, *each, facts) for each in values.mismatches],
        passed,
        measurement=_measure(evaluation, values),
        is_final=values.is_final,
        agreement=values.agreement,
    )


def _assess_with_choices(evaluation: Evaluation) -> _Values:
    """Return the assessment, by an oracle that makes the kernel's free choices if they matter."""
    values = _assess(evaluation, evaluation.problem)
    if values.mismatches and evaluation.renew_truth():
        values = _assess(evaluation, evaluation.problem)
    problem, case = evaluation.problem, evaluation.case
    if all(each.is_of_wide_run for each in values.wrong) or problem.oracle is not problem.model:
        return values
    with suppress(Raised):
        if choices := FreeChoices.of(partial(rerun, evaluation.context.kernel(case), case)):
            own, problem = problem.truth.outputs, choices.followed_in(problem)
            followed = _assess(evaluation, problem)
            is_other = not all(same_values(own[k], v) for k, v in problem.truth.outputs.items())
            if (is_other or not followed.wrong) and evaluation.allows(Fact.FREE_CHOICE):
                evaluation.problem, evaluation.choices, values = problem, choices, followed
    return values


def _assess_beside_jumps(evaluation: Evaluation, values: _Values) -> _Values:
    """Return the assessment of the gradients that pass through no jump, if one is in the way."""
    at_jumps = [pair for pair in values.mismatches if pair[1].singularity is Fact.JUMP]
    doubted = [each for _, each in at_jumps]
    doubted += values.wrong if Fact.UNSEEN_ZERO in evaluation.facts else []
    is_other = any(each.part is Part.OUTPUT for each in values.wrong)
    if is_other or not (doubted and _is_differentiable(evaluation)):
        return values
    if not step_around_jumps(evaluation, doubted):
        return values
    problem, wrong = evaluation.problem, {each.name for each in values.wrong}
    beside = _assess(evaluation, problem)
    # A cotangent of zero does not stop an infinite slope from spreading as NaN.
    may_spread = bool(problem.neighbourhood.jumps_behind(is_finite=False))
    for position, (own, each) in enumerate(beside.mismatches):
        if may_spread and not each.is_finite and each.name not in wrong:
            beside.mismatches[position] = own, replace(each, singularity=Fact.JUMP)
    beside.mismatches += at_jumps
    return beside


def _is_differentiable(evaluation: Evaluation) -> bool:
    operator = evaluation.context.operator
    if not operator.order:
        return False
    return not operator.contract or bool(holds(operator.contract.differentiable, evaluation.case))


def _assess(evaluation: Evaluation, problem: Problem) -> _Values:
    context, answer, names = evaluation.context, evaluation.seen.answer, evaluation.names
    is_measured = evaluation.options.measure and not _is_differentiable(evaluation)
    if evaluation.right_outputs and evaluation.right_outputs[0] is problem and not is_measured:
        outputs = Assessment(dict(evaluation.right_outputs[1]))
    else:
        outputs = problem.assess_outputs(
            answer.outputs, bool(context.operator.contract), is_measured
        )
    is_waived = bool({"forward", "precision"} & set(context.allow))
    values = _Values(outputs=outputs.right)
    values.add(problem, outputs.mismatches)
    is_other = bool(outputs.wrong and not is_waived)
    values.is_final = outputs.is_singular or is_other
    has_gradients = not is_other and (evaluation.avoids_jumps or not outputs.is_singular)
    if has_gradients and problem.point.cotangents and _is_differentiable(evaluation):
        if problem.is_own:
            _against_itself(evaluation, problem, names, values)
        else:
            _against_reference(evaluation, problem, names, values)
    values.agreement = {problem.oracle_name: not values.wrong} | values.agreement
    return values


def _against_reference(
    evaluation: Evaluation, problem: Problem, names: list[str], values: _Values
) -> None:
    context, answer, truth = evaluation.context, evaluation.seen.answer, problem.truth.gradients
    operator = context.operator
    is_forward_only = not operator.contract and all(each is None for each in truth.values())
    own = [
        k
        for k in names
        if is_forward_only or k in operator.discovered.unshared or context.is_surrogate(k)
    ]
    # Nobody has asked the reference for the gradient of an unmarked input, so it may have none.
    own += [k for k in names if k in evaluation.case.unmarked and truth[k] is None and k not in own]
    rest = [name for name in names if name not in own]
    gradients = problem.assess_gradients(answer, rest, evaluation.options.measure)
    values.gradients |= gradients.right
    values.add(problem, gradients.mismatches)
    # Where the reference's gradient is not finite and the kernel's is, differences must judge.
    if not (operator.contract or evaluation.case.is_extreme):
        filled = problem.filled(answer)
        holes = [name for name, each in gradients.right.items() if each.is_partial]
        own += [name for name in holes if filled[name].isfinite().all()]
    if own:
        itself = context.own_problem(evaluation.case, problem.samples)
        itself = itself.at_roundoff(
            max(itself.arithmetic.least_roundoff, problem.arithmetic.roundoff)
        )
        with suppress(Raised):  # then these inputs stay unjudged
            if itself.truth.outputs.keys() == answer.outputs.keys():
                if not itself.assess_outputs(answer.outputs).mismatches:
                    _against_itself(evaluation, itself, own, values)


def _against_itself(
    evaluation: Evaluation, problem: Problem, names: list[str], values: _Values
) -> None:
    """Its widest run must fit its own forward, and this run must fit that one."""
    answer = evaluation.seen.answer
    if not evaluation.options.differences:
        gradients = problem.assess_gradients(answer, names)
        if not gradients.mismatches:
            values.gradients |= {k: replace(v, resolution=None) for k, v in gradients.right.items()}
            values.add(problem, _lost_to_overflow(evaluation, problem, names))
            return
    surrogates = [name for name in names if evaluation.context.is_surrogate(name)]
    derivatives = [name for name in names if name not in surrogates]
    resolutions, mismatches = self_consistency(problem, derivatives) if derivatives else ({}, [])
    if resolutions or unexplained(mismatches):
        values.agreement["numerical"] = not unexplained(mismatches)
    broken = [name for name in surrogates if not problem.true_gradients[name].isfinite().all()]
    mismatches += [each for each in by_neighbours(problem, broken) if not each.is_finite]
    rest = [name for name in names if all(each.name != name for each in unexplained(mismatches))]
    gradients = problem.assess_gradients(answer, rest, evaluation.options.measure)
    mismatches += gradients.mismatches
    if not gradients.wrong:
        mismatches += _lost_to_overflow(evaluation, problem, rest)
    values.add(problem, mismatches)
    for name, each in gradients.right.items():
        # Agreeing with itself shows nothing, unless differences have resolved that gradient.
        if name in surrogates or (each.is_zero and (resolutions or surrogates)):
            values.gradients[name] = each
        elif name in resolutions:
            coarser = each.resolution and max(each.resolution, resolutions[name])
            got = answer.gradients[name]
            if not coarser and evaluation.options.measure and got is not None:
                if coarser := confirmed_share(problem, name, got):
                    each = replace(each, is_informative=True)
            values.gradients[name] = replace(each, resolution=coarser)


def _lost_to_overflow(evaluation: Evaluation, problem: Problem, names: list[str]) -> list[Mismatch]:
    """NaN gradients under a finite forward, which the kernel's own wider run does not have.

    The tolerance excuses the overflows of its model, and here the model is the kernel.
    """
    answer, mismatches = evaluation.seen.answer, []
    is_half = Fact.of(HALF_OVERFLOW=problem.arithmetic.dtype == torch.float16)
    for name in names:
        got, truth = answer.gradients[name], problem.true_gradients[name]
        if got is None or not got.isnan().any() or not truth.abs().max() < 2.0**64:
            continue
        if all(each.isfinite().all() for each in answer.outputs.values()):
            shares = torch.where(got.isnan(), torch.inf, 0.0)
            comparison = Comparison(torch.inf, True, None, torch.zeros_like(shares), shares)
            mismatch = problem.mismatch((Part.GRADIENT, name), got, truth, comparison)
            mismatches.append(replace(mismatch, singularity=is_half))
    return mismatches


def _own_derivative(evaluation: Evaluation, values: _Values) -> Fact:
    """Whether a float64 kernel that is not quite the reference at least fits its own forward."""
    context = evaluation.context
    is_double = Fact.DOUBLE_EXAMPLE in evaluation.facts and not context.is_narrow
    is_other = any(each.part is Part.OUTPUT for each in values.wrong)
    if not (is_double and context.has_reference and is_other):
        return Fact.NONE
    own = context.own_problem(evaluation.case, evaluation.options.samples)
    return Fact.of(SELF_CONSISTENT=not unexplained(self_consistency(own, evaluation.names)[1]))


def _failure(evaluation: Evaluation, problem: Problem, mismatch: Mismatch, facts: Fact) -> Failure:
    failure = diagnose(evaluation, problem, mismatch)
    if mismatch.singularity:
        return failure
    ranks = whereabouts(evaluation, problem, mismatch)
    failure = replace(failure, detail=f"{ranks} {failure.detail}".strip())
    if Fact.FITS_FLOAT32 in facts and failure.check in ("forward", "gradient"):
        check = "contract" if Fact.CONTRACT in evaluation.facts else "precision"
        failure = replace(failure, check=check, detail="It is accurate to float32, not to float64.")
    is_missing = mismatch.part is Part.GRADIENT and (mismatch.got is None or not mismatch.got.any())
    return failure.having(
        facts
        | Fact.of(
            FORWARD=failure.check == "forward",
            ROUNDED=failure.check == "precision" or evaluation.context.is_narrow,
            UNMARKED=is_missing and mismatch.name in evaluation.case.unmarked,
            BESIDE_JUMP=Fact.UNSEEN_ZERO in evaluation.facts and _is_beside_jump(problem, mismatch),
        )
    )


def _is_beside_jump(problem: Problem, mismatch: Mismatch) -> bool:
    if mismatch.part is Part.OUTPUT:
        return bool(problem.neighbourhood.jumps(mismatch.name).any())
    return bool(problem.neighbourhood.jumps_behind(mismatch.is_finite))


def _measure(evaluation: Evaluation, values: _Values) -> Measurement:
    """What the tensors that were right amount to."""
    gradients, is_differentiable = values.gradients, _is_differentiable(evaluation)
    proof = gradients if is_differentiable else values.outputs
    reason = None
    if not any(each.is_informative for each in proof.values()):
        reason = Reason.UNRESOLVED
        if is_differentiable and not evaluation.seen.tracked:
            reason = Reason.NO_GRADIENT
        elif values.mismatches:
            reason = Reason.WRONG if values.wrong else Reason.SINGULAR
        elif any(each.overflows for each in gradients.values()):
            reason = Reason.OVERFLOW
    return Measurement(
        unjudged=reason,
        share=max(
            (each.share for each in (*values.outputs.values(), *gradients.values())), default=0
        ),
        inputs=evaluation.names if is_differentiable else [],
        resolutions={k: v.resolution for k, v in proof.items() if v.resolution},
        zeros={name for name, each in gradients.items() if each.is_zero},
        outputs={k for k, v in values.outputs.items() if v.is_informative or v.is_zero},
    )
