"""Making a failing case small. What cannot be taken from its recipe is the trigger."""

from dataclasses import replace

from conformance.declaration.draw import BLOCKS, EXAMPLE, Kind
from conformance.findings.counterexample import Counterexample
from conformance.generator import axes
from conformance.generator.case import Case
from conformance.generator.floats import ZERO_PATTERNS
from conformance.generator.recipe import Recipe
from conformance.generator.sampling import patterns_of
from conformance.judging.case_result import Reason
from conformance.oracles.comparison import THOROUGH_SAMPLES
from conformance.search.case_runner import CaseRunner
from conformance.search.extents import Extents

_MOST_ATTEMPTS = 60


class Shrinker:
    def __init__(
        self, runner: CaseRunner, extents: Extents, base: Recipe, found: Counterexample
    ) -> None:
        self._runner, self._extents, self._base = runner, extents, base
        self._first = self._best = found
        self._attempts = 0
        self._needed: list[str] = []
        self._last_right: dict[str, int] = {}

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
            self._name_hidden_triggers()
            self._single_out()
            self._simplify()
            self._shorten()
        if self._best is not self._first:
            # Shrinking hunts for marginal cases, so its find has to stand a closer look.
            evaluation = self._runner.attempt(self._recipe, THOROUGH_SAMPLES)
            self._best = Counterexample.find(evaluation, self._first.failure.key) or self._first
        choices = self._recipe.choices
        trigger = {name: choices[name] for name in self._needed if name in choices}
        if self._best is self._first:
            return replace(self._best, trigger=trigger)
        return replace(
            self._best, trigger=trigger, last_right=self._last_right, original=self._first
        )

    def unshrunk(self) -> Counterexample:
        """With every departure from the plain case taken for a trigger."""
        choices = self._recipe.without(*EXAMPLE).choices.items() - self._base.choices.items()
        return replace(self._first, trigger=dict(sorted(choices)))

    def _try(self, recipe: Recipe) -> bool | None:
        """Adopt the recipe if it still fails. None if it says nothing either way."""
        self._attempts += 1
        if self._attempts > _MOST_ATTEMPTS:
            return None
        evaluation = self._runner.attempt_for(self._first.failure, recipe)
        if evaluation is None or evaluation.refusal or evaluation.unjudged is Reason.COSTLY:
            return None
        found = Counterexample.find(evaluation, self._first.failure.key)
        if found is None:
            return False
        first, now = self._first.failure.mismatch, found.failure.mismatch
        if first and now and now.is_marginal and not first.is_marginal:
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
        # A large example that was not made smaller may fail only because it is large.
        for name, axis in self._extents.axes.items():
            if name not in self._recipe.choices and int(axis.plain) >= BLOCKS[0]:
                self._needed.append(name)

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
            is_cured = (
                control and not control.refusal and self._first.failure.key not in control.keys
            )
            if is_cured and self._try(plain.choosing({name: with_it})):
                self._needed = [each for each in self._needed if each not in self._extents.axes]
                self._needed.append(name)

    def _simplify(self) -> None:
        domain_axes = self._case.call.draw.axes
        for name, label in list(self._recipe.choices.items()):
            axis = domain_axes.get(name)
            has_zeros = label in (*ZERO_PATTERNS[1:], "whole-numbered")
            if has_zeros and name != axes.values_axis(axes.EVERY_COTANGENT):
                self._try(self._recipe.choosing({name: ZERO_PATTERNS[0]}))
            elif axis and axis.kind == Kind.RANK and label in axis.others:
                lower = axis.others[: axis.others.index(label)]
                any(self._try(self._recipe.choosing({name: each})) for each in lower)

    def _shorten(self) -> None:
        draw = self._case.call.draw
        names = [k for k, v in draw.axes.items() if v.kind == Kind.EXTENT and v.others]
        for name in sorted(names, key=lambda each: -int(draw.taken[each])):
            if name not in self._extents.frozen:
                self._shorten_one(name)

    def _shorten_one(self, name: str) -> None:
        def current() -> int:
            return int(self._case.call.draw.taken.get(name, 0))

        def fails_at(extent: int) -> bool | None:
            choices = self._extents.resized(name, extent)
            if int(choices[name]) >= (before := current()):
                return None
            outcome = self._try(self._recipe.choosing(choices))
            if outcome is False:
                self._last_right[name] = max(self._last_right.get(name, 0), int(choices[name]))
            return outcome and current() < before

        below, was = 0, current()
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
        if name in self._needed and was > 3 >= current():
            self._needed.remove(name)
