"""How far a candidate is from its baseline, beside how far rounding has moved that baseline."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.linalg import norm

from conformance.compare.traces import EventKey, ModuleEvent, ParameterStep, Passage, Trace, Values

# Two right sums in float32 may be many roundoffs apart, and nothing is lost by allowing for that.
LEAST_ROUNDOFF = 2.0**-19
MARGIN = 4  # times the distance that one perturbed run shows
_FEW = 32  # entries; one run says little of so few, so they get a neighbour's allowance and more
_QUANTILE = 0.75
_PARALLEL = 0.6  # a cosine
_AGREEING = 0.05  # the relative error of one entry of a gradient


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
    scale: float = 1.0  # of the candidate's latest cotangents, which a loss scaler may multiply


@dataclass
class Runs:
    """The same rank of the baseline, of the candidate, and of the perturbed baseline."""

    baseline: Trace
    candidate: Trace
    perturbed: Trace
    roundoff: float
    can_be_rerouted: bool = False  # larger errors have changed the size of some input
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
        return Gap(error if math.isfinite(error) else math.inf, MARGIN * noise)

    def widened(self, further: Trace) -> "Runs":
        """Return these runs, allowing for the jumps of a run with a multiple of the same errors.

        A tensor moves the same way in both, unless a discrete choice flips, as in a router.
        """

        def farther(wanted: Values, moved: Values, other: Values) -> Values:
            if wanted is None or moved is None or other is None:
                return moved
            near, far = moved - wanted, other - wanted
            has_jumped = abs(near @ far) <= _PARALLEL * norm(near) * norm(far)
            far = far if has_jumped else far / MARGIN
            return wanted + far if norm(far) > norm(near) else moved

        ours, others, events = _by_key(self.baseline), _by_key(further), []
        for key, (_, event) in _by_key(self.perturbed).items():
            if key in ours and key in others:
                sketch = farther(ours[key][1].sketch, event.sketch, others[key][1].sketch)
                event = replace(event, sketch=sketch)
            events.append(event)
        parameters = dict(self.perturbed.parameters)
        for name, own, _, moved in self.steps():
            steps = own, moved, further.parameters.get(name, moved)
            sketches = {
                field: farther(*(getattr(step, field) for step in steps))
                for field in ("produced", "unclipped", "received")
            }
            parameters[name] = replace(moved, **sketches)
        perturbed = replace(self.perturbed, events=events, parameters=parameters)
        is_rerouted = self.can_be_rerouted or first_other_size(self.baseline, further) < math.inf
        return replace(self, perturbed=perturbed, can_be_rerouted=is_rerouted)

    def gradient_gap(self, wanted: Values, got: Values, moved: Values) -> Gap:
        """Return the gap between two gradients.

        One that should cancel to zero is all rounding, of terms as large as other gradients have.
        """
        gap = self.gap(wanted, got, moved)
        is_noise = gap.allowed > MARGIN / 2 or not np.any(wanted)
        if is_noise and got is not None and 1 < gap.share < math.inf:
            size = norm(got if wanted is None else got - wanted) / gap.error
            return gap._replace(allowed=max(gap.allowed, float(MARGIN * self._usual_noise / size)))
        return gap

    @cached_property
    def _usual_noise(self) -> float:
        """Return how far rounding has moved the median gradient."""
        pairs = ((ours.unclipped, moved.unclipped) for _, ours, _, moved in self.steps())
        distances = [norm(a - b) for a, b in pairs if a is not None and b is not None]
        return float(np.nanmedian(distances)) if distances else 0.0

    def event_gaps(self) -> list[EventGap]:
        """Return a gap for each event that all three runs have, in the baseline's order."""
        theirs, moved = (_by_key(trace) for trace in (self.candidate, self.perturbed))
        gaps, scale, has_scale = [], 1.0, False
        for key, (position, event) in _by_key(self.baseline).items():
            if key not in theirs or key not in moved:
                continue
            other = theirs[key][1]
            if event.key.passage.is_backward and not has_scale:
                slope = slope_of(other.sketch, event.sketch)
                scale = slope if slope > 0 and abs(slope - 1) > 0.05 else 1
                has_scale = True
            has_scale &= event.key.passage.is_backward
            got = other.sketch / scale if event.key.passage.is_backward else other.sketch
            gap = self.gap(event.sketch, got, moved[key][1].sketch)
            gaps.append(EventGap(position, event, other, gap, scale))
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

    def gap_between_steps(self, name: str, step: int) -> Gap:
        """Return the gap in what is done to a parameter between its update and its next step."""
        changes, roundoff = [], LEAST_ROUNDOFF
        for trace in (self.baseline, self.candidate, self.perturbed):
            this, following = (trace.parameters.get((name, each)) for each in (step, step + 1))
            if not (this and following) or this.update is None:
                return Gap(0, math.inf)
            changes.append(following.weights - this.weights - this.update)
            roundoff, size = max(roundoff, this.roundoff), float(norm(following.weights)) or 1.0
        error, noise = (float(norm(other - changes[0])) / size for other in changes[1:])
        return Gap(error, MARGIN * max(noise, roundoff))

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


def first_other_size(baseline: Trace, other: Trace, most: float = math.inf) -> float:
    """Return the position of the first input whose size differs, by `most` times itself at most."""
    sizes = defaultdict(set)
    for key in (event.key for event in other.events if event.key.passage is Passage.INPUT):
        sizes[key[:3]].add(math.prod(key.shape))
    for position, key in enumerate(event.key for event in baseline.events):
        changes = [abs(size / math.prod(key.shape) - 1) for size in sizes.get(key[:3], ())]
        if 0 < min(changes, default=0) <= most:
            return position
    return math.inf


def slope_of(got: Values, wanted: Values) -> float:
    """Return the factor that brings one array nearest to another, or 0 if there is none."""
    if got is None or wanted is None or not np.any(wanted):
        return 0.0
    return float(np.nan_to_num(got @ wanted / (wanted @ wanted), posinf=0, neginf=0))


def update_gap(ours: ParameterStep, theirs: ParameterStep, moved: ParameterStep) -> Gap:
    """Return the gap between two updates, in most of the entries whose gradients agree.

    Adam takes a full step by the sign of a gradient that is only noise, so the rest differ freely.
    """
    where: Values = np.ones(len(ours.weights), bool)
    if ours.gradient is not None and theirs.gradient is not None:
        where = np.abs(theirs.gradient - ours.gradient) <= _AGREEING * np.abs(ours.gradient)
    if ours.update is None or theirs.update is None or moved.update is None or not where.any():
        return Gap(0, math.inf)

    def typical(values: Values, quantile: float = _QUANTILE) -> float:
        return float(np.quantile(np.nan_to_num(np.abs(values[where]), nan=1e300), quantile))

    size = typical(ours.update) or typical(theirs.update) or 1.0
    rounding = max(ours.roundoff, theirs.roundoff) * (typical(ours.weights) + size)
    noise = typical(moved.update - ours.update, 1 if where.sum() < _FEW else _QUANTILE)
    return Gap(typical(theirs.update - ours.update) / size, MARGIN * max(noise, rounding) / size)
