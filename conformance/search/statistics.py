"""Adding cases up into a result."""

import hashlib
import re
from collections import Counter
from contextlib import suppress

import torch

from conformance import policy
from conformance.boundary import Raised
from conformance.checks.case_result import CaseLog, Measurement, Reason, Refused
from conformance.checks.context import Context
from conformance.checks.evaluation import Evaluation
from conformance.declaration.draw import Kind
from conformance.dtypes import SINGLE_ROUNDOFF, roundoff, widen
from conformance.execution.function import Answer
from conformance.generator.axes import axis_kind
from conformance.generator.case import Origin
from conformance.modes import MODES
from conformance.oracles.problem import Problem
from conformance.policy import COARSEST_RESOLUTION
from conformance.results import Agreement, Refusal, Result, in_words

_MOST_REFUSALS = 12
_MOST_LISTED = 6
_COARSE = 0.01  # a resolution that is worth a note
_NONE_SMALL = "No case is small enough for a second derivative. Give a smaller example."
_ALL_WAIVED = "With what is waived, no case is left in which to judge the second derivative."
_TOO_COARSE = "Differences in bfloat16 cannot judge a second derivative. Pass `reference=`."


class Coverage:
    """Which of the example's inputs and outputs have been judged, over all cases so far."""

    def __init__(self) -> None:
        self.inputs: list[str] = []  # those of the first case that was compared
        self.outputs: list[str] = []
        self.resolutions: dict[str, float] = {}  # the finest, by input
        self._judged_outputs: set[str] = set()
        self._due: Counter[str] = Counter()
        self._zeros: Counter[str] = Counter()

    def add(self, measurement: Measurement, outputs: list[str]) -> None:
        if not self.outputs:
            self.inputs, self.outputs = list(measurement.inputs), outputs
        self._due.update(measurement.inputs)
        self._zeros.update(measurement.zeros)
        self._judged_outputs |= measurement.outputs
        for name, resolution in measurement.resolutions.items():
            self.resolutions[name] = min(resolution, self.resolutions.get(name, resolution))

    def is_zero(self, name: str) -> bool:
        """Return whether a gradient was rightly zero in most cases, as a bias before a norm has."""
        return name not in self.resolutions and 2 * self._zeros[name] > self._due[name]

    @property
    def unjudged_inputs(self) -> list[str]:
        return [
            name for name in self.inputs if not (name in self.resolutions or self.is_zero(name))
        ]

    @property
    def unjudged_outputs(self) -> list[str]:
        return [name for name in self.outputs if name not in self._judged_outputs]

    @property
    def resolution(self) -> float | None:
        """Return the coarsest among the example's inputs, or with no gradient among its outputs."""
        due = self.inputs or self.outputs
        return max(filter(None, map(self.resolutions.get, due)), default=None)

    @property
    def coarse(self) -> list[str]:
        """Return the tensors in which even a gross error would have passed every case."""
        due = self.inputs or self.outputs
        return [name for name in due if self.resolutions.get(name, 0) > COARSEST_RESOLUTION]

    def is_resolved(self, wrong: frozenset[str]) -> bool:
        """Return whether every gradient is resolved, zero or `wrong`, and not all are zero."""
        has_some = bool(self.resolutions or wrong or (self.outputs and not self.inputs))
        return has_some and wrong.issuperset([*self.unjudged_inputs, *self.coarse])


