"""Which check a wrong value belongs to: change one thing at a time, and see what cures it."""

from collections.abc import Callable
from contextlib import suppress

import torch

from conformance.checks.defects import Defect, Mismatch, subject
from conformance.checks.rig import TF32_ROUNDOFF, Rig
from conformance.checks.values import Problem
from conformance.dtypes import REAL, dtype_name, is_inexact, roundoff, widen
from conformance.execution.dispatch import Interceptor
from conformance.execution.observation import Observation, rerun, same_values
from conformance.execution.program import Answer
from conformance.generator.case import Case
from conformance.generator.layouts import CONTIGUOUS, EXACT
from conformance.oracles.allowance import parts

_LONG = 32


def attribute(
    rig: Rig, case: Case, seen: Observation, problem: Problem, mismatch: Mismatch
) -> Defect:
    part, name, kernel = mismatch.part, mismatch.name, rig.kernel(case)
    state = "missing" if mismatch.got is None else "wrong"

    def defect(check: str, detail: str = "") -> Defect:
        claim = f"{subject(part, name)} is {'imprecise' if check == 'precision' else state}"
        return Defect(check, name, claim, "once", detail, mismatch)

    def is_cured(run: Callable[[], Answer]) -> bool:
        try:
            return _is_right(problem, run(), mismatch)
        except Exception:  # a circumstance that the kernel refuses cures nothing
            return False

    narrow = _passes_through(rig, case, seen, mismatch)
    narrowed = f"It passes through {dtype_name(narrow)}, and has that error." if narrow else ""
    if not mismatch.is_of_wide_run:
        if is_cured(lambda: rerun(kernel, case, seen.cotangents)):
            return defect("state", "The same call is right at other times.")
        if any(layout.name not in (CONTIGUOUS, EXACT) for layout in case.layouts.values()):
            if is_cured(lambda: kernel.answer(case.inputs, seen.cotangents, case.wrt)):
                stray = "" if mismatch.is_finite else " It reads the gaps between the entries."
                return defect("layout", f"Contiguous, it is right.{stray}")
        elif is_cured(lambda: rerun(kernel, case, seen.cotangents, gap=0)):
            found = defect("memory", "It depends on memory past the end of a tensor.")
            found.scenario = "poisoned"
            return found
        everything = case.differentiable
        if case.wrt != everything and is_cured(
            lambda: kernel.answer(case.inputs, seen.cotangents, everything)
        ):
            return defect("subset", "When every input requires a gradient, it is right.")
        if (
            mismatch.got is not None
            and mismatch.truth is not None
            and (reason := _imprecision(rig, case, seen, problem, mismatch))
        ):
            return defect("precision", narrowed or reason)
    if narrowed:
        return defect("precision", narrowed)
    return defect("forward" if part == "output" else "gradient")


def _passes_through(
    rig: Rig, case: Case, seen: Observation, mismatch: Mismatch
) -> torch.dtype | None:
    """A half-precision type that the kernel uses even on wide inputs, if the error has its size."""
    got = mismatch.got
    if got is None or rig.trial.dtype.to_real() not in REAL[:2] or not is_inexact(got.dtype):
        return None
    watcher = Interceptor()
    with suppress(Exception), watcher.active():
        rig.wide_kernel(case).answer(case.inputs, seen.cotangents, case.wrt)
    error = abs(got[mismatch.index].item() - next(iter(mismatch.expected.values())))
    for half in (each for each in REAL[2:] if each in watcher.dtypes):
        if error <= 8 * roundoff(half) * got.abs().max().item():
            return half
    return None


def _is_right(problem: Problem, answer: Answer, mismatch: Mismatch) -> bool:
    name = mismatch.name
    if (
        same_values(parts(answer).get((mismatch.part, name)), mismatch.got)
        and not mismatch.is_finite
    ):
        return False
    if mismatch.part == "output":
        return not problem.judge_outputs({name: answer.outputs[name]}).mismatches
    # A gradient that ties share wrongly shows only when all of them are judged together.
    names = list(answer.gradients) if mismatch.is_shared else [name]
    return not problem.judge_gradients(answer, names).mismatches


def _imprecision(
    rig: Rig, case: Case, seen: Observation, problem: Problem, mismatch: Mismatch
) -> str:
    """Why the formula is believed to be right, or nothing."""
    got, truth = mismatch.got, mismatch.truth
    assert got is not None and truth is not None
    if not is_inexact(got.dtype) or not mismatch.is_finite:
        return ""
    error = (widen(got) - truth.to(got.device)).abs().nan_to_num(torch.inf).max()
    wide, has_wider = got, roundoff(rig.kernel_precision) < roundoff(rig.trial.dtype)
    if has_wider:
        try:
            answer = rig.wide_kernel(case).answer(case.inputs, seen.cotangents, case.wrt)
            wide = parts(answer)[mismatch.part, mismatch.name]
        except Exception:  # it took the wide dtype on the first case, but not on this one
            return ""
        if (widen(wide) - truth.to(got.device)).abs().max() < error / 16:
            return f"In {dtype_name(rig.kernel_precision)} it is right, so the formula is." + (
                " The error looks like TF32; if that is meant, pass `tf32=True`."
                if _has_size_of(TF32_ROUNDOFF, rig, seen, problem, mismatch)
                else ""
            )
    for half in (torch.bfloat16, torch.float16) if wide.dtype in REAL[:2] else ():
        is_near = error <= 8 * roundoff(half) * truth.abs().max().item()
        if (
            (is_near or case.outline.longest >= _LONG)
            and _fits(wide, half)
            and not _fits(truth, half)
        ):
            return f"Its values all fit {dtype_name(half)}, as if summed in that dtype."
    # An error that the wider dtype shares, or that takes a long axis, is in the formula.
    is_grown = any(isinstance(label, int) and label >= _LONG for label in case.effective.values())
    if not (has_wider or is_grown) and mismatch.bias is None and _is_scattered(got, truth):
        if _has_size_of(TF32_ROUNDOFF, rig, seen, problem, mismatch):
            return "The error looks like TF32; if that is meant, pass `tf32=True`."
    return ""


def _has_size_of(
    unit: float, rig: Rig, seen: Observation, problem: Problem, mismatch: Mismatch
) -> bool:
    is_single = rig.trial.dtype.to_real() == torch.float32
    assert mismatch.got is not None and mismatch.truth is not None
    error = (mismatch.got - mismatch.truth.to(mismatch.got.device)).abs().max()
    if not is_single or error < unit / 8 * mismatch.truth.abs().max().item():
        return False
    return _is_right(problem.at_roundoff(unit), seen.answer, mismatch)


def _is_scattered(got: torch.Tensor, truth: torch.Tensor) -> bool:
    """Whether the error is spread like rounding, and is no multiple of the truth."""
    error, truth = (widen(got) - truth.to(got.device)).flatten(), truth.to(got.device).flatten()
    aligned = torch.vdot(error, truth.to(error)).abs() > 0.95 * error.norm() * truth.norm()
    return not aligned and bool((error.abs() > error.abs().max() / 64).double().mean() > 0.5)


def _fits(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    return bool(tensor.any()) and torch.equal(tensor.to(dtype).to(tensor.dtype), tensor)
