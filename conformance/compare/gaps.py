"""How far a candidate is from its baseline, beside how far rounding has moved that baseline."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple, get_args

import numpy as np
from numpy.linalg import norm

from conformance.audit.sketch_arrays import Sketch, is_finite, slope
from conformance.compare.traces import EventKey, ModuleEvent, ParameterStep, Role, Trace

# Two right sums in float32 may be many roundoffs apart, and nothing is lost by allowing for that.
LEAST_ROUNDOFF = 2.0**-19
MARGIN = 4  # times the distance that one perturbed run shows
_FEW = 32  # entries; one run says little of so few, so they get a neighbour's allowance and more
_USUAL_NOISE = 0.1  # a tensor that rounding moves further is no guide to its neighbours
_QUANTILE = 0.75
_PARALLEL = 0.6  # a cosine
_AGREEING = 0.05  # the relative error of one entry of a gradient
_UNSCALED = 0.05  # a factor on the loss's cotangent that is this near to 1 is taken for an error

GradientStage = Literal["produced", "unclipped", "received"]  # fields of a `ParameterStep`


class Gap(NamedTuple):
    """An error and its allowance, relative to the baseline's size."""

    error: float
    allowed: float

    @property
    def share(self) -> float:
        return self.error / self.allowed


_UNJUDGED = Gap(0, math.inf)


@dataclass
class EventGap:
    """The gap in one tensor that enters or leaves a module."""

    position: int  # among the baseline's events
    baseline: ModuleEvent
    candidate: ModuleEvent
    gap: Gap
    scale: float = 1.0  # of the candidate's latest cotangents, which a loss scaler may multiply

    @property
    def key(self) -> EventKey:
        return self.baseline.key


class StepInRuns(NamedTuple):
    """One step of one parameter, in each of the three runs."""

    name: str
    number: int
    baseline: ParameterStep
    candidate: ParameterStep
    perturbed: ParameterStep

    @property
    def time(self) -> tuple[int, int]:
        """Return what orders the steps, and is equal for the parameters that step together."""
        return self.baseline.after, self.number

    def gradients(self, stage: GradientStage) -> list[Sketch]:
        return [getattr(run, stage) for run in (self.baseline, self.candidate, self.perturbed)]


class ParameterGaps(NamedTuple):
    """The gaps in a parameter's gradient, before and after clipping, and in its update."""

    step: StepInRuns
    unclipped: Gap
    received: Gap
    update: Gap


@dataclass
class Runs:
    """The same rank of the baseline, of the candidate, and of the perturbed baseline."""

    baseline: Trace
    candidate: Trace
    perturbed: Trace
    roundoff: float
    can_be_rerouted: bool = False  # larger errors have changed the size of some input
    _latest_noise: float = 0.0  # of the tensors that were compared before

    def gap(self, wanted: Sketch, got: Sketch, moved: Sketch) -> Gap:
        """Return the gap between two sketches, with an allowance from the perturbed run's.

        A sketch that is missing stands for zeros.
        """
        like = next((each for each in (wanted, got) if each is not None), np.zeros(1))
        wanted, got, moved = (0 * like if each is None else each for each in (wanted, got, moved))
        if not (is_finite(wanted) and is_finite(moved)):
            return _UNJUDGED
        size = float(norm(wanted) or norm(moved) or norm(np.nan_to_num(got)) or 1)
        noise = max(float(norm(moved - wanted)) / size, self.roundoff)
        if len(like) < _FEW:
            noise = max(noise, self._latest_noise) * (1 + 2 / len(like))
        elif noise < _USUAL_NOISE:
            self._latest_noise = noise
        error = float(norm(got - wanted)) / size
        return Gap(error if math.isfinite(error) else math.inf, MARGIN * noise)

    def widened(self, further: Trace) -> "Runs":
        """Return these runs, allowing for the jumps of a run with a multiple of the same errors.

        A tensor moves the same way in both, unless a discrete choice flips, as in a router.
        """
        own, others, events = _by_key(self.baseline), _by_key(further), []
        for key, event in _by_key(self.perturbed).items():
            if key in own and key in others:
                sketch = _farther(own[key].sketch, event.sketch, others[key].sketch)
                event = replace(event, sketch=sketch)
            events.append(event)
        parameters = dict(self.perturbed.parameters)
        for name, number, baseline, _, moved in self.steps:
            runs = baseline, moved, further.parameters.get((name, number), moved)
            sketches = {
                stage: _farther(*(getattr(run, stage) for run in runs))
                for stage in get_args(GradientStage)
            }
            parameters[name, number] = replace(moved, **sketches)
        perturbed = replace(self.perturbed, events=events, parameters=parameters)
        is_rerouted = self.can_be_rerouted or first_other_size(self.baseline, further) < math.inf
        return replace(self, perturbed=perturbed, can_be_rerouted=is_rerouted)

    def gradient_gap(self, wanted: Sketch, got: Sketch, moved: Sketch) -> Gap:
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
        sketches = (step.gradients("unclipped") for step in self.steps)
        distances = [norm(a - b) for a, _, b in sketches if a is not None and b is not None]
        return float(np.nanmedian(distances)) if distances else 0.0

    def event_gaps(self) -> list[EventGap]:
        """Return a gap for each event that all three runs have, in the baseline's order."""
        others, moved = _by_key(self.candidate), _by_key(self.perturbed)
        gaps: list[EventGap] = []
        scale = 1.0
        for position, (key, event) in enumerate(_by_key(self.baseline).items()):
            if key not in others or key not in moved:
                continue
            got = others[key].sketch
            if event.key.role.is_backward:
                if not (gaps and gaps[-1].key.role.is_backward):  # a backward begins
                    factor = slope(got, event.sketch)
                    scale = factor if factor > 0 and abs(factor - 1) > _UNSCALED else 1
                got = got / scale
            gap = self.gap(event.sketch, got, moved[key].sketch)
            gaps.append(EventGap(position, event, others[key], gap, scale))
        return gaps

    def parameter_gaps(self) -> list[ParameterGaps]:
        return [
            ParameterGaps(
                step,
                self.gradient_gap(*step.gradients("unclipped")),
                self.gradient_gap(*step.gradients("received")),
                _update_gap(step.baseline, step.candidate, step.perturbed),
            )
            for step in self.steps
        ]

    @cached_property
    def steps(self) -> list[StepInRuns]:
        """Return each step of each shared parameter, in the order of the baseline's backward."""
        others, moved = self.candidate.parameters, self.perturbed.parameters
        steps = [
            StepInRuns(*key, own, others[key], moved[key])
            for key, own in self.baseline.parameters.items()
            if key in others and key in moved and self.has_one_shape(key[0])
        ]
        return sorted(steps, key=lambda step: (step.time, step.baseline.order))

    def gap_after(self, step: StepInRuns) -> Gap:
        """Return the gap in what is done to a parameter between its update and its next step."""
        changes, roundoff = [], LEAST_ROUNDOFF
        for trace in (self.baseline, self.candidate, self.perturbed):
            this = trace.parameters[step.name, step.number]
            following = trace.parameters.get((step.name, step.number + 1))
            if following is None or this.update is None:
                return _UNJUDGED
            changes.append(following.weights - this.weights - this.update)
            roundoff, size = max(roundoff, this.roundoff), float(norm(following.weights)) or 1.0
        error, noise = (float(norm(other - changes[0])) / size for other in changes[1:])
        return Gap(error, MARGIN * max(noise, roundoff))

    def has_one_shape(self, name: str) -> bool:
        first, second = self.baseline.initial.get(name), self.candidate.initial.get(name)
        return not (first and second) or first.shape == second.shape