class Statistics:
    """Counts the cases of a search into its result, and says whether they amount to a pass."""

    def __init__(self, result: Result) -> None:
        self.result = result
        self._digest = hashlib.blake2b(digest_size=6)
        self._refusals: dict[str, Refusal] = {}
        self._rules: Counter[str] = Counter()
        self._unjudged: Counter[str] = Counter()
        self._accepted = self._right = 0  # the latter showed some gradient to be right
        self._has_gradient = self._has_repeated = self._has_second_order = False
        self._example_ran = self._example_is_nan = False
        self.coverage = Coverage()

    def count(self, evaluation: Evaluation) -> None:
        result, case = self.result, evaluation.case
        result.tried += 1
        self._digest.update(case.recipe.id.encode())
        self._rules.update(dict.fromkeys(evaluation.rules, 1))
        if refusal := evaluation.refusal:
            self._refuse(refusal, case.describe())
            return
        self._accepted += 1
        self._has_gradient |= bool(evaluation.seen.tracked and not evaluation.seen.raised)
        self._has_repeated |= evaluation.can_repeat
        self._has_second_order |= evaluation.has_second_order
        if case.origin is Origin.EXAMPLE:
            outputs = evaluation.seen.answer.outputs.values()
            self._example_ran = True
            self._example_is_nan = any(output.isnan().any() for output in outputs)
        measurement = evaluation.measurement
        if measurement:
            self.coverage.add(measurement, list(evaluation.seen.answer.outputs))
        if measurement and evaluation.is_judged:
            self._measure(evaluation, measurement)
        is_judged = evaluation.is_judged or bool(evaluation.failures)
        is_partial = len(evaluation.names) < len(case.wrt)  # a wrong gradient is not asked again
        if is_judged:
            result.judged += 1
        elif is_partial and not evaluation.names:
            self._unjudged[Reason.SETTLED.value] += 1
        elif reason := measurement.unjudged if measurement else evaluation.unjudged:
            self._unjudged[reason.value] += 1
        for mode in set(evaluation.modes):
            result.modes[mode] = result.modes.get(mode, 0) + 1
        for oracle, agrees in evaluation.agreement.items():
            agreement = result.oracles.setdefault(oracle, Agreement())
            if is_judged and not agrees:
                agreement.disagreed += 1
            elif is_judged and not is_partial:
                agreement.agreed += 1
        for name, label in case.effective.items() if is_judged else ():
            kind = str(axis_kind(case.call.draw.axes, name))
            values = result.coverage.setdefault(kind, {})
            value = f"{name}={label}" if kind in (Kind.OPTION, Kind.MODE) else str(label)
            values[value] = values.get(value, 0) + 1

    def count_unbuilt(self, case_id: str, refusal: Refused) -> None:
        self.result.tried += 1
        self._refuse(refusal, case_id)

    def _refuse(self, refusal: Refused, case: str) -> None:
        cause = re.sub(r"[-\d, ]+", "", refusal.reason)  # whatever sizes its message quotes
        self._refusals.setdefault(cause, Refusal(refusal.reason, 0, case)).count += 1

    def _measure(self, evaluation: Evaluation, measurement: Measurement) -> None:
        result, case = self.result, evaluation.case
        self._right += 1
        result.error_share = max(result.error_share or 0.0, measurement.share)
        if measurement.resolutions and result.kernel_error is None:
            context, problem = evaluation.context, evaluation.problem
            result.kernel_error = _relative_error(problem, evaluation.seen.answer)
            if context.operator.framework and context.has_reference:
                with suppress(Raised, torch.OutOfMemoryError):
                    eager = context.eager(case).answer(case.inputs, case.cotangents, case.wrt)
                    result.eager_error = _relative_error(problem, eager)

    def finish(self, context: Context, log: CaseLog, needs_example: bool, gap: str) -> Result:
        """Return the result with its verdict. `gap` says why the search broke off, if it did."""
        result = self.result
        result.cases_digest = self._digest.hexdigest()
        result.rules = dict((self._rules + Counter(log.rules)).most_common())
        result.unjudged = dict(self._unjudged.most_common())
        refusals = sorted(self._refusals.values(), key=lambda refusal: -refusal.count)
        result.refusals = refusals[:_MOST_REFUSALS]
        if rest := refusals[_MOST_REFUSALS:]:
            count = sum(refusal.count for refusal in rest)
            result.refusals.append(Refusal("other reasons", count, rest[0].first))
        result.resolution = self.coverage.resolution
        gap = gap or self._gap(context, needs_example)
        if not (gap or self._has_repeated or result.findings):
            has_answer = self._has_gradient or not context.operator.order
            why = "every case is too large" if has_answer else "no output is differentiable"
            log.unreached.append(f"repeated and interleaved calls, as {why}")
        wants_second_order = context.operator.order == 2 and needs_example
        if wants_second_order and not (gap or self._has_second_order or result.findings):
            gap = _ALL_WAIVED if self._has_repeated else _NONE_SMALL
        is_coarse = context.widening.precision == torch.bfloat16 and not context.has_reference
        if wants_second_order and is_coarse and not (gap or result.findings):
            gap = _TOO_COARSE
        result.modes = {mode: result.modes[mode] for mode in MODES if mode in result.modes}
        for mode in [mode for mode in context.modes if mode not in result.modes]:
            why = "no custom operator ran" if mode == "fake" else "no case could be compared"
            log.unreached.append(f"the mode `{mode}`, in which {why}")
            if mode in context.promised_modes and needs_example:
                gap = gap or f"The mode `{mode}` was asked for, but {why} in it."
        needs_gpu = context.operator.discovered.has_idle_triton and context.device == "cpu"
        result.verdict = policy.verdict_of(
            fails=bool(result.findings),
            is_known=bool(result.known),
            is_refused=bool(result.tried and not self._accepted) and not needs_gpu,
            is_judged=not gap,
        )
        # A wide run that rounds to TF32 is no sharper than float16 is.
        coarse = min(roundoff(context.dtype), 16 * SINGLE_ROUNDOFF)
        is_alone = not context.has_reference and context.widening.real_roundoff >= coarse
        if result.verdict == "inconclusive" and Reason.UNREPEATABLE not in self._unjudged:
            log.note(gap)
        elif is_alone and (result.resolution or 0) > _COARSE:
            log.note(
                f"With no reference and no wider dtype, errors below {result.resolution:.0%} "
                "could not be resolved. Pass `reference=` for a sharp check."
            )
        if not gap and (zeros := list(filter(self.coverage.is_zero, self.coverage.inputs))):
            log.note(f"The gradient of {_listed(zeros)} is zero, and should be.")
        result.notes, result.unreached = list(log.notes.values()), log.unreached
        return result

    def _gap(self, context: Context, needs_example: bool) -> str:
        """Return why the cases do not amount to a pass, if they do not."""
        coverage, waived = self.coverage, {finding.target for finding in self.result.waived}
        advice = "" if context.has_reference else " A `reference=` may resolve it."
        if needs_example and not self._example_ran:
            return "The example itself did not run. If it is too large, raise `memory_budget`."
        if not self._accepted:
            return "No case could be built within the domain and the memory budget."
        if not self._right and self._example_is_nan:
            return "The example's own output is NaN. Give one that lies in the kernel's domain."
        if not self._right and waived:
            return "With what is waived, no gradient is left to judge."
        if not self._right and not context.operator.order:
            return "In no case could the output be told from an all-zero one."
        if not self._right and not self._has_gradient:
            has_updates = context.operator.discovered.updated
            hint = " `order=0` checks the forward alone." if has_updates else ""
            return (
                f"The kernel has no differentiable output, so there is no gradient to check.{hint}"
            )
        if not self._right or (coverage.inputs and not coverage.resolutions):
            return f"In no case could the gradient be told from an all-zero one.{advice}"
        if inputs := [name for name in coverage.unjudged_inputs if name not in waived]:
            return f"In no case could the gradient of {_listed(inputs)} be judged.{advice}"
        if outputs := [name for name in coverage.unjudged_outputs if name not in waived]:
            return f"In no case could {_listed(outputs)} be judged."
        if coarse := [name for name in coverage.coarse if name not in waived]:
            what = f"the gradient of {_listed(coarse)}" if coverage.inputs else _listed(coarse)
            size = max(coverage.resolutions[name] for name in coarse)
            return f"An error of less than {size:.0%} in {what} would not have been seen.{advice}"
        return ""


def _listed(names: list[str]) -> str:
    return in_words((f"`{name}`" for name in names), _MOST_LISTED)


def _relative_error(problem: Problem, answer: Answer) -> float | None:
    """Return the worst gradient error, relative to the largest entry of its tensor."""
    errors = []
    for name, got in problem.filled(answer).items():
        truth = problem.true_gradients[name]
        if truth.numel() and (peak := truth.abs().max().item()) > 0:
            errors.append((widen(got) - truth).abs().max().item() / peak)
    return max(errors, default=None)
