"""smooth_l1 and binary_step."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from conformance import Contract, Draw, Floats, Operator
from conformance.declaration.specs import EXTREMES
from conformance.dtypes import REAL
from reference_impls import analytic
from reference_impls.analytic import Array, Derivation
from reference_impls.common import unbroadcast, wide
from reference_impls.transformable import transformable


class SmoothL1(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, target: Tensor, weight: Tensor, sigma: float) -> Tensor:
        ctx.curvature = curvature = sigma * sigma
        if not 0 < curvature < math.inf:
            raise ValueError(f"sigma must be nonzero and finite, as must its square, got {sigma}")
        ctx.save_for_backward(x, target, weight)
        # The weight is widened too, or it would set the dtype when x and target have rank 0.
        d = wide(weight) * (wide(x) - wide(target))
        # The clamp selects the branch, so that no huge d is ever squared.
        slope = (d * curvature).clamp_(-1, 1)
        return d.sub_(slope, alpha=0.5 / curvature).mul_(slope).sum().to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, target, weight = ctx.saved_tensors
        needs_x, needs_target, needs_weight = ctx.needs_input_grad[:3]
        difference = wide(x) - wide(target)
        slope = (wide(weight) * difference).mul_(ctx.curvature).clamp(-1, 1).mul_(wide(grad))
        d_x = d_target = d_weight = None
        if needs_x or needs_target:
            d_difference = slope * weight
        if needs_x:
            d_x = unbroadcast(d_difference, x.shape).to(x.dtype)
        if needs_target:
            d_target = -unbroadcast(d_difference, target.shape).to(target.dtype)
        if needs_weight:
            d_weight = unbroadcast(slope * difference, weight.shape).to(weight.dtype)
        return d_x, d_target, d_weight, None


@transformable
def smooth_l1(x: Tensor, target: Tensor, weight: Tensor, sigma: float) -> Tensor:
    """With d = weight * (x - target), the sum of σ²d²/2 where |d| < 1/σ², else |d| - 1/(2σ²)."""
    return SmoothL1.apply(x, target, weight, sigma)


def _smooth_l1_framework(x: Tensor, target: Tensor, weight: Tensor, sigma: float) -> Tensor:
    d = weight * (x - target)
    return F.smooth_l1_loss(d, torch.zeros_like(d), beta=1 / sigma**2, reduction="sum")


def _smooth_l1_analytic(x: Array, target: Array, weight: Array, sigma: float) -> Derivation:
    d = weight * (x - target)
    slope = np.clip(sigma**2 * d, -1, 1)

    def pullback(g: Array) -> dict[str, Array]:
        return {
            "x": analytic.unbroadcast(g * slope * weight, x.shape),
            "target": -analytic.unbroadcast(g * slope * weight, target.shape),
            "weight": analytic.unbroadcast(g * slope * (x - target), weight.shape),
        }

    parabola, line = (slope / sigma) ** 2 / 2, np.abs(d) - 1 / (2 * sigma**2)
    return np.asarray(np.where(np.abs(d) < 1 / sigma**2, parabola, line).sum()), pullback


def _smooth_l1_domain(draw: Draw) -> dict[str, Any]:
    shape = draw.shape("loss")
    sigma = draw.option("sigma", [1.0, 3.0, 0.5, -2.0, 0.0])
    joint = 1 / (sigma or 1) ** 2
    residuals: dict[str, dict[str, Callable[[Tensor], Tensor]]] = {
        "any": {},
        "zero": {"x": torch.ones_like, "target": torch.ones_like},
        "at the joint": {
            "x": lambda values: values.sign() * joint,
            "target": torch.zeros_like,
            "weight": torch.sign,
        },
    }
    transforms = draw.option("residual", residuals)
    draw.extreme_cotangents(EXTREMES)
    return {
        name: Floats(
            draw.broadcastable(name, shape), extremes=EXTREMES, transform=transforms.get(name)
        )
        for name in ("x", "target", "weight")
    } | {"sigma": sigma}


SMOOTH_L1 = Operator(
    "smooth_l1",
    smooth_l1,
    domain=_smooth_l1_domain,
    framework=_smooth_l1_framework,
    analytic=_smooth_l1_analytic,
    contract=Contract(refuses=lambda sigma, **_: sigma == 0, wide_range=True),
    dtypes=REAL,
    order=2,
    family="layers",
    formula="q = g * clamp(σ² * weight * (x - target), -1, 1); dx = U(q * weight, x); "
    "dtarget = -U(q * weight, target); dweight = U(q * (x - target), weight)",
)


class BinaryStep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        y = (x > 0).to(x.dtype)
        ctx.mark_non_differentiable(y)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        return None


@transformable
def binary_step(x: Tensor) -> Tensor:
    """1 where x > 0, else 0. No gradient passes through, not even a straight-through estimate."""
    return BinaryStep.apply(x)


BINARY_STEP = Operator(
    "binary_step",
    binary_step,
    domain=lambda draw: {"x": Floats(draw.shape("x"), extremes=EXTREMES)},
    framework=lambda x: (x > 0).to(x.dtype),
    analytic=lambda x: (np.where(x > 0, 1.0, 0.0), lambda *_: {}),
    contract=Contract(differentiable=False),
    dtypes=REAL,
    family="layers",
    formula="no gradient: the output is not differentiable",
)
