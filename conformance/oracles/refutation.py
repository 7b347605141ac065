"""Proving a gradient wrong along one direction, or in one entry, by steps of many lengths.

One finite difference can mislead: its step may cross a kink, or be lost in rounding. So a gradient
is refuted only if the most accurate step of a ladder disagrees with it, the next step confirms
that, and no step agrees with it.
"""

import math
import random
from dataclasses import replace
from functools import cache
from typing import Protocol

import torch

from conformance.facts import Fact
from conformance.oracles import allowance_terms
from conformance.oracles.differences import (
    UNKNOWN,
    Differences,
    Estimate,
    as_vector,
    is_double,
    push,
)
from conformance.oracles.mismatch import Slope
from conformance.trees import Tensors

LONGEST_STEP = 0.25  # of an entry's own size
LEAST_SCALE = 1 / 8  # tiny entries move as if they had this size: in float64, by torch's 1e-6
NEGLIGIBLE_SLOPE = 1e-5  # torch's default `atol`
VERIFIED_SHARE = 1 / 4  # a slope that differences match this closely counts as verified
GRADIENT_ROUNDINGS = 8  # roundoffs by which a right gradient's slope may be off

_RUNGS = range(3, -5, -1)  # of the ladder: the powers of its ratio that multiply the usual step
_FEW_RUNGS = (0, -1, -4)
_DOUBLE_RATIO, _NARROW_RATIO = 8, 2  # float64 has room for a wider range of steps
_FAR_CLAIM = 16  # times the disagreement of the few rungs: the others could not clear the claim
_CLEAR_SLOPE = 1 / 64  # of a typical slope: an error up to this leaves no excuse for a NaN
_CLEAR_ZERO = 1e-6  # the same where all slopes are about zero

_ENTRY_STEPS = (1, 1 / 16, 1 / 256)  # of the usual step; the shorter ones stay clear of a kink
_SHARP_ENTRY = 16  # roots of the roundoff: a relative error that no shorter step need improve
_SUSPECT_ERRORS = 4  # an entry that is off by this many errors is put to the ladder
_FEWEST_SPOT_CHECKS, _MOST_SPOT_CHECKS = 4, 64
_SPOT_CHECK_ELEMENTS = 2**18  # between those bounds, the checks times the size of the input


class Noise(Protocol):
    """A model of how much a function rounds. `Allowance` is one."""

    def scatter(self, name: str) -> torch.Tensor:
        """Return how far rounding moves each entry of a gradient, as a flat real vector."""

    def along(self, name: str, gradient: torch.Tensor, direction: torch.Tensor) -> float:
        """Return how far rounding moves the slope that a gradient gives along a direction."""

    def output_noise(self, unit: float) -> Tensors:
        """Return how far each output entry is rounded in a run whose roundoff is `unit`."""


