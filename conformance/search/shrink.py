"""Making a failing case small. What cannot be taken from its recipe is the trigger."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from conformance.declaration.draw import BLOCKS, EXAMPLE, Kind
from conformance.findings.counterexample import Counterexample
from conformance.generator import axes
from conformance.generator.case import Case
from conformance.generator.floats import EITHER_SIGN, SIGNED_PATTERNS, ZERO_PATTERNS
from conformance.generator.recipe import Choices, Recipe
from conformance.generator.sampling import patterns_of
from conformance.oracles.comparison import THOROUGH_SAMPLES
from conformance.oracles.mismatch import Mismatch
from conformance.search.case_runner import CaseRunner
from conformance.search.extents import Extents

_MOST_ATTEMPTS = 60
_FEWEST_ENTRIES = 3  # of a wrong tensor; fewer show no pattern
_PLAIN_ERROR = 0.1  # as a share of the truth
_VANISHED = 64  # times the truth; an error beyond it shows only that the truth is all but zero


class Cure(NamedTuple):
    """The change to a recipe that was seen, once, to take a failure away."""

    drops: list[str]
    sets: Choices


@dataclass
class Clues:
    """What shrinking has seen on its way. Each is from one seed, so it is no more than a lead."""

    roomy: Recipe  # the failing case before its extents were shortened
    cures: dict[str, Cure] = field(default_factory=dict)  # by the choice that seems to be needed
    has_right_sizes: set[str] = field(default_factory=set)  # extents, where they are shorter


class Shrinker:
    def __init__(
        self, runner: CaseRunner, extents: Extents, base: Recipe, found: Counterexample
    ) -> None:
        self._runner, self._extents, self._base = runner, extents, base
        self._first = self._best = found
        self._attempts = 0
        self._needed: list[str] = []
        self._shown: Mismatch | None = None  # once set, a smaller case must be as plain as this
        self._has_failed = False  # the latest attempt did, even if it was not adopted
        self.clues = Clues(found.evaluation.case.recipe)

    @property
    def _case(self) -> Case:
        return self._best.evaluation.case

    @property
    def _recipe(self) -> Recipe:
        return self._case.recipe

    def run(self) -> Counterexample:
        if self._case.call.draw.wants_example:
            self._leave_example()
        if not self._case.call.draw.wants_example:
            self._drop_choices()
            self._trade_rank()
            self._name_hidden_triggers()
            self._single_out()
            self._simplify()
            self.clues.roomy, self._shown = self._recipe, self._best.failure.mismatch
            self._shorten()
        if self._best is not self._first:
            # Shrinking hunts for marginal cases, so its find has to stand a closer look.
            evaluation = self._runner.attempt(self._recipe, THOROUGH_SAMPLES)
            self._best = Counterexample.find(evaluation, self._first.failure.key) or self._first
        choices = self._recipe.choices
        trigger = {name: choices[name] for name in self._needed if name in choices}
        if self._best is self._first:
            return replace(self._best, trigger=trigger)
        return replace(self._best, trigger=trigger, original=self._first)

    def unshrunk(self) -> Counterexample:
        """With every departure from the plain case taken for a trigger."""
        choices = self._recipe.without(*EXAMPLE).choices.items() - self._base.choices.items()
        return replace(self._first, trigger=dict(sorted(choices)))

    def _try(self, recipe: Recipe) -> bool | None:
        """Adopt the recipe if it still fails. None if it says nothing either way."""
        self._attempts, self._has_failed = self._attempts + 1, False
        if self._attempts > _MOST_ATTEMPTS:
            return None
        evaluation = self._runner.attempt_for(self._first.failure, recipe)
        if evaluation is None or evaluation.is_void:
            return None
        found = Counterexample.find(evaluation, self._first.failure.key)
        if found is None:
            return False
        first, now = self._first.failure.mismatch, found.failure.mismatch
        self._has_failed = True
        if first and now and now.is_slight and not first.is_slight:
            return None
        if self._shown and now and not _is_as_plain(now, self._shown):
            return None
        self._best = found
        return True

    def _leave_example(self) -> None:
        """Find a generated case with the same failure, since only those can be changed."""
        plain = Recipe(self._recipe.seed, self._base.choices)
        candidates = [plain, plain.without(*self._extents.axes)]
        if self._first.failure.check == "layout":
            every = axes.layout_axis(axes.EVERY_INPUT)
            layouts = ("transposed", "stepped", "padded", "permuted")
            candidates = [plain.choosing({every: layout}) for layout in layouts]
        any(self._try(recipe) for recipe in candidates)

    def _drop_choices(self) -> None:
        base = self._base.choices
        for name in [k for k, v in self._recipe.choices.items() if base.get(k) != v]:
            if name not in self._recipe.choices:
                continue
            together = (
                list(self._extents.resized(name, 1)) if name in self._extents.axes else [name]
            )
            restored = {each: base[each] for each in together if each in base}
            if self._try(self._recipe.without(*together).choosing(restored)) is False:
                self._needed.append(name)
                self.clues.cures[name] = Cure(together, restored)
        # A large example that was not made smaller may fail only because it is large.
        for name, axis in self._extents.axes.items():
            if name not in self._recipe.choices and int(axis.plain) >= BLOCKS[0]:
                self._needed.append(name)

    def _trade_rank(self) -> None:
        """Another rank may matter only by the number of rows that it makes, or by a long axis."""
        draw, slots = self._case.call.draw, self._case.call.slots
        ranks = [k for k in self._needed if axes.axis_kind(draw.axes, k) == Kind.RANK]
        added = [k for k, v in draw.axes.items() if v.kind == Kind.EXTENT]
        gone = [*ranks, *(each for each in added if each not in self._extents.axes)]
        shape = next(iter(slots.values())).shape if ranks and slots else ()
        length, recipe = max([math.prod(shape[:-1]), *shape]), self._recipe.without(*gone)
        for name in self._extents.free[:3] if shape else ():
            longer, call = self._extents.resized(name, length), self._runner.specify(recipe)
            if call and length > int(call.draw.taken.get(name, length)):
                if self._try(recipe.choosing(longer)):
                    self._needed = [*(k for k in self._needed if k not in (*gone, name)), name]
                    usual = {k: v for k, v in recipe.choices.items() if k in longer}
                    self.clues.cures[name] = Cure(list(longer), usual)
                    return

    def _single_out(self) -> None:
        """Replace a choice made for every input by the same choice for one."""
        for axis_of in (axes.layout_axis, axes.values_axis):
            shared = axis_of(axes.EVERY_INPUT)
            if shared not in self._needed:
                continue
            recipe = self._recipe
            for name in self._case.inputs:
                if self._try(
                    recipe.without(shared).choosing({axis_of(name): recipe.choices[shared]})
                ):
                    self._needed[self._needed.index(shared)] = axis_of(name)
                    self.clues.cures[axis_of(name)] = Cure([], {})
                    break

    def _name_hidden_triggers(self) -> None:
        """The plain case has some special things in it too: repeated indices, several outputs."""
        case = self._case
        suspects = [
            (axes.values_axis(name), "duplicated", "distinct")
            for name, slot in case.call.slots.items()
            if "distinct" in patterns_of(slot.spec)
        ]
        if self._best.evaluation.has_run and len(case.cotangents) > 1:
            alone = list(axes.subsets(list(case.cotangents)[:6]))[: len(case.cotangents)]
            suspects += [(axes.USED, label, alone[0]) for label in alone[1:]]
        for name, with_it, without in suspects:
            if name in self._recipe.choices or self._runner.clock.is_over():
                continue
            # Distinct indices need the room that the plain extents give.
            plain = self._recipe.without(*self._extents.axes).choosing(self._base.choices)
            control = self._runner.attempt(plain.choosing({name: without}))
            is_cured = control and control.shows(self._first.failure) is False
            if is_cured and self._try(plain.choosing({name: with_it})):
                self._needed = [each for each in self._needed if each not in self._extents.axes]
                self._needed.append(name)
                self.clues.cures[name] = Cure([], {name: without})

    def _simplify(self) -> None:
        domain_axes = self._case.call.draw.axes
        for name, label in list(self._recipe.choices.items()):
            axis = domain_axes.get(name)
            has_zeros = label in (*ZERO_PATTERNS[1:], "whole-numbered")
            if has_zeros and name != axes.values_axis(axes.EVERY_COTANGENT):
                self._try(self._recipe.choosing({name: ZERO_PATTERNS[0]}))
            elif label in SIGNED_PATTERNS[1:]:
                self._try(self._recipe.choosing({name: EITHER_SIGN}))
            elif axis and axis.kind == Kind.RANK and label in axis.others:
                lower = axis.others[: axis.others.index(label)]
                any(self._try(self._recipe.choosing({name: each})) for each in lower)

    def _shorten(self) -> None:
        draw = self._case.call.draw
        names = [k for k, v in draw.axes.items() if v.kind == Kind.EXTENT and v.others]
        for name in sorted(names, key=lambda each: -int(draw.taken[each])):
            if name not in self._extents.frozen:
                self._shorten_one(name)
        # How short one can be may have hung on another, which is shorter now.
        for name in names if len(names) > 1 else ():
            extent = int(self._case.call.draw.taken.get(name, 0))
            if name in self.clues.has_right_sizes and extent < BLOCKS[0]:
                self._shorten_one(name)

    def _shorten_one(self, name: str) -> None:
        def current() -> int:
            return int(self._case.call.draw.taken.get(name, 0))

        def fails_at(extent: int) -> bool | None:
            choices = self._extents.resized(name, extent)
            recipe = self._recipe.choosing(choices)
            if int(choices[name]) >= (before := current()) or self._leaves_too_few(recipe):
                return None
            outcome = self._try(recipe)
            if outcome is False and int(choices[name]) > 2:
                self.clues.has_right_sizes.add(name)
            if self._has_failed:
                wrong.append(int(choices[name]))
            return outcome and current() < before

        below, was, wrong = 0, current(), [current()]
        for extent in (1, 2, 3, 5, 9, 17, *(block + 1 for block in BLOCKS)):
            if extent >= current() or fails_at(extent):
                break
            below = extent
        if current() - 1 > below and not fails_at(current() - 1):
            below = current() - 1  # most faults of size begin just past a block
        while current() - below > max(1, current() // 16):
            middle = (below + current()) // 2
            if not fails_at(middle):
                below = middle
        if name in self._needed and was > 3 >= min(wrong):
            self._needed.remove(name)

    def _leaves_too_few(self, recipe: Recipe) -> bool:
        call, target = self._runner.specify(recipe), self._first.failure.target
        if call is None or self._shown is None:
            return False
        before, after = (
            math.prod(each.slots[target].shape) if target in each.slots else each.largest
            for each in (self._case.call, call)
        )
        return after < min(before, _FEWEST_ENTRIES)


def _is_as_plain(now: Mismatch, before: Mismatch) -> bool:
    """Whether the error is still large beside the truth, and the truth has not vanished."""
    if not (now.is_finite and before.is_finite):
        return now.is_finite == before.is_finite
    size, earlier = (each.error / (each.true_size or math.ulp(0)) for each in (now, before))
    return min(earlier / 2, _PLAIN_ERROR) <= size <= _VANISHED * max(earlier, 1)
