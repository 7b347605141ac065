"""Judging a gradient where the function may not be smooth, by the gradients all around it.

At a kink, such as `relu` at 0, there is no derivative, and any subgradient is right. Subgradients
are the weighted means of the gradients at points arbitrarily near. So one entry of a right gradient
lies within the range [low, high] that the entry takes at the near neighbours. The width of that
range, near and far (see `neighbourhood.py`), says what kind of point this is:

    smooth  The near range is `FARTHER` times narrower than the far one.
    kink    Both are equally wide.
    pole    The near slopes are larger than the far ones, as for `sqrt` at 0. Nothing is judged.
    eps     The near range is wider than the far one. A tiny constant bends the function here, and
            the far slope is the one that counts.

A few neighbours show only part of the true range. A value outside it is still right in three cases:

1. Entries are tied, as in the `max` of equal values. Any of them may take the slope of another, so
   they pool their ranges, and more neighbours are drawn.
2. Many kinks meet, as when a whole layer's units are at zero. The neighbours then show slopes
   between the two ends, and the range counts `MANY_SIDES` times.
3. One input decides several inner kinks at once. Autograd takes a side at each on its own, and adds
   them up. Breaking the inner ties at random shows such sums.

The ranges of single entries are not enough: two tied maxima may each take a slope of 1, but not
both. Along a direction that keeps the ties, the function is smooth. There all subgradients give one
slope, and `unshared_entry` compares with that.

All gradients here are flat real vectors.
"""

import math
from dataclasses import dataclass, replace

import torch

from conformance.facts import Fact
from conformance.oracles import allowance_terms
from conformance.oracles.differences import flat, push
from conformance.oracles.mismatch import Slope
from conformance.oracles.neighbourhood import FARTHER, PAIRS, Neighbourhood, Slopes
from conformance.oracles.numerical import tie_keeping_direction
from conformance.trees import Tensors

_NARROWER = 4  # times: between the ratio of the widths at a kink, 1, and at a smooth point, FARTHER
_POLE_GROWTH = 2  # times the far slopes
_DRIFTS = 4  # times the shift of the range from near to far, which is what curvature explains
_INNER_SHARE = 1 / 64  # of the width: a slope this far from both ends lies between them
_VISIBLE_KINK = 1 / 16  # of the allowance: the narrowest range that rounding may be hiding
_RIDGE_WIDTHS = 8  # times the range of the neighbours' slopes along the ties
_MOST_SUSPECTS = 4  # entries that are examined closely
_PAIRS_AT_A_TIE = 40
_LARGEST_FOR_MORE_PAIRS = 2**14  # entries


