"""From defects to findings: each is confirmed, shrunk and recorded once."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from conformance.checks.defects import Defect
from conformance.checks.record import Examination
from conformance.generator.recipe import Recipe
from conformance.oracles.comparison import THOROUGH_SAMPLES
from conformance.results import Finding, Result
from conformance.search.bench import Bench
from conformance.search.extents import Extents
from conformance.search.findings import make_finding
from conformance.search.shrink import Failure, Shrinker, same_defect

_MOST_FINDINGS = 8
_MOST_ALIKE = 3  # findings of one check in one case; further targets are only named


class Finished(Exception):
    """More cases would only repeat what was found."""


def _is_wrong_too(found: Examination, defect: Defect) -> bool:
    """Under whichever check: a small error may be named differently with other values."""
    return any(each.mismatch and each.target == defect.target for each in found.defects)


class Docket:
    def __init__(self, bench: Bench, result: Result) -> None:
        self._bench, self._trial, self._result = bench, bench.trial, result
        self.example_keys: set[tuple[str, str]] | None = None  # what is wrong in the example

    def check_pins(self) -> None:
        for pin in self._trial.pins:
            # A bench of its own, so that an odd case does not set what the search assumes.
            bench = Bench(self._trial)
            found = bench.attempt(Recipe.from_id(pin.case_id), limit=math.inf)
            defect = same_defect(found, Defect(pin.check, pin.target, ""))
            if found and defect:
                finding = make_finding(bench.rig, Failure(found, defect))
                self._result.known.append(replace(finding, reason=pin.reason))
                alike = [each.key for each in found.defects if each.check == pin.check]
                self._bench.reported |= {defect.key, *alike[_MOST_ALIKE:]}
            else:
                message = "The pinned case no longer fails."
                self._result.fixed.append(
                    Finding(pin.check, message, pin.target, case_id=pin.case_id, reason=pin.reason)
                )

    def hear(self, found: Examination, extents: Extents, base: Recipe) -> None:
        shrunk: dict[str, list[Failure]] = defaultdict(list)  # by check
        for defect in found.defects:
            if defect.key in self._bench.reported:
                continue
            earlier = shrunk[defect.check]
            # One cause often spoils several gradients, and then one shrinking serves them all.
            if earlier and (same := same_defect(earlier[0].found, defect)):
                earlier.append(replace(earlier[0], defect=same, original=Failure(found, defect)))
            elif failure := self._confirm(found, defect):
                earlier.append(Shrinker(self._bench, extents, base, failure).run())
            else:
                continue
            self._bench.reported.add(defect.key)
        for failures in shrunk.values():
            rest = [each.defect.target for each in failures[_MOST_ALIKE:]]
            for position, failure in enumerate(failures[:_MOST_ALIKE], 1):
                self.record(failure, rest if position == _MOST_ALIKE else [])
        if "gradient" not in self._trial.allow:
            self._bench.settled |= {each.defect.target for each in shrunk["gradient"]}
        if len(self._result.findings) >= _MOST_FINDINGS:
            raise Finished

    def record(self, failure: Failure, alike: Sequence[str] = ()) -> None:
        finding = make_finding(self._bench.rig, failure)
        is_elsewhere = self.example_keys is not None and failure.defect.key not in self.example_keys
        if is_elsewhere and not finding.trigger:
            finding.message += " The example itself is right."
        if alike:
            finding.message += f" The same goes for {', '.join(f'`{each}`' for each in alike)}."
        is_waived = finding.check in self._trial.allow
        (self._result.waived if is_waived else self._result.findings).append(finding)
        if self._trial.until and self._trial.until(finding):
            raise Finished

    def _confirm(self, found: Examination, defect: Defect) -> Failure | None:
        """A closer look at a wrong value: more samples, and if it is marginal, other values."""
        if defect.mismatch is None or defect.check == "memory":
            return Failure(found, defect)
        bench, recipe = self._bench, found.case.recipe
        again = bench.attempt(recipe, THOROUGH_SAMPLES, limit=math.inf)
        confirmed = same_defect(again, defect)
        if again is None or confirmed is None or confirmed.mismatch is None:
            if same_defect(bench.attempt(recipe, limit=math.inf), defect):
                return None  # it was the samples that differed, not the kernel
            if defect.mismatch.is_marginal:
                return None  # sums in a varying order land on either side of the allowance
            return Failure(found, replace(defect, detail="The failure comes and goes."))
        if confirmed.mismatch.is_marginal:
            others = (Recipe(recipe.seed ^ n, recipe.choices) for n in (2, 4, 6))
            attempts = (bench.attempt(each, limit=math.inf) for each in others)
            recurrences = (True for each in attempts if each and _is_wrong_too(each, defect))
            if not (next(recurrences, False) and next(recurrences, False)):
                return None
        return Failure(again, confirmed)
