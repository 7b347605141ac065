"""The numerical oracle: a few directions test a whole gradient, and bisection finds the entry.

Both `check` and `gradcheck` judge a point with it. A direction only raises a suspicion, which
`refutation.py` must then prove.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache

import torch

from conformance.dtypes import SINGLE_ROUNDOFF
from conformance.facts import Fact
from conformance.oracles import allowance_terms
from conformance.oracles.allowance import Allowance
from conformance.oracles.differences import (
    Differences,
    Estimate,
    as_vector,
    bisect,
    flat,
    is_double,
    step_scales,
)
from conformance.oracles.mismatch import Slope
from conformance.oracles.refutation import GRADIENT_ROUNDINGS, Refuter
from conformance.oracles.rounding import value_noise
from conformance.policy import COARSEST_RESOLUTION
from conformance.trees import Tensors

_TIE_KEY = 0x5851F42D4C957F2D  # any multiplier that mixes bits well
_FINEST_ALLOWANCE = 2**-34  # of the slope's terms: no direction is held to less
_SHARP_ROOTS, _SHARP_AT_MOST = 256, 0.25  # a sharp relative allowance, in roots of the roundoff
_COARSE, _FAINT = 1e-3, 16  # a faint input's resolution is above this, and this times the finest
_ZERO_PART = 256  # roundoffs of a slope: an input's part of it that is smaller counts as zero
_SOLVER_SHARE = 1 / 4  # of a solver's claimed accuracy: a smaller gap is not looked into


@dataclass
class VjpReport:
    """What finite differences say about the gradients at one point."""

    slopes: list[Slope] = field(default_factory=list)  # those that refute a gradient
    at_ties: list[Slope] = field(default_factory=list)  # those that would, but for a tie
    # By input, the smallest relative error that would have shown, if any would.
    resolutions: dict[str, float] = field(default_factory=dict)
    blunt: list[str] = field(default_factory=list)  # inputs in which one wrong entry could hide
    rough: list[str] = field(default_factory=list)  # inputs in which a kink or a jump may lie
    unresolved: list[str] = field(default_factory=list)  # inputs whose gradient might be zero
    doubted: set[str] = field(default_factory=set)  # inputs that seem far off, without proof

    @property
    def is_clear(self) -> bool:
        """Whether every gradient was sharply seen to be right."""
        return not (self.slopes or self.blunt or self.rough or self.unresolved or self.doubted)


@dataclass
class _DirectionResult:
    slopes: list[Slope]  # those that refute a gradient
    is_sharp: bool  # the allowance is small beside the slope
    is_smooth: bool  # no step crossed a kink or a jump
    sees_factor: bool = False  # even one that is as close to 1 as float32 gets


def signed_noise(like: torch.Tensor, seed: int) -> torch.Tensor:
    """Return random numbers of either sign and between 1/2 and 1 in size, so that each counts.

    The vector is as long as `like`. It may be shared, so it must not be written to.
    """
    is_cached = like.is_cpu and len(like) <= 2**12  # up to here, drawing costs more than keeping
    return (_cached_noise if is_cached else _draw_noise)(len(like), like.device, seed)


def _draw_noise(length: int, device: torch.device, seed: int) -> torch.Tensor:
    generator = torch.Generator(device).manual_seed(seed)
    noise = torch.rand(length, dtype=torch.float32, device=device, generator=generator)
    return noise.sub_(0.5).add_(noise.sign(), alpha=0.5)


_cached_noise = lru_cache(maxsize=512)(_draw_noise)


def signed_direction(point: Tensors, names: list[str], seed: int, least: float = 0.0) -> Tensors:
    """Return a random direction in which each entry of these inputs moves by about its scale.

    It has both signs, since a positive direction is nearly blind to gradients that sum to zero.
    """
    direction: Tensors = {}
    for name in names:
        scales = step_scales(point[name], least)
        direction[name] = scales.mul_(signed_noise(scales, seed + len(direction)))
    return direction


def tie_keeping_direction(tensor: torch.Tensor, seed: int) -> torch.Tensor:
    """Return a direction that moves equal magnitudes alike, and zeros not at all.

    Most kinks are at a zero or a tie, so it runs along them and does not cross them.
    """
    values = as_vector(tensor).nan_to_num(0, 0, 0)
    noise = value_noise(values.abs(), _TIE_KEY + 2 * seed)
    return values * (noise / 2 + noise.sign() / 2)


class VjpCheck:
    """A comparison of gradients with finite differences."""

    def __init__(self, differences: Differences, gradients: Tensors, allowance: Allowance) -> None:
        self.refuter = Refuter(differences, gradients, allowance)
        self._differences, self._gradients = differences, self.refuter.gradients
        # These are the gradients' own. The differences may be more precise.
        self._unit, self._accuracy = allowance.arithmetic.roundoff, allowance.arithmetic.accuracy
        self._resolutions: dict[str, float] = {}
        self._at_ties: list[Slope] = []
        self._doubted: set[str] = set()

    def run(self, seed: int, least: float = 0.0) -> VjpReport:
        """Return what a few directions show. Entries move by their own size, or by `least`."""
        names, result = list(self._gradients), VjpReport()
        self._doubted = result.doubted
        slopes = list(filter(None, map(self.refuter.refute_not_finite, self.refuter.not_finite)))
        for group in self._groups():
            outcome = self._check_inputs(group, seed, least)
            slopes += outcome.slopes
            if not outcome.is_sharp:
                result.blunt += group
            if not outcome.is_smooth:
                result.rough += group
        first_of_each_input = {slope.name: slope for slope in reversed(slopes)}
        result.slopes = list(first_of_each_input.values())
        result.resolutions, result.at_ties = dict(self._resolutions), list(self._at_ties)
        result.unresolved = [name for name in names if name not in self._resolutions]
        return result

    def _groups(self) -> Iterator[list[str]]:
        """Yield the inputs that move together, each group after the last has been checked.

        In float64 one direction through all inputs resolves them, except those whose part of the
        slope is faint beside the others'.
        """
        alone = list(self._gradients)
        if len(alone) > 1 and is_double(self._differences.unit):
            yield alone
            coarse = max(_COARSE, _FAINT * min(self._resolutions.values(), default=1))
            alone = [name for name in alone if self._resolutions.get(name, 1) > coarse]
        yield from ([name] for name in alone)

    def _check_inputs(self, names: list[str], seed: int, least: float) -> _DirectionResult:
        """Return what a random direction shows, followed by other ones if that is not enough."""
        point, step = self._differences.point, self._differences.step
        direction = self._without_not_finite(signed_direction(point, names, seed, least))
        outcome = self._check_direction(direction, step, keeps_ties=False)
        needs_finer = not least and self._unit < SINGLE_ROUNDOFF
        if outcome.slopes or (outcome.sees_factor and not needs_finer):
            return outcome
        if outcome.is_smooth:
            # A random direction can be all but orthogonal to the gradient, and miss a factor.
            aligned = {name: direction[name].copysign_(self._gradients[name]) for name in names}
            outcome.slopes = self._check_direction(aligned, step, keeps_ties=False).slopes
            return outcome
        if least:
            return outcome
        along_ties = {name: tie_keeping_direction(point[name], seed) for name in names}
        direction = self._without_not_finite(along_ties)
        for length in (step, step * math.sqrt(step)):
            outcome = self._check_direction(direction, length, keeps_ties=True)
            if outcome.slopes or outcome.is_sharp:
                break
        return _DirectionResult(outcome.slopes, outcome.is_sharp, is_smooth=False)

    def _without_not_finite(self, direction: Tensors) -> Tensors:
        """Return the direction, changed so that no entry moves whose gradient is not finite."""
        for name in direction.keys() & self.refuter.not_finite.keys():
            direction[name].masked_fill_(self.refuter.not_finite[name], 0)
        return direction

    def _check_direction(
        self, direction: Tensors, step: float, keeps_ties: bool
    ) -> _DirectionResult:
        """Return what one direction shows, and record how finely it resolves the gradients."""
        differences, unit = self._differences, self._differences.unit
        estimate = differences.slope(direction, step)
        claimed, size = self.refuter.claim(direction)
        signal = max(size, abs(claimed), abs(estimate.value))
        allowed = allowance_terms.DIFFERENCE_ERRORS * estimate.error
        allowed += size * max(GRADIENT_ROUNDINGS * unit, _FINEST_ALLOWANCE)
        is_sharp = allowed <= signal * min(_SHARP_ROOTS * unit**0.5, _SHARP_AT_MOST)
        is_smooth = is_sharp or differences.is_only_rounding(estimate, step)
        sees_factor = is_sharp and allowed < SINGLE_ROUNDOFF / 2 * abs(claimed)
        gap = abs(estimate.value - claimed)
        slopes: list[Slope] = []
        if gap > allowed and gap > self._least_provable_gap(direction):
            for name, vector in direction.items():
                own = estimate if len(direction) == 1 else differences.slope({name: vector}, step)
                slope = self._find_wrong_entry(name, vector, own, step, keeps_ties)
                if slope:
                    (self._at_ties if slope.singularity else slopes).append(slope)
        uncertainty = max(allowed, gap)  # a gap that proves nothing still limits the resolution
        if not slopes:
            if gap > max(allowed, signal * COARSEST_RESOLUTION):
                self._doubted.update(direction)
            self._record_resolutions(direction, uncertainty, signal)
        return _DirectionResult(slopes, is_sharp, is_smooth, sees_factor)

    def _record_resolutions(self, direction: Tensors, uncertainty: float, signal: float) -> None:
        """Record how finely a slope of size `signal` has resolved each input's part of it."""
        for name, vector in direction.items():
            part = signal
            if len(direction) > 1:
                claimed, size = self.refuter.claim({name: vector})
                # A gradient that is zero but for rounding has no size of its own.
                if size > _ZERO_PART * self._differences.unit * signal:
                    part = max(size, abs(claimed))
            if uncertainty < part / 2:
                self._resolutions[name] = min(self._resolutions.get(name, 1), uncertainty / part)

    def _least_provable_gap(self, direction: Tensors) -> float:
        """Return the gap below which no input could be refuted, as a cut constant leaves."""
        sizes = [self.refuter.claim({name: vector})[1] for name, vector in direction.items()]
        return min(sizes) * min(self._unit, SINGLE_ROUNDOFF)

    def _find_wrong_entry(
        self, name: str, direction: torch.Tensor, estimate: Estimate, step: float, keeps_ties: bool
    ) -> Slope | None:
        """Return a slope that refutes one entry of a gradient, or else all entries together."""
        gradient = self._gradients[name]
        claimed, size = self.refuter.claim({name: direction})
        gap = estimate.value - claimed
        allowed = allowance_terms.DIFFERENCE_ERRORS * estimate.error
        allowed += size * min(self._unit, SINGLE_ROUNDOFF)
        if self._accuracy:
            all_wrong = (gradient.abs().max() * torch.linalg.vector_norm(direction)).item()
            allowed += self._accuracy * all_wrong * _SOLVER_SHARE
        if not abs(gap) > allowed:
            return None
        part = self._narrowed(name, direction, gap, step, keeps_ties)
        position = int(part.abs().argmax())
        length = part[position].item()
        if length and (proof := self.refuter.refute(name, part)):
            # If tied entries moved together, only the neighbours can say whose share is wrong.
            tie = Fact.of(KINK=part.count_nonzero() > 1)
            value, allowed = proof.value / length, abs(proof.error / length)
            return Slope(name, position, value, allowed, singularity=tie)
        if proof := self.refuter.refute(name, direction):
            factor = claimed / proof.value if proof.value else math.inf
            value = gradient[position].item() / factor if factor else math.nan
            allowed = abs(value * proof.error / proof.value) if proof.value else proof.error
            return Slope(name, position, value, allowed, factor)
        return None

    def _narrowed(
        self, name: str, direction: torch.Tensor, gap: float, step: float, keeps_ties: bool
    ) -> torch.Tensor:
        """Return the direction, cut down to the entry (or the tied ones) with most of the gap."""
        if keeps_ties:
            groups = flat(self._differences.point[name]).abs().unique(return_inverse=True)[1]
        else:
            groups = torch.arange(len(direction), device=direction.device)

        def is_in_lower(lower: slice, upper: slice) -> bool:
            nonlocal gap
            half = {name: direction * ((groups >= lower.start) & (groups < lower.stop))}
            lower_gap = self._rough_slope(half, step) - self.refuter.claim(half)[0]
            is_larger = abs(lower_gap) >= abs(gap - lower_gap)
            gap = lower_gap if is_larger else gap - lower_gap
            return is_larger

        return direction * (groups == bisect(int(groups.max()) + 1, is_in_lower))

    def _rough_slope(self, direction: Tensors, step: float) -> float:
        # In float64, extrapolation adds nothing that a float32 gradient could be wrong by.
        if is_double(self._differences.unit) and not is_double(self._unit):
            return self._differences.quotient(direction, step)
        return self._differences.slope(direction, step).value
