"""Running a wide computation as if every intermediate were rounded to a narrow dtype."""

import math
import random
from collections.abc import Callable
from contextlib import suppress
from ctypes import c_float
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import torch

from conformance import dtypes
from conformance.boundary import Raised, Stage, users_code
from conformance.dtypes import (
    INTEGER_OF_SIZE,
    SINGLE_ROUNDOFF,
    is_inexact,
    roundoff,
    smallest_subnormal,
)
from conformance.execution.dispatch import (
    Interceptor,
    decomposition_of,
    is_mutating,
    is_plain,
    storage_of,
    tensors_in,
)
from conformance.execution.launches.launch_log import Launch, RoundingSample
from conformance.execution.on_device import lacks_float64
from conformance.generator.recipe import derive_seed
from conformance.oracles import allowance_terms, primitives
from conformance.oracles.differences import finite_sizes

_LEAST_ROUNDOFF = 4 * roundoff(torch.float64)  # added errors must survive the oracle's own rounding
_OWN_ROUNDINGS = 1.5  # roundoffs: the same for a tensor that the model keeps in a narrow dtype
_LARGEST_COUNT = 256  # every dtype holds the whole numbers up to this
_LONGEST_CHAIN = 16  # additions in a row, after which they are a sum, unfit for half precision
_SHORT_SUM = 8  # roundoffs: a sum that cannot err by more counts as one rounding
_RAMPS = 2  # the first seeds of `TieBreaking`, which rise and fall along the entries


@dataclass(frozen=True)
class Arithmetic:
    """The rounding that a right kernel may do, in one trial."""

    dtype: torch.dtype
    least_roundoff: float = 0.0  # raises the roundoff, as TF32 does for float32
    per_entry: bool = False  # small entries are held to their own size, not the largest's
    wide_range: bool = False  # intermediates neither overflow nor underflow
    is_of_reference: bool = True  # false when the model is the kernel itself, which may sum badly
    accuracy: float = 0.0  # of a solver, relative to the largest entry
    is_foreign: bool = False  # the model runs outside torch, where no sample sees its intermediates
    intercepts: bool = True  # otherwise a sample moves only the inputs, and the model rounds itself
    constant_error: float = 0.0  # relative, of a constant that a backward spells with few digits

    @cached_property
    def roundoff(self) -> float:
        return max(roundoff(self.dtype), self.least_roundoff, _LEAST_ROUNDOFF)

    @cached_property
    def rounds_constants(self) -> bool:
        """Whether a kernel may hold its constants in this precision. In float8 none does."""
        return self.roundoff < roundoff(torch.float8_e4m3fn)

    @cached_property
    def sum_roundoff(self) -> float:
        """The roundoff of a sum, which may run term after term in float32, but never narrower."""
        return min(self.roundoff, SINGLE_ROUNDOFF)


def value_noise(tensor: torch.Tensor, key: int) -> torch.Tensor:
    """Return noise that is uniform on (-1, 1), and a function of each value, as rounding is.

    So ties stay ties, zeros stay zeros, and the errors of equal values add up rather than cancel.
    """
    if tensor.is_complex():
        plain = tensor.resolve_conj()
        return torch.complex(value_noise(plain.real, key), value_noise(plain.imag, key))
    bits = tensor.resolve_neg().view(INTEGER_OF_SIZE[tensor.element_size()]).long()
    hashed = (bits >> 32).bitwise_xor_(bits).mul_(key | 1)  # any of the 64-bit integers
    is_narrow = lacks_float64() and not tensor.is_cpu
    return (hashed.float() if is_narrow else hashed.double()).mul_(2.0**-63)


