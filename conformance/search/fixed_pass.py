"""The fixed pass: each axis alone, then the pairs that matter, so that no edge is left to luck."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from conformance.declaration.draw import Axis, Kind
from conformance.generator import axes as names
from conformance.generator.layouts import SELF_OVERLAPPING
from conformance.generator.recipe import Choices, Recipe, derive_seed
from conformance.search.case_runner import CaseRunner
from conformance.search.extents import Extents

SHORT = 16
_REVEALING = (Kind.RANK, Kind.OPTION, Kind.BROADCAST)  # such a choice may bring further axes
# Layouts whose meaning depends on the rank, and values whose effect depends on an option.
_RANKED_LAYOUTS = ("transposed", "permuted", "channels-last", "padded", *SELF_OVERLAPPING[1:])
_SPECIAL_VALUES = ("zero in places", "tied", "duplicated")
# The commonest faults in the field, which even the shortest pass must look for.
_FIRST: tuple[Choices, ...] = (
    {names.layout_axis(names.EVERY_INPUT): "transposed"},
    {names.layout_axis(names.EVERY_INPUT): "stepped"},
    {names.layout_axis(names.EVERY_COTANGENT): "expanded"},
)


class FixedPass:
    def __init__(
        self, runner: CaseRunner, extents: Extents, base: Recipe, outputs: Sequence[str]
    ) -> None:
        self._runner, self._extents, self._base, self._outputs = runner, extents, base, outputs
        self.axes = self._axes_under({})

    def _axes_under(self, choices: Choices) -> dict[str, Axis]:
        call = self._runner.specify(self._base.choosing(choices))
        found = names.all_axes(call, self._outputs) if call else {}
        # What the base had to assume about a tensor's values stays assumed.
        assumed = {name for name in self._base.choices if name not in self._extents.axes}
        if any(name.startswith(names.values_axis("")) for name in assumed):
            assumed.add(names.values_axis(names.EVERY_INPUT))
        return {k: v for k, v in found.items() if k not in assumed | self._extents.frozen}

    def _alone(self, axis: Axis) -> Iterator[Choices]:
        for label in axis.others:
            if axis.kind != Kind.EXTENT:
                yield {axis.name: label}
            elif int(label) <= SHORT:
                yield self._extents.resized(axis.name, int(label))

    def choices(self) -> list[Choices]:
        """Most telling first, since a profile may take only the beginning."""
        singles: dict[str, list[Choices]] = defaultdict(list)
        pairs: dict[str, list[Choices]] = defaultdict(list)
        for axis in self.axes.values():
            for choices in self._alone(axis):
                (pairs if axis.kind == Kind.ALIASING else singles)[axis.kind].append(choices)
                if axis.kind in _REVEALING:
                    for kind, more in self._pairs(axis):
                        pairs[kind].append({**choices, **more})
        revealed: dict[str, Axis] = {}
        for kind in _REVEALING:
            for choices in singles.get(kind, []):
                for name, axis in self._axes_under(choices).items():
                    if name not in self.axes and name not in revealed and axis.kind != Kind.SUBSET:
                        revealed[name] = axis
                        group = f"revealed {axis.kind}"
                        pairs[group] += [{**choices, **more} for more in self._alone(axis)]
        self.axes |= revealed
        if free := self._extents.free:
            blocks = [self._extents.resized(name, 33 + 2 * i) for i, name in enumerate(free[-2:])]
            singles["together"].append(self._extents.equalised())
            singles["together"].append({k: v for each in blocks for k, v in each.items()})
        zeros = [c for c in singles[Kind.VALUES] if "zero in one place" in c.values()][:1]
        return [*_FIRST, *zeros] + self._interleaved(singles) + self._interleaved(pairs)

    def is_structural(self, choices: Choices) -> bool:
        """Whether a refusal of these choices would also hold with other layouts and values."""
        kinds = {self.axes[name].kind if name in self.axes else None for name in choices}
        return kinds <= {Kind.RANK, Kind.BROADCAST}

    def _pairs(self, axis: Axis) -> Iterator[tuple[str, Choices]]:
        if axis.kind == Kind.RANK:
            for tensor in (names.EVERY_INPUT, names.EVERY_COTANGENT):
                for layout in _RANKED_LAYOUTS:
                    yield f"rank and {tensor} {layout}", {names.layout_axis(tensor): layout}
            for name in self._extents.free[:1]:  # which a careless `squeeze` takes away
                yield f"rank and {name} of 1", self._extents.resized(name, 1)
            return
        for pattern in _SPECIAL_VALUES:
            takers = [
                a for a in self.axes.values() if a.kind == Kind.VALUES and pattern in a.others
            ]
            if takers:
                yield f"{axis.kind} and {pattern}", {takers[0].name: pattern}

    def _interleaved(self, groups: dict[str, list[Choices]]) -> list[Choices]:
        """One of each group in turn, each group in an order that the seed decides."""
        trial = self._runner.trial
        shuffler = random.Random(derive_seed(trial.seed, trial.operator.name, str(trial.dtype)))
        shuffled = [shuffler.sample(group, len(group)) for group in groups.values()]
        return [each for turn in zip_longest(*shuffled) for each in turn if each is not None]
