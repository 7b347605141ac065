"""Whether a failure that does not repeat comes with the first call at each new shape."""

from itertools import count

from conformance.findings.counterexample import Counterexample
from conformance.generator.recipe import Recipe
from conformance.oracles.mismatch import Key, parts
from conformance.oracles.samples import as_wide_float
from conformance.search.case_runner import CaseRunner
from conformance.search.extents import Extents

_REPEATS = (2, 3)  # at each of two shapes; unequal, so that no fault with a period fits both


def is_of_first_calls(
    runner: CaseRunner, extents: Extents, base: Recipe, found: Counterexample
) -> bool:
    mismatch, recipe = found.failure.mismatch, found.evaluation.case.recipe
    if mismatch is None or not extents.free:
        return False
    if found.evaluation.case.call.draw.wants_example:
        recipe = base
    key = mismatch.part, mismatch.name
    return all(_settles(runner, _unseen(runner, extents, recipe), key, n) for n in _REPEATS)


def _unseen(runner: CaseRunner, extents: Extents, recipe: Recipe) -> Recipe:
    """With each extent at a length that it has not had, since a cache may be keyed on any one."""
    for name in extents.free:
        lengths = (extents.resized(name, each) for each in count(3))
        recipe = recipe.choosing(next(e for e in lengths if (name, e[name]) not in runner.lengths))
    return recipe


def _settles(runner: CaseRunner, recipe: Recipe, key: Key, repeats: int) -> bool:
    """The first call stands alone, and a first call with other values at that shape does not."""
    answers = []
    for each in [recipe] * (1 + repeats) + [recipe.reseeded(1)] * 2:
        seen = runner.watch(each)
        if seen is None or (got := parts(seen.seen.answer).get(key)) is None or not got.numel():
            return False
        answers.append(as_wide_float(got))
    if len({each.shape for each in answers}) > 1:
        return False
    first, *later, other, other_again = answers
    gaps = [each - later[0] for each in later] + [other - other_again]
    noise = max(each.abs().max().item() for each in gaps)
    noise += runner.context.arithmetic.roundoff * later[0].abs().max().item()
    is_steady = all(each.isfinite().all() for each in gaps)
    return is_steady and not (first - later[0]).abs().max() <= 16 * noise
