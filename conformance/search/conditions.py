"""Under which conditions a shrunk failure shows. None is named that experiments do not confirm."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from conformance.checks.case_result import Symptom
from conformance.declaration.draw import Kind, Label
from conformance.facts import Fact
from conformance.findings.counterexample import Counterexample
from conformance.generator import axes
from conformance.generator.case import Case
from conformance.generator.recipe import Recipe
from conformance.search.experiments import Experiments, sizes_of
from conformance.search.extents import Extents
from conformance.search.first_call import is_of_first_calls
from conformance.search.shrink import Clues
from conformance.search.sizes import Described, Sweep

_LAYOUT_KINDS = (Kind.LAYOUT, Kind.COTANGENT_LAYOUT)
_KEEPS_VALUES = (*_LAYOUT_KINDS, Kind.OPTION, Kind.SUBSET)  # so one seed makes a fair comparison
_STRIDED = ("transposed", "stepped", "padded", "expanded")
_ROUND_ELEMENTS = 2**13
_LONG = 2048
_BY_VALUES = Described(remark="It depends on the values: most others of this shape are right.")


class Conditions:
    def __init__(
        self, experiments: Experiments, extents: Extents, base: Recipe, clues: Clues
    ) -> None:
        self._experiments, self._extents, self._base = experiments, extents, base
        self._runner, self._clues = experiments.runner, clues

    def of(self, found: Counterexample) -> Counterexample:
        failure = (found.original or found).failure
        is_unrepeated = bool(failure.facts & Fact.ONCE)
        if is_unrepeated and is_of_first_calls(self._runner, self._extents, self._base, found):
            detail = "Later calls at that shape are right, whatever their values."
            failure = replace(found.failure, detail=detail)
            return replace(
                found, failure=failure, conditions=["the call is the first at its shape"]
            )
        is_erratic = is_unrepeated or (failure.check, failure.symptom) == ("state", Symptom.VALUE)
        if is_erratic or found.evaluation.case.call.draw.wants_example:
            return found  # no comparison of two cases would mean anything
        described = [*self._choices(found), *self._sizes(found)]
        by_luck = sizes_of(found, self._extents) if _BY_VALUES in described else ()
        return replace(
            found,
            trigger={name: each for name, each in found.trigger.items() if name not in by_luck},
            conditions=[each.clause for each in described if each.clause],
            remarks=[each.remark for each in described if each.remark],
            named_extents={name for each in described for name in each.axes},
        )

    def _is_needed(self, found: Counterexample, name: str) -> bool:
        """Whether taking that choice away cures the failure on several seeds."""
        roomy, cure = self._clues.roomy, self._clues.cures.get(name)
        if cure is None:
            return False
        return self._experiments.is_right(
            found.failure, roomy.without(name, *cure.drops).choosing(cure.sets)
        )

    def _choices(self, found: Counterexample) -> Iterator[Described]:
        """Each that is no extent."""
        case, failure = found.evaluation.case, found.failure
        for name, label in found.trigger.items():
            kind = axes.axis_kind(case.call.draw.axes, name)
            if name in (axes.MODE, axes.MAPPED) or kind == Kind.EXTENT:
                continue
            if not self._is_needed(found, name):
                if self._experiments.is_spent and name in self._clues.cures:
                    yield Described(remark=f"It showed where {self._clause(case, name, label)}.")
                continue
            text = self._clause(case, name, label)
            if kind in _LAYOUT_KINDS:
                yield self._layouts(found, name, label)
            elif kind in _KEEPS_VALUES or self._experiments.recurs(failure, self._clues.roomy):
                yield Described(text)
            else:
                yield Described(
                    remark=f"It showed where {text}, but not again with other such values."
                )

    def _layouts(self, found: Counterexample, name: str, label: Label) -> Described:
        seen: dict[bool | None, list[str]] = {True: [str(label)], False: [], None: []}
        for other in (each for each in _STRIDED if each != label):
            recipe = self._clues.roomy.choosing({name: other})
            if (
                tried := self._experiments.run(found.failure, recipe)
            ) and name in tried.case.effective:
                seen[self._experiments.fails(found.failure, recipe)].append(other)
        case, wrong, roomy = found.evaluation.case, seen[True], self._clues.roomy
        is_right = partial(self._experiments.is_right, found.failure)
        right = [each for each in seen[False] if is_right(roomy.choosing({name: each}))]
        if len(wrong) > 2 and not right:
            remark = f"Every layout that was tried is wrong: {', '.join(wrong)}."
            return Described(self._clause(case, name, "not contiguous"), remark=remark)
        remark = f"These layouts are right: {', '.join(right)}." * bool(right)
        return Described(self._clause(case, name, " or ".join(wrong)), remark=remark)

    def _sizes(self, found: Counterexample) -> Iterator[Described]:
        sizes = sizes_of(found, self._extents)
        names = [k for k in sizes if k in found.trigger or k in self._clues.has_right_sizes]
        if self._is_costly(found):
            for name in (e for e in names if sizes[e] > 1 and self._is_needed(found, e)):
                yield Described(f"{name} is as large as {sizes[name]}", [name])
            return
        if not names and self._depends_on_size(found):
            names = list(sizes)
        failure, recipe = found.failure, found.evaluation.case.recipe
        if names and failure.check != "precision" and self._experiments.is_rare(failure, recipe):
            # A larger tensor is merely likelier to hold the values that it takes.
            yield _BY_VALUES
            return
        told: set[str] = set()
        for name in sorted(names, key=lambda each: -sizes[each]):
            if name in told:
                continue
            sweep = Sweep(self._experiments, self._extents, found, name)
            plain = self._base.choices.get(name, found.evaluation.case.call.draw.axes[name].plain)
            if described := sweep.describe(int(plain)):
                told.update(described.axes)
                yield described
            elif (listing := sweep.listing()) and self._is_needed(found, name):
                if self._experiments.recurs(failure, recipe):
                    yield Described(f"{name} is {sizes[name]}", [name], listing)

    def _is_costly(self, found: Counterexample) -> bool:
        """Return whether a size in the source has led so far that one case takes seconds."""
        call, primitives = found.evaluation.case.call, found.evaluation.poison.cost.calls
        is_long_loop = call.longest > _LONG and primitives > call.longest
        return is_long_loop or call.largest > self._runner.element_limit

    def _depends_on_size(self, found: Counterexample) -> bool:
        """Whether it is right with every extent at one round length."""
        recipe, names = found.evaluation.case.recipe, sizes_of(found, self._extents)
        for length in (64, 16, 4) if names else ():
            for name in names:
                recipe = recipe.choosing(self._extents.resized(name, length))
            if (call := self._runner.specify(recipe)) and call.largest <= _ROUND_ELEMENTS:
                return self._experiments.fails(found.failure, recipe) is False
        return False

    def _clause(self, case: Case, name: str, label: Label) -> str:
        kind = axes.axis_kind(case.call.draw.axes, name)
        tensor = name.partition(" of ")[2]
        if kind in (*_LAYOUT_KINDS, Kind.VALUES) or name == axes.values_axis(tensor):
            return f"`{tensor}` is {label}" if tensor in case.inputs else f"{tensor} is {label}"
        if kind == Kind.RANK:
            return self._ranks(case, tensor)
        if kind == Kind.BROADCAST:
            return f"`{tensor}` is {label}"
        if kind == Kind.ALIASING:
            return str(label)
        if name == axes.role_axis(tensor) and label == axes.VARIABLE:
            return f"`{tensor}` requires a gradient"
        if name == axes.SUBSET:
            left_out = [each for each in case.differentiable if each not in case.wrt]
            if len(left_out) == 1 < len(case.wrt):
                return f"`{left_out[0]}` requires no gradient"
            verb = "requires" if len(case.wrt) == 1 else "require"
            return f"only {', '.join(f'`{each}`' for each in case.wrt)} {verb} a gradient"
        if name == axes.BATCHED:
            return f"{label} is batched"
        if name == axes.BATCH_AXIS:
            return f"the batch axis is the {label}"
        if name == axes.USED:
            # If another output alone was the cure, then all of them together fail too.
            is_alone = axes.USED not in self._clues.cures[name].sets
            return f"{label if is_alone else str(label).removeprefix('only ')} has a cotangent"
        return f"{name} is {label}"

    def _ranks(self, case: Case, tensor: str) -> str:
        """Of the tensor, and of one that has its rank in the plain case and not in this one."""
        slots, plain = case.call.slots, self._runner.specify(self._base)
        first = slots.get(tensor) or next(iter(slots.values()))
        usual = {k: len(v.shape) for k, v in plain.slots.items()} if plain else {}
        alike = (v for k, v in slots.items() if k in usual and usual[k] == usual.get(first.name))
        other = next((each for each in alike if len(each.shape) != len(first.shape)), None)
        ending = f" and `{other.name}` has rank {len(other.shape)}" if other else ""
        return f"`{first.name}` has rank {len(first.shape)}{ending}"
