"""Whether the gradients of one output, under one cotangent, are the derivative of the forward.

The tests are those that `check` uses, in `oracles/`. But `gradcheck` has only one point and no
wider dtype. So it tries more of them before it gives up, and measures rounding in its own way.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch

from conformance.boundary import Raised
from conformance.dropin.in_place import InPlaceDifferences, InPlaceFunction
from conformance.dtypes import SINGLE_ROUNDOFF, widen
from conformance.execution.function import Answer
from conformance.facts import Fact
from conformance.oracles import allowance_terms
from conformance.oracles.differences import as_vector, finite_sizes, is_double, moved
from conformance.oracles.kinks import against_neighbours
from conformance.oracles.mismatch import Slope
from conformance.oracles.neighbourhood import Neighbourhood
from conformance.oracles.numerical import VjpCheck, signed_direction, tie_keeping_direction
from conformance.oracles.refutation import LEAST_SCALE, NEGLIGIBLE_SLOPE, VERIFIED_SHARE
from conformance.oracles.sources import Point
from conformance.trees import Tensors

_STEPS_OFF_KINK = 64  # usual steps, so that the differences there do not reach back to the kink
_NEIGHBOUR_ROUNDINGS = 64  # roundoffs by which gradients at neighbouring points may differ
_SAMPLES = 6
_SAMPLE_DISTANCE = 4  # roundoffs
_SCATTER_DEVIATIONS = 8
# Beyond this share of the largest entry, and these roundoffs, a deviation is a kink or a draw.
_MOST_SCATTER, _MOST_SCATTER_ROUNDOFFS = 1 / 256, 2**10


class DerivativeSearch:
    """The search for an entry of a gradient that finite differences refute."""

    def __init__(
        self,
        function: InPlaceFunction,
        cotangents: Tensors,
        gradients: Tensors,
        allows: Callable[[Fact], bool],  # whether the policy excuses a slope, for this fact
    ) -> None:
        self.function, self.cotangents, self.gradients = function, cotangents, gradients
        self.point, (self.output,) = function.point, cotangents
        self.unverified = ""  # an input whose gradient could be neither refuted nor verified
        self._allows = allows
        self._vectors = {name: as_vector(gradient) for name, gradient in gradients.items()}
        self.differences = InPlaceDifferences(function, self.point, cotangents, function.roundoff)
        self._whole = Point(self.point, cotangents, list(self.point))
        self._noise = _NearbyNoise(function, self._whole, self._vectors, self.differences.unit)

    def has_float32_values(self, name: str) -> bool:
        return torch.equal(self._vectors[name].float().double(), self._vectors[name])

    def run(self, seed: int, unit: float) -> Slope | None:
        """Return a slope that refutes a gradient whose roundoff is `unit`, if there is one."""
        check = VjpCheck(self.differences, self._vectors, self._noise, unit)
        self.unverified = ""
        for least in (LEAST_SCALE, 0.0):
            result = check.run(seed, least)
            if not (result.slopes or result.blunt or result.unresolved or result.rough):
                return None
            real_unit = self._real_roundoff(seed) if least else 0.0
            if real_unit > self.differences.unit and self._allows(Fact.COARSE_FORWARD):
                self._set_roundoff(real_unit)
                return self.run(seed, real_unit)
            suspects = (check.refuter.with_other_scale(slope, least) for slope in result.slopes)
            if slope := self._first_standing(suspects):
                return slope
        # Below float64, the short steps that stay clear of kinks resolve too little.
        coarse = [] if is_double(self.differences.unit) else result.rough
        for name in dict.fromkeys(result.blunt + result.unresolved + coarse):
            refuting, is_verified = check.refuter.spot_check(name, seed)
            if slope := self._first_standing(refuting):
                return slope
            if name in result.unresolved and not is_verified and not self._is_at_kink(name):
                self.unverified = name
        return None if self.unverified else self._first_standing(self._at_kinks(result.rough))

    def _set_roundoff(self, unit: float) -> None:
        self.differences = InPlaceDifferences(self.function, self.point, self.cotangents, unit)
        self._noise.unit = unit

    @cached_property
    def _neighbourhood(self) -> Neighbourhood:
        return Neighbourhood(self.function, self._whole, self.differences.unit)

    def _first_standing(self, slopes: Iterable[Slope]) -> Slope | None:
        """Return the first slope that the policy does not excuse."""
        for slope in slopes:
            if not (slope.singularity and self._allows(slope.singularity)):
                return slope
        return None

    def _real_roundoff(self, seed: int) -> float:
        direction = signed_direction(self.point, list(self.point), seed, LEAST_SCALE)
        unit = self.differences.real_roundoff(direction)
        # A staircase, whose gradient is zero, looks just like rounding to half precision.
        is_flat = not any(vector.any() for vector in self._vectors.values())
        return min(unit, SINGLE_ROUNDOFF) if is_flat else unit

    def _is_at_kink(self, name: str) -> bool:
        """Return whether the output is continuous, and differences verify each side's gradient."""
        if self._neighbourhood.jumps(self.output).any():
            return False
        direction = signed_direction(self.point, list(self.point), 0)
        unit, distance = self.differences.unit, min(_STEPS_OFF_KINK * self.differences.step, 0.5)
        for side in (1, -1):
            point = moved(self.point, direction, side * distance)
            differences = InPlaceDifferences(self.function, point, self.cotangents, unit)
            gradient = _vector(self.function.answer(point, self.cotangents, ()), name)
            claimed = (gradient @ direction[name]).item()
            slope = differences.slope({name: direction[name]}, differences.step)
            if not slope.farthest_from(claimed) <= VERIFIED_SHARE * abs(claimed) + NEGLIGIBLE_SLOPE:
                return False
        return True

    def _at_kinks(self, names: list[str]) -> Iterator[Slope]:
        """Yield an entry of each of these gradients that differs from a neighbour's."""
        unit = self.differences.unit
        relative, absolute = unit**0.25, _NEIGHBOUR_ROUNDINGS * unit
        for name in names:
            departure = against_neighbours(
                self._neighbourhood, name, self._vectors[name], relative, absolute, self._noise
            )
            if departure:
                yield departure[0]


