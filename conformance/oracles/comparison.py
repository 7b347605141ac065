"""The rule that decides whether one tensor is right, up to rounding."""

import math
from dataclasses import dataclass

import torch

from conformance.dtypes import is_inexact
from conformance.facts import Fact
from conformance.oracles import allowance_terms
from conformance.oracles.allowance import Allowance, Unsampled
from conformance.oracles.mismatch import Key
from conformance.oracles.samples import FIRST_SAMPLES, Spread, as_wide_float, slope_of

# Samples before a mismatch is believed, and before it is reported.
CONFIRMING_SAMPLES, THOROUGH_SAMPLES = 12, 48


@dataclass
class Comparison:
    share: float  # the worst error as a share of its tolerance; above 1 is wrong
    is_informative: bool  # zeros would not have passed
    resolution: float | None = None  # the smallest relative bias that would have shown
    allowed: torch.Tensor | None = None
    shares: torch.Tensor | None = None
    bias: float | None = None  # set when only the slope shows the error
    overflows: bool = False  # an intermediate leaves the dtype's range, so nothing was compared
    is_zero: bool = False  # the truth is, but for its own rounding
    is_partial: bool = False  # some entries of the truth are not finite
    needs: Fact = Fact.NONE  # why the allowance was widened for a second comparison, if it was

    @property
    def is_wrong(self) -> bool:
        return self.share > 1


def compare(
    got: torch.Tensor,
    truth: torch.Tensor,
    key: Key,
    allowance: Allowance,
    terms: Unsampled,
    samples: int,
    measure: bool,
) -> Comparison:
    """Judge each entry, then the slope of `got` against `truth`.

    `measure` asks for the resolution even where the answer is plainly right.
    """
    if not truth.numel():
        return Comparison(0.0, False, is_zero=True)
    unit, tiny = allowance.floor(got.dtype)
    limit = torch.finfo(got.dtype).max if is_inexact(got.dtype) else math.inf
    got, truth = as_wide_float(got), as_wide_float(truth).to(got.device)
    error, size = (got - truth).abs(), truth.abs()
    hidden, noise = terms.relative if unit else 0.0, terms.zero_below
    worst, peak = torch.stack([error.max(), size.max()]).tolist()
    per_entry = allowance.arithmetic.per_entry
    if not measure and math.isfinite(worst) and (peak > noise or not worst):
        if per_entry:
            share = (
                (error / (allowance_terms.ENTRY_FLOOR * unit * size + tiny))
                .nan_to_num_(0)
                .max()
                .item()
            )
        else:
            share = worst and worst / (
                allowance_terms.ENTRY_FLOOR * unit * peak + tiny or math.ulp(0)
            )
        if share > 1 and hidden and not per_entry:  # samples could only allow more
            bias = abs(slope_of(got - truth, truth).item())
            share = max(worst / (hidden * peak + tiny), bias / hidden)
        # In float8 the floor is half of the largest entry, which says too little.
        if share <= 1 and (allowance.arithmetic.rounds_constants or share < 1 / 8):
            is_zero = peak <= max(noise, 2 * tiny)
            return Comparison(share, not is_zero, is_zero=is_zero)

    valid = truth.isfinite()
    truth, size = truth.where(valid, 0), size.where(valid, 0)
    peak = size.max().item()
    is_partial = not valid.all()
    is_zero = not is_partial and peak <= max(noise, 2 * tiny)
    if not per_entry:
        tiny += terms.around_zero if peak <= noise else terms.absolute
    floor = (allowance_terms.ENTRY_FLOOR * unit + hidden) * (size if per_entry else peak) + tiny
    for count in sorted({FIRST_SAMPLES, CONFIRMING_SAMPLES, samples}):
        spread = allowance.samples.spread(key, count)
        if spread is not None and spread.centre.shape != truth.shape:
            spread = None
        if spread is not None and not allowance.arithmetic.wide_range:
            if allowance_terms.OVERFLOW_IS_UNJUDGED and spread.largest.isinf().any():
                return Comparison(0.0, False, overflows=True, is_partial=is_partial)
        reach, squaring = _reach(spread, count, unit, peak, per_entry)
        reach = reach * torch.ones_like(size)
        if count > FIRST_SAMPLES:
            reach = reach.where(reach <= size + floor, reach * allowance_terms.NO_DIGITS_LEFT)
        allowed = reach + floor
        judged = valid & ((size + allowed < limit) | error.isfinite())
        shares = (error / allowed).masked_fill_((error == 0) | ~judged | allowed.isinf(), 0)
        shares.nan_to_num_(math.inf, math.inf)
        result = Comparison(
            shares.max().item(), bool((size > allowed).any()), None, allowed, shares
        )
        result.is_zero, result.is_partial = is_zero, is_partial
        if unit and peak > max(noise, tiny):
            sampled = spread.typical_slope if spread else 0.0
            sampled = max(sampled, min(sampled * squaring, 2**-10))
            rounds_constants = allowance.arithmetic.rounds_constants
            lean = (
                allowance_terms.BIAS_FLOOR
                if rounds_constants
                else allowance_terms.FLOAT8_BIAS_FLOOR
            )
            least = allowance_terms.BIAS_DEVIATIONS * sampled + lean * unit
            least = least + hidden + tiny / peak
            bias = slope_of((got - truth).where(judged & error.isfinite(), 0), truth).item()
            if not result.is_wrong and abs(bias) > least:
                result.bias = bias
            result.share = max(result.share, abs(bias) / least)
            result.is_informative |= least < 1
            result.resolution = least if least < 1 else None
        if not result.is_wrong:
            break
    return result


def _reach(
    spread: Spread | None, count: int, unit: float, peak: float, per_entry: bool
) -> tuple[torch.Tensor | float, float]:
    """What the samples allow each entry, and how badly the problem is conditioned."""
    if spread is None:
        return 0.0, 1.0
    if not unit:
        flips = (spread.largest > 0) & allowance_terms.INTEGERS_MAY_FLIP
        return torch.zeros_like(spread.largest).masked_fill_(flips, math.inf), 1.0
    typical = spread.typical
    # The first samples only let a plainly right answer pass early.
    reach = (
        8 * typical if count == FIRST_SAMPLES else allowance_terms.SAMPLED_REACH * spread.largest
    )
    if per_entry or not peak:
        return reach, 1.0
    reach = reach + allowance_terms.SHARED_SPREAD * typical.nan_to_num(0, 0).mean()
    squaring = min(
        max(typical.max().item() / peak / (4 * unit), 1.0), allowance_terms.SQUARED_CONDITION
    )
    return torch.maximum(reach, (reach * squaring).clamp_max(peak / 128)), squaring
