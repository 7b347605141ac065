"""The rule that decides whether one tensor is right, up to rounding."""

import math
from dataclasses import dataclass

import torch

from conformance.dtypes import is_inexact, roundoff, smallest_subnormal
from conformance.oracles.allowance import (
    FIRST_SAMPLES,
    Allowance,
    Key,
    Spread,
    as_wide_float,
    slope_of,
)

FLOOR = 8  # roundoffs of the largest entry that always pass
SLOPE_FLOOR = 6  # roundoffs of bias that always pass
DEVIATIONS = 6  # standard deviations of the sampled slope that pass
# Samples before a mismatch is believed, and before it is reported.
CONFIRMING_SAMPLES, THOROUGH_SAMPLES = 12, 48


@dataclass(frozen=True)
class BlindSpots:
    """Rounding that sampling cannot show, because it happens inside a compiled kernel."""

    relative: float = 0.0  # long sums
    absolute: float = 0.0  # cancellation
    zero_below: float = 0.0  # a truth this small is zero but for the oracle's own rounding,
    around_zero: float = 0.0  # and then this much is left of what cancelled


NO_BLIND_SPOTS = BlindSpots()


@dataclass
class Comparison:
    share: float  # the worst error as a share of its allowance; above 1 is wrong
    is_informative: bool  # zeros would not have passed
    resolution: float | None = None  # the smallest relative bias that would have shown
    allowed: torch.Tensor | None = None
    shares: torch.Tensor | None = None
    bias: float | None = None  # set when only the slope shows the error

    @property
    def is_wrong(self) -> bool:
        return self.share > 1


def floor_terms(allowance: Allowance, dtype: torch.dtype) -> tuple[float, float]:
    """The roundoff and the underflow threshold of a result of this dtype."""
    arithmetic = allowance.arithmetic
    if not is_inexact(dtype):
        return 0.0, 0.0
    tiny = max(smallest_subnormal(dtype), smallest_subnormal(arithmetic.dtype))
    if not arithmetic.per_entry:
        # Accelerators flush float32's subnormals to zero.
        tiny = max(tiny, min(torch.finfo(arithmetic.dtype).smallest_normal, 1.2e-38))
    return max(arithmetic.roundoff, roundoff(dtype)), 2 * tiny


def compare(
    got: torch.Tensor,
    truth: torch.Tensor,
    key: Key,
    allowance: Allowance,
    *,
    samples: int = CONFIRMING_SAMPLES,
    blind: BlindSpots = NO_BLIND_SPOTS,
    measure: bool = False,
) -> Comparison:
    """Judge each entry, then the slope of `got` against `truth`.

    `measure` asks for the resolution even where the answer is plainly right.
    """
    if not truth.numel():
        return Comparison(0.0, False)
    unit, tiny = floor_terms(allowance, got.dtype)
    limit = torch.finfo(got.dtype).max if is_inexact(got.dtype) else math.inf
    got, truth = as_wide_float(got), as_wide_float(truth).to(got.device)
    error, size = (got - truth).abs(), truth.abs()
    hidden, noise = blind.relative if unit else 0.0, blind.zero_below
    worst, peak = torch.stack([error.max(), size.max()]).tolist()
    per_entry = allowance.arithmetic.per_entry
    if not measure and math.isfinite(worst) and (peak > noise or not worst):
        if per_entry:
            share = (error / (FLOOR * unit * size + tiny)).nan_to_num_(0).max().item()
        else:
            share = worst and worst / (FLOOR * unit * peak + tiny or math.ulp(0))
        if share <= 1:
            return Comparison(share, peak > max(noise, 2 * tiny))

    valid = truth.isfinite()
    truth, size = truth.where(valid, 0), size.where(valid, 0)
    peak = size.max().item()
    if not per_entry:
        tiny += blind.around_zero if peak <= noise else blind.absolute
    floor = (FLOOR * unit + hidden) * (size if per_entry else peak) + tiny
    for count in sorted({FIRST_SAMPLES, CONFIRMING_SAMPLES, samples}):
        spread = allowance.spread(key, count)
        if spread is not None and spread.centre.shape != truth.shape:
            spread = None
        if spread is not None and not allowance.arithmetic.wide_range:
            if spread.largest.isinf().any():
                # An intermediate left the dtype's range, and a kernel's may surface elsewhere.
                return Comparison(0.0, False)
        reach, squaring = _reach(spread, count, unit, peak, per_entry)
        allowed = (reach + floor) * torch.ones_like(size)
        judged = valid & ((size + allowed < limit) | error.isfinite())
        shares = (error / allowed).masked_fill_((error == 0) | ~judged | allowed.isinf(), 0)
        shares.nan_to_num_(math.inf, math.inf)
        result = Comparison(
            shares.max().item(), bool((size > allowed).any()), None, allowed, shares
        )
        if unit and peak > max(noise, tiny):
            sampled = spread.typical_slope if spread else 0.0
            sampled = max(sampled, min(sampled * squaring, 2**-10))
            tolerance = DEVIATIONS * sampled + SLOPE_FLOOR * unit + hidden + tiny / peak
            bias = slope_of((got - truth).where(judged & error.isfinite(), 0), truth).item()
            if not result.is_wrong and abs(bias) > tolerance:
                result.bias = bias
            result.share = max(result.share, abs(bias) / tolerance)
            result.is_informative |= tolerance < 1
            result.resolution = tolerance if tolerance < 1 else None
        if not result.is_wrong:
            break
    return result


def _reach(
    spread: Spread | None, count: int, unit: float, peak: float, per_entry: bool
) -> tuple[torch.Tensor | float, float]:
    """What the samples allow each entry, and how badly the problem is conditioned."""
    if spread is None:
        return 0.0, 1.0
    if not unit:  # an integer that rounding can change at all may take any value
        return spread.largest.masked_fill(spread.largest > 0, math.inf), 1.0
    typical = spread.typical
    reach = 8 * typical if count == FIRST_SAMPLES else 3 * spread.largest
    if per_entry or not peak:
        return reach, 1.0
    # A few samples miss the spread of some entries by luck, but not that of the whole tensor.
    reach = reach + 4 * typical.nan_to_num(0, 0).mean()
    # An honest algorithm may square the condition number, as the one-pass variance does.
    squaring = min(max(typical.max().item() / (4 * unit * peak), 1.0), 64.0)
    return torch.maximum(reach, (reach * squaring).clamp_max(peak / 128)), squaring
