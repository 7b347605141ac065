"""The shapes and options that the kernel was seen to take, as a `Domain` to paste."""

import math
import string
from collections import defaultdict
from dataclasses import replace
from typing import Any

from conformance.checks.evaluation import Evaluation
from conformance.declaration.domain import Domain, Extent
from conformance.declaration.draw import Kind, Label
from conformance.declaration.specs import Floats, Indices, Mask, Positive, Spec
from conformance.explain.declarations import can_write, source
from conformance.generator.call import CallSpec
from conformance.plan.extents import SearchSpace

Place = tuple[str, int]  # a tensor and one of its axes
_BOUND = -1  # in place of an axis, the bound of a tensor's indices


class Explored:
    """Collects what the cases of a search chose, and writes it as the text of a `Domain`."""

    def __init__(self) -> None:
        self._accepted: dict[str, set[Label]] = defaultdict(set)
        self._refused: dict[str, set[Label]] = defaultdict(set)
        self._options: dict[str, dict[str, Any]] = defaultdict(dict)  # values, by their repr

    def add(self, evaluation: Evaluation) -> None:
        call = evaluation.case.call
        for name, label in call.draw.taken.items():
            (self._refused if evaluation.refusal else self._accepted)[name].add(label)
            if call.draw.axes[name].kind == Kind.OPTION and not evaluation.refusal:
                for values in (call.draw.guessed_options, call.template):
                    if name in values and can_write(values[name]):
                        self._options[name].setdefault(repr(values[name]), values[name])

    def text(self, space: SearchSpace) -> str:
        if (call := space.runner.specify(space.plain)) is None:
            return ""
        sizes, (terms, limits) = _sizes(call), self._terms_and_limits(space, call)
        specs = {
            name: spec
            for name, slot in call.slots.items()
            if slot.role == "argument" and (spec := _writable(slot.spec))
        }
        shapes = {
            name: [
                terms.get((name, axis), str(size))
                for axis, size in enumerate(call.slots[name].shape)
            ]
            for name in specs
        }
        letters = {term.rpartition("*")[2] for shape in shapes.values() for term in shape}
        entries: dict[str, Any] = {}
        for name, spec in specs.items():
            entries[name] = replace(spec, shape=" ".join(shapes[name]))
            if isinstance(spec, Indices):
                bound = terms.get((name, _BOUND))
                high = bound if bound in letters else sizes[name, _BOUND]
                entries[name] = replace(entries[name], high=high)
        entries |= {name: [*seen.values()] for name, seen in self._options.items() if len(seen) > 1}
        entries |= {
            letter: limit for letter, limit in limits.items() if letter in letters and limit
        }
        return source(Domain(**entries))

    def _terms_and_limits(
        self, space: SearchSpace, call: CallSpec
    ) -> tuple[dict[Place, str], dict[str, Extent | None]]:
        """Return a term such as `2*a` for each place that can grow, and each letter's limits."""
        sizes, extents, taken = _sizes(call), space.extents, call.draw.taken
        names = call.template.keys() | call.draw.axes.keys()
        letters = [letter for letter in string.ascii_lowercase if letter not in names]
        terms, limits = dict[Place, str](), dict[str, Extent | None]()

        def sizes_at(name: str, extent: int) -> dict[Place, int]:
            resized = space.runner.specify(space.plain.choosing(extents.resized(name, extent)))
            return _sizes(resized) if resized else {}

        for name in sorted(extents.free, key=lambda name: int(taken.get(name, 0))):
            extent = int(taken.get(name, 0))
            doubled = sizes_at(name, 2 * extent)
            places = [
                place
                for place, size in sizes.items()
                if doubled.get(place) == 2 * size > 0 and place[1] != _BOUND and place not in terms
            ]
            if not (places and letters):
                continue
            letter, unit = letters.pop(0), math.gcd(*(sizes[place] for place in places))
            terms |= {
                place: f"{sizes[place] // unit}*{letter}".removeprefix("1*") for place in places
            }
            for place, size in sizes_at(name, 1).items():
                if place[1] == _BOUND and size < sizes[place]:
                    terms.setdefault(place, letter)
            limits[letter] = self._limits(name, extents.step(name), extent // unit or 1)
        return terms, limits

    def _limits(self, name: str, step: int, factor: int) -> Extent | None:
        """Return the limits within which an extent was taken, in units of `factor`, if any."""
        accepted = [int(label) for label in self._accepted[name]] or [0]
        is_capped = any(int(label) > max(accepted) for label in self._refused[name])
        high = max(accepted) // factor if is_capped else None
        step = math.gcd(step, *accepted)  # the example's own extent need not be one of the steps
        limits = Extent(low=min(accepted) // factor, high=high, multiple_of=max(step // factor, 1))
        return None if limits == Extent() else limits


def _sizes(call: CallSpec) -> dict[Place, int]:
    sizes: dict[Place, int] = {}
    for name, slot in call.slots.items():
        sizes |= {(name, axis): extent for axis, extent in enumerate(slot.shape)}
        if isinstance(slot.spec, Indices):
            sizes[name, _BOUND] = int(slot.spec.high)
    return sizes


def _writable(spec: Spec) -> Spec | None:
    """Return as much of a spec as text can say. The rest is inferred again from the example."""
    if isinstance(spec, Floats):
        if spec.transform or spec.pinned or isinstance(spec, Positive):
            return Floats(constant=spec.constant)
        return Floats(constant=spec.constant, low=spec.low, high=spec.high)
    if isinstance(spec, Indices) and not spec.transform:
        return Indices(low=spec.low, high=spec.high, unique=spec.unique, ignore=spec.ignore)
    return Mask() if isinstance(spec, Mask) and not spec.transform else None