@dataclass
class _NearbyNoise:
    """A function's rounding, measured by how its answers scatter a few roundoffs from the point."""

    function: InPlaceFunction
    point: Point
    gradients: Tensors  # at the point, as flat vectors
    unit: float

    def scatter(self, name: str) -> torch.Tensor:
        gradient = self.gradients[name]
        deviation = _deviation([sample[name] for sample in self._samples], gradient)
        limit = _MOST_SCATTER * finite_sizes(gradient).max().item()
        limit = max(limit, _MOST_SCATTER_ROUNDOFFS * self.unit)
        return _SCATTER_DEVIATIONS * deviation.clamp_max(limit)

    def along(self, name: str, gradient: torch.Tensor, direction: torch.Tensor) -> float:
        rounding = torch.linalg.vector_norm(self.scatter(name) * direction).item()
        size = (gradient * direction).abs().sum().item()
        return rounding + allowance_terms.SPELT_CONSTANTS * size

    def output_noise(self, unit: float) -> Tensors:
        ((name, cotangent),) = self.point.cotangents.items()
        like = widen(cotangent)
        return {name: _deviation([sample[name] for sample in self._samples], like).to(like)}

    @cached_property
    def _samples(self) -> list[Tensors]:
        """The output and the flat gradients at each nearby point, by their names."""
        (inputs, cotangents, wrt), samples = self.point, []
        for number in range(1, _SAMPLES + 1):
            direction = {name: tie_keeping_direction(inputs[name], number) for name in wrt}
            nearby = moved(inputs, direction, _SAMPLE_DISTANCE * self.unit)
            # A backward is linear, so another factor changes nothing but its roundings.
            factor = 1 + number * 37 * self.unit  # any will do that changes the last bits
            scaled = {name: cotangent * factor for name, cotangent in cotangents.items()}
            try:
                answer = self.function.answer(nearby, scaled, wrt)
            except Raised:  # the point is on the edge of the domain
                continue
            outputs = {name: widen(answer.outputs[name]) for name in cotangents}
            samples.append(outputs | {name: _vector(answer, name) / factor for name in wrt})
        return samples


def _vector(answer: Answer, name: str) -> torch.Tensor:
    gradient = answer.gradients[name]
    assert gradient is not None
    return as_vector(gradient)


def _deviation(samples: list[torch.Tensor], like: torch.Tensor) -> torch.Tensor:
    if len(samples) < 2:
        return torch.zeros_like(like.real)
    return torch.stack(samples).std(0).nan_to_num_(0, 0, 0)
