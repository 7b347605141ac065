"""Proving a gradient wrong along one direction, or in one entry, by steps of many lengths.

One finite difference can mislead: its step may cross a kink, or be lost in rounding. So a gradient
is refuted only if the most accurate step of a ladder disagrees with it, the next step confirms
that, and no step agrees with it.
"""

import math
from functools import cache

import torch

from conformance.oracles import allowance_terms
from conformance.oracles.allowance import Allowance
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
GRADIENT_ROUNDINGS = 8  # roundoffs by which a right gradient's slope may be off

_RUNGS = range(3, -5, -1)  # of the ladder: the powers of its ratio that multiply the usual step
_FEW_RUNGS = (0, -1, -4)
_DOUBLE_RATIO, _NARROW_RATIO = 8, 2  # float64 has room for a wider range of steps
_FAR_CLAIM = 16  # times the disagreement of the few rungs: the others could not clear the claim
_CLEAR_SLOPE = 1 / 64  # of a typical slope: an error up to this leaves no excuse for a NaN
_CLEAR_ZERO = 1e-6  # the same where all slopes are about zero


class Refuter:
    """The gradients at one point, and the means to refute them."""

    def __init__(self, differences: Differences, gradients: Tensors, allowance: Allowance) -> None:
        self._differences, self._allowance = differences, allowance
        self.not_finite: Tensors = {}  # a mask for each gradient that has such entries
        self.gradients: Tensors = {}  # flat, with zeros for those entries
        for name, tensor in gradients.items():
            vector = as_vector(tensor)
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
        rounding = (
            GRADIENT_ROUNDINGS * self._allowance.arithmetic.roundoff * max(peak, abs(claimed))
        )
        rounding += self._allowance.along(name, gradient, direction)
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
        noise = self._allowance.output_noise(unit)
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
