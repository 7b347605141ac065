"""How far rounding may move a right answer: what samples show, and what they cannot.

A sample is one wide run of the model, with the errors of `rounding.py` added to each intermediate.
`comparison.py` explains how the terms add up. u is the unit roundoff.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from conformance.boundary import Raised
from conformance.dtypes import REAL, is_inexact, roundoff, smallest_subnormal, widen
from conformance.execution.dispatch import Exhausted, Interceptor
from conformance.execution.function import Answer, Function, promote
from conformance.oracles import allowance_terms
from conformance.oracles.differences import as_vector, finite_sizes, is_double, per_real
from conformance.oracles.mismatch import Key, Part, parts
from conformance.oracles.rounding import Arithmetic, Nearest, Rounding
from conformance.oracles.sources import Oracle, Point
from conformance.trees import Tensors

FIRST_SAMPLES = 4  # these have errors of their true size, and the later ones larger errors
_FEWEST_SAMPLES = FIRST_SAMPLES + 2
_MOST_CALLS = 12_000  # primitives in all samples, so a model that loops in Python gets fewer
_LONG_RUN = 1_000  # primitives, after which the noise may be what keeps a loop going
_LONGER_RUN = 1.5  # times the primitives of a run without noise

_ZERO_OUTPUT_BELOW = 2**-44  # of the largest input: what a float64 run leaves of a zero
_ZERO_GRADIENT_ROUNDOFFS = 2**12  # the same of the largest cotangent, in the oracle's roundoffs,
_ZERO_GRADIENT_AT_MOST = 2**-18  # and at most this share of it
_LARGEST_TERMS = 2**8  # times the largest cotangent: a bound on the terms of a gradient
_LARGE_INPUT = 4  # the root mean square above which an input may lie in a function's tail

# A slope along a direction averages many entries, so it gets less than each entry does.
_SLOPE_ZERO_SHARE = 1 / 16  # of `around_zero`
_SLOPE_ABSOLUTE_SHARE = 1 / 32  # of `absolute`
_SCATTER_DEVIATIONS = 16  # of an entry, in only the first samples
_SLOPE_DEVIATIONS = 8  # of the samples' bias
_OUTPUT_DEVIATIONS = 4
_JUMPED = 1 / 16  # of a tensor's largest entry: samples that differ more took another branch
_SCATTER_AFTER_JUMP = 8  # roots of u, of the largest entry


@contextmanager
def _unfused() -> Iterator[None]:
    """Turn off fused attention and cuDNN, which would hide their intermediates."""
    before, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.cudnn.enabled = before


def as_wide_float(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor in float64 or complex128, even if it holds integers."""
    return widen(tensor) if tensor.is_complex() else tensor.double()


