"""The rule that decides whether one tensor is right, up to rounding.

Let u be the unit roundoff, and `peak` the largest true entry. Capitals are in `allowance_terms.py`.

1. The floor. A short formula errs by a few u of the values that it handles, and those are about as
   large as the largest result. Results below `tiny` underflow. So each entry may be off by

       floor = (ENTRY_FLOOR * u + hidden) * peak + tiny

   `hidden` stands for arithmetic that no sample can see: a solver's accuracy, or the inside of a
   compiled kernel. A contract may hold each entry to its own size, in place of `peak`. Most right
   answers are within the floor, and need nothing more.

2. The reach. A badly conditioned formula errs by more, and by how much is measured: each sample
   runs the model with every intermediate moved by about u. An entry is wrong if

       error > floor + reach

   where `reach` is a multiple of the entry's deviation in those runs. Four runs may pass an
   answer, and more are drawn before it fails.

3. The bias. Rounding errors mostly cancel over a tensor, and a wrong constant does not. So the
   least-squares slope of the error against the truth shows a factor far below the noise of any
   entry. The tensor is wrong if

       |slope| > BIAS_FLOOR * u + BIAS_DEVIATIONS * (the slope in those runs) + hidden + tiny / peak

   The right side is the resolution: the smallest relative error that would have shown.
"""

import math
from dataclasses import dataclass

import torch

from conformance.dtypes import is_inexact
from conformance.facts import Fact
from conformance.oracles import allowance_terms
from conformance.oracles.allowance import FIRST_SAMPLES, Allowance, Spread, as_wide_float, slope_of
from conformance.oracles.mismatch import Key

# Samples before a mismatch is believed, and before it is reported.
CONFIRMING_SAMPLES, THOROUGH_SAMPLES = 12, 48

_FLOAT8_SHARE = 1 / 8  # of the floor, which in float8 is half of the peak and says too little
_FIRST_REACH = 8  # times an entry's typical deviation in the first samples
_WELL_CONDITIONED = 4  # u of the peak: a deviation up to this means a condition number of 1
# Squaring the condition number raises the reach (over the peak) and the slope up to these.
_MOST_SQUARED_REACH, _MOST_SQUARED_SLOPE = 1 / 128, 2**-10


@dataclass
class Comparison:
    """The outcome of comparing one tensor with the truth."""

    share: float  # the worst error as a share of its allowance; above 1 is wrong
    is_informative: bool  # zeros would not have passed
    resolution: float | None = None  # the smallest relative bias that would have shown
    allowed: torch.Tensor | None = None  # each entry's allowance
    shares: torch.Tensor | None = None  # each entry's error as a share of that
    bias: float | None = None  # set when only the slope shows the error
    overflows: bool = False  # an intermediate leaves the dtype's range, so nothing was compared
    is_zero: bool = False  # the truth is zero, but for its own rounding
    is_partial: bool = False  # some entries of the truth are not finite
    needs: Fact = Fact.NONE  # why the allowance was widened for a second comparison, if it was

    @property
    def is_wrong(self) -> bool:
        return self.share > 1

    def add_bias(self, bias: float, allowed: float) -> None:
        """Add the judgement of the entries' common bias to that of the entries."""
        if not self.is_wrong and abs(bias) > allowed:
            self.bias = bias
        self.share = max(self.share, abs(bias) / allowed)
        if allowed < 1:
            self.is_informative, self.resolution = True, allowed


