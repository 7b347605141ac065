"""Which failures a known failure covers: those that go away when its trigger is removed.

The trigger is what sets the pinned case apart from its control, a case that was right when the
entry was written. If the control fails now, that is another fault, whatever the pinned case does.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from conformance.checks.case_result import FailureKey
from conformance.errors import UsageError
from conformance.explain.controls import TriggerStudy
from conformance.explain.counterexample import Counterexample
from conformance.explain.experiments import Experiments
from conformance.explain.wording import make_finding
from conformance.generator.case import Origin
from conformance.plan.case_runner import CaseRunner
from conformance.plan.extents import SearchSpace
from conformance.plan.triggers import Trigger
from conformance.results import Finding, Result
from conformance.trial import Pin

MOST_ALIKE = 3  # findings of one check in one case; further targets are only named


@dataclass
class _Fault:
    pin: Pin
    pinned: Counterexample
    triggers: list[Trigger] | None = None  # found when they are first needed


class KnownFaults:
    """The known failures of one trial whose pinned cases still fail."""

    def __init__(self, runner: CaseRunner) -> None:
        self._runner = runner
        self._faults: dict[FailureKey, list[_Fault]] = defaultdict(list)

    @property
    def keys(self) -> set[FailureKey]:
        return set(self._faults)

    def replay(self, result: Result) -> None:
        """Run each pinned case, and list it in the result as known or as fixed."""
        trial = self._runner.trial
        for pin in [pin for pin in trial.pins if pin.check != "crash"]:
            # A runner of its own, so that an odd case does not set what the search assumes.
            runner = CaseRunner(replace(trial, pins=()))
            try:
                evaluation = runner.attempt(runner.stored(pin.case_id), limit=math.inf)
                if pin.control_id:
                    runner.stored(pin.control_id)
            except UsageError:
                if trial.operator.discovered.recorded:  # the pin is of another call of this kernel
                    continue
                raise
            if pinned := Counterexample.find(evaluation, (pin.check, pin.target)):
                result.known.append(replace(make_finding(pinned), reason=pin.reason))
                fault = _Fault(pin, pinned)
                for target in {pinned.failure.target, *self._further_targets(pin, pinned)}:
                    self._faults[pin.check, target].append(fault)
            else:
                message = "The pinned case no longer fails."
                result.fixed.append(
                    Finding(pin.check, message, pin.target, case_id=pin.case_id, reason=pin.reason)
                )

    def _further_targets(self, pin: Pin, pinned: Counterexample) -> Sequence[str]:
        """Return the targets that a pin covers too, since they got no finding of their own."""
        if any(other.all_targets for other in self._runner.trial.pins if other.check == pin.check):
            return pin.all_targets[MOST_ALIKE:]
        # A stored entry need not list them, and then those that fail now are all there is to go by.
        failures = pinned.evaluation.failures
        return [other.target for other in failures if other.check == pin.check][MOST_ALIKE:]

    def beyond(self, new: Counterexample, space: SearchSpace) -> Counterexample | None:
        """Return the failure as it shows without the known triggers, or None if it goes too."""
        case, failure = new.case, new.failure
        if failure.key not in self._faults:
            return new
        triggers = []
        for fault in self._faults[failure.key]:
            if fault.triggers is None:
                fault.triggers = TriggerStudy(space, fault.pin, fault.pinned).triggers()
            is_pinned = case.origin is fault.pinned.case.origin is Origin.EXAMPLE
            is_everywhere = any(trigger.is_everywhere for trigger in fault.triggers)
            if (is_pinned and fault.triggers) or is_everywhere:
                return None
            triggers += fault.triggers
        # Only a generated call can be changed, so one with the example's shapes stands in for it.
        recipe = space.at_example_size if case.origin is Origin.EXAMPLE else case.recipe
        draw, has_trigger = (self._runner.specify(recipe) or case.call).draw, False
        for trigger in triggers:
            if without := trigger.removed(case, draw, recipe):
                recipe, has_trigger = without, True
        experiments = Experiments.for_verdict(space)
        left: Counterexample | None = new
        if has_trigger:
            left = Counterexample.find(experiments.run(failure, recipe), failure.key)
        by_chance = any(trigger.by_chance for trigger in triggers)
        if left and by_chance and experiments.is_rare(failure, left.case.recipe):
            return None
        return left
