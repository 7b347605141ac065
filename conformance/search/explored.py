"""The shapes and options that the kernel was seen to take, as a `Domain` to paste."""

import math
import string
from collections import defaultdict
from dataclasses import replace
from typing import Any

from conformance.declaration.domain import Domain, Extent
from conformance.declaration.draw import Kind, Label
from conformance.declaration.specs import Floats, Indices, Mask, Spec
from conformance.findings.declaration import can_write, source
from conformance.generator.call import CallSpec
from conformance.generator.recipe import Recipe
from conformance.judging.evaluation import Evaluation
from conformance.search.case_runner import CaseRunner
from conformance.search.extents import Extents

Place = tuple[str, int]  # a tensor and an axis; -1 is the bound of its indices


class Explored:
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

    def text(self, runner: CaseRunner, extents: Extents, base: Recipe) -> str:
        if (call := runner.specify(base)) is None:
            return ""
        sizes, letters = _sizes(call), iter(string.ascii_lowercase)
        terms, limits = dict[Place, str](), dict[str, Any]()
        for name in extents.free:
            extent = int(call.draw.taken.get(name, 0))
            other = runner.specify(base.choosing(extents.resized(name, 2 * extent)))
            doubled = _sizes(other) if other and extent else {}
            places = [k for k, v in sizes.items() if doubled.get(k) == 2 * v and k not in terms]
            letter = next((each for each in letters if each not in call.template), "")
            if letter and any(axis >= 0 for _, axis in places):
                unit = math.gcd(*(sizes[each] for each in places))
                terms |= {k: f"{sizes[k] // unit}*{letter}".removeprefix("1*") for k in places}
                limits[letter] = self._limits(name, extents.rules[name].step, extent // unit or 1)
        entries: dict[str, Any] = {}
        for name, slot in call.slots.items():
            if slot.role == "argument" and (spec := _plainly(slot.spec, terms.get((name, -1), ""))):
                words = [terms.get((name, axis), str(n)) for axis, n in enumerate(slot.shape)]
                entries[name] = replace(spec, shape=" ".join(words))
        entries |= {k: list(v.values()) for k, v in self._options.items() if len(v) > 1}
        used = {word.rpartition("*")[2] for word in terms.values()}
        used &= {w.rpartition("*")[2] for e in entries.values() for w in _pattern(e).split()}
        return source(Domain(**entries, **{k: v for k, v in limits.items() if k in used and v}))

    def _limits(self, name: str, step: int, factor: int) -> Extent | None:
        accepted = [int(each) for each in self._accepted[name]] or [0]
        is_capped = any(int(each) > max(accepted) for each in self._refused[name])
        high = max(accepted) // factor if is_capped else None
        limits = Extent(low=min(accepted) // factor, high=high, multiple_of=max(step // factor, 1))
        return None if limits == Extent() else limits


def _pattern(entry: Any) -> str:
    return str(entry.shape) if isinstance(entry, Spec) else ""


def _sizes(call: CallSpec) -> dict[Place, int]:
    sizes: dict[Place, int] = {}
    for name, slot in call.slots.items():
        sizes |= {(name, axis): extent for axis, extent in enumerate(slot.shape)}
        if isinstance(slot.spec, Indices):
            sizes[name, -1] = int(slot.spec.high)
    return sizes


def _plainly(spec: Spec, bound: str) -> Spec | None:
    """What text can say of it. The rest is inferred again from the example."""
    if isinstance(spec, Floats):
        bounds = {} if spec.transform or spec.pinned else {"low": spec.low, "high": spec.high}
        return Floats(constant=spec.constant, **bounds)  # type: ignore[arg-type]
    if isinstance(spec, Indices) and not spec.transform:
        high = bound if bound.isidentifier() else spec.high
        return Indices(low=spec.low, high=high, unique=spec.unique, ignore=spec.ignore)
    return Mask() if isinstance(spec, Mask) and not spec.transform else None
