"""Running a wide computation as if every intermediate were rounded to a narrow dtype."""

import math
import random
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from conformance.boundary import Raised, Stage, users_code
from conformance.dtypes import (
    ALL,
    SINGLE_ROUNDOFF,
    is_inexact,
    roundoff,
    smallest_subnormal,
    with_precision,
)
from conformance.execution.dispatch import (
    Interceptor,
    decomposition_of,
    is_mutating,
    is_plain,
    storage_of,
    tensors_in,
)
from conformance.execution.on_device import lacks_float64
from conformance.generator.recipe import derive_seed
from conformance.oracles import allowance_terms
from conformance.oracles.primitives import (
    CLAMPS,
    EXACT,
    EXACT_ON_COUNTS,
    FUSED,
    NORMALISING,
    NORMS,
    SELECTING,
    SUMMING,
)

_BITS = {8: torch.int64, 4: torch.int32, 2: torch.int16}
# Additions in a row after which they are one sum, which half precision must not carry.
_LONGEST_CHAIN = 16


@dataclass(frozen=True)
class Arithmetic:
    """What honest rounding is, for one trial."""

    dtype: torch.dtype
    least_roundoff: float = 0.0  # raises the roundoff, as TF32 does for float32
    per_entry: bool = False  # small entries are held to their own size, not the largest's
    wide_range: bool = False  # intermediates neither overflow nor underflow
    trusted: bool = True  # false when the model is the kernel itself, which may sum badly
    accuracy: float = 0.0  # of a solver, relative to the largest entry
    is_foreign: bool = False  # the model runs outside torch, where no sample sees its intermediates

    @property
    def roundoff(self) -> float:
        # The oracles compute in float64 too, and noise must survive their own rounding.
        return max(roundoff(self.dtype), self.least_roundoff, 4 * roundoff(torch.float64))

    @property
    def rounds_constants(self) -> bool:
        return self.roundoff < roundoff(torch.float8_e4m3fn)

    @property
    def sum_roundoff(self) -> float:
        """Sums may run term after term in float32, but never in half precision."""
        return min(self.roundoff, SINGLE_ROUNDOFF)


def value_noise(tensor: torch.Tensor, key: int) -> torch.Tensor:
    """Uniform on (-1, 1), and a function of each value, as real rounding errors are.

    So ties stay ties, zeros stay zeros, and the errors of equal values add up rather than cancel.
    """
    if tensor.is_complex():
        plain = tensor.resolve_conj()
        return torch.complex(value_noise(plain.real, key), value_noise(plain.imag, key))
    bits = tensor.resolve_neg().view(_BITS[tensor.element_size()]).long()
    mixed = (bits ^ (bits >> 32)).mul_(key | 1)
    is_narrow = lacks_float64() and not tensor.is_cpu
    return (mixed.float() if is_narrow else mixed.double()).mul_(2.0**-63)


def _can_round(tensor: torch.Tensor) -> bool:
    """Torch has no arithmetic for float8, half complex or sparse tensors."""
    return tensor.dtype in ALL and is_plain(tensor)


def _is_computed(output: torch.Tensor, primitive: Any, args: Any) -> bool:
    """Some primitives, such as `broadcast_tensors`, return views and do not say so."""
    if not _can_round(output) or is_mutating(primitive):
        return _can_round(output)
    given = (each for group in args for each in tensors_in(group) if is_plain(each))
    return storage_of(output) not in map(storage_of, given)


def _in_float32(number: float) -> float:
    return torch.tensor(number, dtype=torch.float32, device="cpu").item()


def _are_counts(tensor: torch.Tensor) -> bool:
    """Whole numbers that every dtype holds, such as signs and masks."""
    if not (tensor.is_floating_point() and _can_round(tensor) and tensor.numel()):
        return False
    first = tensor[(0,) * tensor.ndim].item()  # this alone nearly always settles it
    return first % 1 == 0 and torch.equal(tensor, tensor.round().clamp(-256, 256))


