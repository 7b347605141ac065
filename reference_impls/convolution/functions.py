"""The three partial derivatives of Φ(x, W, y). The backward of each is the other two."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn import functional as F
from torch.nn import grad as kernels

from conformance.devices import without_tf32
from reference_impls.common import accumulation_dtype, wide
from reference_impls.convolution.geometry import Geometry, Pair, PerAxis, pair
from reference_impls.transformable import transformable


def _options(geometry: Geometry) -> tuple[Pair, Pair, Pair, int]:
    return geometry.stride, geometry.padding, geometry.dilation, geometry.groups


def _extended(x: Tensor, y_size: Sequence[int], geometry: Geometry) -> Tensor:
    below, right = geometry.overhang(x.shape[2:], y_size)
    return F.pad(wide(x), (0, right, 0, below)) if below or right else wide(x)


def _finish(total: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    return (total if bias is None else total.add_(bias[:, None, None])).to(dtype)


def bias_gradient(grad: Tensor) -> Tensor:
    """The sum over the batch and both spatial axes, in the accumulation dtype."""
    return grad.sum((0, 2, 3), dtype=accumulation_dtype(grad.dtype))


def _save(ctx: Any, first: Tensor, second: Tensor, geometry: Geometry) -> None:
    """Φ is linear in each operand, so each is needed only for the other's gradient."""
    needs_first, needs_second = ctx.needs_input_grad[:2]
    ctx.save_for_backward(first if needs_second else None, second if needs_first else None)
    ctx.geometry, ctx.sizes = geometry, (first.shape[2:], second.shape[2:])


class Conv2d(Function):
    """∂Φ/∂y at a given size of y."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, size: Pair
    ) -> Tensor:
        _save(ctx, x, weight, geometry)
        if not x.numel() or not weight.numel():
            return _finish(x.new_zeros(len(x), geometry.y_channels, *size), bias, x.dtype)
        with without_tf32(x.device.type):
            y = F.conv2d(_extended(x, size, geometry), wide(weight), None, *_options(geometry))
        return _finish(y, bias, x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        return (
            Deconv2d.apply(grad, weight, None, ctx.geometry, ctx.sizes[0]) if needs_x else None,
            GradWeight.apply(x, grad, ctx.geometry) if needs_weight else None,
            bias_gradient(grad).to(grad.dtype) if needs_bias else None,
            None,
            None,
        )


class Deconv2d(Function):
    """∂Φ/∂x at a given size of x."""

    @staticmethod
    def forward(
        ctx: Any, y: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, size: Pair
    ) -> Tensor:
        _save(ctx, y, weight, geometry)
        height, width = size
        if not (y.numel() and weight.numel() and height and width):
            return _finish(y.new_zeros(len(y), geometry.x_channels, *size), bias, y.dtype)
        below, right = geometry.overhang(size, y.shape[2:])
        shape = (len(y), geometry.x_channels, height + below, width + right)
        with without_tf32(y.device.type):
            x = kernels.conv2d_input(shape, wide(weight), wide(y), *_options(geometry))
        if below or right:
            x = x[:, :, :height, :width].clone()
        return _finish(x, bias, y.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        y, weight = ctx.saved_tensors
        needs_y, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        return (
            Conv2d.apply(grad, weight, None, ctx.geometry, ctx.sizes[0]) if needs_y else None,
            GradWeight.apply(grad, y, ctx.geometry) if needs_weight else None,
            bias_gradient(grad).to(grad.dtype) if needs_bias else None,
            None,
            None,
        )


class GradWeight(Function):
    """∂Φ/∂W."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, geometry: Geometry) -> Tensor:
        _save(ctx, x, y, geometry)
        if not x.numel() or not y.numel():
            return x.new_zeros(geometry.weight_shape)
        image = _extended(x, y.shape[2:], geometry)
        with without_tf32(x.device.type):
            weight = kernels.conv2d_weight(
                image, geometry.weight_shape, wide(y), *_options(geometry)
            )
        return weight.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, y = ctx.saved_tensors
        (needs_x, needs_y), (x_size, y_size) = ctx.needs_input_grad[:2], ctx.sizes
        return (
            Deconv2d.apply(y, grad, None, ctx.geometry, x_size) if needs_x else None,
            Conv2d.apply(x, grad, None, ctx.geometry, y_size) if needs_y else None,
            None,
        )


def _require_images(name: str, images: Tensor, channels: int) -> None:
    if images.ndim != 4 or images.shape[1] != channels:
        raise ValueError(
            f"{name} must have shape (batch, {channels}, height, width) to match the weight, "
            f"got {tuple(images.shape)}"
        )


def _require_bias(bias: Tensor | None, channels: int) -> None:
    if bias is not None and bias.shape != (channels,):
        raise ValueError(f"bias must have shape ({channels},), got {tuple(bias.shape)}")


def require_one_real_dtype(*tensors: Tensor | None) -> None:
    dtypes = [tensor.dtype for tensor in tensors if tensor is not None]
    if len(set(dtypes)) > 1 or not dtypes[0].is_floating_point:
        raise TypeError(f"a convolution takes tensors of one real floating dtype, got {dtypes}")


def checked_y_size(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    cover_all: bool | Sequence[bool],
) -> Pair:
    """The output size of `conv2d`, once the shapes are known to fit together."""
    _require_images("x", x, geometry.x_channels)
    _require_bias(bias, geometry.y_channels)
    return geometry.y_size(x.shape[2:], cover_all)


@transformable
def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    cover_all: bool | Sequence[bool] = False,
) -> Tensor:
    """Cross-correlation. `cover_all`, for both axes or for each, keeps a last, partial window."""
    geometry = Geometry.of(weight.shape, stride, padding, dilation, groups)
    require_one_real_dtype(x, weight, bias)
    size = checked_y_size(x, weight, bias, geometry, cover_all)
    return Conv2d.apply(x, weight, bias, geometry, size)


@transformable
def deconv2d(
    y: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    output_size: PerAxis | None = None,
) -> Tensor:
    """The transpose of `conv2d`, to any `output_size` that `conv2d` can take to the size of y."""
    geometry = Geometry.of(weight.shape, stride, padding, dilation, groups)
    require_one_real_dtype(y, weight, bias)
    _require_images("y", y, geometry.y_channels)
    _require_bias(bias, geometry.x_channels)
    default = geometry.default_x_size(y.shape[2:])
    size = pair("the output size", default if output_size is None else output_size, 1)
    geometry.require_match(size, y.shape[2:])
    return Deconv2d.apply(y, weight, bias, geometry, size)


@transformable
def conv2d_grad_weight(
    x: Tensor,
    y: Tensor,
    weight_shape: Sequence[int],
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """The weight gradient of `conv2d` at x for the cotangent y, whose size decides `cover_all`."""
    geometry = Geometry.of(weight_shape, stride, padding, dilation, groups)
    require_one_real_dtype(x, y)
    _require_images("x", x, geometry.x_channels)
    _require_images("y", y, geometry.y_channels)
    if len(x) != len(y):
        raise ValueError(f"x has a batch of {len(x)} and y a batch of {len(y)}")
    geometry.require_match(x.shape[2:], y.shape[2:])
    return GradWeight.apply(x, y, geometry)
