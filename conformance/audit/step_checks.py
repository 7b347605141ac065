"""The checks of the step itself, which turn what was seen into findings and remarks."""

import os
from dataclasses import replace

import numpy as np

from conformance import policy
from conformance.audit.accumulation import ComparedSteps, check_sums, check_unused_backwards
from conformance.audit.gradient_log import BACKWARDS_TO_WAIT, MOST_STEPS
from conformance.audit.gradient_sums import StepSums, compare_sums, replica_groups
from conformance.audit.sketch_arrays import is_finite
from conformance.audit.step_findings import StepFindings
from conformance.audit.step_records import BackwardRecord, RankRecord
from conformance.audit.step_watcher import StepWatcher
from conformance.audit.token_weights import total_weight, unequal_weights
from conformance.results import BACKWARDS, PARAMETERS, STEPS, Result, in_words
from conformance.trial import Trial

_MOST_SKIPS = 32  # a scaler halves its scale at each step that it skips, and then has none left
_SAVED = {
    "overwrite": "What the call at {line} saved for its backward, {what}, is overwritten before "
    "that backward reads it. Look for a later kernel, or a use of `.data`, that writes in place.",
    "checkpoint": "The recomputation of a checkpoint differs from its forward, in {what} of the "
    "call at {line}. Look for random numbers that it does not replay, or state that has changed.",
    "hooks": "The hooks on saved tensors give back {what} that differs from what the call at "
    "{line} saved.",
}


