"""The numerical oracle: a few directions test a whole gradient, and bisection finds the entry."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from conformance.dtypes import widen
from conformance.oracles.differences import UNKNOWN, Differences, Estimate, flat, step_scales
from conformance.oracles.rounding import value_noise
from conformance.trees import Tensors

_ERRORS = 4  # how many times its estimated error a difference may be off


@dataclass
class Slack:
    """How far honest rounding may put the gradient, and the outputs, from their true values."""

    roundoff: float  # of the dtype that the gradient is held to
    along: Callable[[str, torch.Tensor], float]  # the gradient's, along a direction of one input
    outputs: Callable[[], Tensors]


@dataclass
class Discrepancy:
    name: str
    position: int  # in the flat real vector
    slope: float  # the numerical gradient there
    allowed: float
    factor: float | None = None  # set when no entry alone is provably wrong, but the whole is


@dataclass
class Audit:
    resolution: float | None  # the smallest relative error that would have shown, if any would
    discrepancies: list[Discrepancy]


def signed_direction(point: Tensors, names: list[str], seed: int) -> Tensors:
    """Signed, since a positive direction is nearly blind to gradients that sum to zero."""
    direction = {}
    for name in names:
        scales = step_scales(point[name])
        generator = torch.Generator(scales.device).manual_seed(seed + len(direction))
        drawn = torch.rand(
            len(scales), dtype=torch.float32, device=scales.device, generator=generator
        ).sub_(0.5)
        direction[name] = scales.mul_(drawn.add_(drawn.sign(), alpha=0.5))
    return direction


def tie_keeping_direction(tensor: torch.Tensor, seed: int) -> torch.Tensor:
    """Moves equal magnitudes alike and zeros not at all, so it stays on most kinks' ridges."""
    values = flat(widen(tensor)).nan_to_num(0, 0, 0)
    noise = value_noise(values.abs(), 0x5851F42D4C957F2D + 2 * seed)
    return values * (noise / 2 + noise.sign() / 2)


