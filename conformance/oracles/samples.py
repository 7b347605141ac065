"""How far rounding can move each entry of an answer, measured by sampling it.

A sample is one wide run of the model, with the errors of `rounding.py` added to each intermediate.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from conformance.boundary import Raised
from conformance.dtypes import REAL, widen
from conformance.execution.dispatch import Exhausted, Interceptor
from conformance.execution.function import Answer, Function, promote
from conformance.oracles import allowance_terms
from conformance.oracles.mismatch import Key, parts
from conformance.oracles.rounding import Arithmetic, Nearest, Rounding, Settling
from conformance.oracles.sources import Point
from conformance.trees import Tensors

FIRST_SAMPLES = 4  # these have errors of their true size, and the later ones larger errors
_FEWEST_SAMPLES = FIRST_SAMPLES + 2
_MOST_CALLS = 12_000  # primitives in all samples, so a model that loops in Python gets fewer
_LONG_RUN = 1_000  # primitives, after which the noise may be what keeps a loop going
_LONGER_RUN = 1.5  # times the primitives of a run without noise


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
        self._can_intercept = True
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
        mode = rounding if self._ends_in_noise else Settling(self.arithmetic.dtype)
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
