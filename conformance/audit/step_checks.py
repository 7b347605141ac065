"""The checks of the step itself, which turn what was seen into findings and remarks."""

import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from conformance import policy
from conformance.audit.gradient_log import MOST_STEPS
from conformance.audit.gradient_sums import StepSums, compare_sums, is_finite, replica_groups
from conformance.audit.step_comparison import EXAMPLE_ID
from conformance.audit.step_records import BackwardRecord, RankRecord, StepRecord
from conformance.audit.step_watcher import StepWatcher
from conformance.audit.token_weights import total_weight, unequal_weights
from conformance.results import BACKWARDS, PARAMETERS, STEPS, Finding, Result, in_words
from conformance.trial import Trial

_MOST_FINDINGS = 4  # of one check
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
        self._findings: dict[tuple[str, str], Finding] = {}  # by check and kind
        self._remarks: list[str] = []
        self._unreached: list[str] = []
        self._gaps: list[str] = []  # why there is no verdict
        self._judged: list[str] = []  # a name for each gradient in each step
        self._steps: list[tuple[list[StepRecord], StepSums]] = []
        names = [leaf.name for leaf in watcher.log.leaves.named]
        self._prefix = _common_model(names)
        self._compare_steps()
        self._check_finite()
        self._check_sums()
        self._check_unused_backwards()
        self._check_connections()
        self._check_watched()
        self._check_token_weights()
        self._check_rank()

    @property
    def has_anything_to_say(self) -> bool:
        return bool(self._findings or self._remarks or self._gaps)

    def result(self, trial: Trial) -> Result:
        own = self._own
        if own.step_count > len(own.steps):
            self._unreached.append(f"the steps after the first {MOST_STEPS} of an optimizer")
        if not own.step_count:
            self._unreached.append("what an optimizer receives, as none made a step")
        findings = list(self._findings.values())
        result = replace(
            trial.blank_result("pass"),
            findings=[finding for finding in findings if finding.check not in trial.allow],
            waived=[finding for finding in findings if finding.check in trial.allow],
            notes=self._gaps,
            remarks=list(dict.fromkeys(self._remarks)),
            unreached=self._unreached,
            tried=len(self._judged),
            judged=len(self._judged),
            counts={
                PARAMETERS: len(set(self._judged)),
                STEPS: len(self._steps),
                BACKWARDS: own.backward_count,
            },
        )
        result.verdict = policy.verdict_of(
            fails=bool(result.findings), is_known=False, is_refused=False, is_judged=not self._gaps
        )
        return (
            replace(result, verdict="skipped")
            if result.verdict == "pass" and not self._judged
            else result
        )

    def _fail(
        self,
        check: str,
        kind: str,
        message: str,
        target: str,
        line: str,
        may_be_meant: bool = False,
    ) -> None:
        """Add a finding, unless there is one of this kind. A later step only repeats it."""
        if sum(key[0] == check for key in self._findings) < _MOST_FINDINGS:
            finding = Finding(check, message, self._short(target), case_id=EXAMPLE_ID, code=line)
            finding.declaration = f'allow="{check}"' if may_be_meant else ""
            self._findings.setdefault((check, kind), finding)

    def _short(self, name: str) -> str:
        return name.removeprefix(self._prefix)

    def _listed(self, names: Iterable[str]) -> str:
        return in_words([f"`{self._short(name)}`" for name in names])

    def _compare_steps(self) -> None:
        exchange, ranks = self._watcher.exchange, [self._own]
        if exchange and (ranks := exchange.collect() or []) == []:
            self._gaps.append(
                "The gradients were not judged, as some rank sent no record of its own."
            )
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
            self._judged += [*dict.fromkeys([*sums.received, *sums.departures, *sums.not_finite])]
        if self._own.step_count and not self._steps and not self._gaps:
            self._gaps.append("A loss scaler skipped every step.")

    def _check_finite(self) -> None:
        for steps, sums in self._steps:
            if sums.not_finite:
                backwards = [each for step in steps for each in step.backwards.values()]
                self._fail_as_not_finite(sums.not_finite, backwards, steps[0].line)
            if sums.has_skipped and not self._own.has_scaler:
                self._remarks.append("A step whose gradients were not finite was skipped.")
        own = self._own
        if not self._has_script:
            return
        self._judged += [] if self._steps else list(own.pending)
        wrong = {
            name: [number for number, addend in history.produced.items() if not is_finite(addend)]
            for name, history in own.pending.items()
        }
        wrong = {name: numbers for name, numbers in wrong.items() if numbers}
        # A scaler halves its scale at each step that it skips, and has none left after so many.
        is_hopeless = len({number for numbers in wrong.values() for number in numbers}) >= 32
        if wrong and (not own.has_scaler or (is_hopeless and not own.steps)):
            self._fail_as_not_finite(list(wrong), list(own.backwards.values()), "")

    def _fail_as_not_finite(
        self, names: list[str], backwards: list[BackwardRecord], step_line: str
    ) -> None:
        message, line = f"The gradient of {self._listed(names)} is not finite.", step_line
        for backward in backwards:
            if not is_finite(backward.totals):
                source = backward.sources[int(np.argmin(np.isfinite(backward.totals)))]
                message += f" In the backward at {backward.line}, that begins with {source}."
                line = source.rpartition(" at ")[2] if " at " in source else backward.line
                break
        self._fail("finite", "", message, names[0], line)

    def _check_sums(self) -> None:
        for steps, sums in self._steps:
            by_kind: dict[str, list[str]] = defaultdict(list)
            others = [other for other in self._steps if other[0][0].optimizer != steps[0].optimizer]
            elsewhere = {number for _, other in others for number in other.used}
            elsewhere |= {number for number, each in steps[0].backwards.items() if each.is_read}
            for name, departure in sums.departures.items():
                # A critic's gradient from its generator's backward is rightly cleared.
                if departure.kind != "wiped" or not elsewhere.issuperset(departure.backwards):
                    by_kind[departure.kind].append(name)
            if "replicas" in by_kind:  # the norms differ for that reason
                by_kind.pop("clipped", None)
            for kind, names in by_kind.items():
                self._fail_as_departure(kind, names, steps, sums, elsewhere)
            self._check_foreign_backwards(steps[0], sums, others)
            if sums.assigned:
                why = "which the script has set itself, so that no backward's is in it"
                self._unreached.append(f"the gradient of {self._listed(sums.assigned)}, {why}")
            if sums.unreadable:
                why = "whose layout over the ranks or in memory cannot be read"
                self._unreached.append(f"the gradient of {self._listed(sums.unreadable)}, {why}")
        self._unreached = list(dict.fromkeys(self._unreached))

    def _fail_as_departure(
        self, kind: str, names: list[str], steps: list[StepRecord], sums: StepSums, used: set[int]
    ) -> None:
        step = next(step for step in steps if names[0] in step.gradients)
        departure, history = sums.departures[names[0]], step.gradients[names[0]]
        subject = f"At the step at {step.line}, the gradient of {self._listed(names)}"
        first = min(departure.backwards or sums.used & history.produced.keys(), default=0)
        writes = [line for line, after in history.writes.items() if after >= first]
        suspects = [f"the hook at {history.hook}"] * bool(history.hook) + writes
        where = f" It is written by {in_words(suspects)}." if suspects else ""
        if kind == "wiped":
            lost = [step.backwards[each] for each in departure.backwards if each in step.backwards]
            lines = in_words([each.line for each in lost if each.number not in used])
            message = (
                f"{subject} lacks {len(departure.backwards)} of its {len(history.produced)} "
                f"backwards, at {lines}. It was cleared before any optimizer had used them."
            )
            where = f" That happens at {writes[0]}." if writes else ""
        elif kind == "stale":
            message = f"{subject} still holds that of the step before. Nothing has cleared it."
            where, writes = "", []
        elif kind == "rescaled":
            message = (
                f"{subject} is scaled otherwise than the rest, the first by a factor of "
                f"{departure.size:.3g}."
            )
        elif kind == "replicas":
            message = (
                f"{subject} differs between ranks that hold the same weights. It is not reduced "
                "over them, as when a forward bypasses its parallel wrapper."
            )
        elif kind == "clipped":
            message = (
                f"{subject} is the same on ranks that hold the same weights until it is clipped, "
                "and then differs. The norm is not reduced over them."
            )
        elif kind == "unreduced":
            message = f"{subject} is that of one rank alone, and lacks the others' backwards."
        else:
            message = (
                f"{subject} is no multiple of the sum of this step's backwards. The first is off "
                f"by {departure.size:.0%}."
            )
        check = "replicas" if kind in ("replicas", "clipped") else "accumulation"
        line = writes[0] if writes else history.hook or step.line
        is_often_meant = kind in ("rescaled", "changed", "wiped")
        self._fail(check, kind, message + where, names[0], line, is_often_meant)

    def _check_foreign_backwards(
        self, step: StepRecord, sums: StepSums, others: list[tuple[list[StepRecord], StepSums]]
    ) -> None:
        """Fail a gradient that still holds a backward from a finished step of another optimizer.

        Optimizers may share their backwards, at any pace. But here the other has no part in the
        later ones.
        """
        latest = step.backwards.get(max(sums.used, default=0))
        for (other, *_), other_sums in others if latest else ():
            shared = sorted(sums.used & other_sums.used & step.backwards.keys())
            if latest and shared and other.after < latest.number:
                if latest.reached.isdisjoint(other.gradients):
                    earlier = step.backwards[shared[0]]
                    both = earlier.reached & latest.reached
                    if names := [name for name in step.gradients if name in both]:
                        message = (
                            f"At the step at {step.line}, the gradient of {self._listed(names)} "
                            f"still holds the backward at {earlier.line}, which was for the step "
                            f"of another optimizer at {other.line}. Nothing has cleared it since."
                        )
                        self._fail("accumulation", "foreign", message, names[0], step.line, True)

    def _check_unused_backwards(self) -> None:
        own = self._own
        if not self._has_script or any(sums.assigned or sums.unreadable for _, sums in self._steps):
            return  # the gradients may reach an optimizer through copies of the parameters
        last = max((step.after for step in own.steps), default=-1)
        if self._watcher.is_over and own.held and not own.step_count and not own.has_scaler:
            last = own.backward_count
        taken = {number for step in own.steps for number in step.backwards}
        stepping = {name for step in own.steps for name in step.gradients}
        for number, backward in own.backwards.items():
            is_pending = (
                own.step_count and not self._watcher.is_over and backward.reached & own.held
            )
            if number <= last and not (number in taken or backward.is_read or is_pending):
                names = sorted(backward.reached)
                reaches = (
                    f"It reaches only {self._listed(names)}" if names else "It reaches no parameter"
                )
                message = f"No optimizer ever uses the backward at {backward.line}. {reaches}."
                self._fail(
                    "accumulation", "unused", message, "".join(names[:1]), backward.line, True
                )
        if own.steps and (idle := [name for name in own.pending if name not in stepping]):
            self._remarks.append(
                f"{self._listed(idle)} got a gradient, but no optimizer that made a step holds it."
            )

    def _check_connections(self) -> None:
        watcher = self._watcher
        leaves = [leaf for leaf in watcher.log.leaves.named if leaf.steps]
        served = {
            name
            for steps, _ in self._steps
            for step in steps
            for name, history in step.gradients.items()
            if history.produced or np.any(history.received) or not history.piece
        }
        missed = [
            leaf
            for leaf in leaves
            if leaf.bit & watcher.needed and not (leaf.arrival or leaf.name in served)
        ]
        if missed and self._steps:
            self._judged += [leaf.name for leaf in missed]
            lines = [line for line, bits in watcher.cuts.items() if bits & missed[0].bit]
            where = f" Its values leave autograd at {in_words(lines)}." if lines else ""
            message = (
                f"The loss depends on {self._listed(leaf.name for leaf in missed)}, which an "
                f"optimizer holds, but no gradient gets there.{where}"
            )
            self._fail("disconnected", "", message, missed[0].name, "".join(lines[:1]), True)
            return
        for line, bits in watcher.lost_terms:
            if names := [leaf.name for leaf in leaves if leaf.bit & bits]:
                message = (
                    f"A term of the loss has left autograd at {line}. It depends on "
                    f"{self._listed(names)}, and adds nothing to the gradient."
                )
                self._fail("disconnected", line, message, names[0], line, True)
        trained = sum(leaf.bit for leaf in leaves)
        detaching = watcher.operations.dependence.detaching_lines
        lines = [
            line for line, bits in watcher.cuts.items() if bits & trained and line in detaching
        ]
        if lines and not watcher.lost_terms:
            self._remarks.append(
                f"Values that are detached at {in_words(lines)} go into a loss, so its gradient "
                "is not its whole derivative."
            )

    def _check_watched(self) -> None:
        operations = self._watcher.operations
        for cause, line, what in operations.saved.changes:
            message = _SAVED[cause].format(line=line, what=what)
            # All that follows the first difference in a checkpoint differs too.
            kind = line if cause == "overwrite" else cause
            self._fail("saved", kind, message, cause, line, may_be_meant=cause == "hooks")
        for place, line in operations.changing_hooks:
            message = (
                f"The hook at {place}, which is registered at {line}, changes a gradient. So the "
                "gradients of the parameters before it are not the derivative of the loss."
            )
            self._fail("hook", place, message, place.partition(":")[0], place, may_be_meant=True)

    def _check_token_weights(self) -> None:
        for steps, sums in self._steps:
            parts = [
                (rank, backward)
                for rank, step in enumerate(steps)
                for number, backward in step.backwards.items()
                if number in sums.used
            ]
            for line, message in unequal_weights(parts, len(steps)):
                self._fail("token_weights", line, message, "cross entropy", line, may_be_meant=True)
            scale = 1.0 if steps[0].scale is None else float(steps[0].scale.item())
            if not (sums.departures or sums.not_finite) and sums.received:
                self._remarks += total_weight(parts, sums.factor / scale)

    def _check_rank(self) -> None:
        rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "1")
        if rank and (rank, size) != ("0", "1") and not self._watcher.has_group:
            self._gaps.append(
                f"RANK is set to {rank}, but no backward ran in a process group, so this may be "
                "only a part of the step. Unset it, or start every rank."
            )


def _common_model(names: list[str]) -> str:
    """Return the model's name and a dot, if all parameters begin with them, and else nothing."""
    models = {name.partition(".")[0] for name in names if "." in name}
    return f"{models.pop()}." if len(models) == 1 else ""
