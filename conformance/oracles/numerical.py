"""The numerical oracle: a few directions test a whole gradient, and bisection finds the entry."""

import math
from dataclasses import dataclass, field
from functools import cache
from typing import Protocol

import torch

from conformance.dtypes import widen
from conformance.facts import Fact
from conformance.oracles import allowance_terms
from conformance.oracles.differences import UNKNOWN, Differences, Estimate, flat, step_scales
from conformance.oracles.mismatch import Slope
from conformance.oracles.rounding import value_noise
from conformance.trees import Tensors


class Noise(Protocol):
    """How much a function rounds, as `Tolerance` knows it."""

    def scatter(self, name: str) -> torch.Tensor: ...

    def along(self, name: str, gradient: torch.Tensor, direction: torch.Tensor) -> float: ...

    def output_noise(self, unit: float) -> Tensors: ...


@dataclass
class VjpResult:
    slopes: list[Slope] = field(default_factory=list)  # those that refute a gradient
    at_ties: list[Slope] = field(default_factory=list)  # those that would, but for a tie
    # By input, the smallest relative error that would have shown, if any would.
    resolutions: dict[str, float] = field(default_factory=dict)
    # The inputs in which one wrong entry could hide, in which a kink or a jump may lie,
    # and in which even a gradient of zero would have passed.
    blunt: list[str] = field(default_factory=list)
    rough: list[str] = field(default_factory=list)
    unresolved: list[str] = field(default_factory=list)


@dataclass
class _Probe:
    """What one direction showed."""

    found: list[Slope]
    is_sharp: bool
    is_smooth: bool
    sees_factor: bool = False  # even one that is as close to 1 as float32 gets


def signed_noise(like: torch.Tensor, seed: int) -> torch.Tensor:
    """Random, of either sign and between 1/2 and 1 in size, so that every entry counts."""
    generator = torch.Generator(like.device).manual_seed(seed)
    drawn = torch.rand(len(like), dtype=torch.float32, device=like.device, generator=generator)
    return drawn.sub_(0.5).add_(drawn.sign(), alpha=0.5)


def signed_direction(point: Tensors, names: list[str], seed: int, least: float = 0.0) -> Tensors:
    """Signed, since a positive direction is nearly blind to gradients that sum to zero."""
    direction: Tensors = {}
    for name in names:
        scales = step_scales(point[name], least)
        direction[name] = scales.mul_(signed_noise(scales, seed + len(direction)))
    return direction


def tie_keeping_direction(tensor: torch.Tensor, seed: int) -> torch.Tensor:
    """Moves equal magnitudes alike and zeros not at all, so it stays on most kinks' ridges."""
    values = flat(widen(tensor)).nan_to_num(0, 0, 0)
    noise = value_noise(values.abs(), 0x5851F42D4C957F2D + 2 * seed)
    return values * (noise / 2 + noise.sign() / 2)


def _full_error(gradient: torch.Tensor, direction: torch.Tensor) -> float:
    """The slope that errors as large as the largest entry would add up to."""
    return (gradient.abs().max() * torch.linalg.vector_norm(direction)).item()


