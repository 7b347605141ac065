"""How far honest rounding can move each entry of an answer, measured by sampling it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass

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

FIRST_SAMPLES = 4
_MOST_CALLS = 12_000  # a model that loops in Python gets fewer samples
_LONG_RUN = 1_000  # primitives, after which the noise may be what keeps a loop going


@contextmanager
def _unfused() -> Iterator[None]:
    """Fused attention and cuDNN would hide their intermediates."""
    before, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.cudnn.enabled = before


def as_wide_float(tensor: torch.Tensor) -> torch.Tensor:
    return widen(tensor) if tensor.is_complex() else tensor.double()


def slope_of(error: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
    """The least-squares factor by which `truth` explains `error`."""
    unit = (truth / truth.abs().max()).flatten()
    return torch.vdot(unit, error.flatten()).real / torch.vdot(unit, truth.flatten()).real


def _are_labels(constant: torch.Tensor) -> bool:
    """Whole numbers are exact, and a kernel may test them for equality."""
    return constant.dtype in REAL and torch.equal(constant, constant.round())


@dataclass
class Spread:
    """Running statistics of one tensor's deviations. A sample that is not finite is infinite."""

    centre: torch.Tensor
    total: torch.Tensor
    squares: torch.Tensor  # in units of `scale`, which keeps them in range
    largest: torch.Tensor
    scale: torch.Tensor
    slopes: list[torch.Tensor]

    @classmethod
    def around(cls, centre: torch.Tensor) -> "Spread":
        finite = as_wide_float(centre).nan_to_num(0, 0, 0)
        zeros = torch.zeros_like(finite.real)
        scale = finite.abs().max()
        return cls(
            finite, torch.zeros_like(finite), zeros, zeros.clone(), scale.where(scale > 0, 1), []
        )

    def add(self, sample: torch.Tensor, gain: float, was_finite: torch.Tensor) -> None:
        deviation = (as_wide_float(sample) - self.centre).where(was_finite, 0)
        size = deviation.abs().nan_to_num_(math.inf, math.inf)
        torch.maximum(self.largest, size, out=self.largest)
        self.squares += size.div_(self.scale * gain).square_()
        deviation.nan_to_num_(0, 0, 0)
        self.total += deviation
        self.slopes.append(slope_of(deviation, self.centre).nan_to_num(0) / gain)

    @property
    def typical(self) -> torch.Tensor:
        """The root mean square of each entry's deviation."""
        return (self.squares / max(len(self.slopes), 1)).sqrt_() * self.scale

    @property
    def typical_slope(self) -> float:
        return torch.stack(self.slopes).square().mean().sqrt().item() if self.slopes else 0.0


class RoundingSamples:
    """They are drawn only when asked for: most right answers are close enough without."""

    def __init__(
        self, model: Function, arithmetic: Arithmetic, point: Point, centre: Answer | None = None
    ) -> None:
        self.arithmetic, self.point = arithmetic, point
        self.count = 0
        self._model = model
        self._centre = centre
        self._spreads: dict[Key, Spread] = {}
        self._finite: dict[Key, torch.Tensor] = {}
        self._can_intercept = True
        self._affordable = math.inf
        self._patience, self._settles = _LONG_RUN, True

    def spread(self, key: Key, samples: int) -> Spread | None:
        """None where the model has no such tensor."""
        if not self.count:
            self._start()
        while self.count < min(samples, self._affordable) and self._spreads:
            self._sample()
        self.count = max(self.count, 1)
        return self._spreads.get(key)

    def _start(self) -> None:
        try:
            centre = self._centre or self._model.answer(*self.point)
        except Raised:  # torch is no oracle on every input that the closed form takes
            return
        for key, tensor in parts(centre).items():
            if tensor.numel():
                self._spreads[key] = Spread.around(tensor)
                self._finite[key] = tensor.isfinite()

    def _sample(self) -> None:
        gain = 1.0 if self.count < FIRST_SAMPLES else allowance_terms.LATER_GAIN
        self.count += 1
        rounding = Rounding(self.arithmetic, self.count, gain)
        is_half = self.arithmetic.dtype.itemsize == 2 and not self.arithmetic.wide_range
        if is_half and allowance_terms.ROUNDS_TO_NEAREST and self.count == FIRST_SAMPLES + 1:
            rounding, gain = Nearest(self.arithmetic, self.count), 1.0
        precision = self._model.precision
        inputs = {
            name: each
            if name not in self.point.wrt and _are_labels(each)
            else rounding.disturb(each)
            for name, each in promote(self.point.inputs, precision).items()
        }
        cotangents = {
            name: rounding.disturb(cotangent, biased=False)
            for name, cotangent in promote(self.point.cotangents, precision).items()
        }
        mode = rounding if self._settles else Settling(self.arithmetic.dtype)
        mode.patience, sample = self._patience, None
        # Patience may also run out in our own copies, between the forward and the backward.
        watching = mode.active() if self._can_intercept else nullcontext()
        with suppress(Raised, Exhausted), _unfused(), watching:
            sample = parts(self._model.answer(inputs, cotangents, self.point.wrt))
        if mode.is_exhausted:
            self._wait_longer()
            return
        if sample is None:
            # A model that cannot run under interception still shows how it takes to its inputs.
            self._can_intercept &= any(spread.slopes for spread in self._spreads.values())
            return
        self._affordable = max(FIRST_SAMPLES + 2, _MOST_CALLS / max(mode.cost.calls, 1))
        for key, spread in self._spreads.items():
            if key in sample and sample[key].shape == spread.centre.shape:
                spread.add(sample[key], gain, self._finite[key])

    def _wait_longer(self) -> None:
        """Have the sample drawn again: with room for a long run, or else without noise."""
        if not self._settles:  # a loop that waits for an exact value may miss it even so
            self._affordable = min(self._affordable, FIRST_SAMPLES + 2)
            return
        self.count -= 1
        if self._patience > _LONG_RUN:
            self._settles = False
            return
        meter = Interceptor()
        with suppress(Raised), _unfused(), meter.active():
            self._model.answer(*self.point)
        self._patience += 1 + meter.cost.calls * 3 // 2
