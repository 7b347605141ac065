"""Finding by experiment which equal extents are linked, and which extents of 1 may grow."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import combinations, islice

import torch

from conformance.boundary import Raised
from conformance.declaration.draw import Label
from conformance.dtypes import widen
from conformance.execution.function import Function, floating
from conformance.execution.observation import same_values
from conformance.execution.raw_access import CheckedAttention
from conformance.generator.axes import FIXED, link_axis
from conformance.generator.case import Case
from conformance.generator.recipe import Choices, Recipe
from conformance.search.case_runner import CaseRunner
from conformance.trees import Tensors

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
        if any(widen(each).isnan().any() for each in floating(outputs).values()):
            return False
        return not _is_cut_off(context.kernel(case), case, outputs)
    return False


def _is_cut_off(kernel: Function, case: Case, outputs: Tensors) -> bool:
    """Return whether the kernel ignores what the longer axes have gained.

    Then it has only cut them to fit, and they are linked all the same.
    """
    inputs = dict(case.inputs)
    for name, slot in case.call.slots.items():
        example = slot.spec.example
        for axis, extent in enumerate(example.shape if example is not None else ()):
            if slot.shape[axis:] and slot.shape[axis] > extent:
                again = torch.arange(slot.shape[axis], device=inputs[name].device) % extent
                inputs[name] = inputs[name].index_select(axis, again)
    if all(same_values(inputs[name], each) for name, each in case.inputs.items()):
        return False
    others = kernel.outputs(inputs)
    return all(same_values(others.get(name), each) for name, each in outputs.items())
