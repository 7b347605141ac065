"""Choosing the local factor β by which a layer multiplies its cotangent."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor

from reference_impls.common import wide
from reference_impls.loss_scaling.carrier import require_positive


class NoProducts(ValueError):
    """No nonzero entry of the cotangent meets a nonzero weight."""


def default_limits(dtype: torch.dtype) -> tuple[float, float]:
    """u_min and u_max. Every dtype but float16 has at least float32's range."""
    return (6e-8, 65504.0) if dtype == torch.float16 else (1e-23, 1e23)


def largest(tensor: Tensor) -> float:
    """The largest magnitude, or NaN if there is one."""
    if not tensor.numel():
        return 0.0
    least, most = torch.aminmax(tensor.detach())
    return torch.maximum(-least, most).item()


def _smallest_nonzero(magnitudes: Tensor, dim: int | tuple[int, ...] = ()) -> Tensor:
    return magnitudes.masked_fill(magnitudes == 0, math.inf).amin(dim)


def _root_mean_square(tensor: Tensor, peak: float) -> float:
    """Taken relative to the peak, since the squares of a tiny cotangent underflow."""
    return (wide(tensor) / peak).square_().mean().sqrt().item() * peak


def _terms(weight: Tensor) -> int:
    """K: how many products make one entry of the input gradient."""
    return math.prod(weight.shape[:1]) * math.prod(weight.shape[2:])


def _approx_range(g: Tensor, weight: Tensor, u_min: float, u_max: float, n_uf: float) -> float:
    g_peak, weight_peak, terms = largest(g), largest(weight), _terms(weight)
    if not (0 < g_peak < math.inf and 0 < weight_peak < math.inf):
        return 1.0
    quantile = NormalDist().inv_cdf((1 + n_uf) / 2)  # √2·erfinv(n_uf)
    sigma = _root_mean_square(g, g_peak) * _root_mean_square(weight, weight_peak)
    threshold = sigma * math.sqrt(terms / 2) * quantile
    if threshold == 0:
        return 1.0
    return min(max(1.0, u_min / threshold), u_max / terms / g_peak / weight_peak)


def _abs_range(g: Tensor, weight: Tensor, u_min: float, u_max: float, n_uf: float) -> float:
    g_peak, weight_peak, terms = largest(g), largest(weight), _terms(weight)
    if not (0 < g_peak < math.inf and 0 < weight_peak < math.inf):
        return 1.0
    least = _smallest_nonzero(g.abs()).item() * _smallest_nonzero(weight.abs()).item()
    return min(max(1.0, u_min / (terms * max(1e-15, least))), u_max / terms / g_peak / weight_peak)


def _element_wise_range(
    g: Tensor, weight: Tensor, u_min: float, u_max: float, n_uf: float
) -> float:
    for name, tensor in (("the cotangent", g), ("the weight", weight)):
        if math.isnan(largest(tensor)):
            raise ValueError(f"element_wise_range cannot choose a scale: {name} holds NaN")
    if not g.numel() or not weight.numel():
        raise NoProducts("element_wise_range found no nonzero product: a tensor is empty")
    rows = torch.atleast_2d(g).transpose(0, 1), torch.atleast_1d(weight)
    if len(rows[0]) != len(rows[1]):
        raise ValueError(
            f"the cotangent has {len(rows[0])} channels and the weight {len(rows[1])} outputs"
        )
    # Within one output channel the extreme products are the products of the extremes.
    of_g, of_weight = (each.abs().reshape(len(each), -1) for each in rows)
    g_peaks, weight_peaks = of_g.amax(1).double(), of_weight.amax(1).double()
    live = (g_peaks > 0) & (weight_peaks > 0)
    if not live.any():
        raise NoProducts("element_wise_range found no nonzero product of cotangent and weight")
    most = (g_peaks * weight_peaks)[live].max().item()
    if not 0 < most < math.inf:
        return 1.0
    lows = _smallest_nonzero(of_g, 1).double() * _smallest_nonzero(of_weight, 1).double()
    least = max(lows[live].min().item(), sys.float_info.min)
    return min(max(1.0, u_min / least), u_max / _terms(weight) / most)


