"""From failures to findings: each is confirmed, shrunk and recorded once."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from conformance.checks.case_result import Failure, FailureKey
from conformance.checks.evaluation import Evaluation
from conformance.execution.observation import same_values
from conformance.facts import Fact
from conformance.findings.counterexample import Counterexample
from conformance.findings.declarations import Declaration
from conformance.findings.wording import make_finding
from conformance.generator.recipe import Recipe
from conformance.modes import MODES
from conformance.oracles.comparison import THOROUGH_SAMPLES
from conformance.oracles.mismatch import parts
from conformance.results import Result
from conformance.search.case_runner import CaseRunner, Finished
from conformance.search.conditions import Conditions
from conformance.search.controls import control_for
from conformance.search.experiments import Experiments, other_cases
from conformance.search.extents import Extents
from conformance.search.intentions import declarations_for
from conformance.search.known_faults import MOST_ALIKE, KnownFaults
from conformance.search.shrink import Clues, Shrinker

_MOST_FINDINGS = 8


class FailureLog:
    def __init__(self, runner: CaseRunner, result: Result) -> None:
        self._runner, self._trial, self._result = runner, runner.trial, result
        self.known = KnownFaults(runner)
        self.reported: set[FailureKey] = set()
        self.untriggered: set[FailureKey] = set()  # those of the plain case
        self.example: Evaluation | None = None
        self.candidates: dict[FailureKey, list[Declaration]] = {}  # that might answer each

    @property
    def of_example(self) -> set[FailureKey]:
        return self.example.keys if self.example else set()

    def add(self, evaluation: Evaluation, extents: Extents, base: Recipe) -> None:
        shrunk: dict[str, list[Counterexample]] = defaultdict(list)  # by check
        clues: dict[str, Clues] = {}  # by the id of each shrunk case
        for failure in evaluation.failures:
            if failure.key in self.reported:
                continue
            found = self.known.beyond(Counterexample(evaluation, failure), extents, base)
            if found is None:
                continue
            earlier = shrunk[failure.check]
            # One cause often spoils several gradients, and then one shrinking serves them all.
            if earlier and (same := Counterexample.find(earlier[0].evaluation, failure.key)):
                earlier.append(replace(earlier[0], failure=same.failure, original=found))
            elif not self._runner.excuses((found := self._look_closer(found)).failure):
                shrinker = Shrinker(self._runner, extents, base, found)
                is_kept = self._trial.is_tentative or self._trial.example_only
                is_kept |= failure.check == "compile"  # each step might take a compilation
                earlier.append(shrinker.unshrunk() if is_kept else shrinker.run())
                if not is_kept:
                    clues[earlier[-1].evaluation.case.recipe.id] = shrinker.clues
            else:
                continue
            self.reported.add(failure.key)
        for group in shrunk.values():
            for found in group:
                self._find_declarations(found, extents)
            rest = [each.failure.target for each in group[MOST_ALIKE:]]
            targets = [each.failure.target for each in group[:MOST_ALIKE]]
            limit = max(self._runner.element_limit, evaluation.case.call.largest)
            experiments = Experiments(self._runner, targets, limit)
            for position, found in enumerate(group[:MOST_ALIKE], 1):
                if own := clues.get(found.evaluation.case.recipe.id):
                    suspected = found.trigger
                    found = Conditions(experiments, extents, base, own).of(found)
                    if found.trigger != suspected:
                        self._find_declarations(found, extents)
                    found = replace(found, others=other_cases(self._runner, extents, found))
                    is_example = found.evaluation.case.call.draw.wants_example
                    if found.conditions or found.trigger or is_example:
                        found = replace(
                            found, control=control_for(found, experiments, extents, base)
                        )
                self.record(found, rest if position == MOST_ALIKE else [])
        if "gradient" not in self._trial.allow:
            self._runner.settled |= {each.failure.target for each in shrunk["gradient"]}
        if len(self._result.findings) >= _MOST_FINDINGS:
            raise Finished

    def record(self, found: Counterexample, alike: Sequence[str] = ()) -> None:
        finding = make_finding(found, self.example, may_call=not self._runner.clock.is_over())
        if self._trial.operator.discovered.recorded:
            finding.in_step = self.example is None or found.failure.key in self.of_example
        if alike:
            finding.message += f" The check also fails for {', '.join(f'`{e}`' for e in alike)}."
        is_waived = finding.check in self._trial.allow
        (self._result.waived if is_waived else self._result.findings).append(finding)
        self._runner.clock.announce(finding)
        if self._trial.until and self._trial.until(finding):
            raise Finished

    def _find_declarations(self, found: Counterexample, extents: Extents) -> None:
        key, trial = found.failure.key, self._trial
        is_wanted = found.failure.check not in trial.allow and (
            trial.is_tentative or not trial.until
        )
        if is_wanted and found.failure.check not in MODES and not self._runner.clock.is_over():
            in_example = key in self.of_example
            self.candidates[key] = declarations_for(found, self._runner, extents, in_example)

    def is_triggered_in(self, evaluation: Evaluation | None) -> bool:
        """Whether the case has a reported failure that the plain case has not."""
        return evaluation is not None and bool(evaluation.keys & self.reported - self.untriggered)

    def _look_closer(self, found: Counterexample) -> Counterexample:
        """A wrong value, with what more samples show of it, and other values if it is marginal."""
        runner, failure, recipe = self._runner, found.failure, found.evaluation.case.recipe
        if failure.mismatch is None or failure.check == "memory":
            return found
        if (
            not failure.mismatch.is_slight
            and failure.mismatch.is_of_wide_run
            and runner.clock.is_over()
        ):
            return found  # differences have refuted it, and no rounding sample would help
        thorough = runner.attempt(recipe, THOROUGH_SAMPLES, math.inf)
        again = Counterexample.find(thorough, failure.key)
        if again is None or again.failure.mismatch is None:
            recurs = Counterexample.find(runner.attempt(recipe, limit=math.inf), failure.key)
            is_steady = recurs and _answers_alike(found.evaluation, thorough, failure)
            facts = Fact.FEW_SAMPLES if is_steady else Fact.ONCE
            facts |= Fact.of(MARGINAL=failure.mismatch.is_marginal)
            failure = replace(failure.having(facts), detail="The failure comes and goes.")
            return replace(found, failure=failure)
        if not again.failure.mismatch.is_marginal:
            return again
        attempts = (runner.attempt(recipe.reseeded(n), limit=math.inf) for n in (1, 2, 3))
        # Under whichever check: a small error may be named differently with other values.
        recurrences = (True for each in attempts if each and _is_wrong(each, failure.target))
        recurs_twice = next(recurrences, False) and next(recurrences, False)
        facts = Fact.of(MARGINAL=True, ONE_SEED=not recurs_twice)
        return replace(again, failure=again.failure.having(facts))


def _answers_alike(first: Evaluation, second: Evaluation | None, failure: Failure) -> bool:
    """Then only the number of rounding samples can have made one fail and the other pass."""
    assert failure.mismatch
    if second is None or second.is_void or failure.check == "state":
        return False
    key = failure.mismatch.part, failure.mismatch.name
    return same_values(*(parts(each.seen.answer).get(key) for each in (first, second)))


def _is_wrong(evaluation: Evaluation, target: str) -> bool:
    return any(each.mismatch and each.target == target for each in evaluation.failures)
