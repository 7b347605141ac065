"""The reasons for which two runs cannot be compared. Each function returns one, or nothing."""

import math
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from numpy.linalg import norm

from conformance.audit.sketch_arrays import is_finite
from conformance.compare.divergence import Divergence, named
from conformance.compare.gaps import LEAST_ROUNDOFF, Runs, first_other_size
from conformance.compare.traces import Role, Trace
from conformance.results import in_words

_ROUNDOFFS = 4  # one run may hold the same weights or data in a narrower dtype
_FEW_TOKENS = 0.15  # of an expert's, which half precision may reroute
# A sum that cancels has the rounding of its terms, and of adding them in another order.
_SPREAD = 32


def different_starts(baseline: list[Trace], candidate: list[Trace], roundoff: float) -> str:
    """Return why the runs cannot be compared at all, or nothing."""
    if errors := [error for trace in (*baseline, *candidate) for error in trace.errors]:
        return f"A run could not be recorded: {errors[0]}"
    ours, theirs = baseline[0], candidate[0]
    if ours.parameters.keys().isdisjoint(theirs.parameters):
        return "The runs train no parameter of the same name."
    differing = [
        f"`{name}`"
        for name, weights in ours.initial.items()
        if (other := theirs.initial.get(name)) and other.shape == weights.shape
        if norm(other.sample - weights.sample) > _ROUNDOFFS * roundoff * norm(weights.sample)
    ]
    if differing:
        return f"The runs have different initial weights, in {in_words(differing)}."
    return ""


def not_finite(ranks: list[Runs], divergence: Divergence | None) -> str:
    """Return that a gradient of the baseline is not finite, before the runs differ."""
    end = divergence.when[0] if divergence else math.inf
    for step in (step for runs in ranks for step in runs.steps):
        if step.baseline.after <= end and not is_finite(step.baseline.received):
            gradient = f"the baseline's gradient of `{step.name}`"
            return f"In step {step.number + 1}, {gradient} is not finite. Audit that run first."
    return ""


def too_noisy(resolution: float, roundoff: float) -> str:
    """Return that only a gross error would be seen."""
    is_half = roundoff > LEAST_ROUNDOFF
    advice = "Compare the runs in float32." if is_half else "Is something in it unseeded?"
    return (
        "Rounding alone moves the baseline's gradients so far that an error of "
        f"{resolution:.0%} would not be seen. {advice}"
    )


def other_routes(ranks: list[Runs], divergence: Divergence) -> str:
    """Return that rounding may have sent tokens to other modules before the runs differ."""
    for runs in ranks:
        by_chance = _FEW_TOKENS if runs.roundoff > LEAST_ROUNDOFF else 0
        most = math.inf if runs.can_be_rerouted else by_chance
        position = first_other_size(runs.baseline, runs.candidate, most)
        if position <= divergence.when[0]:
            module = named(runs.baseline.events[int(position)].key.module)
            return (
                f"The runs agree until {module} gets inputs of other sizes, as when a router "
                "picks other experts. Rounding alone can do that. Compare the runs in float32."
            )
    return ""


def unseen_cause(ranks: list[Runs], divergence: Divergence) -> str:
    """Return why gradients that differ prove nothing, where the modules could not be compared."""
    baseline, candidate = ranks[0].baseline, ranks[0].candidate
    if divergence.check == "optimizer":
        return ""
    ours = _data_totals(runs.baseline for runs in ranks[: baseline.ranks])
    theirs = _data_totals(runs.candidate for runs in ranks[: candidate.ranks])
    for key in ours.keys() & theirs.keys():
        total, squares = ours[key]
        sizes = np.array([abs(total) + _SPREAD * squares**0.5, squares])
        if (np.abs(theirs[key] - ours[key]) > _ROUNDOFFS * ranks[0].roundoff * sizes).any():
            return "The gradients differ, but so do the data that the runs are given."
    for event in (event for event in (*baseline.events, *candidate.events) if event.has_drawn):
        is_own = event.key.role is Role.OUTPUT or not event.callers
        module = event.key.module if is_own else event.callers[-1][0]
        return (
            f"The gradients differ, but so do the random masks that {named(module)} draws. "
            "Switch off its dropout in both runs."
        )
    return ""


def _data_totals(traces: Iterable[Trace]) -> dict[object, np.ndarray]:
    """Return the sum and the sum of squares of each input, over all micro-batches and ranks."""
    totals: dict[object, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for event in (event for trace in traces for event in trace.events):
        if event.key.role is Role.DATA:
            totals[event.key.module, event.key.shape[1:], event.key.position] += event.totals
    return totals


def unrepeatable(baseline: Trace, again: Trace) -> str:
    """Return that two runs of the baseline begin with different data."""
    for first, second in zip(baseline.events[:1], again.events, strict=False):
        are_data = first.key.role is second.key.role is Role.DATA
        if are_data and not np.allclose(first.totals, second.totals, rtol=1e-4):
            return "The baseline gets different data each time that it runs. Seed its source."
    return ""
