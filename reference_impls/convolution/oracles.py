"""Convolution in NumPy, straight from the definition of Φ, and in stock torch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import functional as F
from torch.nn.grad import conv2d_weight

from reference_impls.analytic import Array, Derivation


def both(value: Any) -> Array:
    """An option's value for each of the two axes."""
    return np.broadcast_to(value, 2).astype(int)


def covered(
    windows: Sequence[int] | Array, kernel: Sequence[int], stride: Any, padding: Any, dilation: Any
) -> Array:
    """The size of the image that so many windows cover exactly."""
    reach = both(dilation) * (both(kernel) - 1) + 1
    return both(stride) * (both(windows) - 1) + reach - 2 * both(padding)


def count_windows(
    size: Any, kernel: Sequence[int], stride: Any, padding: Any, dilation: Any, cover_all: Any
) -> Array:
    steps = (both(size) - covered((1, 1), kernel, stride, padding, dilation)) / both(stride)
    return np.where(both(cover_all), np.ceil(steps), np.floor(steps)).astype(int) + 1


class Phi:
    """Φ(x, W, y) = Σ y[b,o,i,j]·W[o,c,u,v]·x[b, c₀(o)+c, i·s+u·d-p, j·s+v·d-p]."""

    def __init__(
        self,
        x_size: Any,
        y_size: Any,
        weight_shape: Sequence[int],
        *,
        stride: Any,
        padding: Any,
        dilation: Any,
        groups: int,
    ) -> None:
        self.x_size, self.y_size = tuple(x_size), tuple(y_size)
        self.weight_shape, self.groups = tuple(weight_shape), groups
        self.outs, self.ins = weight_shape[0] // groups, weight_shape[1]
        per_axis = x_size, y_size, weight_shape[2:], both(stride), both(padding), both(dilation)
        reads = []
        for n, m, k, s, p, d in zip(*per_axis, strict=True):
            position = np.arange(m) * s + np.arange(k)[:, None] * d - p
            # Every read out of bounds goes to one extra row or column of zeros.
            reads.append(np.where((position >= 0) & (position < n), position, n))
        self.rows, self.columns = reads[0][:, None, :, None], reads[1][None, :, None, :]
        self.taps, self.windows = int(np.prod(weight_shape[1:])), int(np.prod(y_size))

    def _patches(self, x: Array) -> Array:
        patches = np.pad(x, [(0, 0), (0, 0), (0, 1), (0, 1)])[:, :, self.rows, self.columns]
        return patches.reshape(len(x), self.groups, self.taps, self.windows)

    def _filters(self, weight: Array) -> Array:
        return weight.reshape(self.groups, self.outs, self.taps)

    def _grouped(self, y: Array) -> Array:
        return y.reshape(len(y), self.groups, self.outs, self.windows)

    def by_y(self, x: Array, weight: Array) -> Array:
        y = self._filters(weight) @ self._patches(x)
        return y.reshape(len(x), self.weight_shape[0], *self.y_size)

    def by_weight(self, x: Array, y: Array) -> Array:
        per_sample = self._grouped(y) @ self._patches(x).swapaxes(2, 3)
        return per_sample.sum(0).reshape(self.weight_shape)

    def by_x(self, y: Array, weight: Array) -> Array:
        patches = self._filters(weight).swapaxes(1, 2) @ self._grouped(y)
        shape = (len(y), self.groups * self.ins, self.x_size[0] + 1, self.x_size[1] + 1)
        places = np.arange(np.prod(shape)).reshape(shape)
        reads = places[:, :, self.rows, self.columns]
        x = np.bincount(reads.ravel(), patches.ravel(), places.size).astype(float)
        return x.reshape(shape)[:, :, :-1, :-1]


def _biased(value: Array, bias: Array | None) -> Array:
    return value if bias is None else value + bias[:, None, None]


def _bias_entry(grad: Array, bias: Array | None) -> dict[str, Array]:
    return {} if bias is None else {"bias": grad.sum((0, 2, 3))}