def slope_of(error: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
    """Return the least-squares factor by which `truth` explains `error`."""
    unit = (truth / truth.abs().max()).flatten()
    return torch.vdot(unit, error.flatten()).real / torch.vdot(unit, truth.flatten()).real


class Spread:
    """Running statistics of one tensor's deviations. A sample that is not finite is infinite."""

    def __init__(self, centre: torch.Tensor) -> None:
        self.centre = as_wide_float(centre).nan_to_num(0, 0, 0)  # the tensor without added errors
        self._is_finite = centre.isfinite()
        peak = self.centre.abs().max()
        self.scale = peak.where(peak > 0, 1)
        self.total = torch.zeros_like(self.centre)  # the sum of each entry's deviations
        self._squares = torch.zeros_like(self.centre.real)  # in units of `scale`, to stay in range
        self.largest = torch.zeros_like(self.centre.real)
        self.slopes: list[torch.Tensor] = []  # the bias of each sample

    def add(self, sample: torch.Tensor, gain: float) -> None:
        """Record a sample whose errors were `gain` times their true size."""
        deviation = (as_wide_float(sample) - self.centre).where(self._is_finite, 0)
        size = deviation.abs().nan_to_num_(math.inf, math.inf)
        torch.maximum(self.largest, size, out=self.largest)
        self._squares += size.div_(self.scale * gain).square_()
        deviation.nan_to_num_(0, 0, 0)
        self.total += deviation
        self.slopes.append(slope_of(deviation, self.centre).nan_to_num(0) / gain)

    @property
    def typical(self) -> torch.Tensor:
        """The root mean square of each entry's deviation."""
        return (self._squares / max(len(self.slopes), 1)).sqrt_() * self.scale

    @property
    def typical_slope(self) -> float:
        """The root mean square of the samples' bias."""
        return torch.stack(self.slopes).square().mean().sqrt().item() if self.slopes else 0.0


class RoundingSamples:
    """The samples at one point. They are drawn on demand, since most right answers need none."""

    def __init__(
        self, model: Function, arithmetic: Arithmetic, point: Point, centre: Answer | None = None
    ) -> None:
        self.arithmetic, self.point = arithmetic, point
        self._model, self._centre = model, centre
        self._count, self._most = 0, math.inf
        self._can_intercept = arithmetic.intercepts
        self._patience = _LONG_RUN  # primitives, after which a sample is broken off
        self._ends_in_noise = True  # false for a loop that converges only without added errors

    def spread(self, key: Key, samples: int) -> Spread | None:
        """Return a tensor's statistics over so many samples, or None if the model lacks it."""
        while self._spreads and self._count < min(samples, self._most):
            self._sample()
        return self._spreads.get(key)

    @cached_property
    def _spreads(self) -> dict[Key, Spread]:
        try:
            centre = self._centre or self._model.answer(*self.point)
        except Raised:  # torch may refuse an input that the closed form takes
            return {}
        return {key: Spread(part) for key, part in parts(centre).items() if part.numel()}

    def _sample(self) -> None:
        """Run the model once more, and add its answer to the statistics."""
        self._count += 1
        rounding = self._rounding(self._count)
        inputs, cotangents = self._disturbed(rounding)
        mode = rounding if self._ends_in_noise else Nearest(self.arithmetic, 0, gain=0)
        mode.patience, sample = self._patience, None
        watching = mode.active() if self._can_intercept else nullcontext()
        # Patience may also run out in our own copies, between the forward and the backward.
        with suppress(Raised, Exhausted), _unfused(), watching:
            sample = parts(self._model.answer(inputs, cotangents, self.point.wrt))
        if mode.is_exhausted:
            self._prepare_retry()
            return
        if sample is None:
            # A model that cannot run under interception still shows the effect of its inputs.
            self._can_intercept &= any(spread.slopes for spread in self._spreads.values())
            return
        self._most = max(_FEWEST_SAMPLES, _MOST_CALLS / max(mode.cost.calls, 1))
        for key, spread in self._spreads.items():
            if key in sample and sample[key].shape == spread.centre.shape:
                spread.add(sample[key], rounding.gain)

    def _rounding(self, number: int) -> Rounding:
        """Return the errors of the sample with this number, counted from 1."""
        if number <= FIRST_SAMPLES:
            return Rounding(self.arithmetic, number)
        is_half = self.arithmetic.dtype.itemsize == 2 and not self.arithmetic.wide_range
        if is_half and allowance_terms.ROUNDS_TO_NEAREST and number == FIRST_SAMPLES + 1:
            return Nearest(self.arithmetic, number)
        return Rounding(self.arithmetic, number, allowance_terms.LATER_GAIN)

    def _disturbed(self, rounding: Rounding) -> tuple[Tensors, Tensors]:
        """Return the point's inputs and cotangents, each moved by one rounding."""
        inputs, cotangents = (promote(tensors, self._model.precision) for tensors in self.point[:2])
        for name, tensor in inputs.items():
            # Constant whole numbers are labels, which are exact and may be tested for equality.
            may_be_labels = name not in self.point.wrt and tensor.dtype in REAL
            if not (may_be_labels and torch.equal(tensor, tensor.round())):
                inputs[name] = rounding.disturb(tensor)
        for name, cotangent in cotangents.items():
            cotangents[name] = rounding.disturb(cotangent, biased=False)
        return inputs, cotangents

    def _prepare_retry(self) -> None:
        """Have a broken-off sample drawn again: with more patience, or else without noise."""
        if not self._ends_in_noise:  # a loop that waits for an exact value may miss it even so
            self._most = min(self._most, _FEWEST_SAMPLES)
            return
        self._count -= 1
        if self._patience > _LONG_RUN:
            self._ends_in_noise = False
            return
        meter = Interceptor()
        with suppress(Raised), _unfused(), meter.active():
            self._model.answer(*self.point)
        self._patience += 1 + int(_LONGER_RUN * meter.cost.calls)


class Allowance:
    """The terms of the allowance at one point. `outputs` are the oracle's there."""

    def __init__(
        self, samples: RoundingSamples, oracle: Oracle, oracle_roundoff: float, outputs: Tensors
    ) -> None:
        self.samples, self.arithmetic, self.point = samples, samples.arithmetic, samples.point
        self._oracle, self._oracle_roundoff, self._outputs = oracle, oracle_roundoff, outputs
        # Whether the model may have intermediates that no sample sees.
        self._is_opaque = self.arithmetic.is_foreign or not self.arithmetic.is_of_reference

    def limits_of(self, dtype: torch.dtype) -> tuple[float, float]:
        """Return the roundoff and the underflow threshold of a result of this dtype."""
        if not is_inexact(dtype):
            return 0.0, 0.0
        tested = self.arithmetic.dtype
        tiny = max(smallest_subnormal(dtype), smallest_subnormal(tested))
        if not self.arithmetic.per_entry:
            flushed = min(torch.finfo(tested).smallest_normal, allowance_terms.FLUSHED_BELOW)
            tiny = max(tiny, flushed)
        return max(self.arithmetic.roundoff, roundoff(dtype)), 2 * tiny

    @cached_property
    def hidden(self) -> float:
        """The relative error of a solver, and of long formulas and sums that no sample sees."""
        if not self._is_opaque:
            return self.arithmetic.accuracy
        extents = (extent for tensor in self.point.inputs.values() for extent in tensor.shape)
        longest_sum = allowance_terms.HIDDEN_SUM * max(extents, default=0)
        roundings = allowance_terms.HIDDEN_ROUNDINGS + longest_sum
        return self.arithmetic.accuracy + self.arithmetic.sum_roundoff * roundings

    def absolute(self, key: Key) -> float:
        """Return the absolute error that cancellation may leave where no sample sees it."""
        part, name = key
        if part is Part.OUTPUT or not self._is_opaque:
            return 0.0
        input_size = _total_size(self.point.inputs[name])
        if not input_size:
            return 0.0
        # By dimensional analysis, the terms of a gradient are about this large.
        terms = min(self._loss_size / input_size, _LARGEST_TERMS * self._largest_cotangent)
        return allowance_terms.HIDDEN_CANCELLATION * self.arithmetic.sum_roundoff * terms

    def zero_below(self, key: Key) -> float:
        """Return the size up to which a true tensor is zero, but for the oracle's own rounding."""
        if key[0] is Part.OUTPUT:
            return _ZERO_OUTPUT_BELOW * self._largest_opaque_input
        share = min(_ZERO_GRADIENT_ROUNDOFFS * self._oracle_roundoff, _ZERO_GRADIENT_AT_MOST)
        return share * self._largest_cotangent

    def around_zero(self, key: Key) -> float:
        """Return what rounding may leave of a tensor whose terms cancel to zero."""
        unit = self.arithmetic.sum_roundoff
        if key[0] is Part.OUTPUT:
            return allowance_terms.ZERO_OUTPUT * unit * self._largest_opaque_input
        share = allowance_terms.ZERO_GRADIENT * unit + self.arithmetic.accuracy
        return share * self._largest_cotangent

    def tail(self, key: Key) -> float:
        """Return the absolute error that a result would have if large inputs were about 1."""
        peak = self._peaks_at_unit_scale.get(key, 0.0)
        return allowance_terms.TAIL * self.arithmetic.roundoff * peak

    def zero_slope(self, name: str) -> float:
        """Return the size up to which a gradient may be nothing but rounding."""
        return _SLOPE_ZERO_SHARE * self.around_zero((Part.GRADIENT, name))

    def scatter(self, name: str) -> torch.Tensor:
        """Return how far a gradient's samples differ among themselves, as a flat real vector.

        Their distance from the point's own gradient would not do, since that may be wrong.
        """
        spread = self.samples.spread((Part.GRADIENT, name), FIRST_SAMPLES)
        like = self.point.inputs[name]
        if spread is None or not spread.slopes:
            return torch.zeros_like(as_vector(like))
        mean = (spread.total / len(spread.slopes)).abs()
        variance = (spread.typical.square() - mean.square()).nan_to_num(math.inf, math.inf)
        return per_real(_SCATTER_DEVIATIONS * variance.clamp_min(0).sqrt(), like)

    def along(self, name: str, gradient: torch.Tensor, direction: torch.Tensor) -> float:
        """Return the allowance for the slope that a flat gradient gives along a direction."""
        key, peak = (Part.GRADIENT, name), gradient.abs().max().item()
        scatter, most_bias = self.scatter(name), math.inf
        if scatter.max() > _JUMPED * peak and self._samples_have_jumped:
            most_bias = self.arithmetic.roundoff**0.5
            scatter = scatter.clamp_max(_SCATTER_AFTER_JUMP * most_bias * peak)
        if 0 < peak <= self.zero_slope(name):
            per_entry = scatter + self.zero_slope(name)
        else:
            per_entry = scatter + _SLOPE_ABSOLUTE_SHARE * self.absolute(key)
        allowed = torch.linalg.vector_norm((per_entry * direction).nan_to_num(0, math.inf)).item()
        spread = self.samples.spread(key, FIRST_SAMPLES)
        if spread and len(spread.slopes) > 1:
            bias = min(torch.stack(spread.slopes).std().item(), most_bias)
            allowed += _SLOPE_DEVIATIONS * bias * abs((gradient @ direction).item())
        allowed += self.arithmetic.constant_error * (gradient * direction).abs().sum().item()
        return allowed + self.arithmetic.accuracy * (peak * direction.abs().sum().item())

    def output_noise(self, unit: float) -> Tensors:
        """Return how far each output entry is rounded in a run whose roundoff is `unit`."""
        noise, factor = {}, _OUTPUT_DEVIATIONS * unit / self.arithmetic.roundoff
        for name, cotangent in self.point.cotangents.items():
            output = widen(self._outputs[name]).to(cotangent.device)
            spread = self.samples.spread((Part.OUTPUT, name), FIRST_SAMPLES)
            if spread and spread.centre.shape == output.shape:
                noise[name] = (spread.typical * factor).to(output)
            else:
                noise[name] = torch.zeros_like(output)
        return noise

    @cached_property
    def _samples_have_jumped(self) -> bool:
        """Whether samples took another branch or sign, which a float64 oracle here does not."""
        if not is_double(self._oracle_roundoff):
            return False
        keys = ((Part.OUTPUT, name) for name in self.point.cotangents)
        spreads = filter(None, (self.samples.spread(key, FIRST_SAMPLES) for key in keys))
        return any(spread.typical.max() > _JUMPED * spread.scale for spread in spreads)

    @cached_property
    def _largest_cotangent(self) -> float:
        return _largest(self.point.cotangents.values())

    @cached_property
    def _largest_opaque_input(self) -> float:
        """The largest input entry, or zero if the samples see all that happens to the inputs."""
        if not self._is_opaque:
            return 0.0
        return _largest(self.point.inputs[name] for name in self.point.wrt)

    @cached_property
    def _loss_size(self) -> float:
        """The sum of the absolute terms of <output, cotangent>."""
        return sum(
            _total_size(cotangent * self._outputs[name].to(cotangent.device))
            for name, cotangent in self.point.cotangents.items()
        )

    @cached_property
    def _peaks_at_unit_scale(self) -> dict[Key, float]:
        """The largest entry of each result, once the large inputs are scaled down to about 1."""
        inputs, cotangents, wrt = self.point
        scales = {name: widen(inputs[name]).abs().square().mean().sqrt().item() for name in wrt}
        large = [name for name in wrt if _LARGE_INPUT < scales[name] < math.inf]
        if not large or self.arithmetic.per_entry:
            return {}
        scaled = {name: inputs[name] / scales[name] for name in large}
        try:
            answer = self._oracle.answer(inputs | scaled, cotangents, wrt)
        except Raised:  # the scaled inputs are outside the domain
            return {}
        return {
            key: finite_sizes(tensor).max().item()
            for key, tensor in parts(answer).items()
            if tensor.numel() and is_inexact(tensor.dtype)
        }


def _largest(tensors: Iterable[torch.Tensor]) -> float:
    """Return the largest absolute entry, or zero if any is not finite."""
    peaks = [tensor.abs().max().item() for tensor in tensors if tensor.numel()]
    return max(peaks, default=0.0) if math.isfinite(sum(peaks)) else 0.0


def _total_size(tensor: torch.Tensor) -> float:
    return finite_sizes(widen(tensor)).sum().item()