_ESTIMATES: dict[str, Callable[[Tensor, Tensor, float, float, float], float]] = {
    "approx_range": _approx_range,
    "abs_range": _abs_range,
    "element_wise_range": _element_wise_range,
}
RULES = (*_ESTIMATES, "fixed")


@dataclass
class ScaleChooser:
    """A rule and its options. Give each layer its own if `refresh_every` is above 1.

    With K the number of products in one entry of dx, each rule lifts this to `u_min`:
    - "approx_range": all but the share `n_uf` of dx, taken to be normally distributed.
    - "abs_range": K times the product of the smallest nonzero entries of g and the weight.
    - "element_wise_range": the smallest nonzero product within an output channel. It raises on
      NaN, and `NoProducts` if there is none; `scaled_conv2d` then uses 1, since dx is zero.
    These choose less than 1 only if K times the largest product would exceed `u_max`. The rule
    "fixed" gives `constant`.

    A cotangent that has already overflowed gets the estimate 1, so that the caller sees it.
    """

    rule: str = "approx_range"
    u_min: float | None = None  # by default these two follow the cotangent's dtype
    u_max: float | None = None
    n_uf: float = 1e-3  # the share of entries that may underflow
    bounded: bool = True  # whether approx_range obeys the next two
    max_factor: float = 16.0
    max_scale: float = 1024.0
    constant: float | None = None  # the factor of the fixed rule
    power_of_two: bool = True  # round β down to one
    refresh_every: int = 1  # calls that share one unbounded estimate
    _calls: int = field(default=0, init=False, repr=False)
    _estimate: float = field(default=1.0, init=False, repr=False)

    def __post_init__(self) -> None:
        if self.rule not in RULES:
            raise ValueError(f"unknown rule {self.rule!r}; choose from {', '.join(RULES)}")
        if (self.rule == "fixed") != (self.constant is not None):
            raise ValueError("the rule 'fixed' needs a constant, and no other rule takes one")
        if not 0 < self.n_uf < 1:
            raise ValueError(f"n_uf must lie strictly between 0 and 1, got {self.n_uf!r}")
        for name in ("u_min", "u_max", "max_factor", "max_scale", "constant", "refresh_every"):
            if (value := getattr(self, name)) is not None:
                require_positive(name, value)

    def __call__(self, g: Tensor, weight: Tensor, prev_scale: float) -> float:
        require_positive("prev_scale", prev_scale)
        if self._calls % self.refresh_every == 0:
            self._estimate = self._unbounded(g.detach(), weight.detach())
        self._calls += 1
        factor = self._estimate
        if self.bounded and self.rule == "approx_range":
            factor = min(factor, self.max_factor, self.max_scale / prev_scale)
        # The carried scale is a Python float, whose range is the only limit on β·S.
        lowest, highest = sys.float_info.min, sys.float_info.max / 2
        factor = min(max(factor, lowest, lowest / prev_scale), highest, highest / prev_scale)
        return math.ldexp(0.5, math.frexp(factor)[1]) if self.power_of_two else factor

    def _unbounded(self, g: Tensor, weight: Tensor) -> float:
        if self.constant is not None:
            return float(self.constant)
        u_min, u_max = default_limits(g.dtype)
        return _ESTIMATES[self.rule](g, weight, self.u_min or u_min, self.u_max or u_max, self.n_uf)


def choose_loss_scale(
    g: Tensor, weight: Tensor, prev_scale: float, rule: str = "approx_range", **options: Any
) -> float:
    """β for a cotangent that carries `prev_scale`. The options are those of `ScaleChooser`."""
    return ScaleChooser(rule, **options)(g, weight, prev_scale)
