"""The one experiment: does this case show this failure?

Shrinking, the conditions in a message, the triggers of known failures and the limits that are
offered all ask it. Each case runs once, however many of them ask.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

from conformance.checks.case_result import Failure
from conformance.checks.evaluation import CheckOptions, Evaluation
from conformance.explain.counterexample import Counterexample
from conformance.explain.near_misses import has_error, is_of_coarse_differences
from conformance.explain.patterns import PATTERNLESS
from conformance.generator.case import Case
from conformance.generator.recipe import Recipe
from conformance.plan.extents import SearchSpace

SEEDS = 3  # on which a case must be right, before it is said to be
_MOST_EXPERIMENTS = 64
_MANY_ENTRIES = 256
_OF_WIDE_RUN = ("precision", "layout", "subset")  # they show against the kernel's own wide run


@dataclass
class Experiments:
    """Runs cases that look only for the failures of one check, and remembers them."""

    space: SearchSpace
    cases_left: int = _MOST_EXPERIMENTS
    limit: float | None = None  # on the elements of a case, instead of the search's
    targets: Collection[str] = ()  # that are judged besides the failure's own
    is_known: Callable[[Counterexample], bool] = lambda _: False
    decides_verdict: bool = False  # then they go on when the search's time or steps are spent
    _done: dict[str, Evaluation] = field(default_factory=dict)  # by case id

    def __post_init__(self) -> None:
        self.runner, self.extents = self.space.runner, self.space.extents

    @classmethod
    def for_verdict(cls, space: SearchSpace) -> "Experiments":
        """Return experiments that decide whether a failure is known, and so take any case."""
        return cls(space, limit=math.inf, decides_verdict=True)

    def further(
        self,
        cases: int = _MOST_EXPERIMENTS,
        limit: float | None = None,
        targets: Collection[str] = (),
    ) -> "Experiments":
        """Return experiments with limits of their own, which share what these remember."""
        return replace(self, cases_left=cases, limit=limit, targets=targets)

    @property
    def is_spent(self) -> bool:
        if self.cases_left <= 0:
            return True
        if self.decides_verdict:
            return False
        return self.runner.steps_for_experiments < 0 or self.runner.clock.is_over()

    def run(self, failure: Failure, recipe: Recipe) -> Evaluation | None:
        """Return the evaluation of a case, or None if it cannot be built or afforded."""
        done = self._done.get(recipe.id)
        if done and failure.target not in done.options.settled - self.runner.settled:
            if _shows_in_one_run(failure) or not done.options.is_one_run:
                return done
        if self.is_spent or (case := self.runner.build(recipe, self.limit)) is None:
            return None
        self.cases_left -= 1
        done = self._done[recipe.id] = self.runner.run(case, self._options(failure, case))
        self.runner.steps_for_experiments -= done.steps
        # A known fault must not be taken for the one under study.
        done.failures = [
            shown
            for shown in done.failures
            if shown.check != failure.check or not self.is_known(Counterexample(done, shown))
        ]
        return done

    def _options(self, failure: Failure, case: Case) -> CheckOptions:
        """Return the options that leave out the checks and gradients which cannot show it."""
        if _shows_in_one_run(failure):
            return CheckOptions(is_one_run=True)
        if not (failure.problem and failure.mismatch) or failure.check in ("state", "memory"):
            return CheckOptions()
        # A gradient at a kink is judged together with those of the inputs that it is tied with.
        judged = case.wrt if failure.mismatch.sides else (failure.target, *self.targets)
        return CheckOptions(
            measure=is_of_coarse_differences(failure),
            poison=False,
            state=False,
            differences=failure.check not in _OF_WIDE_RUN,
            settled=frozenset(case.wrt).difference(judged),
        )

    def shows(self, failure: Failure, recipe: Recipe) -> bool | None:
        """Return whether the case shows the failure, or None if it cannot tell."""
        evaluation = self.run(failure, recipe)
        return evaluation.shows(failure) if evaluation else None

    def has(self, failure: Failure, recipe: Recipe) -> bool | None:
        """Return whether the case has the failure's error, even if within its allowance."""
        evaluation = self.run(failure, recipe)
        return has_error(evaluation, failure) if evaluation else None

    def is_right(self, failure: Failure, recipe: Recipe) -> bool:
        """Return whether the case is free of the error, also with other values."""
        return all(self.has(failure, recipe.reseeded(seed)) is False for seed in range(SEEDS))

    def passes(self, failure: Failure, recipe: Recipe) -> bool:
        """Return whether the case does not show the failure, also with other values."""
        return all(self.shows(failure, recipe.reseeded(seed)) is False for seed in range(SEEDS))

    def recurs(self, failure: Failure, recipe: Recipe) -> bool:
        """Return whether this call has the error with some other values."""
        return any(self.has(failure, recipe.reseeded(1 + seed)) for seed in range(SEEDS))

    def is_rare(self, failure: Failure, recipe: Recipe) -> bool:
        """Return whether most other values are right in this call."""
        reseeded = [recipe.reseeded(1 + seed) for seed in range(SEEDS)]
        if [self.shows(failure, other) for other in reseeded].count(False) <= SEEDS / 2:
            return False
        # One wrong entry may be too small to show. Then it is the same entry whenever it does.
        again = [Counterexample.find(self.run(failure, other), failure.key) for other in reseeded]
        return not any(_is_same_entry(failure, other.failure) for other in again if other)

    def with_other_values(self, shrunk: Counterexample) -> list[Evaluation]:
        """Return the case with other values, and with longer axes, in which a pattern must hold."""
        failure, case, mismatch = shrunk.failure, shrunk.case, shrunk.failure.mismatch
        if mismatch is None or mismatch.got is None or mismatch.sides or not mismatch.is_finite:
            return []
        if failure.check in (*PATTERNLESS, "compile"):
            return []
        if case.call.draw.wants_example and case.call.operator.discovered.recorded:
            return []  # its cotangents are fixed too, so another seed would change nothing
        named = {name for condition in shrunk.conditions for name in condition.axes}
        longer = {
            # The parity of an extent that the conditions name may matter.
            name: extent + (2 if name in named else 1)
            for name, extent in self.extents.of_case(case).items()
        }
        recipes = (
            case.recipe.reseeded(1),
            case.recipe.choosing(self.extents.all_resized(longer)).reseeded(2),
        )
        if failure.problem:  # the oracle gives the truth, so no check has to run
            return list(filter(None, map(self.runner.watch, recipes)))
        if mismatch.truth is None or failure.check == "state":
            return []
        further = self.further()
        return list(filter(None, (further.run(failure, recipe) for recipe in recipes)))


def _shows_in_one_run(failure: Failure) -> bool:
    """Return whether the failure is an exception or a write, which needs no oracle."""
    checks = ("forward", "gradient") if failure.raised else ("memory", "mutation")
    return failure.check in checks and failure.mismatch is None


def _is_same_entry(first: Failure, second: Failure) -> bool:
    """Return whether both are worst at one entry, among too many for that to be chance."""
    one, other = first.mismatch, second.mismatch
    if not (one and other and one.got is not None):
        return False
    return one.index == other.index and one.got.numel() >= _MANY_ENTRIES
