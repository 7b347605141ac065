"""Making a failing case small. What cannot be taken from its recipe is the trigger."""

import math
from collections.abc import Iterable
from dataclasses import replace

from conformance.declaration.draw import BLOCKS, EXAMPLE, Kind, Label
from conformance.explain.counterexample import Counterexample, Removal, ShrinkingNotes
from conformance.explain.experiments import Experiments
from conformance.generator import axes
from conformance.generator.case import Case
from conformance.generator.floats import EITHER_SIGN, SIGNED_PATTERNS, ZERO_PATTERNS
from conformance.generator.recipe import Recipe
from conformance.generator.sampling import patterns_of
from conformance.oracles.comparison import THOROUGH_SAMPLES
from conformance.oracles.mismatch import Mismatch

_MOST_ATTEMPTS = 60
_FEWEST_ENTRIES = 3  # of a wrong tensor; fewer show no pattern
_CLEAR_ERROR = 0.1  # as a share of the truth
_VANISHED = 64  # times the truth; an error beyond it shows only that the truth is all but zero
_FIRST_EXTENTS = (1, 2, 3, 5, 9, 17, *(block + 1 for block in BLOCKS))
_CLOSE_ENOUGH = 16  # bisection ends within one part in so many of the extent


class Shrinker:
    """Takes choices from a failing case and shortens its extents, for as long as it still fails."""

    def __init__(self, experiments: Experiments, original: Counterexample) -> None:
        self._experiments = experiments.further(_MOST_ATTEMPTS)
        self._runner = experiments.runner
        self._extents, self._plain = experiments.extents, experiments.space.plain
        self._original = self._best = original
        self._needed: list[str] = []  # the choices that the failure seems to need
        self._as_clear_as: Mismatch | None = None  # once set, a smaller case must be as clear
        self.notes = ShrinkingNotes(original.case.recipe)

    @property
    def _case(self) -> Case:
        return self._best.case

    @property
    def _recipe(self) -> Recipe:
        return self._case.recipe

    def run(self) -> Counterexample:
        """Return the smallest case that was found, with its trigger."""
        if self._case.call.draw.wants_example:
            self._leave_example()
        if not self._case.call.draw.wants_example:
            self._drop_choices()
            self._trade_rank_for_length()
            self._single_out_inputs()
            self._name_hidden_triggers()
            self._simplify_labels()
            self.notes.unshortened, self._as_clear_as = self._recipe, self._best.failure.mismatch
            self._shorten()
        if self._best is not self._original and not self._best.evaluation.options.is_one_run:
            # Shrinking tends towards marginal cases, so its last one has to stand a closer look.
            thorough = self._runner.attempt(self._recipe, THOROUGH_SAMPLES)
            self._best = Counterexample.find(thorough, self._original.failure.key) or self._original
        choices = self._recipe.choices
        trigger = {name: choices[name] for name in self._needed if name in choices}
        before = None if self._best is self._original else self._original
        return replace(self._best, trigger=trigger, before_shrinking=before, notes=self.notes)

    def _try(self, recipe: Recipe) -> bool | None:
        """Adopt the recipe if it fails as clearly. Return None if it says nothing either way."""
        failure = self._original.failure
        evaluation = self._experiments.run(failure, recipe)
        if evaluation is None or evaluation.is_void:
            return None
        if (smaller := Counterexample.find(evaluation, failure.key)) is None:
            return False
        if mismatch := smaller.failure.mismatch:
            if mismatch.is_slight and failure.mismatch and not failure.mismatch.is_slight:
                return None
            if self._as_clear_as and not _is_as_clear(mismatch, self._as_clear_as):
                return None
        self._best = smaller
        return True

    def _adopt_first(self, recipes: Iterable[Recipe]) -> None:
        for recipe in recipes:
            if self._try(recipe):
                return

    def _leave_example(self) -> None:
        """Find a generated case with the same failure, since only those can be changed."""
        plain = Recipe(self._recipe.seed, self._plain.choices)
        if self._original.failure.check == "layout":
            every_input = axes.layout_axis(axes.EVERY_INPUT)
            layouts = ("transposed", "stepped", "padded", "permuted")
            self._adopt_first(plain.choosing({every_input: layout}) for layout in layouts)
        else:
            self._adopt_first([plain, plain.without(*self._extents.axes)])

    def _drop_choices(self) -> None:
        """Take away each departure from the plain case, and note those that the failure needs."""
        plain = self._plain.choices
        departures = [
            name for name, label in self._recipe.choices.items() if plain.get(name) != label
        ]
        for name in departures:
            if name not in self._recipe.choices:  # it has gone with its partner
                continue
            is_extent = name in self._extents.axes
            together = list(self._extents.resized(name, 1)) if is_extent else [name]
            restored = {other: plain[other] for other in together if other in plain}
            if self._try(self._recipe.without(*together).choosing(restored)) is False:
                self._needed.append(name)
                self.notes.removals[name] = Removal(together, restored)
        # A large example that was not made smaller may fail only because it is large.
        for name, axis in self._extents.axes.items():
            if name not in self._recipe.choices and int(axis.plain) >= BLOCKS[0]:
                self._needed.append(name)

    def _trade_rank_for_length(self) -> None:
        """Try a longer axis in place of another rank, which may matter only by its many rows."""
        draw, slots = self._case.call.draw, self._case.call.slots
        ranks = [name for name in self._needed if axes.axis_kind(draw.axes, name) == Kind.RANK]
        if not (ranks and slots and (shape := next(iter(slots.values())).shape)):
            return
        extents = [name for name, axis in draw.axes.items() if axis.kind == Kind.EXTENT]
        dropped = [*ranks, *(name for name in extents if name not in self._extents.axes)]
        length, recipe = max([math.prod(shape[:-1]), *shape]), self._recipe.without(*dropped)
        call = self._runner.specify(recipe)
        for name in self._extents.free[:3]:
            longer = self._extents.resized(name, length)
            is_longer = call and length > int(call.draw.taken.get(name, length))
            if is_longer and self._try(recipe.choosing(longer)):
                self._needed = [other for other in self._needed if other not in (*dropped, name)]
                self._needed.append(name)
                usual = {other: label for other, label in recipe.choices.items() if other in longer}
                self.notes.removals[name] = Removal(list(longer), usual)
                return

    def _single_out_inputs(self) -> None:
        """Replace a choice made for every input by the same choice for one."""
        for axis_of in (axes.layout_axis, axes.values_axis):
            shared, recipe = axis_of(axes.EVERY_INPUT), self._recipe
            if shared not in self._needed:
                continue
            for single in map(axis_of, self._case.inputs):
                if self._try(recipe.without(shared).choosing({single: recipe.choices[shared]})):
                    self._needed[self._needed.index(shared)] = single
                    self.notes.removals[single] = Removal([], {})
                    break

    def _name_hidden_triggers(self) -> None:
        """Try without what even the plain case has: repeated indices, and several cotangents."""
        case = self._case
        suspects = [
            (axes.values_axis(name), "duplicated", "distinct")
            for name, slot in case.call.slots.items()
            if "distinct" in patterns_of(slot.spec)
        ]
        if self._best.evaluation.has_run and len(case.cotangents) > 1:
            alone = list(axes.subsets(list(case.cotangents)[:6]))[: len(case.cotangents)]
            suspects += [(axes.USED, label, alone[0]) for label in alone[1:]]
        for name, with_it, without_it in suspects:
            if name in self._recipe.choices:
                continue
            # Distinct indices need the room that the plain extents give.
            plain = self._recipe.without(*self._extents.axes).choosing(self._plain.choices)
            control = plain.choosing({name: without_it})
            is_right_without = self._experiments.shows(self._original.failure, control) is False
            if is_right_without and self._try(plain.choosing({name: with_it})):
                self._needed = [other for other in self._needed if other not in self._extents.axes]
                self._needed.append(name)
                self.notes.removals[name] = Removal([], {name: without_it})

    def _simplify_labels(self) -> None:
        """Try one zero for many, the mildest negative values, and a rank nearer the example's."""
        domain_axes = self._case.call.draw.axes
        for name, label in list(self._recipe.choices.items()):
            axis, simpler = domain_axes.get(name), list[Label]()
            has_zeros = label in (*ZERO_PATTERNS[1:], "whole-numbered")
            if has_zeros and name != axes.values_axis(axes.EVERY_COTANGENT):
                simpler = [ZERO_PATTERNS[0]]
            elif label in SIGNED_PATTERNS[1:]:
                simpler = [EITHER_SIGN]
            elif axis and axis.kind == Kind.RANK and label in axis.others:
                simpler = list(axis.others[: axis.others.index(label)])
            self._adopt_first(self._recipe.choosing({name: other}) for other in simpler)

    def _shorten(self) -> None:
        sizes = self._extents.of_case(self._case)
        for name in sorted(sizes, key=lambda name: -sizes[name]):
            self._shorten_one(name)
        # How short one can be may have depended on another, which is shorter now.
        for name in sizes:
            if name in self.notes.right_when_shorter and self._extent(name) < BLOCKS[0]:
                self._shorten_one(name)

    def _extent(self, name: str) -> int:
        return int(self._case.call.draw.taken.get(name, 0))

    def _shorten_one(self, name: str) -> None:
        """Try short extents from below, and then bisect between the right and the wrong one."""
        right, was = 0, self._extent(name)
        wrong_at = [was]

        def shortens_to(extent: int) -> bool:
            choices, before = self._extents.resized(name, extent), self._extent(name)
            recipe, extent = self._recipe.choosing(choices), int(choices[name])
            if extent >= before or self._leaves_too_few(recipe):
                return False
            if self._try(recipe) is False and extent > 2:
                self.notes.right_when_shorter.add(name)
            if self._experiments.shows(self._original.failure, recipe):  # even if not clearly
                wrong_at.append(extent)
            return self._extent(name) < before

        for extent in _FIRST_EXTENTS:
            if extent >= self._extent(name) or shortens_to(extent):
                break
            right = extent
        # Most faults of size begin just past a block.
        if self._extent(name) - 1 > right and not shortens_to(self._extent(name) - 1):
            right = self._extent(name) - 1
        while self._extent(name) - right > max(1, self._extent(name) // _CLOSE_ENOUGH):
            middle = (right + self._extent(name)) // 2
            if not shortens_to(middle):
                right = middle
        if name in self._needed and was > _FEWEST_ENTRIES >= min(wrong_at):
            self._needed.remove(name)

    def _leaves_too_few(self, recipe: Recipe) -> bool:
        """Return whether the wrong tensor would become too small to show a pattern."""
        call, target = self._runner.specify(recipe), self._original.failure.target
        if call is None or self._as_clear_as is None:
            return False
        before, after = (
            math.prod(spec.slots[target].shape) if target in spec.slots else spec.largest
            for spec in (self._case.call, call)
        )
        return after < min(before, _FEWEST_ENTRIES)


def unshrunk(original: Counterexample, plain: Recipe) -> Counterexample:
    """Return the counterexample with every departure from the plain case taken for a trigger."""
    choices = original.case.recipe.without(*EXAMPLE).choices
    return replace(original, trigger=dict(sorted(choices.items() - plain.choices.items())))


def _is_as_clear(now: Mismatch, before: Mismatch) -> bool:
    """Return whether the error is still large beside the truth, and the truth has not vanished."""
    if not (now.is_finite and before.is_finite):
        return now.is_finite == before.is_finite
    size, earlier = (one.error / (one.true_size or math.ulp(0)) for one in (now, before))
    return min(earlier / 2, _CLEAR_ERROR) <= size <= _VANISHED * max(earlier, 1)
