"""Whether the gradients of one output, under one cotangent, are the derivative of the forward.

The tests and the allowance are those that `check` uses, in `oracles/`. But where those resolve
little, `check` has other cases to try, and `gradcheck` has only this point. So it also moves tiny
entries by longer steps, and looks at single entries, before it gives up.
"""

import math
import random

import torch

from conformance import policy
from conformance.dropin.in_place import InPlaceDifferences, InPlaceFunction
from conformance.execution.function import Answer
from conformance.facts import Fact
from conformance.oracles import allowance_terms
from conformance.oracles.consistency import (
    departures,
    is_on_kink,
    measured_roundoff,
    with_roundings_held,
)
from conformance.oracles.differences import (
    UNKNOWN,
    Differences,
    Estimate,
    as_vector,
    is_double,
    moved,
    push,
)
from conformance.oracles.mismatch import Slope
from conformance.oracles.numerical import VjpCheck, VjpReport, signed_direction
from conformance.oracles.problem import Problem
from conformance.oracles.rounding import Arithmetic
from conformance.oracles.sources import Point
from conformance.trees import Tensors

LEAST_SCALE = 1 / 8  # tiny entries move as if they had this size: in float64, by torch's 1e-6
_SAMPLE_DISTANCE = 4  # roundoffs, so that the rounding samples do move their inputs
_NEGLIGIBLE_SLOPE = 1e-5  # torch's default `atol`
_VERIFIED_SHARE = 1 / 4  # a slope that differences match this closely counts as verified
_STEPS_OFF_KINK = 64  # usual steps, so that the differences there do not reach back to the kink
_ENTRY_STEPS = (1, 1 / 16, 1 / 256)  # of the usual step; the shorter ones stay clear of a kink
_SHARP_ENTRY = 16  # roots of the roundoff: a relative error that no shorter step need improve
_FEWEST_SPOT_CHECKS, _MOST_SPOT_CHECKS = 4, 64
_SPOT_CHECK_ELEMENTS = 2**18  # between those bounds, the checks times the size of the input


