"""Which failures a known failure covers: those that go away when its trigger is removed.

The trigger is what sets the pinned case apart from its control, a case that was right when the
entry was written. If the control fails now, that is another fault, whatever the pinned case does.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, replace

from conformance.checks.case_result import FailureKey
from conformance.errors import UsageError
from conformance.findings.counterexample import Counterexample
from conformance.findings.wording import make_finding
from conformance.generator.case import Origin
from conformance.generator.recipe import Recipe
from conformance.results import Finding, Result
from conformance.search.case_runner import CaseRunner
from conformance.search.controls import TriggerStudy
from conformance.search.experiments import Experiments
from conformance.search.extents import Extents
from conformance.search.triggers import Trigger
from conformance.trial import Pin

MOST_ALIKE = 3  # findings of one check in one case; further targets are only named


@dataclass
class _Fault:
    pin: Pin
    found: Counterexample
    triggers: list[Trigger] | None = None  # found when they are first needed


class KnownFaults:
    def __init__(self, runner: CaseRunner) -> None:
        self._runner = runner
        self._faults: dict[FailureKey, list[_Fault]] = defaultdict(list)

    @property
    def keys(self) -> set[FailureKey]:
        return set(self._faults)

    def replay(self, result: Result) -> None:
        """Run each pinned case, and list it in the result as known or as fixed."""
        trial = self._runner.trial
        for pin in (each for each in trial.pins if each.check != "crash"):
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
            if found := Counterexample.find(evaluation, (pin.check, pin.target)):
                result.known.append(replace(make_finding(found), reason=pin.reason))
                alike = [each.key for each in found.evaluation.failures if each.check == pin.check]
                fault = _Fault(pin, found)
                for key in {found.failure.key, *alike[MOST_ALIKE:]}:
                    self._faults[key].append(fault)
            else:
                message = "The pinned case no longer fails."
                result.fixed.append(
                    Finding(pin.check, message, pin.target, case_id=pin.case_id, reason=pin.reason)
                )

    def beyond(
        self, found: Counterexample, extents: Extents, base: Recipe
    ) -> Counterexample | None:
        """Return the failure as it shows without the known triggers, or None if that cures it."""
        case, failure = found.evaluation.case, found.failure
        if failure.key not in self._faults:
            return found
        triggers = []
        for fault in self._faults[failure.key]:
            if fault.triggers is None:
                fault.triggers = TriggerStudy(
                    self._runner, fault.pin, fault.found, extents, base
                ).triggers()
            is_pinned = case.origin is fault.found.evaluation.case.origin is Origin.EXAMPLE
            if (is_pinned and fault.triggers) or any(each.is_everywhere for each in fault.triggers):
                return None
            triggers += fault.triggers
        # Only a generated call can be changed, so one with the example's shapes stands in for it.
        start = base.without(*extents.axes) if case.origin is Origin.EXAMPLE else case.recipe
        call, recipe, has_trigger = self._runner.specify(start) or case.call, start, False
        for trigger in triggers:
            if without := trigger.removed(case, call.draw, recipe):
                recipe, has_trigger = without, True
        experiments, left = Experiments(self._runner, [], math.inf), found
        if has_trigger:
            if not (still := Counterexample.find(experiments.run(failure, recipe), failure.key)):
                return None
            left = still
        by_chance = any(each.by_chance for each in triggers)
        return (
            None
            if by_chance and experiments.is_rare(failure, left.evaluation.case.recipe)
            else left
        )
