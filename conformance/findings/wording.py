"""Putting a shrunk failure into words."""

from dataclasses import replace

import torch

from conformance.checks.case_result import Failure, Symptom
from conformance.checks.evaluation import Evaluation
from conformance.dtypes import dtype_name, roundoff
from conformance.findings.counterexample import Counterexample
from conformance.findings.forms import FORMLESS, describe_entry, describe_form, number
from conformance.findings.location import code_of, exception_text, raising_line
from conformance.findings.stock import stock_fault
from conformance.findings.witness import Witness, relative_error, second_opinions, witness_of
from conformance.oracles.mismatch import Mismatch
from conformance.reproducer import write_reproducer
from conformance.results import Entry, Finding, HeatMap

_HEAT_MAP_SIDE = 32


def make_finding(
    found: Counterexample, example: Evaluation | None = None, may_call: bool = True
) -> Finding:
    """`may_call`: there is time to call the kernel, in order to explain the error."""
    failure, evaluation, case = found.failure, found.evaluation, found.evaluation.case
    conditions = list(found.conditions)
    finding = Finding(
        failure.check, "", failure.target, conditions, case.describe(), case.recipe.id
    )
    finding.control_id = found.control.id if found.control else ""
    when = f" when {' and '.join(conditions)}" if conditions else ""
    sentences = [_of_example(found, example, may_call), f"{failure.claim}{when}."]
    if failure.raised:
        line = raising_line(failure.raised.error)
        sentences[-1] = f"{failure.claim}{when}{f', at {line}' * bool(line)}."
        finding.exception = exception_text(failure.raised.error)
    sentences += [failure.detail, *found.remarks]
    if evaluation.context.is_widened:
        finding.case += "; in float32"
        sentences.append("It was found in float32, whose rounding hides less than the example's.")
    if failure.symptom is Symptom.SECOND_DERIVATIVE:
        sentences.append("The first derivative is right.")
    if failure.mismatch:
        sentences += _of_values(found, failure.mismatch, finding, may_call)
        sentences.append(stock_fault(evaluation, failure) if may_call else "")
    if example and failure.key in example.keys and example.case.recipe != case.recipe:
        finding.example = example.case.describe()
    if (
        may_call and not evaluation.context.operator.discovered.recorded
    ):  # an audit has its `locations`
        finding.code = code_of(evaluation, failure)
    ended = (each if each.endswith((".", "!", "?")) else f"{each}." for each in sentences if each)
    finding.message = " ".join(ended)
    finding.reproducer = write_reproducer(evaluation, failure, finding)
    return finding


def _of_example(found: Counterexample, example: Evaluation | None, may_call: bool) -> str:
    """What an author asks first."""
    if example is None or found.evaluation.case.mode:
        return ""
    is_recorded = example.context.operator.discovered.recorded
    if (same := Counterexample.find(example, found.failure.key)) is None:
        if is_recorded:  # an audit says whether the step is affected
            return ""
        is_right = example.is_clean and example.is_judged
        return "The example itself is right." if is_right else "The example does not show this."
    if same.failure.raised:  # the claim says so
        return ""
    subject, mismatch = (
        "The recorded call" if is_recorded else "The example itself",
        same.failure.mismatch,
    )
    is_wide = mismatch and same.failure.problem and _in_own_dtype(example, same.failure) is None
    how = f" in {dtype_name(example.context.kernel_precision)}" * bool(is_wide)
    how = how or " in float32" * example.context.is_widened
    size = relative_error(example, same.failure) if may_call else ""
    return f"{subject} fails{how}{f', with a relative error of {size}' * bool(size)}."


def _of_values(
    found: Counterexample, mismatch: Mismatch, finding: Finding, may_call: bool
) -> list[str]:
    """Sentences on a wrong tensor. The finding gets its worst entry and its heat map."""
    failure, evaluation = found.failure, found.evaluation
    form, shares = describe_entry(mismatch), mismatch.shares
    is_formless = failure.check in FORMLESS
    if may_call and not form and not (is_formless and shares is not None):
        if witness := witness_of(evaluation, failure):
            if shares is None:
                allowed = max(mismatch.allowed, witness.blur, 1e-300)
                shares = (witness.got - witness.truth).abs() / allowed
        if not is_formless:
            form = describe_form([*filter(None, [witness]), *_further_witnesses(found)])
    sentences = [form] if form and not is_formless else []
    if not sentences and mismatch.bias is not None:
        way, size = "large" if mismatch.bias > 0 else "small", number(abs(mismatch.bias), 2)
        sentences.append(f"On average it is too {way}, by {size} of itself.")
    own = _in_own_dtype(evaluation, failure)
    if own is None:
        wide = dtype_name(evaluation.context.kernel_precision)
        finding.case += f"; in {wide}"
        why = f"It shows in {wide}, in which the kernel is run again for finite differences."
        sentences.append(why if failure.problem else "")
    is_referenced = failure.problem and not failure.problem.is_own
    others = second_opinions(evaluation, mismatch) if is_referenced else {}
    finding.entry = _entry(own or mismatch, {**others, **mismatch.expected})
    finding.heat_map = _heat_map(shares)
    return sentences


def _further_witnesses(found: Counterexample) -> list[Witness]:
    """The case that failed first is one, unless its truth would take many calls."""
    first, mismatch = found.original, found.failure.mismatch
    is_free = first and mismatch and not mismatch.is_of_wide_run and found.others
    cases = [*found.others, *([first.evaluation] if first and is_free else [])]
    return list(filter(None, (witness_of(each, found.failure) for each in cases)))


def _in_own_dtype(evaluation: Evaluation, failure: Failure) -> Mismatch | None:
    """Differences judge a wider run. None if the tested dtype does not show the same error."""
    context, mismatch = evaluation.context, failure.mismatch
    assert mismatch
    is_widened = roundoff(context.kernel_precision) < roundoff(context.dtype)
    if not (is_widened and mismatch.is_of_wide_run) or mismatch.got is None:
        return mismatch
    own = evaluation.seen.answer.gradients.get(mismatch.name)
    if failure.problem is None or own is None:  # such as a second derivative
        return None
    ours, wide = own[mismatch.index].item(), mismatch.got[mismatch.index].item()
    is_same = repr(ours) == repr(wide) or abs(ours - wide) < mismatch.error / 4
    return replace(mismatch, got=own) if is_same else None


def _entry(mismatch: Mismatch, expected: dict[str, complex]) -> Entry:
    ruling = next(iter(mismatch.expected))
    got = None if mismatch.got is None else mismatch.got[mismatch.index].item()
    # Enough digits to show the difference.
    digits = next(
        (
            n
            for n in range(4, 18)
            if got is None or number(got, n - 1) != number(expected[ruling], n - 1)
        ),
        4,
    )
    shown = {name: number(expected[name], digits) for name in dict.fromkeys([ruling, *expected])}
    text = "None" if got is None else number(got, digits)
    return Entry(list(mismatch.index), text, shown, mismatch.allowed)


def _heat_map(shares: torch.Tensor | None) -> HeatMap | None:
    if shares is None:
        return None
    rows = shares.reshape(-1, shares.shape[-1] if shares.ndim else 1).cpu()
    size = [min(extent, _HEAT_MAP_SIDE) for extent in rows.shape]
    cells = torch.nn.functional.adaptive_max_pool2d(rows[None], size)[0]
    return HeatMap(list(shares.shape), [[float(f"{c:.2g}") for c in row] for row in cells.tolist()])