def _by_key(trace: Trace) -> dict[tuple[EventKey, int], ModuleEvent]:
    """Return the events in their order. A second backward repeats a key, so that is counted."""
    events, repeats = {}, Counter[EventKey]()
    for event in trace.events:
        events[event.key, repeats[event.key]] = event
        repeats[event.key] += 1
    return events


def _farther(wanted: Sketch, moved: Sketch, moved_more: Sketch) -> Sketch:
    """Return the perturbed sketch that is farther off, once a smooth move is scaled back."""
    if wanted is None or moved is None or moved_more is None:
        return moved
    near, far = moved - wanted, moved_more - wanted
    has_jumped = abs(near @ far) <= _PARALLEL * norm(near) * norm(far)
    far = far if has_jumped else far / MARGIN
    return wanted + far if norm(far) > norm(near) else moved


def first_other_size(baseline: Trace, other: Trace, most: float = math.inf) -> float:
    """Return the position of the first input whose size differs, by `most` times itself at most."""
    sizes = defaultdict(set)
    for key in (event.key for event in other.events if event.key.role is Role.INPUT):
        sizes[key.call].add(math.prod(key.shape))
    for position, key in enumerate(event.key for event in baseline.events):
        changes = [abs(size / math.prod(key.shape) - 1) for size in sizes[key.call]]
        if key.role is Role.INPUT and 0 < min(changes, default=0) <= most:
            return position
    return math.inf


def _update_gap(ours: ParameterStep, theirs: ParameterStep, moved: ParameterStep) -> Gap:
    """Return the gap between two updates, in most of the entries whose gradients agree.

    Adam takes a full step by the sign of a gradient that is only noise, so the rest differ freely.
    """
    where: Sketch = np.ones(len(ours.weights), bool)
    if ours.gradient is not None and theirs.gradient is not None:
        where = np.abs(theirs.gradient - ours.gradient) <= _AGREEING * np.abs(ours.gradient)
    if ours.update is None or theirs.update is None or moved.update is None or not where.any():
        return _UNJUDGED

    def typical(values: Sketch, quantile: float = _QUANTILE) -> float:
        return float(np.quantile(np.nan_to_num(np.abs(values[where]), nan=1e300), quantile))

    size = typical(ours.update) or typical(theirs.update) or 1.0
    rounding = max(ours.roundoff, theirs.roundoff) * (typical(ours.weights) + size)
    noise = typical(moved.update - ours.update, 1 if where.sum() < _FEW else _QUANTILE)
    return Gap(typical(theirs.update - ours.update) / size, MARGIN * max(noise, rounding) / size)
