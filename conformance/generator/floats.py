"""Floating values: drawn wide, shaped by a pattern, kept in their domain, then rounded."""

import math
import re
from collections.abc import Sequence

import torch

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
# For a positive example. `EITHER_SIGN` may also end another pattern, after a comma.
EITHER_SIGN, ABOVE_ONE = "of either sign", "above 1"
SIGNED_PATTERNS = (EITHER_SIGN, f"large, {EITHER_SIGN}", f"very large, {EITHER_SIGN}")
_AROUND = re.compile(rf"around (\d+(\.\d+)?)(, {EITHER_SIGN})?")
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
_MASKED = -9.9e3  # -1e4 is the least that masks use, and half precision rounds it
_MOST_PARAMETER = 4  # times a large entry of the example
# Above this many elements, values are drawn on the device, and so differ between devices.
_ON_DEVICE = 2**20


class Source:
    """Seeded random tensors of one shape."""

    def __init__(self, shape: Sequence[int], seed: int, device: str) -> None:
        self.shape = tuple(shape)
        self.size = math.prod(shape)
        self.device = device if self.size > _ON_DEVICE and has_float64(device) else "cpu"
        self.generator = torch.Generator(self.device).manual_seed(seed)

    def normal(self, dtype: torch.dtype) -> torch.Tensor:
        drawn = torch.randn(self.shape, dtype=dtype, device=self.device, generator=self.generator)
        return widen(drawn)

    def uniform(self) -> torch.Tensor:
        return torch.rand(
            self.shape, dtype=torch.float32, device=self.device, generator=self.generator
        ).double()

    def one_place(self) -> torch.Tensor:
        ranks = self.uniform()
        return ranks == ranks.min()

    def some_places(self) -> torch.Tensor:
        ranks = self.uniform()
        return ranks <= ranks.min().clamp_min(0.3)


