"""The trigger of a known failure, as something to look for in other cases and to take from them."""

from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

from conformance.declaration.draw import Draw, Kind, Label
from conformance.generator import axes
from conformance.generator.case import Case, Origin
from conformance.generator.floats import ZERO_PATTERNS
from conformance.generator.layouts import SELF_OVERLAPPING
from conformance.generator.recipe import Choices, Recipe
from conformance.oracles.consistency import has_coincidences
from conformance.trial import Pin

DISTINCT = "distinct"
_COINCIDENCES = "zeros or ties"
_COINCIDING = (*ZERO_PATTERNS, "tied", "whole-numbered", "all equal", "duplicated", axes.EQUAL)
_BY_KIND = (Kind.LAYOUT, Kind.COTANGENT_LAYOUT, Kind.RANK, Kind.VALUES)
# What an example may have that a generated call of its shapes has not.
OF_AN_EXAMPLE = (_COINCIDENCES, Kind.VALUES, Kind.LAYOUT, Kind.COTANGENT_LAYOUT)


def family_of(draw: Draw, name: str, label: Label) -> str:
    """Return a word that the choices share which one fault is likely to show under.

    A kernel that ignores strides is wrong in most layouts, and one that divides by its input
    wherever there are zeros. Each option stands alone.
    """
    kind = axes.axis_kind(draw.axes, name)
    if kind == Kind.VALUES and label in _COINCIDING:
        return _COINCIDENCES
    if kind == Kind.BROADCAST:  # another rank in one input broadcasts the others
        return Kind.RANK
    return kind if kind in _BY_KIND else name


def _families(draw: Draw, name: str, label: Label) -> set[str]:
    """Return the choice's family, and that of the equal values which it may bring about."""
    kind = axes.axis_kind(draw.axes, name)
    families = {family_of(draw, name, label)}
    if kind in (Kind.ALIASING, Kind.BROADCAST) or (
        kind == Kind.LAYOUT and label in SELF_OVERLAPPING
    ):
        families.add(_COINCIDENCES)
    return families


def may_crash_too(case: Case, pin: Pin) -> bool:
    """Return whether a case departs from the example in a way that a known crash does.

    No experiment can narrow that down, since each would end the process.
    """
    draw, choices = case.call.draw, Recipe.from_id(pin.case_id).choices
    fatal = {
        family_of(draw, name, label)
        for name, label in choices.items()
        if axes.axis_kind(draw.axes, name) != Kind.ASSUMPTION
    }
    if any(isinstance(label, int) for label in choices.values()):
        fatal.add(Kind.RANK)  # another rank has other sizes too
    return any(fatal & _families(draw, name, label) for name, label in departures_of(case).items())


def departures_of(case: Case) -> dict[str, Label]:
    """Return the choices that take effect. Those for the cotangents are assumed to."""
    kinds = (Kind.COTANGENT, Kind.COTANGENT_LAYOUT)
    choices = case.recipe.choices.items()
    return case.effective | {
        name: label for name, label in choices if axes.axis_kind({}, name) in kinds
    }


def _choices_of(family: str, draw: Draw, recipe: Recipe) -> list[str]:
    return [
        name for name, label in recipe.choices.items() if family in _families(draw, name, label)
    ]


class SizeTrigger(NamedTuple):
    """The sizes of one extent at which a fault shows."""

    name: str
    least: int = 0
    below: int | None = None  # it shows only at shorter ones
    period: int | None = None  # it does not show at the multiples of this
    factors: tuple[str, ...] = ()  # other extents that count towards `least`, as in rows
    spares_only_powers: bool = False  # of two, among the multiples of the period

    def next_right(self, extent: int) -> int:
        """Return the first extent from this one on at which a fault with a period does not show."""
        if self.spares_only_powers and extent:
            return 2 ** (extent - 1).bit_length()
        return extent + -extent % (self.period or 1)


@dataclass
class Trigger:
    """What sets a pinned case apart from its control, which is right."""

    control: dict[str, int]  # its extents
    families: set[str] = field(default_factory=set)
    sizes: list[SizeTrigger] = field(default_factory=list)
    # What a case must be given to lose a trigger that no one choice holds, with every extent.
    remedy: dict[str, Label] = field(default_factory=dict)

    by_chance: bool = False  # it lies in the values, so any case may happen to draw it

    @property
    def is_everywhere(self) -> bool:
        return not (self.families or self.sizes or self.remedy or self.by_chance)

    def removed(self, case: Case, draw: Draw, recipe: Recipe) -> Recipe | None:
        """Return the recipe without this trigger, or None if the case does not have all of it.

        `draw` is the case's, or for the example that of a generated call with its shapes.
        """
        for family in self.families:
            names = _choices_of(family, draw, recipe)
            if not names and not _example_has(case, family):
                return None
            recipe = recipe.without(*names)
        for size in self.sizes:
            if (choices := self._other_size(draw, size)) is None:
                return None
            recipe = recipe.choosing(choices)
        if DISTINCT in self.remedy.values():  # a layout may repeat indices too
            recipe = recipe.without(*_choices_of(_COINCIDENCES, draw, recipe))
        if not self.remedy:
            return recipe
        recipe = recipe.without(*draw.extents).choosing(self.remedy)
        return recipe.choosing(self._as_small_as_control(draw)) if self.by_chance else recipe

    def _as_small_as_control(self, draw: Draw) -> Choices:
        """Return extents with which a higher rank has no more values than the control to draw."""
        added = draw.extents.keys() - self.control.keys()
        shared = draw.extents.keys() & self.control.keys()
        if not (added and shared):
            return {}
        longest = max(sorted(shared), key=self.control.__getitem__)
        step = draw.axes[longest].step
        steps = max(self.control[longest] // 2 ** len(added) // step, 2)
        return {**dict.fromkeys(sorted(added), 2), longest: steps * step}

    def _other_size(self, draw: Draw, size: SizeTrigger) -> Choices | None:
        """Return extents at which the fault does not show, or None if the draw has such."""
        extents = draw.extents
        # At another rank, any axis may have taken this one's place.
        names = (
            extents.keys() if draw.has_other_rank else extents.keys() & {size.name, *size.factors}
        )
        extent = prod(extents[name] for name in names)
        if extent < size.least:
            return None
        if draw.has_other_rank:
            right = self.control[size.name]
            if size.period or size.below is not None:
                return {name: self.control.get(name, draw.axes[name].plain) for name in names}
            return {name: min(self.control.get(name, 1), right) for name in names}
        if size.period:
            return {size.name: right} if (right := size.next_right(extent)) != extent else None
        is_short = size.below is None or extent < size.below
        return {name: self.control[name] for name in names} if is_short else None


def _example_has(case: Case, family: str) -> bool:
    """Return whether the case is the example, and has by nature what others have by a choice."""
    if case.origin is not Origin.EXAMPLE:
        return False
    if family == _COINCIDENCES:
        return has_coincidences(case.inputs)
    if family in (Kind.LAYOUT, Kind.COTANGENT_LAYOUT):
        return not case.is_contiguous
    return False
