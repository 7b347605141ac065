"""Which check a wrong value belongs to: change one thing at a time, and see what cures it."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch

from conformance.boundary import Raised
from conformance.checks.calibration import draws
from conformance.checks.case_result import Failure, Symptom, subject
from conformance.checks.context import TF32_ROUNDOFF
from conformance.checks.evaluation import Evaluation
from conformance.devices import has_tf32
from conformance.dtypes import REAL, dtype_name, is_inexact, roundoff, widen
from conformance.execution.dispatch import Interceptor
from conformance.execution.function import Answer, require_outputs
from conformance.execution.observation import rerun, same_values
from conformance.facts import Fact
from conformance.oracles.mismatch import Mismatch, Part, is_factor, parts
from conformance.oracles.problem import Problem

_LONG = 32
_TF32 = "The error looks like TF32."
_TEN_BITS = "The error has the size of rounding to ten bits."


def diagnose(evaluation: Evaluation, problem: Problem, mismatch: Mismatch) -> Failure:
    key = mismatch.part, mismatch.name
    check, detail = "forward" if mismatch.part is Part.OUTPUT else "gradient", ""
    if not mismatch.singularity:
        check, detail = _cause(evaluation, problem, mismatch) or (
            check,
            _hint(evaluation, mismatch),
        )
    state = "imprecise" if check == "precision" else "missing" if mismatch.got is None else "wrong"
    symptom = Symptom.POISONED if check == "memory" else Symptom.VALUE
    claim, facts = f"{subject(key)} is {state}", mismatch.singularity
    if check == "precision" and _looks_like_tf32(evaluation, problem, mismatch):
        if not _passes_through(evaluation, mismatch):
            is_tf32 = has_tf32(evaluation.context.device)
            detail = f"{detail} {_TF32 if is_tf32 else _TEN_BITS}".strip()
            facts = Fact.of(LIKE_TF32=is_tf32)
    return Failure(
        check,
        mismatch.name,
        claim,
        symptom,
        detail,
        facts=facts,
        mismatch=mismatch,
        problem=problem,
    )


def _hint(evaluation: Evaluation, mismatch: Mismatch) -> str:
    context, case, tracked = evaluation.context, evaluation.case, evaluation.seen.tracked
    if mismatch.part is Part.GRADIENT:
        detached = ", ".join(f"`{name}`" for name in case.cotangents if name not in tracked)
        return f"No gradient flows from {detached}." if detached and tracked else ""
    if context.is_random and context.has_reference and not draws(context.reference(case), case)[0]:
        return "The kernel draws random numbers, and the reference does not."
    return ""


def _cause(evaluation: Evaluation, problem: Problem, mismatch: Mismatch) -> tuple[str, str] | None:
    """The check, and how it was told. None if nothing cures the mismatch."""
    case = evaluation.case
    kernel = evaluation.context.kernel(case)
    plainly = partial(kernel.answer, case.inputs, case.cotangents)

    def cures(run: Callable[[], Answer]) -> bool:
        with suppress(Raised):  # a circumstance that the kernel refuses cures nothing
            return is_right(problem, run(), mismatch)
        return False

    narrow = _passes_through(evaluation, mismatch)
    narrowed = f"It passes through {dtype_name(narrow)}, and has that error." if narrow else ""
    if not mismatch.is_of_wide_run:
        if cures(partial(rerun, kernel, case)):
            return "state", "The same call is right at other times."
        if not case.is_contiguous:
            if cures(partial(plainly, case.wrt)):
                stray = "" if mismatch.is_finite else " It reads the gaps between the entries."
                return "layout", f"Contiguous, it is right.{stray}"
        elif cures(partial(rerun, kernel, case, gap=0)):
            return "memory", "It depends on memory past the end of a tensor."
        if case.wrt != case.differentiable and cures(partial(plainly, case.differentiable)):
            return "subset", "When every input requires a gradient, it is right."
        if (reason := _imprecision(evaluation, problem, mismatch)) is not None:
            return "precision", narrowed or reason
    return ("precision", narrowed) if narrowed else None


def _wide_answer(evaluation: Evaluation) -> Answer:
    case = evaluation.case
    return evaluation.context.wide_kernel(case).answer(case.inputs, case.cotangents, case.wrt)


def _passes_through(evaluation: Evaluation, mismatch: Mismatch) -> torch.dtype | None:
    """A half-precision type that the kernel uses even on wide inputs, if the error has its size."""
    got = mismatch.got
    if got is None or evaluation.context.dtype.to_real() in REAL[2:] or not is_inexact(got.dtype):
        return None
    watcher = Interceptor()
    with suppress(Raised), watcher.active():
        _wide_answer(evaluation)
    # A common factor comes from one rounded constant at most.
    is_common = got.numel() > 2 and mismatch.truth is not None and is_factor(got, mismatch.truth)
    roundings = 1 if is_common else 8
    for half in (each for each in REAL[2:] if each in watcher.dtypes):
        if mismatch.error <= roundings * roundoff(half) * got.abs().max().item():
            return half
    return None


def is_right(problem: Problem, answer: Answer, mismatch: Mismatch) -> bool:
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


def _imprecision(evaluation: Evaluation, problem: Problem, mismatch: Mismatch) -> str | None:
    """Why the formula is believed to be right. None if it is not."""
    context, case, got = evaluation.context, evaluation.case, mismatch.got
    if got is None or mismatch.truth is None or not is_inexact(got.dtype) or not mismatch.is_finite:
        return None
    truth = mismatch.truth.to(got.device)
    error = (widen(got) - truth).abs().nan_to_num(torch.inf).max()
    wide, has_wider = got, roundoff(context.kernel_precision) < roundoff(context.dtype)
    if has_wider:
        try:
            found = parts(_wide_answer(evaluation)).get((mismatch.part, mismatch.name))
        except Raised:  # it took the wide dtype on the first case, but not on this one
            return None
        if found is None or found.shape != truth.shape:
            return None
        wide = found
        if (widen(wide) - truth).abs().max() < error / 16:
            return (
                f"In {dtype_name(context.kernel_precision)} it is right, so the formula is sound."
            )
    for half in (torch.bfloat16, torch.float16) if wide.dtype in REAL[:2] else ():
        is_near = error <= 8 * roundoff(half) * truth.abs().max().item()
        if (is_near or case.call.longest >= _LONG) and _fits(wide, half) and not _fits(truth, half):
            return f"Its values all fit {dtype_name(half)}, as if summed in that dtype."
    # An error that the wider dtype shares, or that takes a long axis, is in the formula.
    is_grown = any(isinstance(label, int) and label >= _LONG for label in case.effective.values())
    if not (has_wider or is_grown) and mismatch.bias is None and _is_scattered(got, truth):
        return "" if _looks_like_tf32(evaluation, problem, mismatch) else None
    return None


def _looks_like_tf32(evaluation: Evaluation, problem: Problem, mismatch: Mismatch) -> bool:
    if mismatch.got is None or mismatch.truth is None:
        return False
    error = (mismatch.got - mismatch.truth.to(mismatch.got.device)).abs().max()
    is_single = evaluation.context.dtype.to_real() == torch.float32
    if not is_single or error < TF32_ROUNDOFF / 8 * mismatch.truth.abs().max().item():
        return False
    return is_right(problem.at_roundoff(TF32_ROUNDOFF), evaluation.seen.answer, mismatch)


def _is_scattered(got: torch.Tensor, truth: torch.Tensor) -> bool:
    """Whether the error is spread like rounding, and is no multiple of the truth."""
    error = (widen(got) - truth).abs()
    is_spread = bool((error > error.max() / 64).double().mean() > 0.5)
    return is_spread and not is_factor(got, truth, cosine=0.95)


def _fits(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    return bool(tensor.any()) and torch.equal(tensor.to(dtype).to(tensor.dtype), tensor)
