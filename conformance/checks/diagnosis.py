"""Naming the check that a wrong value belongs to, by changing one thing at a time to cure it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch

from conformance.boundary import Raised
from conformance.checks.calibration import is_random
from conformance.checks.case_result import Failure, Symptom, failure_of
from conformance.checks.evaluation import Evaluation
from conformance.dtypes import TF32_ROUNDOFF, dtype_name, is_inexact, roundoff, widen
from conformance.execution.dispatch import Interceptor
from conformance.execution.function import Answer, require_outputs, same_values
from conformance.execution.observation import rerun
from conformance.facts import Fact
from conformance.oracles.consistency import self_consistency
from conformance.oracles.mismatch import Mismatch, Part, is_factor, parts, unexplained
from conformance.oracles.problem import Problem

_HALVES = (torch.float16, torch.bfloat16)
_LONG_AXIS = 32  # entries, from which on a sum in half precision may lose any number of digits
_ROUNDINGS = 8  # an error within this factor of a dtype's roundoff has that roundoff's size
_CURED = 1 / 16  # the share of an error that may be left in a wider dtype, if rounding caused it
_NOTICEABLE = 1 / 64  # the share of the worst error from which on an entry counts as affected
_TF32 = "The error looks like TF32."
_TEN_BITS = "The error has the size of rounding to ten bits."


def diagnose(evaluation: Evaluation, problem: Problem, mismatch: Mismatch) -> Failure:
    """Return a mismatch as a failure of the check that its cause belongs to."""
    check, detail = "forward" if mismatch.part is Part.OUTPUT else "gradient", ""
    predicate, facts = "is missing" if mismatch.got is None else "is wrong", Fact.NONE
    if not mismatch.singularity:
        with suppress(Raised, torch.OutOfMemoryError):  # it is wrong, whether or not we learn why
            if cure := _cure(evaluation, problem, mismatch):
                check, detail = cure
            elif rounding := _rounding(evaluation, problem, mismatch):
                check, predicate, (detail, facts) = "precision", "is imprecise", rounding
            else:
                detail = _hint(evaluation, mismatch)
    failure = failure_of(check, mismatch, predicate, Symptom.VALUE, detail)
    return replace(failure.having(facts), problem=problem)


def is_right(problem: Problem, answer: Answer, mismatch: Mismatch) -> bool:
    """Return whether another answer is right in the tensor that has the mismatch."""
    name = mismatch.name
    again = parts(answer).get((mismatch.part, name))
    if same_values(again, mismatch.got) and not mismatch.is_finite:
        return False
    if mismatch.part is Part.OUTPUT:
        require_outputs(answer.outputs, {name: problem.truth.outputs[name]})
        return not problem.assess_outputs({name: answer.outputs[name]}).wrong
    # A gradient that ties share wrongly shows only when all of them are judged together.
    names = list(answer.gradients) if mismatch.is_shared else [name]
    return not problem.assess_gradients(answer, names).wrong


def _cure(evaluation: Evaluation, problem: Problem, mismatch: Mismatch) -> tuple[str, str] | None:
    """Return the check and a sentence on another way to make the call that is right, if any is.

    Each run has the case's own values and is held to the same truth, so no oracle runs again.
    """
    if mismatch.is_of_wide_run:  # that run is contiguous, and gives every gradient
        return None
    case, kernel = evaluation.case, evaluation.kernel()
    on_contiguous_copies = partial(kernel.answer, case.inputs, case.cotangents)

    def cures(run: Callable[[], Answer]) -> bool:
        with suppress(Raised):  # a circumstance that the kernel refuses cures nothing
            return is_right(problem, run(), mismatch)
        return False

    if cures(partial(rerun, kernel, case)):
        return "state", "The same call is right at other times."
    if case.is_contiguous and cures(partial(rerun, kernel, case, gap=0)):
        return "memory", "It depends on memory past the end of a tensor."
    if not case.is_contiguous and cures(partial(on_contiguous_copies, case.wrt)):
        gaps = "" if mismatch.is_finite else " It reads the gaps between the entries."
        return "layout", f"Contiguous, it is right.{gaps}"
    is_subset = case.wrt != case.differentiable
    if is_subset and cures(partial(on_contiguous_copies, case.differentiable)):
        return "subset", "When every input requires a gradient, it is right."
    return None


def _rounding(
    evaluation: Evaluation, problem: Problem, mismatch: Mismatch
) -> tuple[str, Fact] | None:
    """Return the sentences and facts that put a mismatch down to rounding, or None if none do."""
    if half := _half_used(evaluation, problem, mismatch):
        return f"It passes through {dtype_name(half)}, and has that error.", Fact.NONE
    reason = None if mismatch.is_of_wide_run else _imprecision(evaluation, problem, mismatch)
    if reason is None:
        return None
    if not _looks_like_tf32(evaluation, problem, mismatch):
        return reason, Fact.NONE
    has_tf32 = evaluation.context.has_tf32
    return f"{reason} {_TF32 if has_tf32 else _TEN_BITS}".strip(), Fact.of(LIKE_TF32=has_tf32)


def _hint(evaluation: Evaluation, mismatch: Mismatch) -> str:
    """Return a sentence on the likely cause of a mismatch that nothing cures, if there is one."""
    context, case, tracked = evaluation.context, evaluation.case, evaluation.seen.tracked
    if mismatch.part is Part.GRADIENT:
        detached = ", ".join(f"`{name}`" for name in case.cotangents if name not in tracked)
        return f"No gradient flows from {detached}." if detached and tracked else ""
    if context.traits.is_random and context.has_reference:
        if not is_random(context.reference(case), case):
            return "The kernel draws random numbers, and the reference does not."
    return ""


def _wide_answer(evaluation: Evaluation) -> Answer:
    case = evaluation.case
    return evaluation.context.wide_kernel(case).answer(case.inputs, case.cotangents, case.wrt)


def _half_used(evaluation: Evaluation, problem: Problem, mismatch: Mismatch) -> torch.dtype | None:
    """Return a half precision that the kernel uses on wide inputs, if the error has its size."""
    got = mismatch.got
    if got is None or evaluation.context.dtype.to_real() in _HALVES or not is_inexact(got.dtype):
        return None
    watcher = Interceptor()
    with suppress(Raised), watcher.active():
        _wide_answer(evaluation)
    # A common factor comes from one rounded constant at most.
    is_common = got.numel() > 2 and mismatch.truth is not None and is_factor(got, mismatch.truth)
    roundings = 1 if is_common else _ROUNDINGS
    for half in [half for half in _HALVES if half in watcher.dtypes]:
        if mismatch.error <= roundings * roundoff(half) * got.abs().max().item():
            return half
        # An ill-conditioned case magnifies the same rounding, and must not become a second fault.
        if (
            not is_common
            and mismatch.is_finite
            and _is_right_at(roundoff(half), evaluation, problem, mismatch)
        ):
            return half
    return None


def _is_right_at(unit: float, evaluation: Evaluation, problem: Problem, mismatch: Mismatch) -> bool:
    """Return whether the tensor that has the mismatch is right at a coarser roundoff."""
    coarser = problem.at_roundoff(unit)
    if mismatch.is_of_wide_run:
        return not unexplained(self_consistency(coarser, [mismatch.name])[1])
    return is_right(coarser, evaluation.seen.answer, mismatch)


def _imprecision(evaluation: Evaluation, problem: Problem, mismatch: Mismatch) -> str | None:
    """Return why the formula is believed right and only its rounding wrong, or None if it is not.

    The text is empty where the only evidence is that the error looks like TF32.
    """
    context, case, got = evaluation.context, evaluation.case, mismatch.got
    if got is None or mismatch.truth is None or not is_inexact(got.dtype) or not mismatch.is_finite:
        return None
    truth, precision = mismatch.truth.to(got.device), context.widening.precision
    errors = (widen(got) - truth).abs()
    error = errors.nan_to_num(torch.inf).max()
    widest, has_wider = got, roundoff(precision) < roundoff(context.dtype)
    if has_wider:
        wide = parts(_wide_answer(evaluation)).get((mismatch.part, mismatch.name))
        if wide is None or wide.shape != truth.shape:
            return None
        if (widen(wide) - truth).abs().max() < _CURED * error:
            cause = "rounding, or a path that only the narrower dtype takes"
            return f"In {dtype_name(precision)} it is right, so the cause is {cause}."
        widest = wide
    if widest.dtype in (torch.float64, torch.float32):
        for half in reversed(_HALVES):
            is_near = error <= _ROUNDINGS * roundoff(half) * truth.abs().max().item()
            may_be_summed = is_near or case.call.longest >= _LONG_AXIS
            if may_be_summed and _fits(widest, half) and not _fits(truth, half):
                return f"Its values all fit {dtype_name(half)}, as if summed in that dtype."
    # An error that the wider dtype shares, or that takes a long axis, is in the formula.
    labels = case.effective.values()
    is_grown = any(isinstance(label, int) and label >= _LONG_AXIS for label in labels)
    if has_wider or is_grown or mismatch.bias is not None:
        return None
    # Rounding is in most entries, and is no multiple of the truth.
    is_spread = (errors > _NOTICEABLE * errors.max()).double().mean() > 0.5
    is_scattered = is_spread and not is_factor(got, truth, cosine=0.95)
    return "" if is_scattered and _looks_like_tf32(evaluation, problem, mismatch) else None


def _looks_like_tf32(evaluation: Evaluation, problem: Problem, mismatch: Mismatch) -> bool:
    """Return whether a float32 error is as large as TF32's rounding, and no larger."""
    got, truth = mismatch.got, mismatch.truth
    if got is None or truth is None or evaluation.context.dtype.to_real() != torch.float32:
        return False
    error = (got - truth.to(got.device)).abs().max()
    if error < TF32_ROUNDOFF / _ROUNDINGS * truth.abs().max().item():
        return False
    return _is_right_at(TF32_ROUNDOFF, evaluation, problem, mismatch)


def _fits(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    """Return whether a tensor that is not all zeros loses nothing by rounding to a dtype."""
    return bool(tensor.any()) and torch.equal(tensor.to(dtype).to(tensor.dtype), tensor)
