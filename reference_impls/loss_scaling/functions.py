"""The layers that adapt the carried scale."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from torch import Tensor
from torch.autograd import Function

from reference_impls.common import accumulation_dtype, wide
from reference_impls.convolution.functions import (
    Conv2d,
    Deconv2d,
    GradWeight,
    bias_gradient,
    checked_y_size,
    require_one_real_dtype,
)
from reference_impls.convolution.geometry import Geometry, Pair, PerAxis
from reference_impls.loss_scaling.carrier import (
    carried_scale,
    require_positive,
    rescaled,
    uncompiled,
    with_scale,
)
from reference_impls.loss_scaling.rules import NoProducts, ScaleChooser, default_limits, largest
from reference_impls.loss_scaling.sanity import SanityLog, loss_scale_sanity_check

Chooser = Callable[[Tensor, Tensor, float], float]
Order = Literal["early", "late"]
LOWEST_BRANCH_SCALE = 1 / 16


class ScaledConv2d(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        geometry: Geometry,
        size: Pair,
        chooser: Chooser,
        order: Order,
        log: SanityLog | None,
    ) -> Tensor:
        ctx.chooser, ctx.order, ctx.log = chooser, order, log
        ctx.weight_dtype = weight.dtype
        return Conv2d.forward(ctx, x, weight, bias, geometry, size)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        scale = carried_scale(grad)
        grad_x = _input_gradient(ctx, grad, weight, scale) if needs_x else None

        def unscaled(reduce: Callable[[Tensor], Tensor]) -> Tensor:
            if ctx.order == "late":
                total = reduce(rescaled(grad, over=1.0))
                if total.isfinite().all():  # otherwise the scaled sum may overflow in vain
                    return rescaled(total, over=scale).to(ctx.weight_dtype)
            return reduce(rescaled(grad, over=scale)).to(ctx.weight_dtype)

        def weight_gradient(terms: Tensor) -> Tensor:
            return GradWeight.apply(wide(x), terms, ctx.geometry)

        grad_weight = unscaled(weight_gradient) if needs_weight else None
        grad_bias = unscaled(bias_gradient) if needs_bias else None
        return grad_x, grad_weight, grad_bias, None, None, None, None, None


def _input_gradient(ctx: Any, grad: Tensor, weight: Tensor, scale: float) -> Tensor:
    def transpose(cotangent: Tensor, filters: Tensor) -> Tensor:
        return Deconv2d.apply(cotangent, filters, None, ctx.geometry, ctx.sizes[0])

    try:
        factor = ctx.chooser(grad, weight, scale)
    except NoProducts:  # the input gradient is zero at every scale
        factor = 1.0
    if ctx.log is not None:
        loss_scale_sanity_check(grad, weight, factor, scale, ctx.log, transpose)
    return with_scale(transpose(rescaled(grad, factor), weight).to(grad.dtype), factor * scale)


@uncompiled
def scaled_conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    cover_all: bool | Sequence[bool] = False,
    *,
    chooser: Chooser | None = None,
    order: Order = "late",
    log: SanityLog | None = None,
) -> Tensor:
    """`conv2d`, whose dx carries the scale β·S and whose parameter gradients carry none.

    `order` says whether those are divided by S before or after their reduction. A late sum that
    overflows is repeated early. With a half precision x the parameters may be float32, which keeps
    their gradients from underflowing.
    """
    if order not in ("early", "late"):
        raise ValueError(f"order must be 'early' or 'late', got {order!r}")
    geometry = Geometry.of(weight.shape, stride, padding, dilation, groups)
    require_one_real_dtype(
        weight if weight.dtype == accumulation_dtype(x.dtype) else x, weight, bias
    )
    size = checked_y_size(x, weight, bias, geometry, cover_all)
    chooser = chooser or ScaleChooser()
    return ScaledConv2d.apply(x, weight, bias, geometry, size, chooser, order, log)


def common_scale(peaks: Sequence[float], scales: Sequence[float], u_max: float) -> float:
    """The scale at which cotangents with these largest magnitudes and scales are summed.

    It is the largest of `scales` at which none overflows, or else the smallest, halved until
    none does. Below `LOWEST_BRANCH_SCALE` it raises OverflowError.
    """

    def fits(candidate: float) -> bool:
        pairs = zip(peaks, scales, strict=True)
        return all(peak / scale * candidate < u_max for peak, scale in pairs)

    if fitting := [scale for scale in scales if fits(scale)]:
        return max(fitting)
    candidate = min(scales) / 2
    while candidate >= LOWEST_BRANCH_SCALE:
        if fits(candidate):
            return candidate
        candidate /= 2
    raise OverflowError(
        f"no common scale down to {LOWEST_BRANCH_SCALE} keeps the branches below {u_max:g}: "
        f"their cotangents reach {list(peaks)} at the scales {list(scales)}"
    )


class ScaledBranch(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, n: int, u_max: float) -> tuple[Tensor, ...]:
        ctx.u_max = u_max
        ctx.set_materialize_grads(False)  # an unused branch has no scale
        return tuple(x.view_as(x) for _ in range(n))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        grads = [grad for grad in cotangents if grad is not None]
        if not grads:
            return None, None, None
        scales = [carried_scale(grad) for grad in grads]
        common = common_scale([largest(grad) for grad in grads], scales, ctx.u_max)
        first, *rest = (
            rescaled(grad, common, scale) for grad, scale in zip(grads, scales, strict=True)
        )
        total = sum(rest, start=first)
        return with_scale(total.to(grads[0].dtype), common), None, None


@uncompiled
def scaled_branch(x: Tensor, n: int, *, u_max: float | None = None) -> tuple[Tensor, ...]:
    """x, n times. Backward brings the cotangents to a common scale, sums them, and carries it."""
    if n < 1:
        raise ValueError(f"n must be at least 1, got {n}")
    limit = default_limits(x.dtype)[1] if u_max is None else require_positive("u_max", u_max)
    return ScaledBranch.apply(x, n, limit)
