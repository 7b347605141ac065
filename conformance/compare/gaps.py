"""How far a candidate is from its baseline, beside how far rounding has moved that baseline."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.linalg import norm

from conformance.compare.traces import EventKey, ModuleEvent, ParameterStep, Trace, Values

# Two right sums in float32 may be many roundoffs apart, and nothing is lost by allowing for that.
LEAST_ROUNDOFF = 2.0**-19
_MARGIN = 4  # times the distance that one perturbed run shows
_FEW = 32  # entries; one run says little of so few, so they get a neighbour's allowance and more
_QUANTILE = 0.75


class Gap(NamedTuple):
    """An error and its allowance, relative to the baseline's size."""

    error: float
    allowed: float

    @property
    def share(self) -> float:
        return self.error / self.allowed


@dataclass
class EventGap:
    position: int  # among the baseline's events
    baseline: ModuleEvent
    candidate: ModuleEvent
    gap: Gap


@dataclass
class Runs:
    """The same rank of the baseline, of the candidate, and of the perturbed baseline."""

    baseline: Trace
    candidate: Trace
    perturbed: Trace
    roundoff: float
    scale: float = 1.0  # of the candidate's cotangents, which a loss scaler may multiply
    _latest_noise: float = 0.0

    def gap(self, wanted: Values, got: Values, moved: Values) -> Gap:
        """Return the gap between two sketches. One that is missing stands for zeros."""
        like = next((each for each in (wanted, got) if each is not None), np.zeros(1))
        wanted, got, moved = (0 * like if each is None else each for each in (wanted, got, moved))
        if not (np.isfinite(wanted).all() and np.isfinite(moved).all()):
            return Gap(0, math.inf)
        size = float(norm(wanted) or norm(moved) or norm(np.nan_to_num(got)) or 1)
        noise = max(float(norm(moved - wanted)) / size, self.roundoff)
        if len(like) < _FEW:
            noise = max(noise, self._latest_noise) * (1 + 2 / len(like))
        elif noise < 0.1:
            self._latest_noise = noise
        error = float(norm(got - wanted)) / size
        return Gap(error if math.isfinite(error) else math.inf, _MARGIN * noise)

    def event_gaps(self) -> list[EventGap]:
        """Return a gap for each event that all three runs have, in the baseline's order."""
        theirs, moved = (_by_key(trace) for trace in (self.candidate, self.perturbed))
        gaps, has_scale = [], False
        for key, (position, event) in _by_key(self.baseline).items():
            if key not in theirs or key not in moved:
                continue
            other = theirs[key][1]
            if event.key.passage.is_backward and not has_scale:
                slope = slope_of(other.sketch, event.sketch)
                self.scale = slope if slope > 0 and abs(slope - 1) > 0.05 else 1
                has_scale = True
            has_scale &= event.key.passage.is_backward
            got = other.sketch / self.scale if event.key.passage.is_backward else other.sketch
            gap = self.gap(event.sketch, got, moved[key][1].sketch)
            gaps.append(EventGap(position, event, other, gap))
        return gaps

    def steps(
        self,
    ) -> Iterator[tuple[tuple[str, int], ParameterStep, ParameterStep, ParameterStep]]:
        """Yield each step of each shared parameter, in the order of the baseline's backward."""
        ours = self.baseline.parameters
        for key in sorted(ours, key=lambda key: (ours[key].after, key[1], ours[key].order)):
            theirs, moved = self.candidate.parameters.get(key), self.perturbed.parameters.get(key)
            if theirs and moved and self.has_one_shape(key[0]):
                yield key, ours[key], theirs, moved

    def has_one_shape(self, name: str) -> bool:
        first, second = self.baseline.initial.get(name), self.candidate.initial.get(name)
        return not (first and second) or first.shape == second.shape


def _by_key(trace: Trace) -> dict[tuple[EventKey, int], tuple[int, ModuleEvent]]:
    """Return the events with their positions. A second backward repeats a key, so it is counted."""
    events: dict[tuple[EventKey, int], tuple[int, ModuleEvent]] = {}
    for position, event in enumerate(trace.events):
        repeat = 0
        while (event.key, repeat) in events:
            repeat += 1
        events[event.key, repeat] = position, event
    return events


def slope_of(got: Values, wanted: Values) -> float:
    """Return the factor that brings one array nearest to another, or 0 if there is none."""
    if got is None or wanted is None or not np.any(wanted):
        return 0.0
    return float(np.nan_to_num(got @ wanted / (wanted @ wanted), posinf=0, neginf=0))


def update_gap(ours: ParameterStep, theirs: ParameterStep, moved: ParameterStep) -> Gap:
    """Return the gap between two updates, in most of their entries.

    Adam takes a full step by the sign of a gradient that is only noise, so a few may differ freely.
    """
    if ours.update is None or theirs.update is None or moved.update is None:
        return Gap(0, math.inf)

    def typical(values: Values) -> float:
        return float(np.quantile(np.nan_to_num(np.abs(values), nan=1e300), _QUANTILE))

    size = typical(ours.update) or typical(theirs.update) or 1.0
    rounding = max(ours.roundoff, theirs.roundoff) * (typical(ours.weights) + size)
    noise = float(np.abs(moved.update - ours.update).max()) if len(ours.update) < _FEW else 0
    noise = max(noise, typical(moved.update - ours.update), rounding)
    return Gap(typical(theirs.update - ours.update) / size, _MARGIN * noise / size)