def conv2d_analytic(
    x: Array, weight: Array, bias: Array | None, cover_all: Any, groups: int, **steps: Any
) -> Derivation:
    size = count_windows(x.shape[2:], weight.shape[2:], cover_all=cover_all, **steps)
    phi = Phi(x.shape[2:], size, weight.shape, groups=groups, **steps)
    return _biased(phi.by_y(x, weight), bias), lambda g: {
        "x": phi.by_x(g, weight),
        "weight": phi.by_weight(x, g),
        **_bias_entry(g, bias),
    }


def deconv2d_size(y: Any, weight: Any, output_size: Any, **steps: Any) -> Array:
    default = covered(y.shape[2:], weight.shape[2:], **steps)
    return default if output_size is None else both(output_size)


def deconv2d_analytic(
    y: Array, weight: Array, bias: Array | None, output_size: Any, groups: int, **steps: Any
) -> Derivation:
    size = deconv2d_size(y, weight, output_size, **steps)
    phi = Phi(size, y.shape[2:], weight.shape, groups=groups, **steps)
    return _biased(phi.by_x(y, weight), bias), lambda g: {
        "y": phi.by_y(g, weight),
        "weight": phi.by_weight(g, y),
        **_bias_entry(g, bias),
    }


def grad_weight_analytic(
    x: Array, y: Array, weight_shape: Sequence[int], **options: Any
) -> Derivation:
    phi = Phi(x.shape[2:], y.shape[2:], weight_shape, **options)
    return phi.by_weight(x, y), lambda g: {"x": phi.by_x(y, g), "y": phi.by_y(x, g)}


def _pad(images: Tensor, before: Array, after: Array) -> Tensor:
    (top, left), (bottom, right) = before.tolist(), after.tolist()
    return F.pad(images, (left, right, top, bottom))


def _empty_sum(shape: Sequence[int], first: Tensor, second: Tensor) -> Tensor:
    """Zeros that depend on both operands. Torch's convolutions do not take zero channels."""
    return first.new_zeros(tuple(shape)) + first[:0].sum() + second[:0].sum()


def conv2d_framework(
    x: Tensor, weight: Tensor, bias: Tensor | None, cover_all: Any, groups: int, **steps: Any
) -> Tensor:
    stride, padding, dilation = steps["stride"], both(steps["padding"]), steps["dilation"]
    if weight.numel():
        padded = _pad(x, padding, padding + both(cover_all) * (both(stride) - 1))
        return F.conv2d(padded, weight, bias, stride, 0, dilation, groups)
    size = count_windows(x.shape[2:], weight.shape[2:], cover_all=cover_all, **steps)
    y = _empty_sum((len(x), len(weight), *size), x, weight)
    return y if bias is None else y + bias[:, None, None]


def deconv2d_framework(
    y: Tensor, weight: Tensor, bias: Tensor | None, output_size: Any, groups: int, **steps: Any
) -> Tensor:
    height, width = size = deconv2d_size(y, weight, output_size, **steps)
    if weight.numel():
        whole = F.conv_transpose2d(
            y, weight, None, steps["stride"], 0, 0, groups, steps["dilation"]
        )
        top, left = both(steps["padding"])
        whole = _pad(whole, both(0), both(steps["stride"]))
        x = whole[:, :, top : top + height, left : left + width]
    else:
        x = _empty_sum((len(y), weight.shape[1] * groups, *size), y, weight)
    return x if bias is None else x + bias[:, None, None]


def grad_weight_framework(
    x: Tensor, y: Tensor, weight_shape: Sequence[int], groups: int, **steps: Any
) -> Tensor:
    if not x.numel() or not y.numel():
        return _empty_sum(weight_shape, x, y)
    missing = covered(y.shape[2:], weight_shape[2:], **steps) - both(x.shape[2:])
    padded = _pad(x, both(0), np.maximum(missing, 0))
    return conv2d_weight(padded, weight_shape, y, groups=groups, **steps)
