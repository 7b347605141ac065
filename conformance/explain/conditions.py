"""Under which conditions a shrunk failure shows. None is named that experiments do not confirm."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count

from conformance.checks.case_result import Symptom
from conformance.declaration.draw import Kind, Label
from conformance.explain.counterexample import Condition, Counterexample
from conformance.explain.experiments import SEEDS, Experiments
from conformance.explain.size_rules import Sweep
from conformance.facts import Fact
from conformance.generator import axes
from conformance.generator.recipe import Recipe
from conformance.oracles.allowance import as_wide_float
from conformance.oracles.mismatch import Key, parts
from conformance.plan.case_runner import CaseRunner
from conformance.plan.extents import SearchSpace

_LAYOUT_KINDS = (Kind.LAYOUT, Kind.COTANGENT_LAYOUT)
_KEEPS_VALUES = (Kind.SUBSET, Kind.CONFIG)  # so one seed makes a fair comparison
_STRIDED = ("transposed", "stepped", "padded", "expanded")
_ROUND_LENGTHS, _ROUND_ELEMENTS = (64, 16, 4), 2**13
_MOST_OTHER_VALUES = 7  # of an option, that are tried
_LONG_LOOP = 2048
_BY_VALUES = Condition(remark="It depends on the values: most others of this shape are right.")
_REPEATS = (2, 3)  # at each of two shapes; unequal, so that no fault with a period fits both
_ABOVE_NOISE = 16  # times the difference between later calls, by which a first call stands out


def with_conditions(shrunk: Counterexample, experiments: Experiments) -> Counterexample:
    """Return the counterexample with the clauses and remarks that say when it fails."""
    failure = shrunk.original.failure
    is_unrepeated = Fact.ONCE in failure.facts
    if is_unrepeated and _is_of_first_calls(experiments.space, shrunk):
        detail = "Later calls at that shape are right, whatever their values."
        conditions = [Condition("the call is the first at its shape")]
        failure = replace(shrunk.failure, detail=detail)
        return replace(shrunk, failure=failure, conditions=conditions)
    is_erratic = is_unrepeated or (failure.check, failure.symptom) == ("state", Symptom.VALUE)
    if is_erratic or shrunk.case.call.draw.wants_example:
        return shrunk  # no comparison of two cases would mean anything
    study = _ConditionStudy(shrunk, experiments)
    conditions = [*study.of_choices(), *study.of_first_config(), *study.of_sizes()]
    by_luck = experiments.extents.of_case(shrunk.case) if _BY_VALUES in conditions else ()
    trigger = {name: label for name, label in shrunk.trigger.items() if name not in by_luck}
    return replace(shrunk, trigger=trigger, conditions=conditions)


class _ConditionStudy:
    """Tests what shrinking has suggested of one failure, and puts what holds into words."""

    def __init__(self, shrunk: Counterexample, experiments: Experiments) -> None:
        assert shrunk.notes
        self._shrunk, self._failure, self._case = shrunk, shrunk.failure, shrunk.case
        self._notes, self._experiments = shrunk.notes, experiments
        self._runner, self._plain = experiments.runner, experiments.space.plain
        self._sizes = experiments.extents.of_case(self._case)

    def of_choices(self) -> Iterator[Condition]:
        """Yield a condition for each choice of the trigger that is no extent."""
        for name, label in self._shrunk.trigger.items():
            kind = axes.axis_kind(self._case.call.draw.axes, name)
            if name in (axes.MODE, axes.MAPPED) or kind == Kind.EXTENT:
                continue
            if not self._is_needed(name):
                if self._experiments.is_spent and name in self._notes.removals:
                    yield Condition(remark=f"It showed where {self._clause(name, label)}.")
            elif kind in _LAYOUT_KINDS:
                yield self._of_layouts(name, label)
            elif kind == Kind.OPTION:
                yield self._of_option(name, label)
            elif kind in _KEEPS_VALUES or self._recurs(self._notes.unshortened):
                yield Condition(self._clause(name, label))
            else:
                clause = self._clause(name, label)
                yield Condition(
                    remark=f"It showed where {clause}, but not again with other such values."
                )

    def of_first_config(self) -> Iterator[Condition]:
        """Yield a condition if the plain case's own config is at fault."""
        recipe, has_others = self._case.recipe, self._shrunk.evaluation.seen.triton.config_count > 1
        if has_others and axes.CONFIG not in recipe.choices:
            if self._experiments.is_right(self._failure, recipe.choosing(axes.config_choice(1))):
                yield Condition(self._clause(axes.CONFIG, ""))

    def _is_needed(self, name: str) -> bool:
        """Return whether the failure goes away with that choice, on several seeds."""
        if (removal := self._notes.removals.get(name)) is None:
            return False
        without = self._notes.unshortened.without(name, *removal.drops).choosing(removal.sets)
        return self._experiments.is_right(self._failure, without)

    def _recurs(self, recipe: Recipe) -> bool:
        return self._experiments.recurs(self._failure, recipe)

    def _has_error_with(self, name: str, labels: Iterable[Label]) -> dict[Label, bool | None]:
        """Return whether the error is there with each label of a choice that takes effect."""
        has_error = {}
        for label in labels:
            recipe = self._notes.unshortened.choosing({name: label})
            tried = self._experiments.run(self._failure, recipe)
            if tried and name in tried.case.effective:
                has_error[label] = self._experiments.has(self._failure, recipe)
        return has_error

    def _of_layouts(self, name: str, label: Label) -> Condition:
        """Return which of the common layouts have the error, and which have not."""
        tried = self._has_error_with(name, (other for other in _STRIDED if other != label))
        wrong, spared = [str(label)], []
        for other, has_error in tried.items():
            recipe = self._notes.unshortened.choosing({name: other})
            if has_error:
                wrong.append(str(other))
            elif self._experiments.is_right(self._failure, recipe):
                spared.append(str(other))
        if len(wrong) > 2 and not spared:
            remark = f"Every layout that was tried is wrong: {', '.join(wrong)}."
            return Condition(self._clause(name, "not contiguous"), remark=remark)
        # They are not called right, since an experiment looks for no other failure.
        remark = f"It does not show in these layouts: {', '.join(spared)}." if spared else ""
        return Condition(self._clause(name, " or ".join(wrong)), remark=remark)

    def _of_option(self, name: str, label: Label) -> Condition:
        """Return the values of an option that have the error."""
        call = self._case.call
        others = [other for other in call.draw.axes[name].others if other != label]
        tried = self._has_error_with(name, others[:_MOST_OTHER_VALUES])
        wrong = " or ".join(map(str, [label, *filter(tried.get, tried)]))
        is_number = type(call.template.get(name)) in (int, float)
        if is_number and name in call.draw.guessed_options and False not in tried.values():
            # Nothing shows that these very numbers matter, as only the example's is right.
            wrong = f"changed from {call.draw.guessed_options[name]!r} to {wrong}"
        return Condition(self._clause(name, wrong))

    def of_sizes(self) -> Iterator[Condition]:
        """Yield a condition for each extent on which the failure depends."""
        sizes, recipe = self._sizes, self._case.recipe
        suspected = self._shrunk.trigger.keys() | self._notes.right_when_shorter
        names = [name for name in sizes if name in suspected]
        if self._is_costly():
            for name in names:
                if sizes[name] > 1 and self._is_needed(name):
                    yield Condition(f"{name} is as large as {sizes[name]}", [name])
            return
        if not names:  # even the shortest are wrong, which leaves a round size, or the plain one
            is_round = self._is_right_at_round_sizes()
            names = [name for name in sizes if is_round or name in self._notes.removals]
        if names and self._failure.check != "precision" and self._depends_on_values():
            yield _BY_VALUES  # a larger tensor is merely likelier to hold the values that it takes
            return
        described: set[str] = set()
        for name in sorted(names, key=lambda name: -sizes[name]):
            if name in described:
                continue
            sweep = Sweep(self._experiments, self._shrunk, name)
            if condition := sweep.describe():
                described.update(condition.axes)
                yield condition
            elif (listing := sweep.listing()) and self._is_needed(name) and self._recurs(recipe):
                yield Condition(f"{name} is {sizes[name]}", [name], listing)

    def _depends_on_values(self) -> bool:
        """Return whether most other values pass, and not merely by hiding the same error."""
        experiments, failure, recipe = self._experiments, self._failure, self._case.recipe
        others = (experiments.has(failure, recipe.reseeded(1 + seed)) for seed in range(SEEDS))
        return experiments.is_rare(failure, recipe) and False in others

    def _is_costly(self) -> bool:
        """Return whether a size in the source has led so far that one case takes seconds."""
        call, primitives = self._case.call, self._shrunk.evaluation.poison.cost.calls
        is_long_loop = call.longest > _LONG_LOOP and primitives > call.longest
        return is_long_loop or call.largest > self._runner.element_limit

    def _is_right_at_round_sizes(self) -> bool:
        rounded = at_round_sizes(
            self._experiments.space, self._case.recipe, self._sizes, _ROUND_LENGTHS
        )
        recipe = next(rounded, None)
        return recipe is not None and self._experiments.has(self._failure, recipe) is False

    def _clause(self, name: str, label: Label) -> str:
        """Return the words for one choice, as they follow "when"."""
        case = self._case
        kind, tensor = axes.axis_kind(case.call.draw.axes, name), name.partition(" of ")[2]
        if kind in (*_LAYOUT_KINDS, Kind.VALUES) or name == axes.values_axis(tensor):
            return f"`{tensor}` is {label}" if tensor in case.inputs else f"{tensor} is {label}"
        if kind == Kind.CONFIG:
            log = self._shrunk.evaluation.seen.triton
            hazard = log.hazard_of(self._failure.target)
            kernels = [hazard.kernel] if hazard and hazard.kernel in log.configs else [*log.configs]
            picked = " and ".join(f"{log.configs[kernel]} for `{kernel}`" for kernel in kernels)
            return f"the autotuner picks {picked}"
        if kind == Kind.RANK:
            return self._rank_clause(tensor)
        if kind == Kind.BROADCAST:
            return f"`{tensor}` is {label}"
        if kind == Kind.ALIASING:
            return str(label)
        if name == axes.role_axis(tensor) and label == axes.VARIABLE:
            return f"`{tensor}` requires a gradient"
        if name == axes.SUBSET:
            left_out = [other for other in case.differentiable if other not in case.wrt]
            if len(left_out) == 1 < len(case.wrt):
                return f"`{left_out[0]}` requires no gradient"
            verb = "requires" if len(case.wrt) == 1 else "require"
            return f"only {', '.join(f'`{other}`' for other in case.wrt)} {verb} a gradient"
        if name == axes.BATCHED:
            return f"{label} is batched"
        if name == axes.BATCH_AXIS:
            return f"the batch axis is the {label}"
        if name == axes.USED:
            # If another output alone is right, then all of them together fail too.
            is_alone = axes.USED not in self._notes.removals[name].sets
            return f"{label if is_alone else str(label).removeprefix('only ')} has a cotangent"
        return f"{name} is {label}"

    def _rank_clause(self, tensor: str) -> str:
        """Return the tensor's rank, and that of one which shares it in the plain case only."""
        slots, plain = self._case.call.slots, self._runner.specify(self._plain)
        first = slots.get(tensor) or next(iter(slots.values()))
        clause = f"`{first.name}` has rank {len(first.shape)}"
        usual = {name: len(slot.shape) for name, slot in plain.slots.items()} if plain else {}
        for name, other in slots.items():
            was_alike = name in usual and usual[name] == usual.get(first.name)
            if was_alike and len(other.shape) != len(first.shape):
                return f"{clause} and `{name}` has rank {len(other.shape)}"
        return clause


