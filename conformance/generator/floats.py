"""Floating values, which are drawn in float64, shaped by a pattern, bounded and then rounded.

Stored case ids depend on every number and every random draw here, so neither may change.
"""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from conformance.boundary import Stage, users_code
from conformance.declaration.draw import OutsideDomain
from conformance.declaration.specs import EXTREMES, Floats
from conformance.devices import has_float64
from conformance.dtypes import is_float8, roundoff, smallest_subnormal, widen

NORMAL = "normal"
SAME_SIGNED = "same-signed"
EXAMPLE_RANGE = "within the example's range"
EXAMPLE_ROWS = "the example's rows"
ZERO_PATTERNS = (
    "zero in one place",
    "zero in places",
    "zero along a row",
    "zero along a column",
    "zero",
)
PATTERNS = (
    NORMAL,
    "small",
    "large",
    "very large",
    "offset",
    SAME_SIGNED,
    "wide-ranging",
    "tied",
    "whole-numbered",
    "all equal",
    *ZERO_PATTERNS,
)
# These are for a positive example. `EITHER_SIGN` may also end another pattern, after a comma.
EITHER_SIGN, ABOVE_ONE = "of either sign", "above 1"
SIGNED_PATTERNS = (EITHER_SIGN, f"large, {EITHER_SIGN}", f"very large, {EITHER_SIGN}")
MOVED, LOSS_SCALED = "off its initial value", "loss-scaled"
COTANGENT_PATTERNS = (
    NORMAL,
    SAME_SIGNED,
    "all equal",
    "one-hot",
    "zero in places",
    "small",
    LOSS_SCALED,
)
_AROUND = re.compile(rf"around (\d+(\.\d+)?)(, {EITHER_SIGN})?")
_MASKED = -9.9e3  # masks use -1e4 or less, and half precision rounds that
_PARAMETER_LIMIT = 4  # a parameter's entries stay within this multiple of the example's large ones
_LOSS_SCALE = 2.0**16  # a gradient scaler starts here
_LOSS_SCALE_HEADROOM = 2**7  # and backs off until the dtype has this factor to spare
_SHARE_OF_PLACES = 0.3
_SAMPLED_ENTRIES = 65536  # this many entries of an example give its statistics
# Above this many elements, values are drawn on the device, and so differ between devices.
_DRAWN_ON_DEVICE = 2**20


class Source:
    """A seeded source of random tensors of one shape."""

    def __init__(self, shape: Sequence[int], seed: int, device: str) -> None:
        self.shape = tuple(shape)
        self.size = math.prod(shape)
        self.device = device if self.size > _DRAWN_ON_DEVICE and has_float64(device) else "cpu"
        self.generator = torch.Generator(self.device).manual_seed(seed)

    def normal(self, dtype: torch.dtype) -> torch.Tensor:
        """Return standard normal values, drawn in this dtype and then widened."""
        drawn = torch.randn(self.shape, dtype=dtype, device=self.device, generator=self.generator)
        return widen(drawn)

    def uniform(self) -> torch.Tensor:
        """Return float64 values between 0 and 1."""
        return torch.rand(
            self.shape, dtype=torch.float32, device=self.device, generator=self.generator
        ).double()

    def one_place(self) -> torch.Tensor:
        """Return a mask that is true in one random place."""
        ranks = self.uniform()
        return ranks == ranks.min()

    def some_places(self) -> torch.Tensor:
        """Return a mask that is true in some random places, and in at least one."""
        ranks = self.uniform()
        return ranks <= ranks.min().clamp_min(_SHARE_OF_PLACES)


def patterns_of(spec: Floats) -> tuple[str, ...]:
    """Return the labels of the value patterns that this spec takes, with the plain one first."""
    if spec.pinned:
        return (NORMAL,)
    takes_zeros = holds_zero(spec) if spec.zeros is None else spec.zeros
    patterns = [pattern for pattern in PATTERNS if takes_zeros or pattern not in ZERO_PATTERNS]
    return (*patterns, *spec.extremes)


def holds_zero(spec: Floats) -> bool:
    """Return whether zero lies strictly between the spec's bounds."""
    return (spec.low is None or spec.low < 0) and (spec.high is None or spec.high > 0)


def around(bound: float) -> str:
    """Return the pattern whose values lie on both sides of a bound."""
    return f"around {bound:g}"


def bound_of(pattern: str) -> float | None:
    """Return the bound that a pattern from `around` names, or None for any other pattern."""
    match = _AROUND.fullmatch(pattern)
    return float(match[1]) if match else None