class StepChecks:
    """The judging of one recording's step. `has_script` is false for a suite of tests."""

    def __init__(self, watcher: StepWatcher, own: RankRecord, has_script: bool) -> None:
        self._watcher, self._own, self._has_script = watcher, own, has_script
        self._found = StepFindings([leaf.name for leaf in watcher.log.leaves.named])
        self._gaps: list[str] = []  # why there is no verdict
        self._judged: list[str] = []  # a name for each gradient in each step
        self._steps: ComparedSteps = []
        self._compare_steps()
        self._check_finite()
        check_sums(self._found, self._steps)
        if has_script:
            check_unused_backwards(self._found, self._steps, own, watcher.is_over)
        self._check_connections()
        self._check_saved_and_hooks()
        self._check_token_weights()
        self._check_rank()

    @property
    def has_anything_to_say(self) -> bool:
        return bool(self._found.findings or self._found.remarks or self._gaps)

    def result(self, trial: Trial) -> Result:
        own = self._own
        if own.step_count > len(own.steps):
            self._found.unreached.append(f"the steps after the first {MOST_STEPS} of an optimizer")
        if not own.step_count:
            self._found.unreached.append("what an optimizer receives, as none made a step")
        findings = self._found.findings
        failed = [finding for finding in findings if finding.check not in trial.allow]
        verdict = policy.verdict_of(
            fails=bool(failed), is_known=False, is_refused=False, is_judged=not self._gaps
        )
        return replace(
            trial.blank_result("skipped" if verdict == "pass" and not self._judged else verdict),
            findings=failed,
            waived=[finding for finding in findings if finding.check in trial.allow],
            notes=self._gaps,
            remarks=list(dict.fromkeys(self._found.remarks)),
            unreached=list(dict.fromkeys(self._found.unreached)),
            tried=len(self._judged),
            judged=len(self._judged),
            counts={
                PARAMETERS: len(set(self._judged)),
                STEPS: len(self._steps),
                BACKWARDS: own.backward_count,
            },
        )

    def _compare_steps(self) -> None:
        """Hold each step's gradients against their sums, over all ranks."""
        exchange = self._watcher.exchange
        ranks = exchange.collect() if exchange else [self._own]
        previous: dict[int, StepSums] = {}
        replicas: dict[str, list[list[int]]] = {}
        for steps in map(list, zip(*(rank.steps for rank in ranks), strict=False)):
            replicas |= replica_groups(steps) if len(ranks) > 1 else {}
            if any(np.any(step.overflows) for step in steps):
                for backward in steps[0].backwards:
                    self._own.backwards.pop(backward, None)
                continue
            number = steps[0].optimizer
            previous[number] = sums = compare_sums(steps, replicas, previous.get(number))
            self._steps.append((steps, sums))
            self._judged += {*sums.received, *sums.departures, *sums.not_finite}
        if why := self._why_no_step(has_ranks=bool(ranks)):
            self._gaps.append(why)

    def _why_no_step(self, has_ranks: bool) -> str:
        """Return why no step was compared although one should have been, or nothing."""
        own = self._own
        if self._steps:
            return ""
        if not has_ranks:
            return "The gradients were not judged, as some rank sent no record of its own."
        # Unless the optimizer is fused, a scaler does not even call it.
        if own.step_count or (own.has_scaler and self._not_finite_and_pending()):
            return "A loss scaler skipped every step, for gradients that overflowed."
        if self._has_script and own.held and own.backward_count >= BACKWARDS_TO_WAIT:
            return f"No optimizer made a step in {own.backward_count} backwards."
        return ""

    def _check_finite(self) -> None:
        for steps, sums in self._steps:
            if sums.not_finite:
                backwards = [each for step in steps for each in step.backwards.values()]
                self._fail_as_not_finite(sums.not_finite, backwards, steps[0].line)
            if sums.has_skipped and not self._own.has_scaler:
                self._found.remarks.append("A step whose gradients were not finite was skipped.")
        own = self._own
        if not self._has_script:
            return
        if not self._steps:
            self._judged += own.pending
        wrong = self._not_finite_and_pending()
        is_hopeless = len(set().union(*wrong.values())) >= _MOST_SKIPS
        if wrong and (not own.has_scaler or (is_hopeless and not own.steps)):
            self._fail_as_not_finite(list(wrong), list(own.backwards.values()), "")

    def _not_finite_and_pending(self) -> dict[str, list[int]]:
        """Return by parameter the backwards since its last step that were not finite."""
        wrong = {
            name: [number for number, addend in history.produced.items() if not is_finite(addend)]
            for name, history in self._own.pending.items()
        }
        return {name: numbers for name, numbers in wrong.items() if numbers}

    def _fail_as_not_finite(
        self, names: list[str], backwards: list[BackwardRecord], step_line: str
    ) -> None:
        message, line = f"The gradient of {self._found.listed(names)} is not finite.", step_line
        for backward in backwards:
            if not is_finite(backward.totals):
                source = backward.sources[int(np.argmin(np.isfinite(backward.totals)))]
                message += f" In the backward at {backward.line}, that begins with {source}."
                line = source.rpartition(" at ")[2] if " at " in source else backward.line
                break
        self._found.fail("finite", "", message, names[0], line)

    def _check_connections(self) -> None:
        """Fail a trained parameter that no gradient reaches, or a term that adds to none."""
        watcher = self._watcher
        leaves = [leaf for leaf in watcher.log.leaves.named if leaf.steps]
        served = {
            name
            for steps, _ in self._steps
            for step in steps
            for name, history in step.gradients.items()
            if history.produced or np.any(history.received) or not history.piece
        }
        idle = [leaf for leaf in leaves if not (leaf.arrival or leaf.name in served)]
        missed = [leaf for leaf in idle if leaf.bit & watcher.needed]
        if missed and self._steps:
            self._judged += [leaf.name for leaf in missed]
            lines = [line for line, bits in watcher.cuts.items() if bits & missed[0].bit]
            where = f" Its values leave autograd at {in_words(lines)}." if lines else ""
            message = (
                f"The loss depends on {self._found.listed(leaf.name for leaf in missed)}, which an "
                f"optimizer holds, but no gradient gets there.{where}"
            )
            self._found.fail("disconnected", "", message, missed[0].name, "".join(lines[:1]), True)
            return
        if idle and self._steps and self._has_script:
            # Values that pass through NumPy, say, cannot be followed.
            self._found.remarks.append(
                f"No gradient reached {self._found.listed(leaf.name for leaf in idle)}, which an "
                "optimizer holds, and on which no loss was seen to depend."
            )
        for line, bits in watcher.lost_terms:
            if names := [leaf.name for leaf in leaves if leaf.bit & bits]:
                message = (
                    f"A term of the loss has left autograd at {line}. It depends on "
                    f"{self._found.listed(names)}, and adds nothing to the gradient."
                )
                self._found.fail("disconnected", line, message, names[0], line, True)
        trained = sum(leaf.bit for leaf in leaves)
        detaching = watcher.operations.dependence.detaching_lines
        lines = [
            line for line, bits in watcher.cuts.items() if bits & trained and line in detaching
        ]
        if lines and not watcher.lost_terms:
            self._found.remarks.append(
                f"Values that are detached at {in_words(lines)} go into a loss, so its gradient "
                "is not its whole derivative."
            )

    def _check_saved_and_hooks(self) -> None:
        operations = self._watcher.operations
        for cause, line, what in operations.saved.changes:
            message = _SAVED[cause].format(line=line, what=what)
            # All that follows the first difference in a checkpoint differs too.
            kind = line if cause == "overwrite" else cause
            self._found.fail("saved", kind, message, cause, line, may_be_meant=cause == "hooks")
        for place, line in operations.changing_hooks:
            message = (
                f"The hook at {place}, which is registered at {line}, changes a gradient. So the "
                "gradients of the parameters before it are not the derivative of the loss."
            )
            self._found.fail(
                "hook", place, message, place.partition(":")[0], place, may_be_meant=True
            )

    def _check_token_weights(self) -> None:
        for steps, sums in self._steps:
            parts = [
                (rank, backward)
                for rank, step in enumerate(steps)
                for number, backward in step.backwards.items()
                if number in sums.used
            ]
            for line, message in unequal_weights(parts, len(steps)):
                self._found.fail(
                    "token_weights", line, message, "cross entropy", line, may_be_meant=True
                )
            scale = 1.0 if steps[0].scale is None else float(steps[0].scale.item())
            if not (sums.departures or sums.not_finite) and sums.received:
                self._found.remarks += total_weight(parts, sums.factor / scale)

    def _check_rank(self) -> None:
        rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "1")
        if rank and (rank, size) != ("0", "1") and not self._watcher.has_group:
            self._gaps.append(
                f"RANK is set to {rank}, but no backward ran in a process group, so this may be "
                "only a part of the step. Unset it, or start every rank."
            )