class Refuter:
    """The gradients at one point, whose own roundoff is `unit`, and the means to refute them."""

    def __init__(
        self, differences: Differences, gradients: Tensors, noise: Noise, unit: float
    ) -> None:
        self._differences, self._noise, self._unit = differences, noise, unit
        self._given = {name: as_vector(tensor) for name, tensor in gradients.items()}
        self.not_finite: Tensors = {}  # a mask for each gradient that has such entries
        self.gradients: Tensors = {}  # flat, with zeros for those entries
        for name, vector in self._given.items():
            if not math.isfinite(vector.sum().item()):
                self.not_finite[name] = ~vector.isfinite()
                vector = vector.nan_to_num(0, 0, 0)
            if len(vector):
                self.gradients[name] = vector

    def claim(self, direction: Tensors) -> tuple[float, float]:
        """Return the slope that the gradients predict, and the norm of its terms."""
        terms = [self.gradients[name] * vector for name, vector in direction.items()]
        slope = sum(vector.sum().item() for vector in terms)
        return slope, math.hypot(*(torch.linalg.vector_norm(vector).item() for vector in terms))

    def refute(self, name: str, direction: torch.Tensor) -> Estimate | None:
        """Return the true slope and the allowance, if the ladder refutes the gradient."""
        gradient = self.gradients[name]
        claimed, _ = self.claim({name: direction})
        peak = gradient.abs().max().item() * direction.abs().max().item()
        rounding = GRADIENT_ROUNDINGS * self._unit * max(peak, abs(claimed))
        rounding += self._noise.along(name, gradient, direction)
        ladder = self._ladder(name, direction, claimed, rounding)
        rung = min(range(len(ladder)), key=lambda index: ladder[index].error)
        best = ladder[rung]
        gap = abs(best.value - claimed)
        allowed = allowance_terms.DIFFERENCE_ERRORS * best.error + rounding
        adjacent = [*ladder[max(rung - 1, 0) : rung], *ladder[rung + 1 : rung + 2]]
        is_confirmed = any(slope.farthest_from(best.value) < gap / 2 for slope in adjacent)
        is_disputed = any(slope.farthest_from(claimed) < gap / 2 for slope in ladder)
        if gap > allowed and is_confirmed and not is_disputed:
            return Estimate(best.value, allowed)
        return None

    def refute_not_finite(self, name: str) -> Slope | None:
        """Return the slope at a gradient's first NaN or infinity, if it is clear and finite."""
        position = int(self.not_finite[name].nonzero()[0])
        direction, length = push(self._differences.point[name], position)
        ladder = self._ladder(name, direction, math.nan, 0.0)
        best, second, *_ = sorted([*ladder, UNKNOWN], key=lambda slope: slope.error)
        typical = self.gradients[name].abs().max().item() * length
        error = second.farthest_from(best.value)
        if error <= _CLEAR_SLOPE * max(abs(best.value), typical) or error <= _CLEAR_ZERO:
            return Slope(name, position, best.value / length, error / length)
        return None

    def _ladder(
        self, name: str, direction: torch.Tensor, claimed: float, rounding: float
    ) -> list[Estimate]:
        """Return the slopes by ever shorter steps, as many as it takes to settle the claim."""
        unit, step = self._differences.unit, self._differences.step
        noise = self._noise.output_noise(unit)
        ratio = _DOUBLE_RATIO if is_double(unit) else _NARROW_RATIO

        @cache
        def slope_at(rung: int) -> Estimate:
            return self._differences.slope({name: direction}, step * ratio**rung, noise)

        usual = slope_at(0)
        if usual.farthest_from(claimed) < rounding / 2:
            return [usual]
        few = [slope_at(rung) for rung in _FEW_RUNGS]
        disagreement = max(slope.farthest_from(usual.value) for slope in few)
        if _FAR_CLAIM * disagreement < abs(usual.value - claimed):
            return few
        return [slope_at(rung) for rung in _RUNGS if step * ratio**rung <= LONGEST_STEP]

    def with_other_scale(self, slope: Slope, least: float) -> Slope:
        """Return a slope that was found with this least scale, marked if the other one clears it.

        The two are zero and `LEAST_SCALE`. Either may make the step too long or too short.
        """
        claimed = self._given[slope.name][slope.position].item()
        other = self._entry_slope(slope.name, slope.position, LEAST_SCALE - least)
        if other.farthest_from(claimed) < abs(slope.value - claimed) / 2:
            return replace(slope, singularity=Fact.OTHER_STEP)
        return slope

    def spot_check(self, name: str, seed: int) -> tuple[list[Slope], bool]:
        """Return the slopes that refute some random entries, and whether any entry was verified.

        This serves where a few bad entries blur every direction. It ends at the first slope that
        `with_other_scale` does not clear.
        """
        gradient = self._given[name]
        affordable = max(_SPOT_CHECK_ELEMENTS // len(gradient), _FEWEST_SPOT_CHECKS)
        count = min(len(gradient), _MOST_SPOT_CHECKS, affordable)
        refuting, is_verified = [], False
        for position in random.Random(seed).sample(range(len(gradient)), count):
            claimed = gradient[position].item()
            slopes = {least: self._entry_slope(name, position, least) for least in (LEAST_SCALE, 0)}
            least = min(slopes, key=lambda scale: slopes[scale].error)
            if abs(slopes[least].value - claimed) > _SUSPECT_ERRORS * slopes[least].error:
                direction, length = push(self._differences.point[name], position, least)
                if proof := self.refute(name, direction):
                    slope = Slope(name, position, proof.value / length, proof.error / length)
                    refuting.append(self.with_other_scale(slope, least))
                    if not refuting[-1].singularity:
                        break
            is_verified = is_verified or self._verifies(slopes[least], claimed)
        return refuting, is_verified

    def _verifies(self, slope: Estimate, claimed: float) -> bool:
        """Return whether a slope is near the claimed one, or both are as good as zero."""
        differences, distance = self._differences, slope.farthest_from(claimed)
        if distance <= VERIFIED_SHARE * abs(claimed):
            return True
        negligible = max(NEGLIGIBLE_SLOPE, 64 * differences.unit)
        is_noise = differences.is_only_rounding(slope, differences.step * LEAST_SCALE)
        return abs(claimed) <= negligible and (distance <= negligible or is_noise)

    def _entry_slope(self, name: str, position: int, least: float) -> Estimate:
        """Return the numerical gradient of one entry, by shorter steps where a kink lies near."""
        differences, best = self._differences, UNKNOWN
        direction, length = push(differences.point[name], position, least)
        for step in (differences.step * share for share in _ENTRY_STEPS):
            slope = differences.slope({name: direction}, step)
            if slope.error < best.error:
                best = slope
            is_sharp = slope.error <= _SHARP_ENTRY * differences.unit**0.5 * abs(slope.value)
            if is_sharp or differences.is_only_rounding(slope, step):
                break
        return Estimate(best.value / length, best.error / length)