def make_floats(spec: Floats, pattern: str, dtype: torch.dtype, source: Source) -> torch.Tensor:
    """Return contiguous values that satisfy the spec and follow the pattern."""
    if not source.size:
        return torch.zeros(source.shape, dtype=dtype, device=source.device)
    if spec.example is not None and (spec.pinned or pattern == EXAMPLE_ROWS):
        return tile_rows(spec.example, source.shape).to(dtype)
    centre, spread, low, high = distribution(spec, pattern)
    drawn_as = dtype if dtype.is_complex or dtype == torch.float64 else torch.float32
    values = _apply_pattern(source.normal(drawn_as), centre, spread, pattern, source)
    if isinstance(spec.example, torch.nn.Parameter) and (low, high) == (None, None):
        values = _scale_below(values, _PARAMETER_LIMIT * (abs(centre) + 2 * spread))
    if pattern == LOSS_SCALED:
        values = values * min(_LOSS_SCALE, torch.finfo(dtype).max / _LOSS_SCALE_HEADROOM)
    if not dtype.is_complex:
        values = _reflect_inside(values, low, high)
        values = _clear_of_limits(values, low, high, dtype, keep_zeros=holds_zero(spec))
    if pattern in EXTREMES:
        values = _make_extreme(values, pattern, dtype, source)
    if pattern in ZERO_PATTERNS or pattern == "one-hot":
        values = values.masked_fill(_places_of_zeros(pattern, source), 0)
    if spec.transform:
        with users_code(Stage.DECLARATION):
            values = spec.transform(values)
    if spec.symmetric:
        values = (values + values.mH) / 2
    return values.to(dtype=dtype).contiguous()


