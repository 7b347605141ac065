"""Whether the gradients of one output, under one cotangent, are the derivative of the forward."""

import random
from collections.abc import Callable
from functools import cached_property

import torch

from conformance.boundary import Raised
from conformance.dropin.subject import InPlaceDifferences, InPlaceFunction, Subject
from conformance.dtypes import roundoff, widen
from conformance.execution.function import Answer
from conformance.facts import Fact
from conformance.oracles import allowance_terms
from conformance.oracles.differences import flat, moved
from conformance.oracles.kinks import Neighbourhood
from conformance.oracles.mismatch import Slope
from conformance.oracles.numerical import VjpCheck, signed_direction, tie_keeping_direction
from conformance.oracles.sources import Point
from conformance.trees import Tensors

# Smaller entries first move as if they had this size, which in float64 is by torch's 1e-6.
LEAST_SCALE = 1 / 8
_SAMPLES = 6
_SPOT_CHECKS = 64


class DerivativeSearch:
    """`gradcheck` has one point and no wider dtype, so it looks harder there than `check` does."""

    def __init__(
        self,
        subject: Subject,
        cotangents: Tensors,
        gradients: Tensors,
        allows: Callable[[Fact], bool],  # whether the policy excuses a slope, for this fact
    ) -> None:
        self._allows = allows
        self.subject, self.cotangents, self.gradients = subject, cotangents, gradients
        self.point, (self.output,) = subject.point, cotangents
        self.differences = InPlaceDifferences(subject, self.point, cotangents, subject.roundoff)
        self.unverified = ""  # an input whose gradient could be neither refuted nor verified
        self._function = InPlaceFunction(subject)
        self._vectors = {name: flat(widen(each)) for name, each in gradients.items()}

    def is_float32(self, name: str) -> bool:
        return torch.equal(self._vectors[name].float().double(), self._vectors[name])

    def run(self, seed: int, unit: float) -> Slope | None:
        """A slope that refutes a gradient whose roundoff is `unit`."""
        check = VjpCheck(self.differences, self.gradients, self, unit)
        self.unverified = ""
        for least, other in ((LEAST_SCALE, 0.0), (0.0, LEAST_SCALE)):
            result = check.run(seed, least)
            if not (result.slopes or result.blunt or result.unresolved or result.rough):
                return None
            real = self._real_roundoff(seed) if least else 0.0
            if real > self.differences.unit and self._allows(Fact.COARSE_FORWARD):
                self.differences = InPlaceDifferences(
                    self.subject, self.point, self.cotangents, real
                )
                return self.run(seed, real)
            for suspect in result.slopes:
                if not self._is_cleared(check, suspect, other):
                    return suspect
        # Below float64, the short steps that stay clear of kinks resolve too little.
        coarse = result.rough if self.differences.unit > 2**-40 else []
        for name in dict.fromkeys(result.blunt + result.unresolved + coarse):
            if found := self._spot_check(check, name, seed, name in result.unresolved):
                return found
        return self._unsupported(result.rough)

    def _real_roundoff(self, seed: int) -> float:
        direction = signed_direction(self.point, list(self.point), seed, LEAST_SCALE)
        real = self.differences.real_roundoff(direction)
        # A staircase, whose gradient is zero, looks just like rounding to half precision.
        is_flat = not any(each.any() for each in self._vectors.values())
        return min(real, roundoff(torch.float32)) if is_flat else real

    def _is_cleared(self, check: VjpCheck, found: Slope, least: float) -> bool:
        """A step can be too long or too short for an entry. Does the other length agree?"""
        claimed = self._vectors[found.name][found.position].item()
        other = check.entry_slope(found.name, found.position, least)
        agrees = abs(other.value - claimed) + other.error < abs(found.value - claimed) / 2
        return agrees and self._allows(Fact.OTHER_STEP)

    def _spot_check(
        self, check: VjpCheck, name: str, seed: int, is_unresolved: bool
    ) -> Slope | None:
        """Entries one by one, for where a few bad points blur every direction."""
        vector = self._vectors[name]
        count = min(len(vector), _SPOT_CHECKS, max(2**18 // len(vector), 4))
        positions = random.Random(seed).sample(range(len(vector)), count)
        negligible, verified = max(1e-5, 64 * self.differences.unit), 0
        for position, claimed in zip(positions, vector[positions].tolist(), strict=True):
            slopes = {each: check.entry_slope(name, position, each) for each in (LEAST_SCALE, 0)}
            least, slope = min(slopes.items(), key=lambda each: each[1].error)
            gap = abs(slope.value - claimed)
            if gap > 4 * slope.error and (found := check.refute_entry(name, position, least)):
                if not self._is_cleared(check, found, LEAST_SCALE - least):
                    return found
            is_flat = abs(claimed) <= negligible and (
                gap + slope.error <= negligible
                or self.differences.is_only_rounding(slope, self.differences.step * LEAST_SCALE)
            )
            verified += is_flat or gap + slope.error <= abs(claimed) / 4
        if is_unresolved and not verified and not self._is_at_kink(name):
            self.unverified = name
        return None

    @cached_property
    def _neighbourhood(self) -> Neighbourhood:
        unit = self.differences.unit
        return Neighbourhood(
            self._function, Point(self.point, self.cotangents, list(self.point)), unit
        )

    def _is_at_kink(self, name: str) -> bool:
        """Whether the gradients just to each side are verified by differences."""
        if self._neighbourhood.jumps(self.output).any():
            return False
        direction = signed_direction(self.point, list(self.point), 0)
        for side in (1, -1):
            point = moved(self.point, direction, side * min(64 * self.differences.step, 0.5))
            differences = InPlaceDifferences(
                self.subject, point, self.cotangents, self.differences.unit
            )
            gradient = _vector(self._function.answer(point, self.cotangents, ()), name)
            slope = differences.slope({name: direction[name]}, differences.step)
            claimed = (gradient @ direction[name]).item()
            if not abs(slope.value - claimed) + slope.error <= abs(claimed) / 4 + 1e-5:
                return False
        return True

    def _unsupported(self, names: list[str]) -> Slope | None:
        """At a kink, a gradient that no side supports."""
        unit = self.differences.unit
        for name in () if self.unverified else names:
            got = self._vectors[name]
            if doubt := self._neighbourhood.doubt(name, got, unit**0.25, 64 * unit, self):
                slope = self._neighbourhood.unsupported(name, got, *doubt, None)
                if not (slope.singularity and self._allows(slope.singularity)):
                    return slope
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
            cotangents = {name: each * factor for name, each in self.cotangents.items()}
            try:
                answer = self._function.answer(point, cotangents, ())
            except Raised:  # the point is on the edge of the domain
                continue
            answer.gradients = {k: _vector(answer, k) / factor for k in self.point}
            answers.append(answer)
        return answers

    def scatter(self, name: str) -> torch.Tensor:
        vector = self._vectors[name]
        spread = _spread([_vector(each, name) for each in self._samples], vector)
        # More than this is a kink or a random draw, not rounding.
        limit = vector.abs().nan_to_num(0, 0, 0).max().item() / 256
        return 8 * spread.clamp_max(max(limit, 2**10 * self.differences.unit))

    def output_noise(self, unit: float) -> Tensors:
        like = widen(self.cotangents[self.output])
        outputs = [widen(each.outputs[self.output]) for each in self._samples]
        return {self.output: _spread(outputs, like).to(like)}

    def along(self, name: str, gradient: torch.Tensor, direction: torch.Tensor) -> float:
        rounding = torch.linalg.vector_norm(self.scatter(name) * direction).item()
        return (
            rounding + allowance_terms.SPELT_CONSTANTS * (gradient * direction).abs().sum().item()
        )


def _vector(answer: Answer, name: str) -> torch.Tensor:
    gradient = answer.gradients[name]
    assert gradient is not None
    return flat(widen(gradient))


def _spread(samples: list[torch.Tensor], like: torch.Tensor) -> torch.Tensor:
    if len(samples) < 2:
        return torch.zeros_like(like.real)
    return torch.stack(samples).std(0).nan_to_num_(0, 0, 0)