class Auditor:
    def __init__(self, differences: Differences, gradients: Tensors, slack: Slack) -> None:
        self._differences, self._slack = differences, slack
        raw = {name: flat(widen(each)) for name, each in gradients.items() if each.numel()}
        self._broken = {k: ~v.isfinite() for k, v in raw.items() if not v.sum().isfinite()}
        self._gradients = {
            name: each.nan_to_num(0, 0, 0) if name in self._broken else each
            for name, each in raw.items()
        }
        self._resolutions: list[float] = []

    def run(self, seed: int) -> Audit:
        names = list(self._gradients)
        found = [each for name in self._broken if (each := self._check_not_finite(name))]
        # In float64 one direction through all inputs resolves each of them well enough.
        groups = [names] if self._differences.unit < 2**-40 else [[name] for name in names]
        for group in groups if names else ():
            found += self._check_group(group, seed)
        unique = {each.name: each for each in reversed(found)}
        return Audit(min(self._resolutions, default=None), list(unique.values()))

    def _check_group(self, names: list[str], seed: int) -> list[Discrepancy]:
        point, step = self._differences.point, self._differences.step
        direction = self._finite(signed_direction(point, names, seed))
        found, is_sharp = self._check(direction, step, grouped=False)
        if found:
            return found
        if is_sharp:
            # A random direction can be all but orthogonal to a wrong factor; this one cannot.
            aligned = {k: v.copysign(self._gradients[k]) for k, v in direction.items()}
            return self._check(aligned, step, grouped=False)[0]
        direction = self._finite({name: tie_keeping_direction(point[name], seed) for name in names})
        for shorter in (step, step * math.sqrt(step)):
            found, is_sharp = self._check(direction, shorter, grouped=True)
            if found or is_sharp:
                break
        return found

    def _finite(self, direction: Tensors) -> Tensors:
        for name in direction.keys() & self._broken.keys():
            direction[name].masked_fill_(self._broken[name], 0)
        return direction

    def _claim(self, direction: Tensors) -> tuple[float, float]:
        """The slope that the gradient predicts, and the size of its terms."""
        terms = [self._gradients[name] * each for name, each in direction.items()]
        sums = torch.stack([torch.stack([t.sum(), torch.linalg.vector_norm(t)]) for t in terms])
        return sums[:, 0].sum().item(), math.hypot(*sums[:, 1].tolist())

    def _check(
        self, direction: Tensors, step: float, grouped: bool
    ) -> tuple[list[Discrepancy], bool]:
        estimate = self._differences.slope(direction, step)
        claimed, size = self._claim(direction)
        signal = max(size, abs(claimed), abs(estimate.value))
        unit = self._differences.unit
        tolerance = _ERRORS * estimate.error + size * max(8 * unit, 2**-34)
        is_sharp = tolerance <= signal * min(256 * unit**0.5, 0.25)
        if abs(estimate.value - claimed) <= tolerance:
            if tolerance < signal / 2:
                self._resolutions.append(tolerance / signal)
            return [], is_sharp
        found = []
        for name, each in direction.items():
            if len(direction) > 1:
                estimate = self._differences.slope({name: each}, step)
                claimed, size = self._claim({name: each})
            gap = estimate.value - claimed
            suspect = abs(gap) > _ERRORS * estimate.error + size * min(self._slack.roundoff, 2**-24)
            if suspect and (guilty := self._investigate(name, each, gap, step, grouped)):
                found.append(guilty)
        if not found and tolerance < signal / 2:
            self._resolutions.append(tolerance / signal)
        return found, is_sharp

    def _investigate(
        self, name: str, direction: torch.Tensor, gap: float, step: float, grouped: bool
    ) -> Discrepancy | None:
        part = self._bisect(name, direction, gap, step, grouped)
        position = int(part.abs().argmax())
        length, gradient = part[position].item(), self._gradients[name][position].item()
        if length and (proof := self._prove(name, part)):
            if part.count_nonzero() > 1:
                return None  # tied entries moved together: whose share is whose is a kink's matter
            return Discrepancy(name, position, proof.value / length, abs(proof.error / length))
        if proof := self._prove(name, direction):
            claimed = self._claim({name: direction})[0]
            factor = claimed / proof.value if proof.value else math.inf
            slope = gradient / factor if factor else math.nan
            allowed = abs(slope * proof.error / proof.value) if proof.value else proof.error
            return Discrepancy(name, position, slope, allowed, factor)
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
            left = self._differences.slope(half, step).value - self._claim(half)[0]
            if abs(left) >= abs(gap - left):
                high, gap = middle, left
            else:
                low, gap = middle, gap - left
        return direction * (groups == low)

    def _ladder(self, name: str, direction: torch.Tensor) -> list[Estimate]:
        noise, step = self._slack.outputs(), self._differences.step
        ratio = 8 if self._differences.unit < 2**-40 else 2
        steps = [step * ratio**rung for rung in range(3, -5, -1)]
        return [self._differences.slope({name: direction}, h, noise) for h in steps if h <= 0.25]

    def _prove(self, name: str, direction: torch.Tensor) -> Estimate | None:
        """The true slope and the error allowed, if steps of every size refute the gradient."""
        claimed = self._claim({name: direction})[0]
        ladder = self._ladder(name, direction)
        rung = min(range(len(ladder)), key=lambda each: ladder[each].error)
        best = ladder[rung]
        gap = abs(best.value - claimed)
        peak = self._gradients[name].abs().max().item() * direction.abs().max().item()
        allowed = _ERRORS * best.error + 8 * self._slack.roundoff * max(peak, abs(claimed))
        if not gap > allowed:
            return None
        neighbours = [*ladder[max(rung - 1, 0) : rung], *ladder[rung + 1 : rung + 2]]
        if not any(abs(n.value - best.value) + n.error < gap / 2 for n in neighbours):
            return None
        if any(abs(each.value - claimed) + each.error < gap / 2 for each in ladder):
            return None
        allowed += self._slack.along(name, direction)
        return Estimate(best.value, allowed) if gap > allowed else None

    def _check_not_finite(self, name: str) -> Discrepancy | None:
        """A NaN or infinite entry is wrong wherever the function has a clear, finite slope."""
        position = int(self._broken[name].nonzero()[0])
        scales = step_scales(self._differences.point[name])
        direction = torch.zeros_like(scales)
        direction[position] = length = scales[position].item()
        ladder = self._ladder(name, direction)
        first, second, *_ = sorted([*ladder, UNKNOWN], key=lambda each: each.error)
        typical = self._gradients[name].abs().max().item() * length
        doubt = second.error + abs(first.value - second.value)
        if doubt <= max(abs(first.value), typical) / 64 or doubt <= 1e-6:
            return Discrepancy(name, position, first.value / length, doubt / length)
        return None