@dataclass
class SuspectGradient:
    """A gradient that differs from the oracle's or from a neighbour's, perhaps only at kinks."""

    neighbourhood: Neighbourhood
    name: str
    got: torch.Tensor
    allowed: torch.Tensor
    truth: torch.Tensor | None = None  # the gradient at the point itself, if it can be trusted

    def unsupported_entry(self, wrong: torch.Tensor) -> Slope:
        """Return one of the `wrong` entries. It has a singularity only if they all have one."""
        groups = flat(self.neighbourhood.inputs[self.name]).unique(return_inverse=True)[1]
        slopes, is_kinked = self._slopes(pairs=1)
        if self.truth is None or is_kinked.any() or groups.max() + 1 < len(groups):
            slopes, is_kinked = self._slopes(PAIRS)
        # Equal inputs pool their ranges if any of them is on a kink.
        is_pooled = _among_equals(is_kinked.long(), groups, "amax").bool()
        low, high = slopes.near.amin(0), slopes.near.amax(0)
        low = _among_equals(low, groups, "amin").where(is_pooled, low)
        high = _among_equals(high, groups, "amax").where(is_pooled, high)

        # How far each entry is outside its range, in allowances. Up to 1 is within.
        excess = torch.maximum(low - self.got, self.got - high) / self.allowed
        excess = excess.nan_to_num(math.inf, math.inf)
        excess = excess.where(wrong & slopes.near.isfinite().all(0), -math.inf)
        if self.truth is not None:  # off a kink, differing from the truth is enough
            excess = excess.where(is_pooled | ~wrong, math.inf)
        # Only a few entries are examined, and poles must not take the place of the others.
        excess = excess.where(~_is_pole(slopes), -math.inf)

        first = int(wrong.nonzero()[0])
        explained = _between(self.name, first, low[first].item(), high[first].item(), Fact.KINK)
        for position in excess.topk(min(_MOST_SUSPECTS, len(excess))).indices.tolist():
            if excess[position] <= 1:
                break
            slope = self._examine(position, slopes)
            if not slope.singularity and is_pooled[position]:
                # Of the ways to order several tied values, a few neighbours show only a few.
                pairs = _PAIRS_AT_A_TIE if len(excess) <= _LARGEST_FOR_MORE_PAIRS else PAIRS
                slopes = slopes.joined(self.neighbourhood.slopes(self.name, pairs))
                slope = self._examine(position, slopes)
            if not slope.singularity:
                return slope
            if slope.singularity is Fact.JUMP:
                explained = slope
        return explained

    def _slopes(self, pairs: int) -> tuple[Slopes, torch.Tensor]:
        """Return the neighbours' gradients, with the truth among them, and where they kink."""
        slopes = self.neighbourhood.slopes(self.name, pairs)
        if self.truth is not None:
            slopes = slopes.joined(Slopes(self.truth[None], self.truth[None]))
        smooth_width = torch.maximum(_width(slopes.far) / _NARROWER, self.allowed)
        return slopes, ~(_width(slopes.near) <= smooth_width)

    def _examine(self, position: int, known: Slopes) -> Slope:
        """Return one entry's range, with the singularity that makes its value right, if any."""
        name, neighbourhood, is_trusted = self.name, self.neighbourhood, self.truth is not None
        alone, _ = push(neighbourhood.inputs[name], position)
        slopes = known.at(position).joined(neighbourhood.slopes_along(name, alone).at(position))
        near, far = slopes
        low, high = near.min().item(), near.max().item()
        width, far_width = high - low, _width(far).item()
        value, allowed = self.got[position].item(), self.allowed[position].item()
        unsupported = _between(name, position, low, high)
        at_kink = replace(unsupported, singularity=Fact.KINK)
        at_jump = replace(unsupported, singularity=Fact.JUMP)

        if is_trusted and width <= max(far_width / _NARROWER, allowed):
            # The point is smooth, so the mismatch stands, unless it is a NaN from a jump.
            is_spread = math.isnan(value) and neighbourhood.jumps_behind(is_finite=False)
            return at_jump if is_spread else unsupported
        if not math.isfinite(width + far.sum().item()) or _is_pole(slopes):
            return at_kink
        drift = max(abs(far.min().item() - low), abs(far.max().item() - high))
        gap = max(low - value, value - high) if math.isfinite(value) else math.inf
        if gap <= allowed + _DRIFTS * drift:
            return at_kink
        if neighbourhood.passes_a_jump(name, position, math.isfinite(value)):
            return at_jump
        if width > _NARROWER * far_width:  # an `eps`
            return _between(name, position, far.mean().item(), far.mean().item())
        # The truth is no side: a convention, such as 0 for `abs`, lies between the sides.
        has_many_sides = _count_inner(near, allowed) > (1 if is_trusted else 0)
        if has_many_sides and gap < allowance_terms.MANY_SIDES * width:
            return at_kink
        # Rounding crosses the kinks too, and so the allowance may be wider than the range.
        is_kink = width > min(allowed, max(far_width / _NARROWER, _VISIBLE_KINK * allowed))
        if is_kink and math.isfinite(value) and self._is_sum_of_sides(position, value, allowed):
            return at_kink
        return unsupported

    def _is_sum_of_sides(self, position: int, value: float, allowed: float) -> bool:
        """Return whether inner kinks, each taking a side of its own, can add up to this value."""
        neighbourhood = self.neighbourhood
        answers = neighbourhood.with_ties_broken(FARTHER)
        if not answers:
            return False
        sums = neighbourhood.rows(answers, self.name)[:, position]
        low, high = sums.min().item(), sums.max().item()
        unseen = high - low if _count_inner(sums, allowed) > 1 else 0.0
        if not max(low - value, value - high) <= allowed + unseen:
            return False
        # The sides of a kink stay put under stronger noise. A quotient of tiny numbers does not.
        noisier = neighbourhood.rows(neighbourhood.with_ties_broken(FARTHER**2), self.name)
        return bool(_width(noisier[:, position]) <= FARTHER / _NARROWER * (high - low) + allowed)


def unshared_entry(neighbourhood: Neighbourhood, got: Tensors, allowed: Tensors) -> Slope | None:
    """Return the entry that is most to blame, if the shares of tied entries do not add up."""
    ridge = {name: tie_keeping_direction(neighbourhood.inputs[name], 0) for name in got}
    slopes = {name: neighbourhood.slopes(name, PAIRS) for name in got}
    along = torch.stack([(torch.cat(slopes[name]) @ ridge[name]).cpu() for name in got]).sum(0)
    claimed = sum((got[name] @ ridge[name]).item() for name in got)
    rounding = sum((allowed[name] * ridge[name]).abs().sum().item() for name in got)
    if not abs(claimed - along.mean()) > _RIDGE_WIDTHS * _width(along) + rounding:
        return None
    excess = {name: ((got[name] - slopes[name].near.mean(0)) * ridge[name]).abs() for name in got}
    worst = max(excess, key=lambda name: excess[name].max().item())
    position = int(excess[worst].argmax())
    low, high = slopes[worst].near[:, position].aminmax()
    jump = Fact.of(JUMP=neighbourhood.jumps_behind(is_finite=True))
    return replace(_between(worst, position, low.item(), high.item(), jump), is_shared=True)


def _between(
    name: str, position: int, low: float, high: float, singularity: Fact = Fact.NONE
) -> Slope:
    middle, radius = (low + high) / 2, (high - low) / 2
    return Slope(name, position, middle, radius, sides=(low, high), singularity=singularity)


def _width(rows: torch.Tensor) -> torch.Tensor:
    return rows.amax(0) - rows.amin(0)


def _is_pole(slopes: Slopes) -> torch.Tensor:
    return slopes.near.abs().amax(0) > _POLE_GROWTH * slopes.far.abs().amax(0)


def _count_inner(slopes: torch.Tensor, allowed: float) -> int:
    """Return how many of one entry's slopes lie clearly between the lowest and the highest."""
    depth = torch.minimum(slopes - slopes.min(), slopes.max() - slopes)
    return int((depth > _INNER_SHARE * _width(slopes) + allowed).sum())


def _among_equals(values: torch.Tensor, groups: torch.Tensor, reduction: str) -> torch.Tensor:
    """Return, for each entry, the reduction of the values in its group."""
    return values.scatter_reduce(0, groups, values, reduction, include_self=False)[groups]
