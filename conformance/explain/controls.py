"""Finding a failure's control, and by experiment the trigger that sets its case apart from that."""

import math
from collections.abc import Iterator

from conformance.declaration.draw import BLOCKS, EXAMPLE, Kind, Label
from conformance.explain.conditions import at_round_sizes
from conformance.explain.counterexample import Counterexample
from conformance.explain.experiments import Experiments
from conformance.generator import axes
from conformance.generator.case import Case
from conformance.generator.recipe import Choices, Recipe
from conformance.plan.extents import SearchSpace
from conformance.plan.triggers import DISTINCT, OF_AN_EXAMPLE, SizeTrigger, Trigger, family_of
from conformance.trial import Pin

_ROUND_LENGTHS = (16, 64, 4)
_PERIODS = (2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
_SHORT = 16  # up to here, an extent of a shrunk case may be what shrinking happened to leave
_EDGE_SEEDS = 4  # on which a pinned case must fail, for its size to be where the fault begins
_SHRUNK_WITHIN = 3 / 4  # shrinking comes this close to where a fault begins, and at a block exactly


def control_for(shrunk: Counterexample, experiments: Experiments) -> Recipe | None:
    """Return a plain case in which this failure does not show, if there is one."""
    controls = _controls(shrunk.case, experiments.space)
    return next((recipe for recipe in controls if experiments.passes(shrunk.failure, recipe)), None)


def _controls(case: Case, space: SearchSpace) -> Iterator[Recipe]:
    """Yield the plain case, and then without what it has too: repeats, outputs and odd sizes."""
    choices = case.recipe.choices
    plain = Recipe(case.recipe.seed, {**space.plain.choices, **_setting(case)})
    yield plain
    plainer: dict[str, Label] = {
        name: DISTINCT for name in choices if choices[name] == "duplicated"
    }
    if axes.USED in choices:
        plainer[axes.USED] = "only output[0]"
    if plainer:
        yield plain.choosing(plainer)
    yield from at_round_sizes(space, plain, space.extents.free, _ROUND_LENGTHS)


def _setting(case: Case) -> dict[str, Label]:
    """Return the choices that say what is being checked, and so are no trigger."""
    known = case.call.draw.axes
    return {
        name: label
        for name, label in case.recipe.choices.items()
        if name in (axes.MODE, *axes.IN_FLOAT32) or axes.axis_kind(known, name) == Kind.ASSUMPTION
    }


class TriggerStudy:
    """Experiments on one pinned case, which find its trigger."""

    def __init__(self, space: SearchSpace, pin: Pin, pinned: Counterexample) -> None:
        self._runner, self._extents, self._plain = space.runner, space.extents, space.plain
        self._pin, self._pinned, self._case = pin, pinned, pinned.case
        self._experiments = Experiments.for_verdict(space)
        self._sizes = self._case.call.draw.extents
        setting = {**space.at_example_size.choices, **_setting(self._case), **EXAMPLE}
        self._choices = {
            name: label
            for name, label in self._case.recipe.choices.items()
            if setting.get(name) != label and not isinstance(label, int)
        }

    def triggers(self) -> list[Trigger]:
        """Return none if the fault has outgrown its trigger, so that it is not the known one."""
        if self._pin.control_id:
            control = Recipe.from_id(self._pin.control_id)
            return [] if self._fails_in(control) else self._against(control)
        # An entry has no control if its fault had no trigger, or if it is older than controls.
        if present := control_for(self._pinned, self._experiments):
            return self._against(present)
        return [] if self._departs_visibly() else [Trigger({})]

    def _departs_visibly(self) -> bool:
        """Return whether the pinned case has something that shrinking keeps only for a reason."""
        plain = self._extents_of(self._plain)
        is_sized = any(
            size == 0 or size > max(plain.get(name, 0), _SHORT)
            for name, size in self._sizes.items()
        )
        is_chosen = any(
            name != axes.USED and label != "duplicated" for name, label in self._choices.items()
        )
        if self._case.call.draw.wants_example:  # an audit leaves most of its calls unshrunk
            return not self._case.call.operator.discovered.recorded
        return is_sized or is_chosen

    def _extents_of(self, recipe: Recipe) -> dict[str, int]:
        return (self._runner.specify(recipe) or self._case.call).draw.extents

    def _fails_in(self, recipe: Recipe) -> bool | None:
        return self._experiments.shows(self._pinned.failure, recipe)

    def _fails(self, choices: Choices, *without: str) -> bool | None:
        """Return whether the pinned case fails with these changes."""
        return self._fails_in(self._case.recipe.without(*without).choosing(choices))

    def _against(self, control: Recipe) -> list[Trigger]:
        right = self._extents_of(control)
        if self._case.call.draw.wants_example:  # a plain call of its shapes did not show it
            return [Trigger(right, {family}, by_chance=True) for family in OF_AN_EXAMPLE]
        return [self._difference(control, right)]

    def _difference(self, control: Recipe, right: dict[str, int]) -> Trigger:
        """Return the choices and sizes that the pinned case needs, and its control lacks."""
        trigger = Trigger(right)
        for name, label in self._choices.items():
            if name in control.choices:
                trigger.remedy |= {**right, name: control.choices[name]}
            elif self._fails({}, name) is not True:
                trigger.families.add(family_of(self._case.call.draw, name, label))
        is_rare = self._experiments.is_rare(self._pinned.failure, self._case.recipe)
        trigger.by_chance = is_rare or Kind.VALUES in trigger.families
        if is_rare:  # a larger case is merely likelier to draw it
            trigger.remedy |= right
        # Shrinking has shortened the extents whether they matter or not.
        if trigger.remedy or not right or self._fails(right):
            return trigger
        for name, size in right.items():
            if self._sizes.get(name, size) != size and self._fails({name: size}) is False:
                trigger.sizes += self._size_trigger(name, right)
        if not trigger.sizes:  # it lies in how the extents compare with one another
            trigger.remedy |= right
        return trigger

    def _size_trigger(self, name: str, right: dict[str, int]) -> list[SizeTrigger]:
        """Return the sizes at which one extent fails, or nothing if that depends on another."""
        size, others = self._sizes[name], [other for other in right if other != name]
        if not size:  # a tensor is as empty along any other axis
            return [SizeTrigger(name, below=1, factors=tuple(others))]
        # Rounding errors grow with no edge, and so do the odds of an unlucky value.
        has_edge = size > _SHORT and self._pin.check != "precision"
        reseeded = (self._case.recipe.reseeded(seed) for seed in range(_EDGE_SEEDS))
        has_edge = has_edge and all(map(self._fails_in, reseeded))
        edge = size if size - 1 in BLOCKS else int(size * _SHRUNK_WITHIN)
        least = edge if has_edge else 0
        if period := self._period(name, size):
            no_power = 3 * (size + -size % period)
            only_powers = bool(self._fails({name: no_power}))
            return [SizeTrigger(name, least, period=period, spares_only_powers=only_powers)]
        if size < right[name]:
            is_relative = self._fails({axis: own + _SHORT for axis, own in self._sizes.items()})
            return [] if is_relative else [SizeTrigger(name, below=right[name])]
        if size <= _SHORT and any(self._fails({other: 4 * size}) is False for other in others):
            return []  # it is long only beside that other one
        factors = tuple(
            other
            for other in others
            if size > _SHORT and other in self._sizes
            if self._fails({name: size // 2 + 1, other: 2 * self._sizes[other]})
            if self._fails({name: size // 2 + 1}) is False
        )
        least *= math.prod(self._sizes[factor] for factor in factors)
        return [SizeTrigger(name, max(least, right[name] + 1), factors=factors)]

    def _period(self, name: str, size: int) -> int | None:
        """Return the block whose multiples are right, if it is a partial block that fails."""
        step = self._extents.step(name)
        for period in _PERIODS:
            multiple = size + -size % period
            if (
                multiple != size
                and period <= max(size, 128)
                and self._fails({name: multiple}) is False
            ):
                farther = multiple + 2 * period
                is_wrong_beside = self._fails({name: farther + step})
                return period if is_wrong_beside and not self._fails({name: farther}) else None
        return None
