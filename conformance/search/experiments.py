"""Asking whether a failure shows in other cases, in order to say when it does."""

from collections.abc import Iterable

from conformance.generator.recipe import Recipe
from conformance.judging.case_result import Failure, Reason
from conformance.judging.evaluation import Evaluation
from conformance.search.case_runner import CaseRunner

_MOST_EXPERIMENTS = 64
SEEDS = 3  # on which a case must be right, before it is said to be


def reseeded(recipe: Recipe, number: int) -> Recipe:
    """The same call with other values. The lowest bits of a seed are the `state` check's."""
    return Recipe(recipe.seed ^ (number << 3), recipe.choices)


class Experiments:
    """For failures of one check that one case has shown. Each case is run once for them all."""

    def __init__(self, runner: CaseRunner, targets: Iterable[str], limit: float) -> None:
        self.runner, self._targets, self._limit = runner, frozenset(targets), limit
        self._done: dict[str, Evaluation | None] = {}

    def run(self, failure: Failure, recipe: Recipe) -> Evaluation | None:
        if recipe.id not in self._done and len(self._done) < _MOST_EXPERIMENTS:
            found = self.runner.attempt_for(failure, recipe, self._targets, self._limit)
            self._done[recipe.id] = found
        return self._done.get(recipe.id)

    def fails(self, failure: Failure, recipe: Recipe) -> bool | None:
        """None if the case says nothing: it is refused, or another fault is in the way."""
        found = self.run(failure, recipe)
        if found is None or found.refusal or found.unjudged is Reason.COSTLY:
            return None
        if failure.key in found.keys:
            return True
        is_hidden = any(
            each.check == "forward" or each.target in ("", failure.target)
            for each in found.failures
        )
        return None if is_hidden else False

    def is_right(self, failure: Failure, recipe: Recipe) -> bool:
        return all(self.fails(failure, reseeded(recipe, n)) is False for n in range(SEEDS))

    def recurs(self, failure: Failure, recipe: Recipe) -> bool:
        return any(self.fails(failure, reseeded(recipe, 1 + n)) for n in range(SEEDS))
