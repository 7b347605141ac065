"""Loss scaling on trial.

A cotangent g that carries S stands for g/S, so each operator is judged between two ends: its
output is divided by S while its cotangent is only tagged with S, and its input gradient is divided
by whatever scale it carries. The whole is then an ordinary function with an ordinary gradient.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from conformance import Contract, Draw, Floats, Operator
from conformance.dtypes import REAL
from reference_impls.analytic import Array, Derivation
from reference_impls.common import wide
from reference_impls.convolution import conv2d
from reference_impls.convolution.declarations import conv2d_domain, conv2d_refuses
from reference_impls.convolution.oracles import conv2d_analytic, conv2d_framework
from reference_impls.loss_scaling.carrier import (
    Boundary,
    loss_scale,
    rescaled,
    scale_or_none,
    uncompiled,
    with_scale,
)
from reference_impls.loss_scaling.functions import scaled_branch, scaled_conv2d
from reference_impls.loss_scaling.rules import ScaleChooser, default_limits
from reference_impls.loss_scaling.sanity import SanityLog


@uncompiled
def _entry(x: Tensor) -> Tensor:
    """As `unscale`, but open to the cotangents of a double backward, which carry no scale."""
    return Boundary.apply(
        x, x.dtype, lambda grad: rescaled(grad, over=scale_or_none(grad) or 1).to(grad.dtype)
    )


class _Exit(Function):
    """y/S. `unrounded` supplies the entries at which y has overflowed although y/S need not."""

    @staticmethod
    def forward(
        ctx: Any, y: Tensor, scale: float, unrounded: Callable[[], Tensor] | None = None
    ) -> Tensor:
        ctx.scale = scale
        ctx.set_materialize_grads(False)
        value = wide(y)
        if unrounded and y.isinf().any():
            value = torch.where(y.isinf(), unrounded(), value)
        return (value / scale).to(y.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        return None if grad is None else with_scale(grad, ctx.scale), None, None


def _judged_loss_scale(x: Tensor, scale: float) -> Tensor:
    return loss_scale(_entry(x), scale)


def _loss_scale_domain(draw: Draw) -> dict[str, Any]:
    draw.extreme_cotangents(["tiny", "subnormal"])
    scale = draw.option("scale", [128.0, 1.0, 0.25, 3.0, 1024.0])
    return {"x": Floats(draw.shape("x")), "scale": scale}


@uncompiled
def judged_conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scale: float,
    rule: dict[str, Any],
    order: Any,
    sanity_check: bool,
    layer: Callable[..., Tensor] = scaled_conv2d,
    **geometry: Any,
) -> Tensor:
    """`layer` between the two ends."""
    options = {"chooser": ScaleChooser(**rule), "order": order}
    log = SanityLog() if sanity_check else None
    y = layer(_entry(x), weight, bias, **geometry, **options, log=log)

    def unrounded() -> Tensor:
        return conv2d(wide(x), wide(weight), bias if bias is None else wide(bias), **geometry)

    return _Exit.apply(y, scale, unrounded)


_RULES = {
    "approx_range": {},
    "approx_range without bounds": {"bounded": False},
    "approx_range without rounding": {"power_of_two": False, "max_scale": 3000.0},
    "abs_range": {"rule": "abs_range"},
    "element_wise_range": {"rule": "element_wise_range"},
}


def _scaled_conv2d_domain(draw: Draw) -> dict[str, Any]:
    draw.extreme_cotangents(["tiny", "huge", "subnormal", "near overflow"])
    call = conv2d_domain(draw)
    scale = draw.option("scale", [128.0, 1.0, 3.0, 1024.0, 2.0**16, 2.0**24])
    # Under a vast scale, unit activations would leave every float16 gradient too small to judge.
    if draw.option("large activations", [False, True]) or scale > 2**16:
        top = torch.finfo(draw.dtype).max
        call["x"] = Floats(call["x"].shape, transform=lambda x: (x * 2**14).clamp(-top, top))
    # A fixed factor has no cap: above 1 it may overflow dx, and it may not take β·S below 1.
    fixed = {"fixed": {"rule": "fixed", "constant": max(0.25, 1 / scale)}}
    return call | {
        "scale": scale,
        "rule": draw.option("rule", _RULES | fixed),
        "order": draw.option("order", ["late", "early"]),
        "sanity_check": draw.option("sanity_check", [False, True]),
    }


def _plain_conv2d(call: dict[str, Any]) -> dict[str, Any]:
    return {name: call[name] for name in call.keys() - {"rule", "order", "sanity_check"}}


def _scaled_conv2d_analytic(scale: float, **call: Any) -> Derivation:
    y, pullback = conv2d_analytic(**_plain_conv2d(call))
    return y / scale, lambda g: pullback(g / scale)


@uncompiled
def _judged_branch(x: Tensor, scales: Sequence[float], u_max: float) -> tuple[Tensor, ...]:
    branches = scaled_branch(_entry(x), len(scales), u_max=u_max)
    return tuple(_Exit.apply(*each) for each in zip(branches, scales, strict=True))


def _branch_domain(draw: Draw) -> dict[str, Any]:
    # Beyond float16, a huge cotangent is past every common scale, which raises by design.
    draw.extreme_cotangents(["tiny", "subnormal", *["huge"] * (draw.dtype == torch.float16)])
    scales = [(4.0, 16.0), (8.0,), (2.0, 2.0), (1024.0, 1.0, 32.0), (1.0, 2.0**20), (3.0, 0.5)]
    return {
        "x": Floats(draw.shape("x")),
        "scales": draw.option("scales", scales),
        "u_max": default_limits(draw.dtype)[1],
    }


def _branch_analytic(x: Array, scales: Sequence[float], u_max: float) -> Derivation:
    return tuple(x / scale for scale in scales), lambda *grads: {
        "x": sum(grad / scale for grad, scale in zip(grads, scales, strict=True))
    }


_SHARED: dict[str, Any] = {"dtypes": REAL, "order": 2, "family": "loss scaling"}

OPERATORS = [
    Operator(
        "loss_scale",
        _judged_loss_scale,
        domain=_loss_scale_domain,
        lacks=("jvp", "vmap"),
        framework=lambda x, scale: x.view_as(x),
        analytic=lambda x, scale: (x, lambda g: {"x": g}),
        # The scaled cotangent is stored in the tested dtype, and may leave its range.
        rounding_model=lambda x, scale: x / scale * scale,
        contract=Contract(view=True),
        formula="y = x; dx = scale·g, carrying S = scale",
        **_SHARED,
    ),
    Operator(
        "scaled_conv2d",
        judged_conv2d,
        domain=_scaled_conv2d_domain,
        lacks=("jvp", "vmap"),
        framework=lambda scale, **call: conv2d_framework(**_plain_conv2d(call)) / scale,
        analytic=_scaled_conv2d_analytic,
        contract=Contract(refuses=conv2d_refuses, wide_range=True),
        formula="y = conv2d(x, W); dx = deconv2d(β·g, W), carrying β·S; dW = grad_weight(x, g)/S",
        **_SHARED,
    ),
    Operator(
        "scaled_branch",
        _judged_branch,
        domain=_branch_domain,
        lacks=("jvp", "vmap"),
        framework=lambda x, scales, u_max: tuple(x / scale for scale in scales),
        analytic=_branch_analytic,
        # Each branch fits at the common scale, but their sum may not.
        rounding_model=_judged_branch,
        contract=Contract(),
        formula="y_i = x; dx = Σ g_i·T/S_i, carrying T, the largest S_i at which all fit",
        **_SHARED,
    ),
]
