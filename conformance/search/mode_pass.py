"""The cases that run in a mode: the plain one, the mode's own choices, and the usual variations."""

from collections.abc import Iterable, Iterator
from itertools import islice, zip_longest

from conformance.declaration.draw import Kind
from conformance.generator import axes
from conformance.generator.recipe import Choices, Recipe
from conformance.search.case_runner import CaseRunner
from conformance.search.extents import Extents
from conformance.search.fixed_pass import FixedPass
from conformance.search.proposal import Proposal, Stream

_SHARE = 6  # a mode gets one case for so many of the fixed pass
_FEWEST = 6
_MOST_OPTIONS = 48
_PATIENCE = 6  # refusals, from the first case on, after which a mode is given up


def first_cases(runner: CaseRunner) -> Stream[None]:
    for mode in _as_choices(runner):
        yield Proposal({axes.MODE: mode})


def mode_cases(
    runner: CaseRunner, fixed: FixedPass, extents: Extents, base: Recipe, count: int
) -> Stream[None]:
    for mode in _as_choices(runner):
        variations: Iterable[Choices]
        if mode == "compile":
            variations = _few(extents)
        else:
            own = _of_vmap(runner, base) if mode == "vmap" else []
            variations = _usual(fixed, extents, own, max(count // _SHARE, _FEWEST), count)
        refusals: int | None = 0
        for choices in variations:
            evaluation = yield Proposal({**choices, axes.MODE: mode})
            if evaluation and refusals is not None:
                refusals = refusals + 1 if evaluation.refusal else None
            if refusals == _PATIENCE:
                break


def _as_choices(runner: CaseRunner) -> list[str]:
    return [each for each in runner.context.modes if each != "fake"]  # that is in every case


def _few(extents: Extents) -> list[Choices]:
    """With dynamic shapes, other extents need no compilation. Another layout takes one."""
    longer = [extents.resized(name, n) for n in (7, 33) for name in extents.free[:3]]
    return [*longer, {axes.layout_axis(axes.EVERY_INPUT): "transposed"}]


def _of_vmap(runner: CaseRunner, base: Recipe) -> list[Choices]:
    call = runner.specify(base)
    subsets = list(axes.subsets(axes.batchable(call)))[:14] if call else []
    own: list[Choices] = [{axes.BATCHED: each} for each in subsets]
    places: list[Choices] = [{axes.BATCH_AXIS: each} for each in axes.BATCH_POSITIONS]
    gradient: list[Choices] = [{axes.MAPPED: axes.THE_GRADIENT}]
    gradient *= runner.trial.operator.discovered.takes_func_transforms
    pairs = [{**first, **second} for second in (*gradient, *places[-1:]) for first in own]
    return [*gradient, *places, *own, *pairs]


def _usual(
    fixed: FixedPass, extents: Extents, own: list[Choices], share: int, count: int
) -> Iterator[Choices]:
    """A variation that vmap gets also takes one of its own choices in turn."""
    yield from own[:count]
    singles = (e for e in fixed.axes.values() if e.kind in (Kind.SUBSET, Kind.OPTION))
    turns = zip_longest(*([{axis.name: e} for e in axis.others] for axis in singles))
    yield from islice((e for turn in turns for e in turn if e), min(2 * share, _MOST_OPTIONS))
    longer = [extents.resized(name, 33) for name in extents.free[: share // 3]]
    for number, choices in enumerate([*fixed.choices()[:share], *longer]):
        yield {**choices, **(own[number % len(own)] if own and number % 2 else {})}