class VjpCheck:
    """Holds gradients, whose own roundoff is `unit`, against finite differences."""

    def __init__(
        self,
        differences: Differences,
        gradients: Tensors,
        noise: Noise,
        unit: float,
        accuracy: float = 0.0,  # that a solver claims; a gap well within it is not looked into
    ) -> None:
        self._accuracy = accuracy
        self._differences, self._noise, self._unit = differences, noise, unit
        raw = {name: flat(widen(each)) for name, each in gradients.items() if each.numel()}
        self._broken = {k: ~v.isfinite() for k, v in raw.items() if not math.isfinite(v.sum())}
        self._gradients = {
            name: each.nan_to_num(0, 0, 0) if name in self._broken else each
            for name, each in raw.items()
        }
        self._resolutions: dict[str, float] = {}
        self._at_ties: list[Slope] = []

    def run(self, seed: int, least: float = 0.0) -> VjpResult:
        """Entries move in proportion to their size, or to `least` if they are smaller."""
        names, result = list(self._gradients), VjpResult()
        found = [each for name in self._broken if (each := self._check_not_finite(name))]
        # In float64 one direction through all inputs resolves each of them well enough.
        groups = [names] if self._differences.unit < 2**-40 else [[name] for name in names]
        for group in groups if names else ():
            probe = self._check_group(group, seed, least)
            found += probe.found
            result.blunt += [] if probe.is_sharp else group
            result.rough += [] if probe.is_smooth else group
        result.slopes = list({each.name: each for each in reversed(found)}.values())
        result.resolutions, result.at_ties = dict(self._resolutions), list(self._at_ties)
        result.unresolved = [name for name in names if name not in self._resolutions]
        return result

    def entry_slope(self, name: str, position: int, least: float = 0.0) -> Estimate:
        """The numerical gradient of one entry, by shorter steps where a kink lies near."""
        direction, length = self._push(name, position, least)
        best, sharp = UNKNOWN, 16 * self._differences.unit**0.5
        for step in (self._differences.step / 16**rung for rung in range(3)):
            found = self._differences.slope({name: direction}, step)
            best = min(best, found, key=lambda each: each.error)
            is_sharp = found.error <= sharp * abs(found.value)
            if is_sharp or self._differences.is_only_rounding(found, step):
                break
        return Estimate(best.value / length, best.error / length)

    def refute_entry(self, name: str, position: int, least: float = 0.0) -> Slope | None:
        direction, length = self._push(name, position, least)
        proof = self._prove(name, direction)
        if proof is None:
            return None
        return Slope(name, position, proof.value / length, proof.error / length)

    def _push(self, name: str, position: int, least: float = 0.0) -> tuple[torch.Tensor, float]:
        """The direction that moves one entry alone, and its length."""
        scales = step_scales(self._differences.point[name], least)
        length = scales[position].item()
        scales.zero_()[position] = length
        return scales, length

    def _check_group(self, names: list[str], seed: int, least: float) -> _Probe:
        point, step = self._differences.point, self._differences.step
        direction = self._finite(signed_direction(point, names, seed, least))
        probe = self._check(direction, step, grouped=False)
        needs_finer = not least and self._unit < 2**-24
        if probe.found or (probe.sees_factor and not needs_finer):
            return probe
        if probe.is_smooth:
            # A random direction can be all but orthogonal to a wrong factor; this one cannot.
            aligned = {k: v.copysign_(self._gradients[k]) for k, v in direction.items()}
            probe.found = self._check(aligned, step, grouped=False).found
            return probe
        if least:
            return probe
        direction = self._finite({name: tie_keeping_direction(point[name], seed) for name in names})
        for shorter in (step, step * math.sqrt(step)):
            probe = self._check(direction, shorter, grouped=True)
            if probe.found or probe.is_sharp:
                break
        return _Probe(probe.found, probe.is_sharp, is_smooth=False)

    def _finite(self, direction: Tensors) -> Tensors:
        for name in direction.keys() & self._broken.keys():
            direction[name].masked_fill_(self._broken[name], 0)
        return direction

    def _claim(self, direction: Tensors) -> tuple[float, float]:
        """The slope that the gradient predicts, and the size of its terms."""
        terms = [self._gradients[name] * each for name, each in direction.items()]
        # Inputs may be on different devices, so each is read on its own.
        pairs = [torch.stack([t.sum(), torch.linalg.vector_norm(t)]).tolist() for t in terms]
        return sum(total for total, _ in pairs), math.hypot(*(norm for _, norm in pairs))

    def _check(self, direction: Tensors, step: float, grouped: bool) -> _Probe:
        estimate = self._differences.slope(direction, step)
        claimed, size = self._claim(direction)
        signal = max(size, abs(claimed), abs(estimate.value))
        unit = self._differences.unit
        tolerance = allowance_terms.DIFFERENCE_ERRORS * estimate.error + size * max(
            8 * unit, 2**-34
        )
        is_sharp = tolerance <= signal * min(256 * unit**0.5, 0.25)
        probe = _Probe([], is_sharp, is_sharp or self._differences.is_only_rounding(estimate, step))
        probe.sees_factor = is_sharp and tolerance < 2**-25 * abs(claimed)
        doubt = max(tolerance, abs(estimate.value - claimed))  # an unproven gap resolves nothing
        for name, each in direction.items() if doubt > tolerance else ():
            if len(direction) > 1:
                estimate = self._differences.slope({name: each}, step)
                claimed, size = self._claim({name: each})
            gap = estimate.value - claimed
            allowed = allowance_terms.DIFFERENCE_ERRORS * estimate.error + size * min(
                self._unit, 2**-24
            )
            if self._accuracy:
                allowed += self._accuracy * _full_error(self._gradients[name], each) / 4
            if abs(gap) > allowed and (slope := self._locate(name, each, gap, step, grouped)):
                (self._at_ties if slope.singularity else probe.found).append(slope)
        for name in direction if not probe.found and doubt < signal / 2 else ():
            self._resolutions[name] = min(self._resolutions.get(name, 1.0), doubt / signal)
        return probe

    def _locate(
        self, name: str, direction: torch.Tensor, gap: float, step: float, grouped: bool
    ) -> Slope | None:
        part = self._bisect(name, direction, gap, step, grouped)
        position = int(part.abs().argmax())
        length, gradient = part[position].item(), self._gradients[name][position].item()
        if length and (proof := self._prove(name, part)):
            # If tied entries moved together, whose share is whose is a matter for the neighbours.
            tie = Fact.of(KINK=part.count_nonzero() > 1)
            value, allowed = proof.value / length, abs(proof.error / length)
            return Slope(name, position, value, allowed, singularity=tie)
        if proof := self._prove(name, direction):
            claimed = self._claim({name: direction})[0]
            factor = claimed / proof.value if proof.value else math.inf
            slope = gradient / factor if factor else math.nan
            allowed = abs(slope * proof.error / proof.value) if proof.value else proof.error
            return Slope(name, position, slope, allowed, factor)
        return None

    def _bisect(
        self, name: str, direction: torch.Tensor, gap: float, step: float, grouped: bool
    ) -> torch.Tensor:
        """The direction, cut down to the entry (or set of tied ones) with most of the gap."""
        if grouped:
            groups = flat(self._differences.point[name]).abs().unique(return_inverse=True)[1]
        else:
            groups = torch.arange(len(direction), device=direction.device)
        low, high = 0, int(groups.max()) + 1
        while high - low > 1:
            middle = (low + high) // 2
            half = {name: direction * ((groups >= low) & (groups < middle))}
            left = self._slope_alone(half, step) - self._claim(half)[0]
            if abs(left) >= abs(gap - left):
                high, gap = middle, left
            else:
                low, gap = middle, gap - left
        return direction * (groups == low)

    def _slope_alone(self, direction: Tensors, step: float) -> float:
        """In float64, extrapolation adds nothing that a float32 gradient could be wrong by."""
        if self._differences.unit < 2**-40 < self._unit:
            return self._differences.quotient(direction, step)
        return self._differences.slope(direction, step).value

    def _ladder(
        self, name: str, direction: torch.Tensor, claimed: float, rounding: float = 0.0
    ) -> list[Estimate]:
        """By ever shorter steps. One settles a claim that is near, and three one that is far."""
        noise, step = self._noise.output_noise(self._differences.unit), self._differences.step
        ratio = 8 if self._differences.unit < 2**-40 else 2

        @cache
        def at(rung: int) -> Estimate:
            return self._differences.slope({name: direction}, step * ratio**rung, noise)

        if abs(at(0).value - claimed) + at(0).error < rounding / 2:
            return [at(0)]
        few = [at(0), at(-1), at(-4)]
        doubt = max(
            few[0].error, *(abs(each.value - few[0].value) + each.error for each in few[1:])
        )
        if 16 * doubt < abs(few[0].value - claimed):
            return few
        return [at(rung) for rung in range(3, -5, -1) if step * ratio**rung <= 0.25]

    def _prove(self, name: str, direction: torch.Tensor) -> Estimate | None:
        """The true slope and the error allowed, if steps of every size refute the gradient."""
        claimed = self._claim({name: direction})[0]
        peak = self._gradients[name].abs().max().item() * direction.abs().max().item()
        rounding = 8 * self._unit * max(peak, abs(claimed))
        rounding += self._noise.along(name, self._gradients[name], direction)
        ladder = self._ladder(name, direction, claimed, rounding)
        rung = min(range(len(ladder)), key=lambda each: ladder[each].error)
        best = ladder[rung]
        gap = abs(best.value - claimed)
        allowed = allowance_terms.DIFFERENCE_ERRORS * best.error + rounding
        if not gap > allowed:
            return None
        neighbours = [*ladder[max(rung - 1, 0) : rung], *ladder[rung + 1 : rung + 2]]
        if not any(abs(n.value - best.value) + n.error < gap / 2 for n in neighbours):
            return None
        if any(abs(each.value - claimed) + each.error < gap / 2 for each in ladder):
            return None
        return Estimate(best.value, allowed)

    def _check_not_finite(self, name: str) -> Slope | None:
        """A NaN or infinite entry is wrong wherever the function has a clear, finite slope."""
        position = int(self._broken[name].nonzero()[0])
        direction, length = self._push(name, position)
        ladder = self._ladder(name, direction, math.nan)
        first, second, *_ = sorted([*ladder, UNKNOWN], key=lambda each: each.error)
        typical = self._gradients[name].abs().max().item() * length
        doubt = second.error + abs(first.value - second.value)
        if doubt <= max(abs(first.value), typical) / 64 or doubt <= 1e-6:
            return Slope(name, position, first.value / length, doubt / length)
        return None
