"""Putting a shrunk failure into words."""

from dataclasses import replace

import torch

from conformance.checks.case_result import Failure, Symptom
from conformance.checks.evaluation import Evaluation
from conformance.dtypes import dtype_name, roundoff, widen
from conformance.explain.counterexample import Counterexample
from conformance.explain.location import code_of, exception_text, raising_line
from conformance.explain.near_misses import has_error
from conformance.explain.patterns import PATTERNLESS, describe_pattern, rounded
from conformance.explain.stock import stock_fault
from conformance.explain.wrong_tensor import (
    WrongTensor,
    other_oracles_values,
    relative_error,
    wrong_tensor_in,
)
from conformance.oracles.mismatch import Mismatch
from conformance.reproducer import write_reproducer
from conformance.results import Entry, Finding, HeatMap

_HEAT_MAP_SIDE = 32
_FEWEST_DIGITS, _MOST_DIGITS = 4, 17
_SHARPEST_BEND = 1e-3  # one-sided slopes that differ by more than this share make a kink
_TINY = 1e-300  # stands in for an allowance of zero, in a division


def make_finding(
    found: Counterexample, example: Evaluation | None = None, may_call: bool = True
) -> Finding:
    """Return the finding for a failure, with its message and its reproducer.

    `may_call` says that there is still time to call the kernel in order to explain the error.
    """
    failure, evaluation, case = found.failure, found.evaluation, found.case
    finding = Finding(
        failure.check, "", failure.target, found.clauses, case.describe(), case.recipe.id
    )
    finding.control_id = found.control.id if found.control else ""
    sentences = [_describe_example(found, example, may_call), _claim(found), failure.detail]
    sentences += [condition.remark for condition in found.conditions]
    if failure.raised:
        finding.exception = exception_text(failure.raised.error)
    if evaluation.context.is_widened:
        finding.case += "; in float32"
        sentences.append("It was found in float32, whose rounding hides less than the example's.")
    if failure.symptom is Symptom.SECOND_DERIVATIVE:
        sentences.append("The first derivative is right.")
    if failure.mismatch:
        sentences += _add_values(finding, found, failure.mismatch, may_call)
    if example and failure.key in example.keys and example.case.recipe != case.recipe:
        finding.example = example.case.describe()
    is_audit = evaluation.context.operator.discovered.recorded  # its result has `locations`
    if may_call and not is_audit:
        finding.code = code_of(evaluation, failure)
    finding.message = " ".join(_with_full_stop(sentence) for sentence in sentences if sentence)
    finding.reproducer = write_reproducer(evaluation, failure, finding)
    return finding


def _with_full_stop(sentence: str) -> str:
    return sentence if sentence.endswith((".", "!", "?")) else f"{sentence}."


def _claim(found: Counterexample) -> str:
    """Return the main sentence: what is wrong, when, and on which line if the kernel raised."""
    claim, raised = found.failure.claim, found.failure.raised
    if found.clauses:
        claim += f" when {' and '.join(found.clauses)}"
    if raised and (line := raising_line(raised.error)):
        claim += f", at {line}"
    return f"{claim}."


def _describe_example(found: Counterexample, example: Evaluation | None, may_call: bool) -> str:
    """Return a sentence on whether the user's own example shows the failure, or ""."""
    if example is None or found.case.mode:
        return ""
    context, in_example = example.context, Counterexample.find(example, found.failure.key)
    is_audit = context.operator.discovered.recorded
    if in_example is None:
        if is_audit:  # it says itself whether the step is affected
            return ""
        is_right = example.is_clean and example.is_judged
        is_right = is_right and has_error(example, found.failure) is False
        return "The example itself is right." if is_right else "The example does not show this."
    failure = in_example.failure
    if failure.raised:  # the claim says so
        return ""
    sentence = "The recorded call fails" if is_audit else "The example itself fails"
    if failure.mismatch and failure.problem and _in_tested_dtype(example, failure) is None:
        sentence += f" in {dtype_name(context.widening.precision)}"
    elif context.is_widened:
        sentence += " in float32"
    if may_call and (error := relative_error(example, failure)):
        sentence += f", with a relative error of {error}"
    return f"{sentence}."


def _add_values(
    finding: Finding, found: Counterexample, mismatch: Mismatch, may_call: bool
) -> list[str]:
    """Give the finding its worst entry and its heat map, and return sentences on the error."""
    failure, evaluation = found.failure, found.evaluation
    error, shares = _describe_error(found, mismatch, may_call)
    sentences = [error]
    in_tested_dtype = _in_tested_dtype(evaluation, failure)
    if in_tested_dtype is None:
        wide = dtype_name(evaluation.context.widening.precision)
        finding.case += f"; in {wide}"
        if failure.problem:
            why = "in which the kernel is run again for finite differences"
            sentences.append(f"It shows in {wide}, {why}.")
    has_reference = failure.problem and not failure.problem.is_own
    others = other_oracles_values(evaluation, mismatch) if has_reference else {}
    finding.entry = _entry(in_tested_dtype or mismatch, {**others, **mismatch.expected})
    finding.heat_map = _heat_map(shares)
    if may_call:
        sentences.append(stock_fault(evaluation, failure))
    return sentences


