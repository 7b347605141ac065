"""The fixed pass: each choice alone, then the pairs that matter, so that none is left to luck."""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations, islice, product, zip_longest

from conformance.checks.evaluation import Evaluation
from conformance.declaration.draw import Axis, Kind, Label
from conformance.generator.axes import (
    EVERY_COTANGENT,
    EVERY_INPUT,
    all_axes,
    axis_kind,
    layout_axis,
    values_axis,
)
from conformance.generator.layouts import SELF_OVERLAPPING
from conformance.generator.recipe import Choices, derive_seed
from conformance.plan.budget import TryCase
from conformance.plan.extents import SearchSpace

_LONGEST = 16  # longer extents are left to the growth
_PAST_A_BLOCK = (33, 35)
_REVEALING = (Kind.RANK, Kind.OPTION, Kind.BROADCAST)  # such a choice may bring further axes
# Layouts whose meaning depends on the rank, and values whose effect depends on an option.
_RANKED_LAYOUTS = ("transposed", "permuted", "channels-last", "padded", *SELF_OVERLAPPING[1:])
_SPECIAL_VALUES = ("zero in places", "tied", "duplicated")
# The commonest faults in the field, which even the shortest pass must look for.
_FIRST: tuple[Choices, ...] = (
    {layout_axis(EVERY_INPUT): "transposed"},
    {layout_axis(EVERY_INPUT): "stepped"},
    {layout_axis(EVERY_COTANGENT): "expanded"},
)
_FEW_PARAMETERS, _TURNS = 4, 3
_FEW_COMBINATIONS = 24  # of options; up to here, each gets a case of its own
_MOST_TRIPLES = 200

Groups = dict[str, list[Choices]]  # variations, by what kind they are


class FixedPass:
    """The variations of a plain case that every search tries, as far as it can afford them."""

    def __init__(self, space: SearchSpace, outputs: Sequence[str]) -> None:
        self._space, self._extents, self._outputs = space, space.extents, outputs
        self._is_exhaustive = space.runner.profile.is_exhaustive
        self._refused: list[Choices] = []
        self._ranked_layouts: set[tuple[Label, ...]] = set()  # those judged at another rank
        self.axes = self._axes_under({})
        if not self._is_exhaustive:
            self.axes |= self._shared_out_patterns()
        self.options = self.of_kind(Kind.OPTION)
        singles, pairs = self._singles_and_pairs()
        pairs |= self._revealed_by(singles)
        if free := self._extents.free:
            past_a_block = self._extents.all_resized(
                dict(zip(free[-2:], _PAST_A_BLOCK, strict=False))
            )
            singles["together"] = [self._extents.equalised(), past_a_block]
        zeros = [
            choices for choices in singles[Kind.VALUES] if "zero in one place" in choices.values()
        ]
        # A profile may take only the beginning, so those that find most faults come first.
        self.variations = [*_FIRST, *zeros[:1], *self._mixed(singles), *self._mixed(pairs)]

    def of_kind(self, *kinds: Kind) -> list[Axis]:
        return [axis for axis in self.axes.values() if axis.kind in kinds]

    def is_redundant(self, choices: Choices) -> bool:
        """Return whether earlier variations have shown what this one would."""
        is_refused = any(refused.items() <= choices.items() for refused in self._refused)
        return is_refused or self._layout_at_other_rank(choices) in self._ranked_layouts

    def learn_from(self, choices: Choices, evaluation: Evaluation) -> None:
        """Record what the outcome of one variation says of later ones."""
        kinds = {self.axes[name].kind if name in self.axes else None for name in choices}
        if evaluation.refusal and kinds <= {Kind.RANK, Kind.BROADCAST}:
            self._refused.append(choices)  # other layouts and values would be refused too
        case, layout = evaluation.case, self._layout_at_other_rank(choices)
        if layout and evaluation.is_judged and not self._is_exhaustive:
            # A layout is the same at any rank that gives it a batch axis.
            has_batch = any(tensor.ndim > 2 for tensor in case.inputs.values())
            if has_batch and choices.items() <= case.effective.items():
                self._ranked_layouts.add(layout)

    def _layout_at_other_rank(self, choices: Choices) -> tuple[Label, ...] | None:
        """Return the rank's axis, and the layout's axis and label, if those are the choices."""
        if len(choices) != 2:
            return None
        (rank, _), (layout, label) = choices.items()
        is_pair = axis_kind(self.axes, rank) == Kind.RANK and label in _RANKED_LAYOUTS
        return (rank, layout, label) if is_pair else None

    def _axes_under(self, choices: Choices) -> dict[str, Axis]:
        """Return what can vary in the plain case with these choices."""
        plain = self._space.plain
        if (call := self._space.runner.specify(plain.choosing(choices))) is None:
            return {}
        # What the plain case had to assume about a tensor's values stays assumed.
        kept = {name for name in plain.choices if name not in self._extents.axes}
        if any(name.startswith(values_axis("")) for name in kept):
            kept.add(values_axis(EVERY_INPUT))
        kept |= self._extents.frozen
        return {
            name: axis for name, axis in all_axes(call, self._outputs).items() if name not in kept
        }

    def _shared_out_patterns(self) -> dict[str, Axis]:
        """Return the values of many parameters, of which each takes some of the patterns in turn.

        Every pattern is still given to all inputs at once.
        """
        slots = self._space.slots.values() if values_axis(EVERY_INPUT) in self.axes else ()
        names = [values_axis(slot.name) for slot in slots if slot.role == "parameter"]
        of_parameters = [self.axes[name] for name in names if name in self.axes]
        if len(of_parameters) <= _FEW_PARAMETERS:
            return {}
        return {
            axis.name: replace(axis, others=axis.others[position % _TURNS :: _TURNS] or axis.others)
            for position, axis in enumerate(of_parameters)
        }

    def _alone(self, axis: Axis) -> Iterator[Choices]:
        for label in axis.others:
            if axis.kind != Kind.EXTENT:
                yield {axis.name: label}
            elif int(label) <= _LONGEST:
                yield self._extents.resized(axis.name, int(label))

    def _singles_and_pairs(self) -> tuple[Groups, Groups]:
        singles: Groups = defaultdict(list)
        pairs: Groups = defaultdict(list)
        for axis in self.axes.values():
            partners = list(self._partners_of(axis))
            for choices in self._alone(axis):
                (pairs if axis.kind == Kind.ALIASING else singles)[axis.kind].append(choices)
                for group, partner in partners:
                    pairs[group].append({**choices, **partner})
        return singles, pairs

    def _partners_of(self, axis: Axis) -> Iterator[tuple[str, Choices]]:
        """Yield the choices that are worth trying together with this axis, each with its group."""
        if axis.kind == Kind.RANK:
            for tensor, layout in product((EVERY_INPUT, EVERY_COTANGENT), _RANKED_LAYOUTS):
                yield f"rank and {tensor} {layout}", {layout_axis(tensor): layout}
            for name in self._extents.free[:1]:  # which a careless `squeeze` takes away
                yield f"rank and {name} of 1", self._extents.resized(name, 1)
        elif axis.kind in _REVEALING:
            values = self.of_kind(Kind.VALUES)
            for pattern in _SPECIAL_VALUES:
                if first := next((other for other in values if pattern in other.others), None):
                    yield f"{axis.kind} and {pattern}", {first.name: pattern}

    def _revealed_by(self, singles: Groups) -> Groups:
        """Return the variations of the axes that only some choice brings, and add those axes."""
        groups: Groups = defaultdict(list)
        for choices in [choices for kind in _REVEALING for choices in singles.get(kind, [])]:
            for name, axis in self._axes_under(choices).items():
                if name not in self.axes and axis.kind != Kind.SUBSET:
                    self.axes[name] = axis
                    variations = [{**choices, **more} for more in self._alone(axis)]
                    groups[f"revealed {axis.kind}"] += variations
        return groups

    def _mixed(self, groups: Groups) -> list[Choices]:
        """Return one of each group in turn, each group in an order that the seed decides."""
        trial = self._space.runner.trial
        shuffler = random.Random(derive_seed(trial.seed, trial.operator.name, str(trial.dtype)))
        return _in_turns(shuffler.sample(group, len(group)) for group in groups.values())


