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
from conformance.findings.declarations import can_write, source
from conformance.generator.call import CallSpec
from conformance.generator.recipe import Recipe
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
        sizes, letters = _sizes(call), (e for e in string.ascii_lowercase if e not in call.template)
        terms, limits = dict[Place, str](), dict[str, Any]()
        for name in sorted(extents.free, key=lambda each: int(call.draw.taken.get(each, 0))):
            extent = int(call.draw.taken.get(name, 0))
            longer, shorter = (
                _sizes(runner.specify(base.choosing(extents.resized(name, each))))
                for each in (2 * extent, 1)
            )
            places = [k for k, v in sizes.items() if longer.get(k) == 2 * v > 0 and k not in terms]
            axes = [each for each in places if each[1] >= 0]
            if axes and (letter := next((e for e in letters if e not in call.draw.axes), "")):
                unit = math.gcd(*(sizes[each] for each in axes))
                terms |= {k: f"{sizes[k] // unit}*{letter}".removeprefix("1*") for k in axes}
                bounds = [k for k, v in shorter.items() if k[1] < 0 and v < sizes[k]]
                terms = dict.fromkeys(bounds, letter) | terms
                limits[letter] = self._limits(name, extents.rules[name].step, extent // unit or 1)
        entries: dict[str, Any] = {}
        for name, slot in call.slots.items():
            if slot.role == "argument" and (spec := _plainly(slot.spec, terms.get((name, -1), ""))):
                words = [terms.get((name, axis), str(n)) for axis, n in enumerate(slot.shape)]
                entries[name] = replace(spec, shape=" ".join(words))
        entries |= {k: list(v.values()) for k, v in self._options.items() if len(v) > 1}
        used = {w.rpartition("*")[2] for e in entries.values() for w in _pattern(e).split()}
        for name, spec in entries.items():
            if isinstance(spec, Indices) and spec.high not in used:
                entries[name] = replace(spec, high=sizes[name, -1])
        return source(Domain(**entries, **{k: v for k, v in limits.items() if k in used and v}))

    def _limits(self, name: str, step: int, factor: int) -> Extent | None:
        accepted = [int(each) for each in self._accepted[name]] or [0]
        is_capped = any(int(each) > max(accepted) for each in self._refused[name])
        high = max(accepted) // factor if is_capped else None
        step = math.gcd(step, *accepted)  # the example's own extent need not be one of the steps
        limits = Extent(low=min(accepted) // factor, high=high, multiple_of=max(step // factor, 1))
        return None if limits == Extent() else limits


def _pattern(entry: Any) -> str:
    return str(entry.shape) if isinstance(entry, Spec) else ""


def _sizes(call: CallSpec | None) -> dict[Place, int]:
    sizes: dict[Place, int] = {}
    for name, slot in call.slots.items() if call else ():
        sizes |= {(name, axis): extent for axis, extent in enumerate(slot.shape)}
        if isinstance(slot.spec, Indices):
            sizes[name, -1] = int(slot.spec.high)
    return sizes


def _plainly(spec: Spec, bound: str) -> Spec | None:
    """What text can say of it. The rest is inferred again from the example."""
    if isinstance(spec, Floats):
        is_inferred = spec.transform or spec.pinned or isinstance(spec, Positive)
        bounds = {} if is_inferred else {"low": spec.low, "high": spec.high}
        return Floats(constant=spec.constant, **bounds)  # type: ignore[arg-type]
    if isinstance(spec, Indices) and not spec.transform:
        high = bound or spec.high
        return Indices(low=spec.low, high=high, unique=spec.unique, ignore=spec.ignore)
    return Mask() if isinstance(spec, Mask) and not spec.transform else None