def tile_rows(example: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Return the example's rows, repeated or cut to fill `shape`. No row is itself altered."""
    if tuple(shape) == example.shape:
        return example.detach().resolve_conj().contiguous()
    if not example.numel() or example.shape[-1:] != tuple(shape[-1:]):
        raise OutsideDomain
    rows = example.detach().reshape(-1, shape[-1])
    order = torch.arange(math.prod(shape[:-1]), device=rows.device) % len(rows)
    return rows[order].reshape(tuple(shape))


def masked_entries(values: torch.Tensor) -> torch.Tensor:
    """Return where real values stand for minus infinity, far below all the others."""
    masked = values <= _MASKED
    is_apart = masked.any() and not masked.all() and values[~masked].abs().max() < -_MASKED / 10
    return masked & is_apart


class _Summary(NamedTuple):
    """The statistics of an example's finite, unmasked entries."""

    least: float
    most: float
    mean: float
    deviation: float


_summaries = ContextVar[WeakIdKeyDictionary | None]("summaries", default=None)


@contextmanager
def examples_summarised_once() -> Iterator[None]:
    """Remember each example's statistics until the block ends. The user may change it later."""
    token = _summaries.set(WeakIdKeyDictionary())
    try:
        yield
    finally:
        _summaries.reset(token)


def _summary_of(example: torch.Tensor) -> _Summary | None:
    summaries = _summaries.get()
    if summaries is None:
        return _summarise(example)
    try:
        return summaries[example]
    except KeyError:
        return summaries.setdefault(example, _summarise(example))


def _summarise(example: torch.Tensor) -> _Summary | None:
    sample = widen(example.detach().flatten()[:_SAMPLED_ENTRIES]).real
    sample = sample[sample.isfinite() & ~masked_entries(sample)]
    if not len(sample):
        return None
    statistics = sample.min(), sample.max(), sample.mean(), sample.std(correction=0)
    return _Summary(*(statistic.item() for statistic in statistics))


def distribution(spec: Floats, pattern: str) -> tuple[float, float, float | None, float | None]:
    """Return the centre, the spread and the two bounds of the spec's plain values."""
    low = None if spec.low == -math.inf else spec.low
    high = None if spec.high == math.inf else spec.high
    if spec.example is not None and (summary := _summary_of(spec.example)):
        if pattern == EXAMPLE_RANGE and summary.least < summary.most:
            low, high = summary.least, summary.most
        # An example of ones or zeros hides faults, so it is no model for the spread.
        spread = max(summary.deviation, abs(summary.mean) / 4)
        return summary.mean, spread or 1.0, low, high
    if low is not None and high is not None:
        return (low + high) / 2, (high - low) / 4, low, high
    if low is not None:
        return low + 1, 1.0, low, high
    return (0.0 if high is None else high - 1), 1.0, low, high


def _apply_pattern(
    normal: torch.Tensor, centre: float, spread: float, pattern: str, source: Source
) -> torch.Tensor:
    """Return the pattern's values, made from standard normal ones, which it overwrites."""
    if bound := bound_of(pattern):
        return normal.mul_(1.5 * bound)
    match pattern:
        case "large":
            return normal.mul_(10)
        case "very large":
            return normal.mul_(100)
        case "of either sign":
            return normal.mul_(2 * (abs(centre) + spread))
        case "whole-numbered":
            whole = (1.5 * normal.real).round()
            return torch.complex(whole, normal.imag.round()) if normal.is_complex() else whole
    values = normal if (centre, spread) == (0, 1) else normal.mul_(spread).add_(centre)
    match pattern:
        case "small":
            return values.mul_(1e-3)
        case "offset":
            return values.add_(10 * spread)
        case "same-signed" | "one-hot":
            return values.abs().to(values.dtype) + spread / 2
        case "wide-ranging":
            return values * 10 ** (5 * source.uniform() - 4)
        case "tied":
            levels = values.flatten()[:3]
            return levels[(source.uniform() * len(levels)).long()]
        case "all equal":
            return values.flatten()[0].expand(source.shape)
    return values


def _scale_below(values: torch.Tensor, limit: float) -> torch.Tensor:
    """Return the values, scaled to the limit if they pass it. A power of two keeps them exact."""
    excess = values.abs().max().item() / limit
    return values / 2 ** math.ceil(math.log2(excess)) if excess > 1 else values


def _reflect_inside(values: torch.Tensor, low: float | None, high: float | None) -> torch.Tensor:
    """Return the values, with those outside the bounds reflected at them."""
    if low is not None and high is not None:
        folded = high - ((values - low) % (2 * (high - low)) - (high - low)).abs()
        return values.where((values > low) & (values < high), folded)
    if low is not None:
        return values.where(values > low, 2 * low - values)
    if high is not None:
        return values.where(values < high, 2 * high - values)
    return values


def _clear_of_limits(
    values: torch.Tensor,
    low: float | None,
    high: float | None,
    dtype: torch.dtype,
    keep_zeros: bool,
) -> torch.Tensor:
    """Return values that rounding will take neither to a bound nor to a limit of the dtype."""
    info = torch.finfo(dtype)
    if is_float8(dtype):
        values = values.clamp(info.min, info.max)
    if dtype == torch.float16:
        lifted = values.abs().clamp(info.smallest_normal, info.max / 2).copysign(values)
        values = lifted.where(values != 0, values) if keep_zeros else lifted
    if low is None and high is None:
        return values
    return values.clamp(
        None if low is None else low + inset(low, dtype),
        None if high is None else high - inset(high, dtype),
    )


def inset(bound: float, dtype: torch.dtype) -> float:
    """Return how far generated values stay from a bound."""
    return max(4 * roundoff(dtype) * abs(bound), torch.finfo(dtype).smallest_normal, 1e-6)


def _places_of_zeros(pattern: str, source: Source) -> torch.Tensor:
    if pattern == "zero in places":
        return source.some_places()
    place = source.one_place()
    if pattern == "one-hot":
        return ~place
    if pattern == "zero":
        return torch.ones_like(place)
    axis = {"zero along a row": -1, "zero along a column": -2}.get(pattern)
    return place.any(axis, keepdim=True) if axis and place.ndim >= -axis else place


def _make_extreme(
    values: torch.Tensor, pattern: str, dtype: torch.dtype, source: Source
) -> torch.Tensor:
    """Return the values with a few entries replaced, or all of them scaled, as the pattern says."""
    info = torch.finfo(dtype)
    special_entries = {
        "infinite": math.inf,
        "nan": math.nan,
        "subnormal": smallest_subnormal(dtype),
        "near overflow": info.max / 16,
    }
    if pattern in special_entries:
        # What an extreme entry spoils depends on where it is, so both ends get one.
        places = source.one_place()
        if source.size >= 6:
            places.view(-1)[[0, -1]] = True
        return values.masked_fill(places, special_entries[pattern])
    match pattern:
        case "tiny":
            return values * (info.smallest_normal / 16)
        case "huge":
            return values * (4 * math.sqrt(info.max))
    decades = min(20, math.log10(info.max) - 1)
    return values * 10 ** (decades * (2 * source.uniform() - 1))
