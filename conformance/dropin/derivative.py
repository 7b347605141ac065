"""Whether the gradients of one output, under one cotangent, are the derivative of the forward.

The tests and the allowance are those that `check` uses, in `oracles/`. But where those resolve
little, `check` has other cases to try, and `gradcheck` has only this point. So it also moves tiny
entries by longer steps, and looks at single entries, before it gives up.
"""

import random

import torch

from conformance import policy
from conformance.dropin.in_place import InPlaceDifferences, InPlaceFunction
from conformance.dtypes import SINGLE_ROUNDOFF
from conformance.execution.function import Answer
from conformance.facts import Fact
from conformance.oracles import allowance_terms
from conformance.oracles.consistency import departures
from conformance.oracles.differences import UNKNOWN, Estimate, as_vector, is_double, moved, push
from conformance.oracles.mismatch import Slope
from conformance.oracles.numerical import VjpCheck, signed_direction
from conformance.oracles.problem import Problem
from conformance.oracles.refutation import Refuter
from conformance.oracles.rounding import Arithmetic
from conformance.oracles.sources import Point
from conformance.trees import Tensors

LEAST_SCALE = 1 / 8  # tiny entries move as if they had this size: in float64, by torch's 1e-6
_NEGLIGIBLE_SLOPE = 1e-5  # torch's default `atol`
_VERIFIED_SHARE = 1 / 4  # a slope that differences match this closely counts as verified
_STEPS_OFF_KINK = 64  # usual steps, so that the differences there do not reach back to the kink
_ENTRY_STEPS = (1, 1 / 16, 1 / 256)  # of the usual step; the shorter ones stay clear of a kink
_SHARP_ENTRY = 16  # roots of the roundoff: a relative error that no shorter step need improve
_FEWEST_SPOT_CHECKS, _MOST_SPOT_CHECKS = 4, 64
_SPOT_CHECK_ELEMENTS = 2**18  # between those bounds, the checks times the size of the input


