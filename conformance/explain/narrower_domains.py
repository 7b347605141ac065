"""The narrower domains that may be offered: limits on extents, on signs and on ranges."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from conformance.declaration.domain import Extent
from conformance.declaration.draw import Kind
from conformance.declaration.specs import Floats
from conformance.explain.counterexample import Counterexample
from conformance.explain.declarations import Declaration, stated_entries
from conformance.explain.experiments import Experiments
from conformance.facts import Fact
from conformance.generator import axes
from conformance.generator.call import CallSpec
from conformance.generator.case import Case
from conformance.generator.floats import EITHER_SIGN, ZERO_PATTERNS
from conformance.trees import Tensors

_PROBED_EXTENTS = (*range(13), 16, 17, 24, 32, 33, 48, 64, 65)
_MULTIPLES = (1, 2, 4, 8, 16, 32, 64)
_LEAST_SIZE = 16  # the highest lower limit that is offered


def narrower_domains(shrunk: Counterexample, experiments: Experiments) -> list[Declaration]:
    """Return the equal or divisible extents, and the signs, that the forward may rely on."""
    original = shrunk.original
    stated = stated_entries(experiments.runner.context.operator) or {}
    domains = [*_of_extents(original, experiments), *_of_signs(shrunk, original.case)]
    return [
        Declaration(domain=domain)
        for domain in domains
        if not any(_is_limited(stated.get(name)) for name in domain)
    ]


def _is_limited(stated: Any) -> bool:
    """Return whether the user has stated a limit or a range here, which no offer takes back."""
    if isinstance(stated, Floats):
        return (stated.low, stated.high) != (None, None)
    return isinstance(stated, Extent) and bool(stated.high or stated.like)


def _of_extents(original: Counterexample, experiments: Experiments) -> Iterator[dict[str, Any]]:
    """Yield the links between extents that the case has broken, and then limits on each extent."""
    case, prefix = original.case, axes.link_axis("")
    leaders = {
        name: str(case.call.draw.axes[name].plain)
        for name in case.effective
        if name.startswith(prefix)
    }
    if links := {name: leader for name, leader in leaders.items() if leader != axes.FIXED}:
        linked = experiments.further().run(original.failure, case.recipe.without(*links))
        if linked and original.failure.key not in linked.keys:
            yield {name.removeprefix(prefix): Extent(like=leader) for name, leader in links.items()}
    for name in experiments.extents.free:
        limits = name in case.effective and _extent_limits(original, experiments.further(), name)
        if limits:
            yield {name: limits}


def _extent_limits(original: Counterexample, experiments: Experiments, name: str) -> Extent | None:
    """Return the widest limits that hold the example's extent, and none at which it fails.

    A forward that goes wrong past some size, or below one, is not meant to. A backward that raises
    may need a least size, and so may a Triton kernel that reads a fixed number of entries.
    """
    case, failure, extents = original.case, original.failure, experiments.extents
    example = int(extents.axes[name].plain)

    def fails(extent: int) -> bool | None:
        return experiments.shows(failure, case.recipe.choosing(extents.resized(name, extent)))

    if fails(example):
        return None
    wrong = [int(case.effective[name])]
    wrong += [
        extent for extent in _PROBED_EXTENTS if extent % extents.step(name) == 0 and fails(extent)
    ]
    for multiple in _MULTIPLES:
        low = max((extent for extent in wrong if extent % multiple == 0), default=-1) + 1
        highest_low = 1 if multiple > 1 else 0
        if Fact.RAISES in failure.facts or original.evaluation.seen.triton.has_forward_hazard:
            highest_low = min(example, _LEAST_SIZE)
        if example % multiple == 0 and low <= highest_low:
            return Extent(low=low, multiple_of=multiple)
    return None


def _of_signs(shrunk: Counterexample, case: Case) -> Iterator[dict[str, Any]]:
    """Yield, for the inputs that have one sign in the example, no zeros and then that sign."""
    patterns = {
        name: label
        for name, label in shrunk.trigger.items()
        if axes.axis_kind(case.call.draw.axes, name) == Kind.VALUES
    }
    examples = _varied_examples(case.call)
    names = [name for name in examples if axes.values_axis(name) in patterns] or list(examples)
    signs = {name: sign for name in names if (sign := _sign_of(examples[name]))}
    if signs and any(label in ZERO_PATTERNS for label in patterns.values()):
        yield dict.fromkeys(signs, Floats(zeros=False))
    is_by_magnitude = any(str(label).endswith(f", {EITHER_SIGN}") for label in patterns.values())
    if signs and not is_by_magnitude and (patterns or not shrunk.trigger):
        yield signs


def _sign_of(example: torch.Tensor) -> Floats | None:
    """Return the bound that keeps the one sign of an example, if it has only one."""
    if example.is_complex() or not example.any():
        return None
    if example.min() >= 0:
        return Floats(low=0.0)
    return Floats(high=0.0) if example.max() <= 0 else None


def near_the_example(call: CallSpec, has_reference: bool) -> list[Declaration]:
    """Return the example's ranges, and then its very weights, which a solver may need."""
    examples, declarations = _varied_examples(call), []
    if not has_reference:
        ranges = {name: bounds for name in examples if (bounds := _range_of(examples[name]))}
        declarations.append(Declaration(domain=ranges))
    if weights := [name for name in examples if call.slots[name].role == "parameter"]:
        declarations.append(Declaration(domain=dict.fromkeys(weights, Floats(pinned=True))))
    return declarations


def _varied_examples(call: CallSpec) -> Tensors:
    """Return the example's floating tensors that are given other values."""
    return {
        name: slot.spec.example
        for name, slot in call.slots.items()
        if isinstance(slot.spec, Floats) and slot.spec.example is not None and not slot.spec.pinned
    }


def _range_of(example: torch.Tensor) -> Floats | None:
    """Return round bounds just outside the example's values."""
    if example.is_complex() or not example.numel():
        return None
    least, most = (bound.item() for bound in example.detach().aminmax())
    if not math.isfinite(most - least) or most == least:
        return None
    digits = -math.floor(math.log10(most - least))
    low, high = math.floor(least * 10**digits), math.ceil(most * 10**digits)
    return Floats(low=round(low / 10**digits, digits), high=round(high / 10**digits, digits))
