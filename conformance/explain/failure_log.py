"""From failures to findings: each is confirmed, shrunk, explained and recorded once."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from conformance.checks.case_result import Failure, FailureKey
from conformance.checks.evaluation import Evaluation
from conformance.execution.function import same_values
from conformance.explain.conditions import with_conditions
from conformance.explain.controls import control_for
from conformance.explain.counterexample import Counterexample
from conformance.explain.declarations import Declaration
from conformance.explain.experiments import Experiments
from conformance.explain.intentions import declarations_for
from conformance.explain.known_faults import MOST_ALIKE, KnownFaults
from conformance.explain.shrink import Shrinker, unshrunk
from conformance.explain.wording import make_finding
from conformance.facts import Fact
from conformance.generator.recipe import Recipe
from conformance.modes import MODES
from conformance.oracles.comparison import THOROUGH_SAMPLES
from conformance.oracles.mismatch import parts
from conformance.plan.case_runner import CaseRunner, Finished
from conformance.plan.extents import SearchSpace
from conformance.results import Result

_MOST_FINDINGS = 8


class FailureLog:
    """Takes the failures of every case of a search, and puts the new ones into its result."""

    def __init__(self, runner: CaseRunner, result: Result) -> None:
        self._runner, self._trial, self._result = runner, runner.trial, result
        self.known = KnownFaults(runner)
        self.reported: set[FailureKey] = set()
        self.untriggered: set[FailureKey] = set()  # those of the plain case
        self.example: Evaluation | None = None
        self.candidates: dict[FailureKey, list[Declaration]] = {}  # that might answer each

    def add(self, evaluation: Evaluation, space: SearchSpace) -> None:
        """Record the failures of a case that are neither known, excused nor reported already."""

        def is_known(counterexample: Counterexample) -> bool:
            return self.known.beyond(counterexample, space) is None

        groups: dict[str, list[Counterexample]] = defaultdict(list)  # by check
        experiments = defaultdict[str, Experiments](lambda: Experiments(space, is_known=is_known))
        for failure in evaluation.failures:
            if failure.key in self.reported:
                continue
            new = self.known.beyond(Counterexample(evaluation, failure), space)
            group = groups[failure.check]
            if new and (shrunk := self._shrink(new, group, experiments[failure.check])):
                group.append(shrunk)
                self.reported.add(failure.key)
        limit = max(self._runner.element_limit, evaluation.case.call.largest)
        for check, group in groups.items():
            self._record_group(group, experiments[check], limit)
        if "gradient" not in self._trial.allow:
            self._runner.settled |= {shrunk.failure.target for shrunk in groups["gradient"]}
        if len(self._result.findings) >= _MOST_FINDINGS:
            raise Finished

    def _shrink(
        self, original: Counterexample, earlier: list[Counterexample], experiments: Experiments
    ) -> Counterexample | None:
        """Return the failure in a small case, or None if a closer look excuses it."""
        # One cause often spoils several gradients, and then one shrinking serves them all.
        same = Counterexample.find(earlier[0].evaluation, original.failure.key) if earlier else None
        if same and not experiments.is_known(same):
            return replace(earlier[0], failure=same.failure, before_shrinking=original)
        original = self._look_closer(original)
        if self._runner.excuses(original.failure):
            return None
        is_costly = original.failure.check == "compile"  # each step might take a compilation
        if is_costly or self._trial.is_tentative or self._trial.example_only:
            return unshrunk(original, experiments.space.plain)
        return Shrinker(experiments, original).run()

    def _record_group(
        self, group: list[Counterexample], experiments: Experiments, limit: float
    ) -> None:
        """Explain and record the first failures of one check. The last of them names the rest."""
        for shrunk in group:
            self._find_declarations(shrunk, experiments)
        targets = [shrunk.failure.target for shrunk in group]
        experiments = experiments.further(limit=limit, targets=targets[:MOST_ALIKE])
        for position, shrunk in enumerate(group[:MOST_ALIKE], 1):
            explained = self._explained(shrunk, experiments) if shrunk.notes else shrunk
            self.record(explained, targets if position == MOST_ALIKE else [])

    def _explained(self, shrunk: Counterexample, experiments: Experiments) -> Counterexample:
        """Return the counterexample with its confirmed conditions, further cases and a control."""
        confirmed = with_conditions(shrunk, experiments)
        if confirmed.trigger != shrunk.trigger:
            self._find_declarations(confirmed, experiments)
        others, control = experiments.with_other_values(confirmed), None
        if confirmed.clauses or confirmed.trigger or confirmed.case.call.draw.wants_example:
            if shrunk.failure.key in self.known.keys:  # a control must not have that fault either
                experiments = Experiments(experiments.space)
            control = control_for(confirmed, experiments)
        return replace(confirmed, others=others, control=control)

    def record(self, counterexample: Counterexample, all_targets: Sequence[str] = ()) -> None:
        """Put a finding into the result. `all_targets` are those that fail the same check."""
        has_time = not self._runner.clock.is_over()
        finding = make_finding(counterexample, self.example, may_call=has_time)
        if self._trial.operator.discovered.recorded:
            finding.in_step = self.example is None or self._is_in_example(counterexample.failure)
        finding.all_targets = list(all_targets)
        if names := ", ".join(f"`{name}`" for name in all_targets[MOST_ALIKE:]):
            finding.message += f" The check also fails for {names}."
        is_waived = finding.check in self._trial.allow
        (self._result.waived if is_waived else self._result.findings).append(finding)
        self._runner.clock.announce(finding)
        if self._trial.until and self._trial.until(finding):
            raise Finished

    def _is_in_example(self, failure: Failure) -> bool:
        return self.example is not None and failure.key in self.example.keys

    def _find_declarations(self, shrunk: Counterexample, experiments: Experiments) -> None:
        failure, trial = shrunk.failure, self._trial
        if failure.check in (*trial.allow, *MODES) or (trial.until and not trial.is_tentative):
            return
        if not self._runner.clock.is_over():
            in_example = self._is_in_example(failure)
            self.candidates[failure.key] = declarations_for(shrunk, experiments, in_example)

    def is_triggered_in(self, evaluation: Evaluation | None) -> bool:
        """Return whether the case has a reported failure that the plain case has not."""
        return evaluation is not None and bool(evaluation.keys & (self.reported - self.untriggered))

    def _look_closer(self, original: Counterexample) -> Counterexample:
        """Return a wrong value with the facts that more samples, or other values, show of it."""
        runner, failure, recipe = self._runner, original.failure, original.case.recipe
        mismatch = failure.mismatch
        if mismatch is None or failure.check == "memory":
            return original
        if mismatch.is_of_wide_run and not mismatch.is_slight and runner.clock.is_over():
            return original  # differences have refuted it, and no rounding sample would help
        thorough = runner.attempt(recipe, THOROUGH_SAMPLES, math.inf)
        again = Counterexample.find(thorough, failure.key)
        if again is None or again.failure.mismatch is None:
            recurs = Counterexample.find(runner.attempt(recipe, limit=math.inf), failure.key)
            is_steady = recurs and _answers_alike(original.evaluation, thorough, failure)
            facts = Fact.FEW_SAMPLES if is_steady else Fact.ONCE
            failure = failure.having(facts | Fact.of(MARGINAL=mismatch.is_marginal))
            return replace(original, failure=replace(failure, detail="The failure comes and goes."))
        if not again.failure.mismatch.is_marginal:
            return again
        facts = Fact.of(MARGINAL=True, ONE_SEED=not self._recurs_twice(recipe, failure.target))
        return replace(again, failure=again.failure.having(facts))

    def _recurs_twice(self, recipe: Recipe, target: str) -> bool:
        """Return whether the target is wrong with two of three other sets of values.

        Any check counts, since a small error may be named differently with other values.
        """
        recurrences = 0
        for seed in (1, 2, 3):
            evaluation = self._runner.attempt(recipe.reseeded(seed), limit=math.inf)
            failures = evaluation.failures if evaluation else []
            if any(failure.mismatch and failure.target == target for failure in failures):
                recurrences += 1
            if recurrences == 2:
                return True
        return False


def _answers_alike(first: Evaluation, second: Evaluation | None, failure: Failure) -> bool:
    """Return whether both runs gave the same wrong tensor, so that only their samples differ."""
    assert failure.mismatch
    if second is None or second.is_void or failure.check == "state":
        return False
    key = failure.mismatch.part, failure.mismatch.name
    return same_values(parts(first.seen.answer).get(key), parts(second.seen.answer).get(key))