class Rounding(Interceptor):
    """One sample of rounding errors, at `gain` times their true size."""

    def __init__(self, arithmetic: Arithmetic, seed: int, gain: float = 1.0) -> None:
        super().__init__()
        self.arithmetic, self.gain = arithmetic, gain
        self._random = random.Random(seed)
        self._input_key = self._key()
        bias = self._random.uniform(-1, 1) * allowance_terms.INPUT_BIAS
        self._input_bias = bias if arithmetic.rounds_constants else 0.0
        self._tiny = smallest_subnormal(arithmetic.dtype)

    def disturb(self, tensor: torch.Tensor, biased: bool = True) -> torch.Tensor:
        """Return an input moved by one rounding, as any other order of operations would move it."""
        if not _can_round(tensor):
            return tensor
        noise = value_noise(tensor, self._input_key)
        if biased:
            noise += self._input_bias
        change = noise.mul_(tensor * (self._roundoff(tensor) * self.gain))
        return (tensor + change.nan_to_num_(0, 0, 0)).to(tensor.dtype)

    def intercept(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        name = name.removesuffix("_")
        cast_to = kwargs.get("dtype") if name == "_to_copy" else None
        if cast_to and is_inexact(cast_to) and roundoff(cast_to) > self.arithmetic.roundoff:
            return self.disturb(self.run(primitive, *args, **kwargs), biased=False)
        if name in primitives.CLAMPS and self.arithmetic.dtype == torch.float32:
            # A bound such as 1 - 1e-7 has few digits left of what keeps it from 1.
            args = [c_float(bound).value if type(bound) is float else bound for bound in args]
        if _is_exact(primitive) or _selects(name, args) or not all(map(is_plain, tensors_in(args))):
            return self.run(primitive, *args, **kwargs)
        if name in primitives.FUSED and (steps := decomposition_of(primitive)):
            with suppress(Raised):  # a decomposition may cover less than the primitive does
                calls_before = self.cost.calls
                with users_code(Stage.FORWARD), self:
                    result = steps(*args, **kwargs)
                self.patience += self.cost.calls - calls_before
                is_softmax = name in ("_softmax", "_safe_softmax")
                return self._renormalised(result, *args[:2]) if is_softmax else result
        return self._run_rounded(primitive, name, args, kwargs)

    def before_launch(self, launch: Launch) -> None:
        launch.noise = RoundingSample(self._input_key // 3, self.arithmetic.roundoff, self.gain)

    def _run_rounded(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Return a primitive's result, with an error added to each tensor that it computes."""
        # The arguments are read first, since the primitive may overwrite them.
        is_sum = name in primitives.SUMMING
        sums = self._measure_sums(primitive, name, args, kwargs) if is_sum else None
        addends = tensors_in(args) if name in ("add", "sub") and not kwargs else []
        chain = 1 + max((getattr(addend, "_additions", 0) for addend in addends), default=-1)
        is_long_sum = chain > _LONGEST_CHAIN and not self.arithmetic.is_of_reference
        smaller_addend = torch.minimum(*map(_magnitude, addends)) if len(addends) == 2 else None
        result = self.run(primitive, *args, **kwargs)
        if name in primitives.EXACT_ON_COUNTS and _are_counts(result):
            return result
        for position, output in enumerate(tensors_in(result)):
            if not (_is_computed(output, primitive, args) and output.numel()):
                continue
            relative = self.arithmetic.sum_roundoff if is_long_sum else self._roundoff(output)
            error = output.abs().mul_(relative)
            if smaller_addend is not None:
                # Adding next to nothing rounds next to nothing, as in gathering slices' gradients.
                error = torch.minimum(error, smaller_addend.to(error))
                output._additions = chain  # type: ignore[attr-defined]
            elif sums:
                error += self._sum_error(output, *sums[position], args)
            elif not is_sum and not _is_pointwise(primitive):
                error += self._opaque_error(output, args)
                self._add_lean(output)
            self._round(output, error, allowance_terms.STEEPER_DERIVATIVE.get(name, 1))
        return result

    def _key(self) -> int:
        return self._random.getrandbits(63)

    def _roundoff(self, tensor: torch.Tensor) -> float:
        own = roundoff(tensor.dtype)
        if not self.arithmetic.is_of_reference:  # a kernel may not choose to round to half
            own = min(own, SINGLE_ROUNDOFF)
        return max(self.arithmetic.roundoff, _OWN_ROUNDINGS * own)

    def _round(self, output: torch.Tensor, error: torch.Tensor, power: int) -> None:
        """Move each entry by up to its `error`. This power of it must stay in the dtype's range."""
        # An intermediate that the model itself keeps in float32 has float32's range already.
        is_limited = not self.arithmetic.wide_range and output.dtype.to_real() == torch.float64
        if is_limited:
            error += self._tiny
        noise = value_noise(output, self._key()).mul_(error.nan_to_num_(0, 0, 0))
        output.add_(noise.to(output.dtype), alpha=self.gain)
        if is_limited and self.gain > 1 and self.arithmetic.dtype.to_real() != torch.float64:
            sizes = output.abs()
            smallest, largest = sizes.aminmax()
            limit = (torch.finfo(self.arithmetic.dtype).max / 2) ** (1 / power)
            if not largest.item() <= limit:
                output.copy_(torch.where(sizes > limit, output * math.inf, output))
            if not smallest.item() >= self._tiny:
                output.masked_fill_(sizes < self._tiny, 0)

    def _renormalised(self, shares: torch.Tensor, scores: torch.Tensor, dim: int) -> torch.Tensor:
        """Return a softmax as a fused kernel rebuilds it, from each row's rounded log-sum-exp."""
        if not shares.numel():
            return shares
        top = scores.amax(dim, keepdim=True).nan_to_num(0, 0, 0)
        error = value_noise(top, self._key()) * top * (self.arithmetic.sum_roundoff * self.gain)
        return shares.mul_(1 + error * allowance_terms.LOG_SUM_EXP)

    def _opaque_error(self, output: torch.Tensor, args: Any) -> torch.Tensor:
        """Return the error of an unknown primitive, which may sum its inputs and err in norm."""
        sizes = finite_sizes(output)
        terms = _largest_numel(args) / output.numel()
        error = sizes * (terms * allowance_terms.OPAQUE_SUM)
        if not self.arithmetic.per_entry:
            error += allowance_terms.OPAQUE_NORM * sizes.mean()
        return error.mul_(self.arithmetic.sum_roundoff)

    def _add_lean(self, output: torch.Tensor) -> None:
        """Scale all entries alike, as a factorisation does whose vectors are off unit length."""
        if output.ndim:
            lean = self._random.uniform(-1, 1) * min(output.shape[-1], 8)
            lean *= allowance_terms.FACTORISATION_LEAN
            output.mul_(1 + lean * self.arithmetic.sum_roundoff * self.gain)

    def _measure_sums(
        self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]
    ) -> list[tuple[torch.Tensor, torch.Tensor | None]]:
        """Return, for each output, the total size and the number of the terms of its entries.

        They come from running the primitive on magnitudes and on ones, which says nothing of the
        number in a mean. A sum that is too short to matter gives an empty list.
        """
        most_error = _largest_numel(args) * self.arithmetic.sum_roundoff
        if most_error < _SHORT_SUM * self.arithmetic.roundoff:
            return []
        if "out" in kwargs or not is_inexact(args[0].dtype):  # these would be added to again
            return []
        factors = {key: abs(kwargs[key]) for key in ("alpha", "beta") if key in kwargs}

        def run_on(stand_in: Callable[[torch.Tensor], torch.Tensor]) -> list[torch.Tensor]:
            replaced = [
                stand_in(value) if torch.is_tensor(value) and is_inexact(value.dtype) else value
                for value in args
            ]
            result = self.run(primitive, *replaced, **kwargs | factors)
            return [output.abs() for output in tensors_in(result)]

        totals = run_on(lambda tensor: tensor.abs().to(tensor.dtype))
        if name == "mean":
            return [(total, None) for total in totals]
        return list(zip(totals, run_on(torch.ones_like), strict=True))

    def _sum_error(
        self, output: torch.Tensor, total: torch.Tensor, counts: torch.Tensor | None, args: Any
    ) -> torch.Tensor:
        """Return the error of adding each entry's terms one after another."""
        terms = _largest_numel(args) / output.numel() if counts is None else counts
        same_sign = (output.abs() / total).nan_to_num_(0).square_()  # 1 if nothing cancels
        drift = same_sign * terms * allowance_terms.SUM_DRIFT
        wander = terms**0.5 * allowance_terms.SUM_WANDER
        return total * (drift + wander) * self.arithmetic.sum_roundoff


class Nearest(Rounding):
    """Real rounding. Values that crowd within one step, as a saturated tanh's do, all err alike.

    With a `gain` of zero it adds no noise at all, so that an iteration can come to rest.
    """

    def disturb(self, tensor: torch.Tensor, biased: bool = True) -> torch.Tensor:
        return tensor

    def _round(self, output: torch.Tensor, error: torch.Tensor, power: int) -> None:
        is_long_sum = getattr(output, "_additions", 0) > _LONGEST_CHAIN
        if output.dtype.to_real() == torch.float64 and not (is_long_sum and self.gain):
            output.copy_(output.to(dtypes.with_precision(output.dtype, self.arithmetic.dtype)))


class TieBreaking(Interceptor):
    """Noise on each computed entry. It depends on the position, so a recomputation repeats it."""

    def __init__(self, seed: int, distance: float) -> None:
        super().__init__()
        self._seed, self._distance = seed, distance

    def intercept(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        # A stock `min` and `max` of one tensor each choose among its ties, and may choose alike.
        chooses = name in primitives.SELECTING and len(primitive._schema.returns) == 2
        if chooses and torch.is_grad_enabled() and args[0].requires_grad and _can_round(args[0]):
            args = args[0] + self._noise(name, args[0]), *args[1:]
        result = self.run(primitive, *args, **kwargs)
        if not _is_exact(primitive):
            for output in tensors_in(result):
                if _is_computed(output, primitive, args):
                    output.add_(self._noise(name, output))
        return result

    def _noise(self, name: str, like: torch.Tensor) -> torch.Tensor:
        if self._seed < _RAMPS and like.ndim:
            # Kernels take the first or the last of their ties everywhere, which chance never does.
            ramps = [torch.linspace(-0.5, 0.5, extent, device=like.device) for extent in like.shape]
            noise = torch.stack(torch.meshgrid(ramps, indexing="ij")).mean(0) * (-1) ** self._seed
        else:
            seed = derive_seed(self._seed, name, tuple(like.shape))
            generator = torch.Generator(like.device).manual_seed(seed)
            noise = torch.rand(like.shape, device=like.device, generator=generator) - 0.5
        return noise.to(like.dtype) * (2 * self._distance)


@cache
def _is_exact(primitive: Any) -> bool:
    """Return whether a primitive only moves, selects or draws values."""
    only_moves = primitive.overloadpacket.__name__.removesuffix("_") in primitives.EXACT
    return primitive.is_view or only_moves or torch.Tag.nondeterministic_seeded in primitive.tags


@cache
def _is_pointwise(primitive: Any) -> bool:
    return torch.Tag.pointwise in primitive.tags


def _selects(name: str, args: Any) -> bool:
    """Return whether this is a norm of infinite order, whose backward looks for the very value."""
    is_norm = name in primitives.NORMS
    return is_norm and any(type(order) is float and math.isinf(order) for order in args)


def _can_round(tensor: torch.Tensor) -> bool:
    """Return whether torch has arithmetic for it, as it has not for float8 or sparse tensors."""
    return tensor.dtype in dtypes.ALL and is_plain(tensor)


def _is_computed(output: torch.Tensor, primitive: Any, args: Any) -> bool:
    """Return whether an output holds new values that can be rounded."""
    if not _can_round(output):
        return False
    if is_mutating(primitive):
        return True
    # Some primitives, such as `broadcast_tensors`, return views and do not say so.
    given = (tensor for argument in args for tensor in tensors_in(argument) if is_plain(tensor))
    return storage_of(output) not in map(storage_of, given)


def _are_counts(tensor: torch.Tensor) -> bool:
    """Return whether all are whole numbers that every dtype holds, such as signs and masks."""
    if not (tensor.is_floating_point() and _can_round(tensor) and tensor.numel()):
        return False
    if tensor[(0,) * tensor.ndim].item() % 1 != 0:  # the first nearly always settles it
        return False
    return torch.equal(tensor, tensor.round().clamp(-_LARGEST_COUNT, _LARGEST_COUNT))


def _magnitude(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.long() if tensor.dtype == torch.bool else tensor.abs()


def _largest_numel(args: Any) -> int:
    return max((tensor.numel() for tensor in tensors_in(args)), default=1)