class Rounding(Interceptor):
    """One sample of rounding errors, `gain` times their honest size."""

    def __init__(self, arithmetic: Arithmetic, seed: int, gain: float = 1.0) -> None:
        super().__init__()
        self.arithmetic, self.gain = arithmetic, gain
        self._random = random.Random(seed)
        self._input_key = self._key()
        self._input_bias = self._random.uniform(-1, 1) * allowance_terms.INPUT_BIAS
        self._input_bias *= arithmetic.rounds_constants

    def disturb(self, tensor: torch.Tensor, biased: bool = True) -> torch.Tensor:
        """An input, moved by one rounding: any other order of operations does as much."""
        if not _can_round(tensor):
            return tensor
        noise = value_noise(tensor, self._input_key)
        if biased:
            noise += self._input_bias
        change = noise.mul_(tensor * (self._roundoff(tensor) * self.gain))
        return (tensor + change.nan_to_num_(0, 0, 0)).to(tensor.dtype)

    def intercept(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        name = name.removesuffix("_")
        narrowed = kwargs.get("dtype") if name == "_to_copy" else None
        if narrowed and is_inexact(narrowed) and roundoff(narrowed) > self.arithmetic.roundoff:
            return self.disturb(self.run(primitive, *args, **kwargs), biased=False)
        if name in CLAMPS and self.arithmetic.dtype == torch.float32:
            # A bound such as 1 - 1e-7 has few digits left of what keeps it from 1.
            args = [_in_float32(each) if type(each) is float else each for each in args]
        if (
            primitive.is_view
            or name in EXACT
            or torch.Tag.nondeterministic_seeded in primitive.tags
        ):
            return self.run(primitive, *args, **kwargs)
        # A norm of infinite order selects, and its backward looks for the very value again.
        selects = name in NORMS and any(type(each) is float and math.isinf(each) for each in args)
        if selects or not all(map(is_plain, tensors_in(args))):
            return self.run(primitive, *args, **kwargs)
        if name in FUSED and (steps := decomposition_of(primitive)):
            # A decomposition may cover less than the primitive does.
            with suppress(Raised):
                before = self.cost.calls
                with users_code(Stage.FORWARD), self:
                    result = steps(*args, **kwargs)
                self.patience += self.cost.calls - before
                return self._renormalised(result, *args[:2]) if name in NORMALISING else result
        sum_errors = self._sum_errors(primitive, name, args, kwargs) if name in SUMMING else None
        terms = tensors_in(args) if name in ("add", "sub") and not kwargs else []
        addends = [each.long() if each.dtype == torch.bool else each for each in terms]
        chain = 1 + max((getattr(each, "_additions", 0) for each in addends), default=-1)
        # Adding next to nothing rounds next to nothing, as when gradients of slices are gathered.
        ceiling = torch.minimum(*map(torch.abs, addends)) if len(addends) == 2 else None
        result = self.run(primitive, *args, **kwargs)
        if name in EXACT_ON_COUNTS and _are_counts(result):
            return result
        for position, output in enumerate(tensors_in(result)):
            if not (_is_computed(output, primitive, args) and output.numel()):
                continue
            is_long_sum = chain > _LONGEST_CHAIN and not self.arithmetic.trusted
            relative = self.arithmetic.sum_roundoff if is_long_sum else self._roundoff(output)
            size = output.abs().mul_(relative)
            if ceiling is not None:
                size = torch.minimum(size, ceiling.to(size))
                output._additions = chain  # type: ignore[attr-defined]
            elif sum_errors is not None:
                size += sum_errors(position, output)
            elif name not in SUMMING and torch.Tag.pointwise not in primitive.tags:
                size += self._opaque_error(output, args)
                if output.ndim:
                    lean = self._random.uniform(-1, 1) * min(output.shape[-1], 8)
                    lean *= allowance_terms.FACTORISATION_LEAN
                    output.mul_(1 + lean * self.arithmetic.sum_roundoff * self.gain)
            self._round(output, size, allowance_terms.STEEPER_DERIVATIVE.get(name, 1))
        return result

    def _key(self) -> int:
        return self._random.getrandbits(63)

    def _roundoff(self, tensor: torch.Tensor) -> float:
        own = 1.5 * roundoff(tensor.dtype)
        # A reference may choose to round to half precision. The kernel on trial may not.
        return max(
            self.arithmetic.roundoff,
            own if self.arithmetic.trusted else min(own, 1.5 * SINGLE_ROUNDOFF),
        )

    def _round(self, output: torch.Tensor, size: torch.Tensor, power: int) -> None:
        # An intermediate that the model itself keeps in float32 has float32's range.
        limited = not self.arithmetic.wide_range and output.dtype.to_real() == torch.float64
        tiny = smallest_subnormal(self.arithmetic.dtype)
        if limited:
            size += tiny
        noise = value_noise(output, self._key()).mul_(size.nan_to_num_(0, 0, 0))
        output.add_(noise.to(output.dtype), alpha=self.gain)
        if limited and self.gain > 1 and self.arithmetic.dtype.to_real() != torch.float64:
            magnitude = output.abs()
            too_large = magnitude > (torch.finfo(self.arithmetic.dtype).max / 2) ** (1 / power)
            output.copy_(torch.where(too_large, output * math.inf, output))
            output.masked_fill_(magnitude < tiny, 0)

    def _renormalised(self, shares: torch.Tensor, scores: torch.Tensor, dim: int) -> torch.Tensor:
        """Fused kernels rebuild a softmax from its rounded log-sum-exp, which errs row by row."""
        if not shares.numel():
            return shares
        top = scores.amax(dim, keepdim=True).nan_to_num(0, 0, 0)
        error = value_noise(top, self._key()) * top * (self.arithmetic.sum_roundoff * self.gain)
        return shares.mul_(1 + error * allowance_terms.LOG_SUM_EXP)

    def _opaque_error(self, output: torch.Tensor, args: Any) -> torch.Tensor:
        """A primitive of unknown structure may sum its inputs, and err in norm, not by entry."""
        terms = max((each.numel() for each in tensors_in(args)), default=1) / output.numel()
        magnitude = output.abs().nan_to_num_(0, 0, 0)
        error = magnitude * (terms * allowance_terms.OPAQUE_SUM)
        if not self.arithmetic.per_entry:
            error += allowance_terms.OPAQUE_NORM * magnitude.mean()
        return error.mul_(self.arithmetic.sum_roundoff)

    def _sum_errors(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """The error of adding each output's terms one after another, as a function of it."""
        relative = self.arithmetic.sum_roundoff
        largest = max((each.numel() for each in tensors_in(args)), default=0)
        if largest * relative < 8 * self.arithmetic.roundoff:
            return None

        def run_on(replace: Any) -> list[torch.Tensor]:
            replaced = [
                replace(each) if isinstance(each, torch.Tensor) and is_inexact(each.dtype) else each
                for each in args
            ]
            options = {k: abs(v) if k in ("alpha", "beta") else v for k, v in kwargs.items()}
            return [each.abs() for each in tensors_in(self.run(primitive, *replaced, **options))]

        if "out" in kwargs or not is_inexact(args[0].dtype):  # integers would be added to again
            return None
        totals = run_on(lambda each: each.abs().to(each.dtype))
        counts = None if name == "mean" else run_on(torch.ones_like)

        def error(position: int, output: torch.Tensor) -> torch.Tensor:
            total = totals[position]
            terms = largest / output.numel() if counts is None else counts[position]
            coherence = (output.abs() / total).nan_to_num_(0).square_()
            drift, wander = (
                coherence * terms * allowance_terms.SUM_DRIFT,
                terms**0.5 * allowance_terms.SUM_WANDER,
            )
            return total * (drift + wander) * relative

        return error


class Nearest(Rounding):
    """Real rounding. Values that crowd within one step, as a saturated tanh's do, all err alike."""

    def disturb(self, tensor: torch.Tensor, biased: bool = True) -> torch.Tensor:
        return tensor

    def _round(self, output: torch.Tensor, size: torch.Tensor, power: int) -> None:
        is_long_sum = getattr(output, "_additions", 0) > _LONGEST_CHAIN
        if output.dtype == torch.float64 and not is_long_sum:
            output.copy_(output.to(self.arithmetic.dtype))


class Settling(Interceptor):
    """Real rounding and nothing else. Under it an iterate comes to rest, as it cannot in noise."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def intercept(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        result = self.run(primitive, *args, **kwargs)
        if not primitive.is_view and name.removesuffix("_") not in EXACT:
            for each in tensors_in(result):
                if each.dtype.to_real() == torch.float64 and _is_computed(each, primitive, args):
                    each.copy_(each.to(with_precision(each.dtype, self._dtype)))
        return result


class TieBreaking(Interceptor):
    """Moves each computed entry a little, by its position. A recomputed tensor moves the same."""

    def __init__(self, seed: int, distance: float) -> None:
        super().__init__()
        self._seed, self._distance = seed, distance

    def intercept(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        # A stock `min` and `max` of one tensor each choose among its ties, and may choose alike.
        chooses = name in SELECTING and len(primitive._schema.returns) == 2
        if chooses and torch.is_grad_enabled() and args[0].requires_grad and _can_round(args[0]):
            args = args[0] + self._noise(name, args[0]), *args[1:]
        result = self.run(primitive, *args, **kwargs)
        is_drawn = torch.Tag.nondeterministic_seeded in primitive.tags
        if primitive.is_view or is_drawn or name.removesuffix("_") in EXACT:
            return result
        for output in (e for e in tensors_in(result) if _is_computed(e, primitive, args)):
            output.add_(self._noise(name, output))
        return result

    def _noise(self, name: str, like: torch.Tensor) -> torch.Tensor:
        seed = derive_seed(self._seed, name, tuple(like.shape))
        generator = torch.Generator(like.device).manual_seed(seed)
        noise = torch.rand(like.shape, device=like.device, generator=generator) - 0.5
        if self._seed < 2 and like.ndim:
            # Kernels take the first or the last of their ties everywhere, which chance never does.
            ramps = [torch.linspace(-0.5, 0.5, n, device=like.device) for n in like.shape]
            noise = torch.stack(torch.meshgrid(ramps, indexing="ij")).mean(0) * (-1) ** self._seed
        return noise.to(like.dtype) * (2 * self._distance)