class DerivativeSearch:
    """The search for an entry of an answer's gradients that finite differences refute."""

    def __init__(self, function: InPlaceFunction, cotangents: Tensors, answer: Answer) -> None:
        self.function, self.cotangents, self._answer = function, cotangents, answer
        self.point, (self.output,) = function.point, cotangents
        self.gradients = {name: _vector(answer, name) for name in self.point}  # flat
        self.differences = InPlaceDifferences(function, self.point, cotangents, function.roundoff)
        self.unverified = ""  # an input whose gradient could be neither refuted nor verified

    def run(self, seed: int, unit: float) -> Slope | None:
        """Return a slope that refutes a gradient whose roundoff is `unit`, if there is one."""
        problem, self.unverified = self._problem(unit), ""
        check = VjpCheck(self.differences, self.gradients, problem.allowance)
        for least in (LEAST_SCALE, 0.0):
            report = check.run(seed, least)
            if not (report.slopes or report.blunt or report.unresolved or report.rough):
                return None
            real_unit = self._real_roundoff(seed) if least else 0.0
            if real_unit > self.differences.unit and policy.rule_for(Fact.COARSE_FORWARD):
                self.differences = InPlaceDifferences(
                    self.function, self.point, self.cotangents, real_unit
                )
                return self.run(seed, real_unit)
            for slope in report.slopes:
                if not self._other_scale_clears(slope, least):
                    return slope
        # Below float64, the short steps that stay clear of kinks resolve too little.
        coarse = [] if is_double(self.differences.unit) else report.rough
        tied = [slope.name for slope in report.at_ties]
        for name in dict.fromkeys(report.blunt + report.unresolved + coarse + tied):
            refuting, is_verified = self._spot_check(check.refuter, name, seed)
            if refuting:
                return refuting
            if name in report.unresolved and not (is_verified or self._is_at_kink(problem, name)):
                self.unverified = name
        # Neighbours cannot clear the sum over tied entries if the backward is wrong there too.
        for slope in report.at_ties:
            if not self._is_at_kink(problem, slope.name):
                return slope
        at_kinks = [] if self.unverified else departures(problem, report.rough)
        return next((slope for slope in at_kinks if not policy.rule_for(slope.singularity)), None)

    def _problem(self, unit: float) -> Problem:
        """Return the problem whose oracle is the function itself, in the dtype that it has."""
        arithmetic = Arithmetic(
            torch.float64,
            least_roundoff=unit,
            is_of_reference=False,
            constant_error=allowance_terms.SPELT_CONSTANTS,
        )
        function, point = self.function, Point(self.point, self.cotangents, list(self.point))
        problem = Problem(function, "itself", function, arithmetic, point, self.differences.unit)
        vars(problem)["truth"] = self._answer  # it is cached, and would cost another run
        return problem

    def _real_roundoff(self, seed: int) -> float:
        direction = signed_direction(self.point, list(self.point), seed, LEAST_SCALE)
        unit = self.differences.real_roundoff(direction)
        # A staircase, whose gradient is zero, looks just like rounding to half precision.
        is_flat = not any(vector.any() for vector in self.gradients.values())
        return min(unit, SINGLE_ROUNDOFF) if is_flat else unit

    def _other_scale_clears(self, slope: Slope, least: float) -> bool:
        """Return whether a slope that was found with this least scale goes away with the other.

        The two are zero and `LEAST_SCALE`. Either may make the step too long or too short.
        """
        claimed = self.gradients[slope.name][slope.position].item()
        other = self._entry_slope(slope.name, slope.position, LEAST_SCALE - least)
        agrees = other.farthest_from(claimed) < abs(slope.value - claimed) / 2
        return bool(agrees and policy.rule_for(Fact.OTHER_STEP))

    def _spot_check(self, refuter: Refuter, name: str, seed: int) -> tuple[Slope | None, bool]:
        """Return a slope that refutes one of some random entries, and whether any was verified.

        This serves where a few bad entries blur every direction.
        """
        gradient, is_verified = self.gradients[name], False
        affordable = max(_SPOT_CHECK_ELEMENTS // len(gradient), _FEWEST_SPOT_CHECKS)
        count = min(len(gradient), _MOST_SPOT_CHECKS, affordable)
        for position in random.Random(seed).sample(range(len(gradient)), count):
            claimed = gradient[position].item()
            slopes = {least: self._entry_slope(name, position, least) for least in (LEAST_SCALE, 0)}
            least, best = min(slopes.items(), key=lambda item: item[1].error)
            if abs(best.value - claimed) > allowance_terms.DIFFERENCE_ERRORS * best.error:
                direction, length = push(self.point[name], position, least)
                if proof := refuter.refute(name, direction):
                    slope = Slope(name, position, proof.value / length, proof.error / length)
                    if not self._other_scale_clears(slope, least):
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

    def _entry_slope(self, name: str, position: int, least: float) -> Estimate:
        """Return the numerical gradient of one entry, by shorter steps where a kink lies near."""
        differences, best = self.differences, UNKNOWN
        direction, length = push(self.point[name], position, least)
        for step in (differences.step * share for share in _ENTRY_STEPS):
            slope = differences.slope({name: direction}, step)
            if slope.error < best.error:
                best = slope
            is_sharp = slope.error <= _SHARP_ENTRY * differences.unit**0.5 * abs(slope.value)
            if is_sharp or differences.is_only_rounding(slope, step):
                break
        return Estimate(best.value / length, best.error / length)

    def _is_at_kink(self, problem: Problem, name: str) -> bool:
        """Return whether the output is continuous, and differences verify each side's gradient."""
        if problem.neighbourhood.jumps(self.output).any():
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


def _vector(answer: Answer, name: str) -> torch.Tensor:
    gradient = answer.gradients[name]
    assert gradient is not None
    return as_vector(gradient)