def at_round_sizes(
    space: SearchSpace, recipe: Recipe, names: Collection[str], lengths: Sequence[int]
) -> Iterator[Recipe]:
    """Yield the recipe with all these extents at each length in turn, where it stays small."""
    for length in lengths:
        rounded = recipe.choosing(space.extents.all_resized(dict.fromkeys(names, length)))
        if names and (call := space.runner.specify(rounded)) and call.largest <= _ROUND_ELEMENTS:
            yield rounded


def _is_of_first_calls(space: SearchSpace, shrunk: Counterexample) -> bool:
    """Return whether a failure that does not repeat comes with the first call at each shape."""
    mismatch, case = shrunk.failure.mismatch, shrunk.case
    if mismatch is None or not space.extents.free:
        return False
    recipe = space.plain if case.call.draw.wants_example else case.recipe
    key = mismatch.part, mismatch.name
    return all(
        _only_first_differs(space.runner, _at_new_shape(space, recipe), key, repeats)
        for repeats in _REPEATS
    )


def _at_new_shape(space: SearchSpace, recipe: Recipe) -> Recipe:
    """Return the recipe with each extent at a new length, as a cache may be keyed on any one."""
    for name in space.extents.free:
        lengths = (space.extents.resized(name, length) for length in count(3))
        seen = space.runner.choices_seen
        recipe = recipe.choosing(next(new for new in lengths if (name, new[name]) not in seen))
    return recipe


def _only_first_differs(runner: CaseRunner, recipe: Recipe, key: Key, repeats: int) -> bool:
    """Return whether the first call differs from its repeats, while other values repeat at once."""
    answers = []
    for call in [recipe] * (1 + repeats) + [recipe.reseeded(1)] * 2:
        run = runner.watch(call)
        if run is None or (got := parts(run.seen.answer).get(key)) is None or not got.numel():
            return False
        answers.append(as_wide_float(got))
    if len({answer.shape for answer in answers}) > 1:
        return False
    first, *later, other, other_again = answers
    gaps = [answer - later[0] for answer in later] + [other - other_again]
    noise = max(gap.abs().max().item() for gap in gaps)
    noise += runner.context.arithmetic.roundoff * later[0].abs().max().item()
    is_steady = all(gap.isfinite().all() for gap in gaps)
    return is_steady and not (first - later[0]).abs().max() <= _ABOVE_NOISE * noise
