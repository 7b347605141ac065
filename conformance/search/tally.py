"""Adding examinations up into a result."""

import hashlib
import re

from conformance.checks.record import Examination
from conformance.checks.rig import Rig
from conformance.checks.witnesses import eager_error, relative_error
from conformance.dtypes import dtype_name, roundoff
from conformance.generator.axes import axis_kind
from conformance.results import Agreement, Refusal, Result, Verdict
from conformance.trial import Trial

_MOST_REFUSALS = 12
_COARSE = 0.01


def blank_result(trial: Trial, verdict: Verdict) -> Result:
    operator = trial.operator
    return Result(
        operator.name,
        trial.device,
        dtype_name(trial.dtype),
        verdict,
        allow=list(trial.allow),
        formula=operator.formula,
        family=operator.family,
        profile=trial.profile,
        seed=trial.seed,
    )


class Tally:
    def __init__(self, rig: Rig) -> None:
        self._rig = rig
        self.result = blank_result(rig.trial, "inconclusive")
        self._digest = hashlib.blake2b(digest_size=6)
        self._refusals: dict[str, Refusal] = {}
        self._accepted = 0
        self._has_gradient = False

    def count(self, found: Examination) -> None:
        result, case = self.result, found.case
        result.tried += 1
        self._digest.update(case.recipe.id.encode())
        if found.refusal:
            # One cause, whatever sizes its message quotes.
            cause = re.sub(r"[-\d, ]+", "", found.refusal)
            self._refusals.setdefault(cause, Refusal(found.refusal, 0, case.describe())).count += 1
            return
        self._accepted += 1
        self._has_gradient |= bool(found.seen and found.seen.tracked)
        result.judged += found.is_judged
        if found.is_judged:
            result.error_share = max(result.error_share or 0.0, found.share)
        if found.resolution:
            result.resolution = min(result.resolution or 1.0, found.resolution)
        if found.resolution and found.problem and found.seen and result.kernel_error is None:
            result.kernel_error = relative_error(found.problem, found.seen.answer)
            result.eager_error = eager_error(self._rig, case, found.problem)
        for oracle, agrees in found.agreement.items():
            agreement = result.oracles.setdefault(oracle, Agreement())
            agreement.agreed += agrees
            agreement.disagreed += not agrees
        for name, label in case.effective.items():
            kind, value = axis_kind(case.outline.draw.axes, name), str(label)
            values = result.coverage.setdefault(kind, {})
            value = f"{name}={value}" if kind == "option" else value
            values[value] = values.get(value, 0) + 1

    def finish(self) -> Result:
        result, rig = self.result, self._rig
        result.cases_digest = self._digest.hexdigest()
        refusals = sorted(self._refusals.values(), key=lambda each: -each.count)
        result.refusals = refusals[:_MOST_REFUSALS]
        if rest := refusals[_MOST_REFUSALS:]:
            count = sum(each.count for each in rest)
            result.refusals.append(Refusal("other reasons", count, rest[0].first))
        if result.findings:
            result.verdict = "fail"
        elif result.known:
            result.verdict = "known"
        elif result.tried and not self._accepted:
            result.verdict = "unsupported"
        elif result.judged or result.waived:
            result.verdict = "pass"
        is_alone = not rig.has_reference and rig.kernel_roundoff >= roundoff(rig.trial.dtype)
        if result.verdict == "inconclusive" and not rig.is_unrepeatable:
            rig.note(self._why_inconclusive())
        elif is_alone and (result.resolution or 0) > _COARSE:
            rig.note(
                f"With no reference and no wider dtype, errors below {result.resolution:.0%} "
                "could not be resolved. Pass `reference=` for a sharp check."
            )
        result.notes = list(rig.notes.values())
        return result

    def _why_inconclusive(self) -> str:
        if not self._accepted:
            return "No case could be built within the domain and the memory budget."
        if not self._has_gradient:
            return "The kernel has no differentiable output, so there is no gradient to check."
        advice = "" if self._rig.has_reference else " A `reference=` may resolve it."
        return f"In no case could the gradient be told from an all-zero one.{advice}"