class TensorError:
    """The error of one tensor, and the three steps that judge it."""

    def __init__(
        self, got: torch.Tensor, truth: torch.Tensor, key: Key, allowance: Allowance
    ) -> None:
        self._key, self._allowance, self._arithmetic = key, allowance, allowance.arithmetic
        self._dtype = got.dtype
        self._unit, self._tiny = allowance.limits_of(got.dtype)
        self._hidden = allowance.hidden if self._unit else 0.0
        self._zero_below = allowance.zero_below(key)
        self._truth = as_wide_float(truth).to(got.device)
        self._signed = as_wide_float(got) - self._truth
        self._errors, self._sizes = self._signed.abs(), self._truth.abs()

    def judge(self, samples: int, measure: bool) -> Comparison:
        """Return the comparison with the truth, by at most so many rounding samples."""
        if not measure and (within_floor := self._within_floor()):
            return within_floor
        comparison = self._against_samples(samples, tail=0.0)
        if comparison.is_wrong and (tail := self._allowance.tail(self._key)):
            comparison = self._against_samples(samples, tail)
            comparison.needs = Fact.IN_A_TAIL
        return comparison

    def _within_floor(self) -> Comparison | None:
        """Return a passing comparison if the floor alone shows the tensor to be right."""
        worst, peak = self._errors.max().item(), self._sizes.max().item()
        if not math.isfinite(worst) or (worst and not peak > self._zero_below):
            return None
        relative = allowance_terms.ENTRY_FLOOR * self._unit
        if self._arithmetic.per_entry:
            floor = relative * self._sizes + self._tiny
            share = (self._errors / floor).nan_to_num_(0).max().item()
        else:
            share = worst / (relative * peak + self._tiny or math.ulp(0))
            if share > 1 and self._hidden:  # samples could only allow more
                bias = abs(slope_of(self._signed, self._truth).item())
                share = max(worst / (self._hidden * peak + self._tiny), bias / self._hidden)
        if share <= 1 and (self._arithmetic.rounds_constants or share < _FLOAT8_SHARE):
            return Comparison(share, not self._is_zero(peak), is_zero=self._is_zero(peak))
        return None

    def _against_samples(self, most_samples: int, tail: float) -> Comparison:
        """Return the comparison by floor, reach and bias. `tail` is added to the floor."""
        allowance, key, errors = self._allowance, self._key, self._errors
        is_known = self._truth.isfinite()
        truth, sizes = self._truth.where(is_known, 0), self._sizes.where(is_known, 0)
        peak, is_partial, tiny = sizes.max().item(), not is_known.all(), self._tiny
        if not self._arithmetic.per_entry:
            is_cancelled = peak <= self._zero_below
            tiny += tail + (allowance.around_zero(key) if is_cancelled else allowance.absolute(key))
        scale = sizes if self._arithmetic.per_entry else peak
        floor = (allowance_terms.ENTRY_FLOOR * self._unit + self._hidden) * scale + tiny
        largest_finite = torch.finfo(self._dtype).max if is_inexact(self._dtype) else math.inf

        for count in sorted({FIRST_SAMPLES, CONFIRMING_SAMPLES, most_samples}):
            spread = allowance.samples.spread(key, count)
            if spread and spread.centre.shape != truth.shape:
                spread = None
            if spread and self._overflows(spread):
                return Comparison(0.0, False, overflows=True, is_partial=is_partial)
            reach, condition = self._reach(spread, count, peak)
            if count > FIRST_SAMPLES:
                reach = reach.where(reach <= sizes + floor, reach * allowance_terms.NO_DIGITS_LEFT)
            allowed = reach.to(sizes) + floor
            # An entry may overflow if its allowance reaches past the dtype's range.
            is_judged = is_known & ((sizes + allowed < largest_finite) | errors.isfinite())
            is_right = (errors == 0) | ~is_judged | allowed.isinf()
            shares = (errors / allowed).masked_fill_(is_right, 0).nan_to_num_(math.inf, math.inf)
            comparison = Comparison(
                share=shares.max().item(),
                is_informative=bool((sizes > allowed).any()),
                allowed=allowed,
                shares=shares,
                is_zero=not is_partial and self._is_zero(peak),
                is_partial=is_partial,
            )
            if self._unit and peak > max(self._zero_below, tiny):
                bias = slope_of(self._signed.where(is_judged & errors.isfinite(), 0), truth).item()
                comparison.add_bias(bias, self._allowed_bias(spread, condition) + tiny / peak)
            if not comparison.is_wrong:
                break
        return comparison

    def _is_zero(self, peak: float) -> bool:
        return peak <= max(self._zero_below, 2 * self._tiny)

    def _overflows(self, spread: Spread) -> bool:
        is_limited = allowance_terms.OVERFLOW_IS_UNJUDGED and not self._arithmetic.wide_range
        return is_limited and bool(spread.largest.isinf().any())

    def _reach(self, spread: Spread | None, count: int, peak: float) -> tuple[torch.Tensor, float]:
        """Return what the samples allow each entry, and the condition number that they show."""
        if spread is None:
            return torch.zeros_like(self._sizes), 1.0
        if not self._unit:
            may_flip = (spread.largest > 0) & allowance_terms.INTEGERS_MAY_FLIP
            return torch.zeros_like(spread.largest).masked_fill_(may_flip, math.inf), 1.0
        typical = spread.typical
        if count == FIRST_SAMPLES:
            reach = _FIRST_REACH * typical
        else:
            reach = allowance_terms.SAMPLED_REACH * spread.largest
        if self._arithmetic.per_entry or not peak:
            return reach, 1.0
        reach = reach + allowance_terms.SHARED_SPREAD * typical.nan_to_num(0, 0).mean()
        # A kernel may expand a square that the model does not, which costs this factor once more.
        condition = typical.max().item() / peak / (_WELL_CONDITIONED * self._unit)
        condition = min(max(condition, 1.0), allowance_terms.SQUARED_CONDITION)
        squared = (reach * condition).clamp_max(_MOST_SQUARED_REACH * peak)
        return torch.maximum(reach, squared), condition

    def _allowed_bias(self, spread: Spread | None, condition: float) -> float:
        sampled = spread.typical_slope if spread else 0.0
        sampled = max(sampled, min(sampled * condition, _MOST_SQUARED_SLOPE))
        is_float8 = not self._arithmetic.rounds_constants
        floor = allowance_terms.FLOAT8_BIAS_FLOOR if is_float8 else allowance_terms.BIAS_FLOOR
        return allowance_terms.BIAS_DEVIATIONS * sampled + floor * self._unit + self._hidden