def _describe_error(
    found: Counterexample, mismatch: Mismatch, may_call: bool
) -> tuple[str, torch.Tensor | None]:
    """Return a sentence on the error or "", and each entry's error as a share of its allowance."""
    failure, shares = found.failure, mismatch.shares
    of_entry, may_have_pattern = _describe_entry(mismatch), failure.check not in PATTERNLESS
    sentence = of_entry if may_have_pattern else ""
    if may_call and not of_entry and (may_have_pattern or shares is None):
        wrong = wrong_tensor_in(found.evaluation, failure)
        if wrong and shares is None:
            allowed = max(mismatch.allowed, wrong.absolute_noise, _TINY)
            shares = (wrong.got - wrong.truth).abs() / allowed
        if may_have_pattern:
            others = _in_other_cases(found, mismatch)
            sentence = describe_pattern([wrong, *others] if wrong else others)
    if not sentence and mismatch.bias is not None:
        way = "large" if mismatch.bias > 0 else "small"
        sentence = f"On average it is too {way}, by {rounded(abs(mismatch.bias), 2)} of itself."
    return sentence, shares


def _describe_entry(mismatch: Mismatch) -> str:
    """Return a sentence on what the worst entry shows by itself, or ""."""
    if mismatch.got is not None and not mismatch.is_finite:
        return "It is NaN." if widen(mismatch.got)[mismatch.index].isnan() else "It is infinite."
    if mismatch.got is None or not mismatch.sides:
        return ""
    low, high = mismatch.sides
    if mismatch.is_shared:
        return "Tied entries must share one gradient, but their shares do not add up to it."
    if high - low > _SHARPEST_BEND * abs(high):
        return f"The point is a kink, with slopes from {rounded(low)} to {rounded(high)}."
    return f"At the points around this one it is {rounded(high)}."


def _in_other_cases(found: Counterexample, mismatch: Mismatch) -> list[WrongTensor]:
    """Return the same tensor from the other cases in which it is wrong."""
    evaluations = list(found.others)
    # The unshrunk case may be large, so it is used only if its truth takes no differences.
    if evaluations and found.before_shrinking and not mismatch.is_of_wide_run:
        evaluations.append(found.before_shrinking.evaluation)
    tensors = (wrong_tensor_in(evaluation, found.failure) for evaluation in evaluations)
    return [wrong for wrong in tensors if wrong]


def _in_tested_dtype(evaluation: Evaluation, failure: Failure) -> Mismatch | None:
    """Return the mismatch as the tested dtype shows it, or None if only a wider run shows it."""
    context, mismatch = evaluation.context, failure.mismatch
    assert mismatch
    has_wider_run = roundoff(context.widening.precision) < roundoff(context.dtype)
    if not (has_wider_run and mismatch.is_of_wide_run) or mismatch.got is None:
        return mismatch
    gradient = evaluation.seen.answer.gradients.get(mismatch.name)
    if failure.problem is None or gradient is None:  # such as a second derivative
        return None
    tested, wide = gradient[mismatch.index].item(), mismatch.got[mismatch.index].item()
    is_same = repr(tested) == repr(wide) or abs(tested - wide) < mismatch.error / 4
    return replace(mismatch, got=gradient) if is_same else None


def _entry(mismatch: Mismatch, expected: dict[str, complex]) -> Entry:
    """Return the worst entry beside each oracle's value, starting with the one that judged it."""
    judge = next(iter(mismatch.expected))
    got = None if mismatch.got is None else mismatch.got[mismatch.index].item()
    digits = _FEWEST_DIGITS if got is None else _digits_to_tell_apart(got, expected[judge])
    shown = {oracle: rounded(expected[oracle], digits) for oracle in (judge, *expected)}
    got_text = "None" if got is None else rounded(got, digits)
    return Entry(list(mismatch.index), got_text, shown, mismatch.allowed)


def _digits_to_tell_apart(first: complex, second: complex) -> int:
    """Return how many digits show two numbers to differ, with one to spare."""
    for digits in range(_FEWEST_DIGITS, _MOST_DIGITS + 1):
        if rounded(first, digits - 1) != rounded(second, digits - 1):
            return digits
    return _FEWEST_DIGITS


def _heat_map(shares: torch.Tensor | None) -> HeatMap | None:
    if shares is None:
        return None
    rows = shares.reshape(-1, shares.shape[-1] if shares.ndim else 1).cpu()
    size = [min(extent, _HEAT_MAP_SIDE) for extent in rows.shape]
    worst = torch.nn.functional.adaptive_max_pool2d(rows[None], size)[0]
    cells = [[float(f"{share:.2g}") for share in row] for row in worst.tolist()]
    return HeatMap(list(shares.shape), cells)
