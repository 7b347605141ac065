"""How far honest rounding may move an answer: what samples show, and what they cannot."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from conformance.boundary import Raised
from conformance.dtypes import is_inexact, roundoff, smallest_subnormal, widen
from conformance.oracles import allowance_terms
from conformance.oracles.differences import flat, per_real
from conformance.oracles.mismatch import Key, Part, parts
from conformance.oracles.samples import FIRST_SAMPLES, RoundingSamples
from conformance.oracles.sources import Oracle
from conformance.trees import Tensors

_COARSE = 1 / 16  # of a tensor's largest entry


@dataclass(frozen=True)
class Unsampled:
    """The terms of one tensor's tolerance that are estimated from the sizes of things."""

    relative: float = 0.0  # long sums
    absolute: float = 0.0  # cancellation
    zero_below: float = 0.0  # a truth this small is zero but for the oracle's own rounding,
    around_zero: float = 0.0  # and then this much is left of what cancelled


class Allowance:
    """At one point. `outputs` are the oracle's there, and `oracle_roundoff` is as measured."""

    def __init__(
        self, samples: RoundingSamples, oracle: Oracle, oracle_roundoff: float, outputs: Tensors
    ) -> None:
        self.samples, self.arithmetic, self.point = samples, samples.arithmetic, samples.point
        self._oracle, self._oracle_roundoff, self._outputs = oracle, oracle_roundoff, outputs

    def floor(self, dtype: torch.dtype) -> tuple[float, float]:
        """The roundoff and the underflow threshold of a result of this dtype."""
        if not is_inexact(dtype):
            return 0.0, 0.0
        tested = self.arithmetic.dtype
        tiny = max(smallest_subnormal(dtype), smallest_subnormal(tested))
        if not self.arithmetic.per_entry:
            tiny = max(
                tiny, min(torch.finfo(tested).smallest_normal, allowance_terms.FLUSHED_BELOW)
            )
        return max(self.arithmetic.roundoff, roundoff(dtype)), 2 * tiny

    def unsampled(self, key: Key) -> Unsampled:
        (part, name), inputs = key, self.point.inputs
        unit = self.arithmetic.sum_roundoff
        is_hidden = self.arithmetic.is_foreign or not self.arithmetic.trusted
        accuracy, absolute = self.arithmetic.accuracy, 0.0
        relative = accuracy
        if is_hidden:
            longest = max((extent for each in inputs.values() for extent in each.shape), default=0)
            relative += unit * (
                allowance_terms.HIDDEN_ROUNDINGS + allowance_terms.HIDDEN_SUM * longest
            )
        if part is Part.OUTPUT:
            scale = self._largest_input if is_hidden else 0.0
            return Unsampled(
                relative, 0.0, 2**-44 * scale, allowance_terms.ZERO_OUTPUT * unit * scale
            )
        scale = self._largest_cotangent
        if is_hidden and (mass := _mass(inputs[name])):
            # By dimensional analysis, the terms of a gradient are about this large.
            absolute = (
                allowance_terms.HIDDEN_CANCELLATION * unit * min(self._energy / mass, 2**8 * scale)
            )
        zero_below = min(2**12 * self._oracle_roundoff, 2**-18) * scale
        around_zero = (allowance_terms.ZERO_GRADIENT * unit + accuracy) * scale
        return Unsampled(relative, absolute, zero_below, around_zero)

    def in_a_tail(self, key: Key) -> Unsampled | None:
        """Where inputs are large, a result may err as it would with them scaled down to about 1."""
        if not (peak := self._peaks_at_unit_scale.get(key)):
            return None
        terms, spare = self.unsampled(key), allowance_terms.TAIL * self.arithmetic.roundoff * peak
        return replace(
            terms, absolute=terms.absolute + spare, around_zero=terms.around_zero + spare
        )

    def scatter(self, name: str) -> torch.Tensor:
        """How far a gradient's samples differ among themselves, as a flat real vector.

        Their distance from the point's own answer would not do, when that is on trial.
        """
        spread = self.samples.spread((Part.GRADIENT, name), FIRST_SAMPLES)
        like = self.point.inputs[name]
        if spread is None or not spread.slopes:
            return torch.zeros_like(flat(widen(like)))
        mean = (spread.total / len(spread.slopes)).abs()
        variance = (spread.typical.square() - mean.square()).nan_to_num(math.inf, math.inf)
        return per_real(16 * variance.clamp_min(0).sqrt(), like)

    def along(self, name: str, gradient: torch.Tensor, direction: torch.Tensor) -> float:
        """For the slope that a flat gradient gives along a direction."""
        terms = self.unsampled((Part.GRADIENT, name))
        is_noise = 0 < gradient.abs().max() <= terms.around_zero / 16
        scatter, most = self.scatter(name), math.inf
        if scatter.max() > _COARSE * gradient.abs().max() and self._samples_have_jumped:
            most = self.arithmetic.roundoff**0.5
            scatter = scatter.clamp_max(8 * most * gradient.abs().max().item())
        each = scatter + (terms.around_zero / 16 if is_noise else terms.absolute / 32)
        allowed = torch.linalg.vector_norm((each * direction).nan_to_num(0, math.inf)).item()
        spread = self.samples.spread((Part.GRADIENT, name), FIRST_SAMPLES)
        if spread and len(spread.slopes) > 1:
            bias = min(torch.stack(spread.slopes).std().item(), most)
            allowed += 8 * bias * abs((gradient @ direction).item())
        return (
            allowed
            + self.arithmetic.accuracy * (gradient.abs().max() * direction.abs().sum()).item()
        )

    def output_noise(self, unit: float) -> Tensors:
        """How much each output is rounded in a run whose roundoff is `unit`."""
        noise = {}
        for name, cotangent in self.point.cotangents.items():
            output = widen(self._outputs[name]).to(cotangent.device)
            spread = self.samples.spread((Part.OUTPUT, name), FIRST_SAMPLES)
            fits = spread is not None and spread.centre.shape == output.shape
            typical = spread.typical if spread and fits else torch.zeros_like(output)
            noise[name] = (typical * (4 * unit / self.arithmetic.roundoff)).to(output)
        return noise

    @cached_property
    def _samples_have_jumped(self) -> bool:
        """To another branch or sign. That says nothing of the gradient of a float64 run here."""
        if self._oracle_roundoff > 2**-40:
            return False
        keys = ((Part.OUTPUT, name) for name in self.point.cotangents)
        spreads = filter(None, (self.samples.spread(key, FIRST_SAMPLES) for key in keys))
        return any(each.typical.max() > _COARSE * each.scale for each in spreads)

    @cached_property
    def _largest_cotangent(self) -> float:
        return _largest(self.point.cotangents.values())

    @cached_property
    def _largest_input(self) -> float:
        return _largest(self.point.inputs[name] for name in self.point.wrt)

    @cached_property
    def _energy(self) -> float:
        cotangents = self.point.cotangents.items()
        return sum(_mass(each * self._outputs[name].to(each.device)) for name, each in cotangents)

    @cached_property
    def _peaks_at_unit_scale(self) -> dict[Key, float]:
        inputs, cotangents, wrt = self.point
        scales = {name: widen(inputs[name]).abs().square().mean().sqrt().item() for name in wrt}
        scaled = {k: inputs[k] / scale for k, scale in scales.items() if 4 < scale < math.inf}
        if not scaled or self.arithmetic.per_entry:
            return {}
        try:
            answer = self._oracle.answer(inputs | scaled, cotangents, wrt)
        except Raised:  # the scaled inputs are outside the domain
            return {}
        return {
            key: each.abs().nan_to_num(0, 0, 0).max().item()
            for key, each in parts(answer).items()
            if each.numel() and is_inexact(each.dtype)
        }


def _largest(tensors: Iterable[torch.Tensor]) -> float:
    sizes = [each.abs().max().item() for each in tensors if each.numel()]
    return max(sizes, default=0.0) if math.isfinite(sum(sizes)) else 0.0


def _mass(tensor: torch.Tensor) -> float:
    return widen(tensor).abs().nan_to_num(0, 0, 0).sum().item()
