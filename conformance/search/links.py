"""Finding by experiment which equal extents are linked, and which extents of 1 may grow."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import combinations, islice

import torch

from conformance.boundary import Raised
from conformance.declaration.draw import Label
from conformance.dtypes import widen
from conformance.execution.function import floating
from conformance.execution.raw_access import CheckedAttention
from conformance.generator.axes import FIXED, link_axis
from conformance.generator.recipe import Choices, Recipe
from conformance.search.case_runner import CaseRunner

_MOST_GROUPS = 16  # that are tried, for one extent of the example
_GROWN_ONE = 7  # unlikely to match another extent by chance


def separate_extents(runner: CaseRunner, base: Recipe) -> Choices:
    call, links = runner.specify(base), dict[str, Label]()
    followers: dict[str, list[str]] = defaultdict(list)
    for name, axis in call.draw.axes.items() if call else ():
        if name.startswith(link_axis("")):
            followers[str(axis.plain)].append(name.removeprefix(link_axis("")))
    for leader, axes in followers.items():
        assert call
        # Twice the length, since one extent may have to be a multiple of the other.
        longer = _GROWN_ONE if leader == FIXED else 2 * int(call.draw.taken[leader])
        for group in islice(_groups(axes), _MOST_GROUPS):
            apart = {link_axis(each): group[0] for each in group}
            if not apart.keys().isdisjoint(links):
                continue
            recipe = base.choosing(links | apart)
            tries = (recipe.choosing({k: longer}) for k in (group[0], leader) if k != FIXED)
            if any(_is_accepted(runner, each) for each in tries):
                links |= apart
    return links


def _groups(axes: list[str]) -> Iterator[tuple[str, ...]]:
    """Those that might change together, the smallest first."""
    positions = dict.fromkeys(each.rpartition("[")[2] for each in axes)
    aligned = [tuple(e for e in axes if e.endswith(f"[{position}")) for position in positions]
    pairs = list(islice(combinations(axes, 2), 6))
    yield from dict.fromkeys([*combinations(axes, 1), *pairs, *aligned, tuple(axes)])


def _is_accepted(runner: CaseRunner, recipe: Recipe) -> bool:
    """By the reference, if there is one."""
    context, case = runner.context, runner.build(recipe, 8 * runner.element_limit)
    if case is None or runner.clock.is_over():
        return False
    with suppress(Raised, torch.OutOfMemoryError), CheckedAttention().active():
        if context.has_reference:
            context.reference(case).outputs(case.inputs)
            return True
        if runner.admit(case):
            return False
        outputs = context.kernel(case).outputs(case.inputs)
        return not any(widen(each).isnan().any() for each in floating(outputs).values())
    return False
