"""Running sums and products. No gradient subtracts from a total or divides by an input."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function

from conformance import Contract, Draw, Floats, Operator
from conformance.dtypes import is_inexact
from reference_impls.along import extent_along, shape_and_dim
from reference_impls.analytic import Array, Derivation
from reference_impls.common import wide
from reference_impls.scans.recurrence import solve_backwards, solve_backwards_
from reference_impls.scans.unbounded import Unbounded
from reference_impls.transformable import transformable

EXTREMES = ("infinite", "subnormal", "vast range", "tiny", "huge")


class Cumsum(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, reverse: bool) -> Tensor:
        ctx.dim, ctx.reverse = dim, reverse
        sums = wide(x.flip(dim)).cumsum_(dim).flip(dim) if reverse else wide(x).cumsum(dim)
        return sums.to(x.dtype) if x.is_floating_point() else sums

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        return Cumsum.apply(g, ctx.dim, not ctx.reverse), None, None


@transformable
def cumsum(x: Tensor, dim: int) -> Tensor:
    return Cumsum.apply(x, dim, False)


@transformable
def reverse_cumsum(x: Tensor, dim: int) -> Tensor:
    """Each entry plus all after it: [1, 2, 3] gives [6, 5, 3]."""
    return Cumsum.apply(x, dim, True)


class Cumprod(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int) -> Tensor:
        y = _running_products(x, dim)
        ctx.save_for_backward(x, y)
        ctx.dim = dim
        return y

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        if extent_along(g.shape, ctx.dim) == 1 or g.numel() == 0:
            return g, None
        x, y, g = (each.movedim(ctx.dim, -1) for each in (*ctx.saved_tensors, g))
        # r_k = g_k + conj(x_{k+1}) r_{k+1}, and dx_k = conj(y_{k-1}) r_k.
        r = solve_backwards(x[..., 1:].conj(), g)
        dx = torch.cat([r[..., :1], y[..., :-1].conj() * r[..., 1:]], -1)
        # A large factor may have overflowed, or may magnify a product that underflowed.
        if not _largest(r) * _largest(y) < torch.finfo(g.dtype).max ** 0.5:
            # Only the values are replaced: the second derivative stays that of the lines above.
            dx.detach().copy_(_unbounded_gradient(x.detach(), g.detach()))
        return dx.movedim(-1, ctx.dim), None


def _running_products(x: Tensor, dim: int) -> Tensor:
    """An accelerator multiplies blocks first. One that overflows spoils a zero before it."""
    y = x.cumprod(dim)
    if x.is_cpu or not y.numel() or not is_inexact(y.dtype):
        return y
    # A block's product is the ratio of two running ones, so within these bounds it is in range.
    size, least = y.abs(), torch.finfo(y.dtype).smallest_normal ** 0.5
    is_safe = ((size > least) & (size < 1 / least)).all()
    return y if is_safe else x.cpu().cumprod(dim).to(x.device)


def _largest(tensor: Tensor) -> float:
    """About the largest magnitude, and at least 1. NaN if there is one."""
    tensor = tensor.detach().abs() if tensor.is_complex() else tensor.detach()
    return float(torch.maximum(tensor.amax(), -tensor.amin()).clamp(min=1))


def _unbounded_gradient(x: Tensor, g: Tensor) -> Tensor:
    factors, r = Unbounded.of(x.conj()), Unbounded.of(g)
    solve_backwards_(factors[..., 1:], r)
    factors.cumprod_()
    r[..., 1:].copy_(factors[..., :-1] * r[..., 1:])
    return r.rounded()


@transformable
def cumprod(x: Tensor, dim: int) -> Tensor:
    # Widened outside, so that backward reads products that half precision would have lost.
    y = Cumprod.apply(wide(x), dim)
    return y.to(x.dtype) if x.is_floating_point() else y


def _prefix_sums(x: Array, dim: int) -> Array:
    return np.cumsum(x, dim).reshape(x.shape)


def _suffix_sums(x: Array, dim: int) -> Array:
    return np.flip(np.cumsum(np.flip(x, dim), dim), dim) if x.ndim else x


def _cumprod_analytic(x: Array, dim: int) -> Derivation:
    y = np.cumprod(x, dim).reshape(x.shape)

    def pullback(g: Array) -> dict[str, Array]:
        dx = np.array(g)
        xs, ys, r = (np.moveaxis(np.atleast_1d(each), dim, 0) for each in (x.conj(), y.conj(), dx))
        for k in range(len(r) - 1, 0, -1):
            r[k - 1] += xs[k] * r[k]
        r[1:] *= ys[:-1]
        return {"x": dx}

    return y, pullback


def _zeroed(places: list[int], dim: int, x: Tensor) -> Tensor:
    return x.index_fill(dim, torch.tensor(places, device=x.device), 0) if x.numel() else x


def _domain(draw: Draw) -> dict[str, Any]:
    shape, dim = shape_and_dim(draw, plain_extent=5)
    n = extent_along(shape, dim)
    placements = {
        "none": [],
        "first": [0],
        "middle": [n // 2],
        "last": [n - 1],
        "two inside": [n // 3, 2 * n // 3],
        "first, middle and last": [0, n // 2, n - 1],
    }
    places = draw.option("zeros along dim", placements)
    draw.extreme_cotangents(EXTREMES)
    transform = partial(_zeroed, places, dim) if places else None
    return {"x": Floats(shape, extremes=EXTREMES, transform=transform), "dim": dim}


_operator = partial(
    Operator, family="scans", order=2, domain=_domain, contract=Contract(per_entry=True)
)
OPERATORS = [
    _operator(
        "reverse_cumsum",
        reverse_cumsum,
        framework=lambda x, dim: x.flip(dim).cumsum(dim).flip(dim),
        analytic=lambda x, dim: (_suffix_sums(x, dim), lambda g: {"x": _prefix_sums(g, dim)}),
        formula="dx = cumsum(g)",
    ),
    _operator(
        "cumsum",
        cumsum,
        framework=lambda x, dim: torch.cumsum(x, dim),
        analytic=lambda x, dim: (_prefix_sums(x, dim), lambda g: {"x": _suffix_sums(g, dim)}),
        formula="dx = reverse_cumsum(g)",
    ),
    _operator(
        "cumprod",
        cumprod,
        framework=lambda x, dim: torch.cumprod(x, dim),
        analytic=_cumprod_analytic,
        # Torch's division is a poor model. Since `cumprod` thus sets its own allowance, only the
        # tests of stated values would show that it had lost accuracy.
        rounding_model=cumprod,
        formula="dx_k = conj(y_{k-1}) r_k, where r_k = g_k + conj(x_{k+1}) r_{k+1}",
        framework_caveat=(
            "Torch divides a running product by the input, which is wrong where that product has "
            "underflowed or is infinite."
        ),
    ),
]
