"""Whether the gradients of one output, under one cotangent, are the derivative of the forward."""

import random
from functools import cached_property

import torch
from torch.autograd.gradcheck import GradcheckError

from conformance.dropin.subject import InPlaceDifferences, Output
from conformance.dtypes import roundoff, widen
from conformance.execution.program import Answer
from conformance.oracles.differences import Differences, flat, moved
from conformance.oracles.kinks import Neighbourhood
from conformance.oracles.numerical import (
    Auditor,
    Discrepancy,
    Slack,
    signed_direction,
    tie_keeping_direction,
)
from conformance.trees import Tensors

# Smaller entries first move as if they had this size, which in float64 is by torch's 1e-6.
LEAST_SCALE = 1 / 8
_SAMPLES = 6
_SPOT_CHECKS = 64
# A relative error that always passes: a backward may spell a constant with eight digits.
_CONSTANTS = 2.0**-25


class Inquiry:
    def __init__(self, output: Output, cotangent: torch.Tensor, gradients: Tensors) -> None:
        self.output, self.cotangents, self.gradients = output, {output.name: cotangent}, gradients
        self.point = output.subject.point
        self.differences = self._differences(output.subject.roundoff)
        self._vectors = {name: flat(widen(each)) for name, each in gradients.items()}
        self._unverified = ""

    def run(self, seed: int) -> Discrepancy | None:
        """Raises GradcheckError where a gradient can be neither refuted nor verified."""
        found = self._search(seed, self.differences.unit)
        single = roundoff(torch.float32)
        if found and self.differences.unit < single and self._fits_single(found):
            found = self._search(seed, single)
        if not found and self._unverified:
            raise GradcheckError(
                f"Jacobian mismatch for {self.output.name} with respect to {self._unverified} "
                "cannot be ruled out: finite differences resolve no slope there. The function is "
                "random, or jumps at these inputs, or its dtype is too coarse for it."
            )
        return found

    def _differences(self, unit: float) -> Differences:
        return InPlaceDifferences(self.output, self.point, self.cotangents, unit)

    def _fits_single(self, found: Discrepancy) -> bool:
        """Whether the backward seems to have computed in float32."""
        vector = self._vectors[found.name]
        return torch.equal(vector.float().double(), vector)

    def _search(self, seed: int, unit: float) -> Discrepancy | None:
        slack = Slack(unit, self._slack_along, lambda: self._output_noise)
        auditor = Auditor(self.differences, self.gradients, slack)
        self._unverified = ""
        for least, other in ((LEAST_SCALE, 0.0), (0.0, LEAST_SCALE)):
            audit = auditor.run(seed, least)
            if not (audit.discrepancies or audit.blunt or audit.unresolved or audit.rough):
                return None
            if least and (real := self._real_roundoff(seed)) > self.differences.unit:
                self.differences = self._differences(real)
                return self._search(seed, real)
            for suspect in audit.discrepancies:
                if not self._is_cleared(auditor, suspect, other):
                    return suspect
        # Below float64, the short steps that stay clear of kinks resolve too little.
        coarse = audit.rough if self.differences.unit > 2**-40 else []
        for name in dict.fromkeys(audit.blunt + audit.unresolved + coarse):
            if found := self._spot_check(auditor, name, seed, name in audit.unresolved):
                return found
        return self._unsupported(audit.rough)

    def _real_roundoff(self, seed: int) -> float:
        direction = signed_direction(self.point, list(self.point), seed, LEAST_SCALE)
        real = self.differences.real_roundoff(direction)
        # A staircase, whose gradient is zero, looks just like rounding to half precision.
        is_flat = not any(each.any() for each in self._vectors.values())
        return min(real, roundoff(torch.float32)) if is_flat else real

    def _is_cleared(self, auditor: Auditor, found: Discrepancy, least: float) -> bool:
        """A step can be too long or too short for an entry. Does the other length agree?"""
        claimed = self._vectors[found.name][found.position].item()
        other = auditor.entry_slope(found.name, found.position, least)
        return abs(other.value - claimed) + other.error < abs(found.slope - claimed) / 2

    def _spot_check(
        self, auditor: Auditor, name: str, seed: int, is_unresolved: bool
    ) -> Discrepancy | None:
        """Entries one by one, for where a few bad points blur every direction."""
        vector = self._vectors[name]
        count = min(len(vector), _SPOT_CHECKS, max(2**18 // len(vector), 4))
        positions = random.Random(seed).sample(range(len(vector)), count)
        negligible, verified = max(1e-5, 64 * self.differences.unit), 0
        for position, claimed in zip(positions, vector[positions].tolist(), strict=True):
            slopes = {each: auditor.entry_slope(name, position, each) for each in (LEAST_SCALE, 0)}
            least, slope = min(slopes.items(), key=lambda each: each[1].error)
            gap = abs(slope.value - claimed)
            if gap > 4 * slope.error and (found := auditor.refute_entry(name, position, least)):
                if not self._is_cleared(auditor, found, LEAST_SCALE - least):
                    return found
            is_flat = abs(claimed) <= negligible and (
                gap + slope.error <= negligible
                or self.differences.is_only_rounding(slope, self.differences.step * LEAST_SCALE)
            )
            verified += is_flat or gap + slope.error <= abs(claimed) / 4
        if is_unresolved and not verified and not self._is_at_kink(name):
            self._unverified = name
        return None

    @cached_property
    def _neighbourhood(self) -> Neighbourhood:
        unit = self.differences.unit
        return Neighbourhood(self.output, self.point, self.cotangents, list(self.point), unit)

    def _is_at_kink(self, name: str) -> bool:
        """Whether the gradients a hair's breadth to each side are verified by differences."""
        if self._neighbourhood.jumps(self.output.name).any():
            return False
        direction = signed_direction(self.point, list(self.point), 0)
        for side in (1, -1):
            point = moved(self.point, direction, side * min(64 * self.differences.step, 0.5))
            differences = InPlaceDifferences(
                self.output, point, self.cotangents, self.differences.unit
            )
            gradient = self.output.answer(point, self.cotangents).gradients[name]
            assert gradient is not None
            slope = differences.slope({name: direction[name]}, differences.step)
            claimed = (flat(widen(gradient)) @ direction[name]).item()
            if not abs(slope.value - claimed) + slope.error <= abs(claimed) / 4 + 1e-5:
                return False
        return True

    def _unsupported(self, names: list[str]) -> Discrepancy | None:
        """At a kink, a gradient that no side supports."""
        neighbour = self._neighbourhood.one_neighbour if names else None
        for name in names if neighbour and not self._unverified else ():
            assert neighbour is not None
            got, nearby = self._vectors[name], _vector(neighbour, name)
            peak = nearby.abs().nan_to_num(0, 0, 0).max().item()
            slack = self.differences.unit**0.25 * peak + 64 * self.differences.unit
            wrong = ~((got - nearby).abs() <= slack) & nearby.isfinite()
            if not wrong.any():
                continue
            allowed = self._scatter[name].clamp_max(peak / 4) + slack
            if found := self._neighbourhood.unsupported(name, got, wrong, allowed, None):
                middle, reach = (found.high + found.low) / 2, (found.high - found.low) / 2
                return Discrepancy(name, found.position, middle, reach + slack)
        return None

    @cached_property
    def _samples(self) -> list[Answer]:
        """Answers a few roundings away. How they scatter is how much the function rounds."""
        answers = []
        for seed in range(1, _SAMPLES + 1):
            direction = {k: tie_keeping_direction(v, seed) for k, v in self.point.items()}
            point = moved(self.point, direction, 4 * self.differences.unit)
            # A backward is linear, so another factor changes nothing but its roundings.
            factor = 1 + seed * 37 * self.differences.unit
            try:
                answer = self.output.answer(
                    point, {name: each * factor for name, each in self.cotangents.items()}
                )
            except Exception:  # the point is on the edge of the domain
                continue
            answer.gradients = {k: _vector(answer, k) / factor for k in self.point}
            answers.append(answer)
        return answers

    @cached_property
    def _scatter(self) -> Tensors:
        scatter = {}
        for name, vector in self._vectors.items():
            spread = _spread([_vector(each, name) for each in self._samples], vector)
            # More than this is a kink or a random draw, not rounding.
            limit = vector.abs().nan_to_num(0, 0, 0).max().item() / 256
            scatter[name] = 8 * spread.clamp_max(max(limit, 2**10 * self.differences.unit))
        return scatter

    @cached_property
    def _output_noise(self) -> Tensors:
        name, like = self.output.name, widen(self.cotangents[self.output.name])
        outputs = [widen(each.outputs[name]) for each in self._samples]
        return {
            name: _spread([each for each in outputs if each.shape == like.shape], like).to(like)
        }

    def _slack_along(self, name: str, direction: torch.Tensor) -> float:
        terms = self._vectors[name].nan_to_num(0, 0, 0) * direction
        rounding = torch.linalg.vector_norm(self._scatter[name] * direction).item()
        return rounding + _CONSTANTS * terms.abs().sum().item()


def _vector(answer: Answer, name: str) -> torch.Tensor:
    gradient = answer.gradients[name]
    assert gradient is not None
    return flat(widen(gradient))


def _spread(samples: list[torch.Tensor], like: torch.Tensor) -> torch.Tensor:
    if len(samples) < 2:
        return torch.zeros_like(like.real)
    return torch.stack(samples).std(0).nan_to_num_(0, 0, 0)
