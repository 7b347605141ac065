"""Asking whether a failure shows in other cases, in order to say when it does."""

from collections.abc import Iterable

from conformance.checks.case_result import Failure
from conformance.checks.evaluation import Evaluation
from conformance.declaration.draw import Kind
from conformance.findings.counterexample import Counterexample
from conformance.findings.forms import FORMLESS
from conformance.generator.recipe import Recipe
from conformance.search.case_runner import CaseRunner
from conformance.search.extents import Extents

_MOST_EXPERIMENTS = 64
SEEDS = 3  # on which a case must be right, before it is said to be


class Experiments:
    """For failures of one check that one case has shown. Each case is run once for them all."""

    def __init__(self, runner: CaseRunner, targets: Iterable[str], limit: float) -> None:
        self.runner, self._targets, self._limit = runner, frozenset(targets), limit
        self._done: dict[str, Evaluation | None] = {}

    @property
    def is_spent(self) -> bool:
        return len(self._done) >= _MOST_EXPERIMENTS or self.runner.clock.is_over()

    def run(self, failure: Failure, recipe: Recipe) -> Evaluation | None:
        if recipe.id not in self._done and not self.is_spent:
            found = self.runner.attempt_for(failure, recipe, self._targets, self._limit)
            self._done[recipe.id] = found
        return self._done.get(recipe.id)

    def fails(self, failure: Failure, recipe: Recipe) -> bool | None:
        found = self.run(failure, recipe)
        return found.shows(failure) if found else None

    def is_right(self, failure: Failure, recipe: Recipe) -> bool:
        return all(self.fails(failure, recipe.reseeded(n)) is False for n in range(SEEDS))

    def recurs(self, failure: Failure, recipe: Recipe) -> bool:
        return any(self.fails(failure, recipe.reseeded(1 + n)) for n in range(SEEDS))

    def is_rare(self, failure: Failure, recipe: Recipe) -> bool:
        """Whether most other values are right in this very call."""
        rights = (n for n in range(SEEDS) if self.fails(failure, recipe.reseeded(1 + n)) is False)
        return len(list(rights)) > SEEDS / 2


def sizes_of(found: Counterexample, extents: Extents) -> dict[str, int]:
    """The case's extents that may change."""
    draw = found.evaluation.case.call.draw
    names = (k for k, v in draw.axes.items() if v.kind == Kind.EXTENT and v.others)
    return {name: int(draw.taken[name]) for name in names if name not in extents.frozen}


def other_cases(runner: CaseRunner, extents: Extents, found: Counterexample) -> list[Evaluation]:
    """The case with other values, and then with longer axes too."""
    failure, case = found.failure, found.evaluation.case
    mismatch = failure.mismatch
    if mismatch is None or mismatch.got is None or mismatch.sides or not mismatch.is_finite:
        return []
    if failure.check in (*FORMLESS, "compile"):
        return []
    if case.call.draw.wants_example and case.call.operator.discovered.recorded:
        return []  # its cotangents are fixed too, so another seed would change nothing
    longer = case.recipe
    for name, extent in sizes_of(found, extents).items():
        is_named = name in found.named_extents  # so its parity may matter
        longer = longer.choosing(extents.resized(name, extent + 1 + is_named))
    recipes = [case.recipe.reseeded(1), longer.reseeded(2)]
    if failure.problem is None:  # only its own check can tell what is right
        has_truth = mismatch.truth is not None and failure.check != "state"
        return list(filter(None, (runner.attempt_for(failure, e) for e in recipes if has_truth)))
    return list(filter(None, map(runner.watch, recipes)))