def _in_turns(groups: Iterable[Sequence[Choices]]) -> list[Choices]:
    """Return the first of each group, then the second of each, and so on."""
    return [choices for turn in zip_longest(*groups) for choices in turn if choices is not None]


def each_value(axes: Iterable[Axis]) -> list[Choices]:
    """Return each other value of each axis alone. The axes take turns."""
    return _in_turns([{axis.name: label} for label in axis.others] for axis in axes)


def combine_options(
    try_case: TryCase, options: Sequence[Axis], beside: Sequence[Choices], most: int
) -> int:
    """Try each value alone, then every pair, and every triple if they are few.

    Each also runs at the example's size, and each single value `beside` those other choices.
    Return how many cases were left out, for being more than `most`.
    """

    def is_refused(choices: Choices) -> bool:
        evaluation = try_case(choices)
        return evaluation is not None and evaluation.refusal is not None

    singles = [(axis.name, label) for axis in options for label in axis.others]
    # An option with many values must not crowd out the others.
    first = each_value(options)[:most]
    accepted = [pair for pair in singles if dict([pair]) in first and not is_refused(dict([pair]))]
    pairs, triples = _tuples(accepted, 2), _tuples(accepted, 3)
    wanted = pairs + (triples if len(triples) <= _MOST_TRIPLES else [])
    pending = wanted if len(wanted) <= _FEW_COMBINATIONS else list(_packed(wanted))
    judged, room = _tuples(accepted, 1), most - len(singles)
    while pending and room > 0:
        row, room = pending.pop(0), room - 1
        if not is_refused(row):
            judged.append(row)
        elif len(row) > 3:  # two of its values may not go together, so the others get their turn
            thirds = [list(row.items())[start::3] for start in range(3)]
            pending += [dict(first + second) for first, second in combinations(thirds, 2)]
    for row in judged:
        try_case(row, has_example_size=True)
    for other, (name, label) in islice(product(beside, accepted), most):
        try_case({**other, name: label})
    return len(pending) + len(singles[most:])


def _tuples(values: list[tuple[str, Label]], size: int) -> list[dict[str, Label]]:
    """Return every combination of so many values that belong to different options."""
    rows = map(dict, combinations(values, size))
    return [row for row in rows if len(row) == size]


def _packed(wanted: list[dict[str, Label]]) -> Iterator[dict[str, Label]]:
    """Yield a few rows that hold all the wanted combinations between them."""
    while wanted:
        row: dict[str, Label] = {}
        for combination in wanted:
            if all(row.get(name, label) == label for name, label in combination.items()):
                row |= combination
        wanted = [combination for combination in wanted if not combination.items() <= row.items()]
        yield row
