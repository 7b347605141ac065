"""The last lines of a script: the oracle's numbers, and the assertion that uses them."""

import math

import torch

from conformance.checks.case_result import Failure, Symptom
from conformance.dtypes import widen
from conformance.execution.function import Answer
from conformance.reproducer.calls import Variables, Writer
from conformance.reproducer.literals import number, tensor_source
from conformance.reproducer.script import Script


def require_close(
    script: Script, claim: str, got: str, expected: str, allowed: float, what: str
) -> None:
    got, expected = script.assign("got", got), script.assign("expected", expected)
    limit = script.assign("allowed", number(float(f"{allowed:.3g}")))
    script.require(
        f"{got} == {expected} or abs({got} - {expected}) <= {limit}",
        claim,
        f'f"{what} is {{{got}}}, and should be within {{{limit}}} of {{{expected}}}"',
    )


def _between(allowed: float, gap: float) -> float:
    """Leave a repair more room than the check did, if the fault still shows."""
    if math.isnan(gap):
        return 4 * allowed
    return min(4 * allowed, max(gap / 2, allowed) if gap > 1.01 * allowed else gap / 2)


def require_right(script: Script, failure: Failure, tensor: str, expected_text: str = "") -> None:
    """`expected_text` is an expression to use in place of the oracle's number."""
    mismatch = failure.mismatch
    assert mismatch is not None
    if mismatch.bias is not None and mismatch.truth is not None and mismatch.got is not None:
        if not expected_text:
            return _require_unbiased(script, failure, tensor)
    source, expected = next(iter(mismatch.expected.items()))
    allowed, index = mismatch.allowed, list(mismatch.index)
    got = 0.0 if mismatch.got is None else mismatch.got[mismatch.index].item()
    if mismatch.sides and not isinstance(expected, complex) and mismatch.truth is not None:
        low, high = mismatch.sides
        source, expected, allowed = "either side", (low + high) / 2, (high - low) / 2 + allowed
    entry = f"{tensor}{index or ''}.item()"
    if isinstance(expected, complex) and mismatch.truth is None and not expected_text:
        # Differences examine one part. The other is the kernel's own, and may be wrong too.
        same = [p for p in ("imag", "real") if repr(getattr(got, p)) == repr(getattr(expected, p))]
        if same and failure.symptom in (Symptom.VALUE, Symptom.SECOND_DERIVATIVE):
            part = "real" if same[0] == "imag" else "imag"
            entry, got, expected = f"{entry}.{part}", getattr(got, part), getattr(expected, part)
    if expected != expected:  # only that the slope is not zero is known
        return script.require(f"{tensor}.any()", failure.claim)
    gap = abs(got - expected)
    if mismatch.bias is not None:
        allowed = gap / 2
    elif failure.symptom is Symptom.POISONED and not allowed:
        return script.require(f"not {tensor}{index or ''}.isnan()", f"{failure.claim} at {index}")
    elif not mismatch.sides or not gap > allowed:
        allowed = _between(allowed, gap)
    expected_text = expected_text or f"{number(expected)}  # {' '.join(source.split())}"
    what = f"entry {index}" if index else "it"
    return require_close(script, failure.claim, entry, expected_text, allowed, what)


def _require_unbiased(script: Script, failure: Failure, tensor: str) -> None:
    """No entry is wrong alone, but all lean one way."""
    mismatch = failure.mismatch
    assert mismatch and mismatch.bias and mismatch.truth is not None and mismatch.got is not None
    got, truth = widen(mismatch.got), widen(mismatch.truth).to(mismatch.got.device)
    bias, wide = abs(mismatch.bias), f"{tensor}.to({got.dtype})"
    allowed, size = _between(mismatch.tolerated_bias or bias / 2, bias), truth.norm().item()
    if size and abs(got.norm().item() / size - 1 - mismatch.bias) < (bias - allowed) / 2:
        ratio, what = f"{wide}.norm().item() / {size!r}", "its norm over the true norm"
    else:
        truth = truth.where(truth.isfinite() & got.isfinite(), 0)
        unit = script.assign("truth", tensor_source(script, truth.to(got.dtype)))
        terms = f"({wide} * {unit}.conj()).nansum()"
        ratio = f"({terms} / {unit}.norm() ** 2).real.item()"
        what = "its least-squares factor against the truth"
    require_close(script, failure.claim, ratio, "1.0", allowed, what)


def require_shared(
    writer: Writer, failure: Failure, call: Variables, found: dict[str, str]
) -> bool:
    """Tied entries must share their gradient. Scaling all inputs keeps the ties, and shows it."""
    problem, mismatch = failure.problem, failure.mismatch
    assert problem and mismatch
    got = problem.truth if mismatch.is_of_wide_run else writer.seen.answer
    neighbour = problem.neighbourhood.one_neighbour
    if neighbour is None:
        return False

    def slope(answer: Answer) -> float:
        filled = problem.filled(answer)
        terms = [widen(problem.point.inputs[name]).conj() * filled[name] for name in found]
        return sum(torch.real(each.sum()).item() for each in terms)

    expected, seen = slope(neighbour), slope(got)
    terms = [
        f"({call.inputs[k]}.cpu().cdouble().conj() * {v}.cpu()).sum()" for k, v in found.items()
    ]
    writer.script.step(
        "# Scaling all inputs keeps their ties, so every valid gradient gives one slope."
    )
    total = f"({' + '.join(terms)}).real.item()"
    what = "the slope along the inputs"
    require_close(
        writer.script, failure.claim, total, number(expected), abs(seen - expected) / 2, what
    )
    return True