def tile_rows(example: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """The example's rows, repeated or cut to fill `shape`. A row itself is never altered."""
    if tuple(shape) == example.shape:
        return example.detach().resolve_conj().contiguous()
    if not example.numel() or example.shape[-1:] != tuple(shape[-1:]):
        raise OutsideDomain
    rows = example.detach().reshape(-1, shape[-1])
    order = torch.arange(math.prod(shape[:-1]), device=rows.device) % len(rows)
    return rows[order].reshape(tuple(shape))


def around(bound: float) -> str:
    """Return the pattern whose values lie on both sides of a bound."""
    return f"around {bound:g}"


def bound_of(pattern: str) -> float | None:
    """Return the bound that a pattern from `around` names."""
    match = _AROUND.fullmatch(pattern)
    return float(match[1]) if match else None


def holds_zero(spec: Floats) -> bool:
    return (spec.low is None or spec.low < 0) and (spec.high is None or spec.high > 0)


def patterns_of(spec: Floats) -> tuple[str, ...]:
    if spec.pinned:
        return (NORMAL,)
    zeros = holds_zero(spec) if spec.zeros is None else spec.zeros
    return (*(p for p in PATTERNS if zeros or p not in ZERO_PATTERNS), *spec.extremes)


def make_floats(spec: Floats, pattern: str, dtype: torch.dtype, source: Source) -> torch.Tensor:
    if not source.size:
        return torch.zeros(source.shape, dtype=dtype, device=source.device)
    if spec.example is not None and (spec.pinned or pattern == EXAMPLE_ROWS):
        return tile_rows(spec.example, source.shape).to(dtype)
    centre, spread, low, high = distribution(spec, pattern)
    drawn_as = dtype if dtype.is_complex or dtype == torch.float64 else torch.float32
    values = _shape_values(source.normal(drawn_as), centre, spread, pattern, source)
    if isinstance(spec.example, torch.nn.Parameter) and (low, high) == (None, None):
        values = _within(values, _MOST_PARAMETER * (abs(centre) + 2 * spread))
    if pattern == LOSS_SCALED:  # a scaler backs off until float16 has room
        values = values * min(2.0**16, torch.finfo(dtype).max / 2**7)
    if not dtype.is_complex:
        values = _keep_inside(values, low, high, dtype, keep_zeros=holds_zero(spec))
    if pattern in EXTREMES:
        values = _extreme(values, pattern, dtype, source)
    if pattern in ZERO_PATTERNS or pattern == "one-hot":
        values = values.masked_fill(_zeros(pattern, source), 0)
    if spec.transform:
        with users_code(Stage.DECLARATION):
            values = spec.transform(values)
    if spec.symmetric:
        values = (values + values.mH) / 2
    return values.to(dtype).contiguous()


def masked_entries(values: torch.Tensor) -> torch.Tensor:
    """Return where real values stand for minus infinity, far below all the others."""
    masked = values <= _MASKED
    is_apart = masked.any() and not masked.all() and values[~masked].abs().max() < -_MASKED / 10
    return masked & is_apart


def distribution(spec: Floats, pattern: str) -> tuple[float, float, float | None, float | None]:
    """Centre, spread and bounds of the plain values."""
    low, high = spec.low, spec.high
    if spec.example is not None and spec.example.numel():
        sample = widen(spec.example.detach().flatten()[:65536]).real
        sample = sample[sample.isfinite() & ~masked_entries(sample)]
        if len(sample):
            least, most = sample.min().item(), sample.max().item()
            if pattern == EXAMPLE_RANGE and least < most:
                low, high = least, most
            centre = sample.mean().item()
            # An example of ones or zeros hides faults, so it is no model for the spread.
            spread = max(sample.std(correction=0).item(), abs(centre) / 4)
            return centre, spread or 1.0, low, high
    if low is not None and high is not None:
        return (low + high) / 2, (high - low) / 4, low, high
    centre = low + 1 if low is not None else high - 1 if high is not None else 0.0
    return centre, 1.0, low, high


def _shape_values(
    normal: torch.Tensor, centre: float, spread: float, pattern: str, source: Source
) -> torch.Tensor:
    if bound := bound_of(pattern):
        return normal * (1.5 * bound)
    values = normal * spread + centre
    match pattern:
        case "small":
            return values * 1e-3
        case "large":
            return normal * 10
        case "very large":
            return normal * 100
        case "of either sign":
            return normal * (2 * (abs(centre) + spread))
        case "offset":
            return values + 10 * spread
        case "same-signed" | "one-hot":
            return values.abs().to(values.dtype) + spread / 2
        case "wide-ranging":
            return values * 10 ** (5 * source.uniform() - 4)
        case "tied":
            levels = values.flatten()[:3]
            return levels[(source.uniform() * len(levels)).long()]
        case "whole-numbered":
            whole = (1.5 * normal.real).round()
            return torch.complex(whole, normal.imag.round()) if normal.is_complex() else whole
        case "all equal":
            return values.flatten()[0].expand(source.shape)
    return values


def _within(values: torch.Tensor, limit: float) -> torch.Tensor:
    """Return the values, scaled to the limit if they pass it. A power of two keeps them exact."""
    excess = values.abs().max().item() / limit
    return values / 2 ** math.ceil(math.log2(excess)) if excess > 1 else values


def _keep_inside(
    values: torch.Tensor,
    low: float | None,
    high: float | None,
    dtype: torch.dtype,
    keep_zeros: bool,
) -> torch.Tensor:
    """Reflect at the bounds, and stay clear of them and of the dtype's limits after rounding."""
    info = torch.finfo(dtype)
    if low is not None and high is not None:
        folded = high - ((values - low) % (2 * (high - low)) - (high - low)).abs()
        values = values.where((values > low) & (values < high), folded)
    elif low is not None:
        values = values.where(values > low, 2 * low - values)
    elif high is not None:
        values = values.where(values < high, 2 * high - values)
    if is_float8(dtype):
        values = values.clamp(info.min, info.max)
    if dtype == torch.float16:
        lifted = values.abs().clamp(info.smallest_normal, info.max / 2).copysign(values)
        values = lifted.where(values != 0, values) if keep_zeros else lifted
    if low is None and high is None:
        return values

    def inset(bound: float) -> float:
        return max(4 * roundoff(dtype) * abs(bound), info.smallest_normal, 1e-6)

    return values.clamp(
        None if low is None else low + inset(low), None if high is None else high - inset(high)
    )


def _zeros(pattern: str, source: Source) -> torch.Tensor:
    if pattern == "zero in places":
        return source.some_places()
    place = source.one_place()
    if pattern == "one-hot":
        return ~place
    if pattern == "zero":
        return torch.ones_like(place)
    axis = {"zero along a row": -1, "zero along a column": -2}.get(pattern)
    return place.any(axis, keepdim=True) if axis and place.ndim >= -axis else place


def _extreme(
    values: torch.Tensor, pattern: str, dtype: torch.dtype, source: Source
) -> torch.Tensor:
    info = torch.finfo(dtype)
    single = {
        "infinite": math.inf,
        "nan": math.nan,
        "subnormal": smallest_subnormal(dtype),
        "near overflow": info.max / 16,
    }
    if pattern in single:
        # What an extreme entry spoils depends on where it is, so both ends get one.
        places = source.one_place()
        if source.size >= 6:
            places.view(-1)[[0, -1]] = True
        return values.masked_fill(places, single[pattern])
    match pattern:
        case "tiny":
            return values * (info.smallest_normal / 16)
        case "huge":
            return values * (4 * math.sqrt(info.max))
    decades = min(20, math.log10(info.max) - 1)
    return values * 10 ** (decades * (2 * source.uniform() - 1))