class DerivativeSearch:
    """The search for an entry of an answer's gradients that finite differences refute.

    The forward and the backward are taken to round no finer than their two roundoffs say.
    """

    def __init__(
        self,
        function: InPlaceFunction,
        cotangents: Tensors,
        answer: Answer,
        forward_unit: float,
        backward_unit: float = 0.0,
    ) -> None:
        self.function, self.cotangents, self._answer = function, cotangents, answer
        self.point, (self.output,) = function.point, cotangents
        self.gradients = {name: _vector(answer, name) for name in self.point}  # flat
        self.differences = InPlaceDifferences(function, self.point, cotangents, forward_unit)
        self.unverified = ""  # an input whose gradient could be neither refuted nor verified
        self._at_kinks: dict[str, Slope] = {}  # by input, a refuted entry that lies on a kink
        arithmetic = Arithmetic(
            torch.float64,
            least_roundoff=_SAMPLE_DISTANCE * max(self.differences.unit, backward_unit),
            is_of_reference=False,
            intercepts=False,  # noise inside the function would stay in the caller's buffers
            constant_error=allowance_terms.SPELT_CONSTANTS,
        )
        point = Point(self.point, cotangents, list(self.point))
        self._problem = Problem(function, "", function, arithmetic, point, self.differences.unit)
        vars(self._problem)["truth"] = answer  # it is cached, and would cost another run
        self._check = VjpCheck(self.differences, self.gradients, self._problem.allowance)

    def run(self, seed: int) -> tuple["DerivativeSearch", Slope | None]:
        """Return this search, or one at the forward's real roundoff, and any refuting slope."""
        first = self._check.run(seed, LEAST_SCALE)
        if first.is_clear:
            return self, None
        real_unit = measured_roundoff(self.function, self._problem)
        if real_unit > self.differences.unit and policy.rule_for(Fact.COARSE_FORWARD):
            coarser = DerivativeSearch(self.function, self.cotangents, self._answer, real_unit)
            return coarser.run(seed)
        return self, self._look_closer(first, seed)

    def _look_closer(self, first: VjpReport, seed: int) -> Slope | None:
        """Return a slope that the first directions, shorter ones, entries or neighbours refute."""
        for slope in first.slopes:
            if self._stands(slope, LEAST_SCALE):
                return slope
        report = self._check.run(seed)
        for slope in report.slopes:
            if self._stands(slope, 0.0):
                return slope
        self._at_kinks |= {slope.name: slope for slope in report.at_ties}
        # Below float64, the short steps that stay clear of kinks resolve too little.
        coarse = [] if is_double(self.differences.unit) else report.rough
        for name in dict.fromkeys([*report.blunt, *report.unresolved, *coarse, *self._at_kinks]):
            refuting, is_verified = self._spot_check(name, seed)
            if refuting:
                return refuting
            if name in report.unresolved and not (is_verified or self._is_right_beside_kink(name)):
                self.unverified = name
        # Neighbours cannot clear a gradient at a kink if the backward is wrong there too.
        for name, slope in self._at_kinks.items():
            if not self._is_right_beside_kink(name):
                return slope
        self.unverified = self.unverified or min(first.doubted & report.doubted, default="")
        if self.unverified:
            return None
        nearby = departures(self._problem, [*report.rough, *self._at_kinks])
        return next((slope for slope in nearby if not policy.rule_for(slope.singularity)), None)

    def _stands(self, slope: Slope, least: float) -> bool:
        """Return whether a slope that was found with this least scale survives three doubts.

        The least scale is zero or `LEAST_SCALE`, and either may make the step too long or too
        short. The step may have taken a quantiser's stairs for a ramp. And on a kink, only the
        neighbours can judge.
        """
        name, position = slope.name, slope.position
        claimed = self.gradients[name][position].item()

        def agree(differences: Differences, least: float) -> bool:
            other = _entry_slope(differences, name, position, least)
            return other.farthest_from(claimed) < abs(slope.value - claimed) / 2

        if agree(self.differences, LEAST_SCALE - least) and policy.rule_for(Fact.OTHER_STEP):
            return False
        held = with_roundings_held(self._problem, self.function, [name], self.differences.unit)
        if held and agree(held[1], least) and policy.rule_for(Fact.STAIR):
            return False
        # No kink accounts for a slight factor, and nothing after this would see one.
        is_slight = slope.factor is not None and abs(slope.factor - 1) < _VERIFIED_SHARE
        if math.isfinite(claimed) and not is_slight and is_on_kink(self._problem, slope):
            self._at_kinks[name] = slope
            return False
        return True

    def _spot_check(self, name: str, seed: int) -> tuple[Slope | None, bool]:
        """Return a slope that refutes one of some random entries, and whether any was verified.

        This serves where a few bad entries blur every direction.
        """
        gradient, is_verified = self.gradients[name], False
        affordable = max(_SPOT_CHECK_ELEMENTS // len(gradient), _FEWEST_SPOT_CHECKS)
        count = min(len(gradient), _MOST_SPOT_CHECKS, affordable)
        for position in random.Random(seed).sample(range(len(gradient)), count):
            claimed = gradient[position].item()
            slopes = {
                least: _entry_slope(self.differences, name, position, least)
                for least in (LEAST_SCALE, 0.0)
            }
            least, best = min(slopes.items(), key=lambda item: item[1].error)
            if abs(best.value - claimed) > allowance_terms.DIFFERENCE_ERRORS * best.error:
                direction, length = push(self.point[name], position, least)
                if proof := self._check.refuter.refute(name, direction):
                    slope = Slope(name, position, proof.value / length, proof.error / length)
                    if self._stands(slope, least):
                        return slope, is_verified
            is_verified = is_verified or self._verifies(best, claimed)
        return None, is_verified

    def _verifies(self, slope: Estimate, claimed: float) -> bool:
        """Return whether a slope is near the claimed one, or both are as good as zero."""
        differences, distance = self.differences, slope.farthest_from(claimed)
        if distance <= _VERIFIED_SHARE * abs(claimed):
            return True
        negligible = max(_NEGLIGIBLE_SLOPE, 64 * differences.unit)
        is_noise = differences.is_only_rounding(slope, differences.step * LEAST_SCALE)
        return abs(claimed) <= negligible and (distance <= negligible or is_noise)

    def _is_right_beside_kink(self, name: str) -> bool:
        """Return whether the output is continuous, and differences verify each side's gradient."""
        if self._problem.neighbourhood.jumps(self.output).any():
            return False
        direction = signed_direction(self.point, list(self.point), 0)
        unit, distance = self.differences.unit, min(_STEPS_OFF_KINK * self.differences.step, 0.5)
        for side in (1, -1):
            point = moved(self.point, direction, side * distance)
            differences = InPlaceDifferences(self.function, point, self.cotangents, unit)
            gradient = _vector(self.function.answer(point, self.cotangents, ()), name)
            claimed = (gradient @ direction[name]).item()
            slope = differences.slope({name: direction[name]}, differences.step)
            allowed = _VERIFIED_SHARE * abs(claimed) + _NEGLIGIBLE_SLOPE
            if not slope.farthest_from(claimed) <= allowed:
                return False
        return True


def _entry_slope(differences: Differences, name: str, position: int, least: float) -> Estimate:
    """Return the numerical gradient of one entry, by shorter steps where a kink lies near."""
    (direction, length), best = push(differences.point[name], position, least), UNKNOWN
    for step in (differences.step * share for share in _ENTRY_STEPS):
        slope = differences.slope({name: direction}, step)
        if slope.error < best.error:
            best = slope
        is_sharp = slope.error <= _SHARP_ENTRY * differences.unit**0.5 * abs(slope.value)
        if is_sharp or differences.is_only_rounding(slope, step):
            break
    return Estimate(best.value / length, best.error / length)


def _vector(answer: Answer, name: str) -> torch.Tensor:
    gradient = answer.gradients[name]
    assert gradient is not None
    return as_vector(gradient)
