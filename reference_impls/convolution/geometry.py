"""The size arithmetic of a convolution, one spatial axis at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

Pair = tuple[int, int]
PerAxis = int | Sequence[int]
AXIS_NAMES = ("height", "width")


def _size_bounds(size: int, kernel: int, stride: int, padding: int, dilation: int) -> Pair:
    """The output size without and with a last, partial window. Either may be 0 or negative."""
    room = size + 2 * padding - (dilation * (kernel - 1) + 1)
    return room // stride + 1, -(-room // stride) + 1


def conv_out_size(
    size: int,
    kernel: int,
    stride: int = 1,
    padding: int = 0,
    dilation: int = 1,
    cover_all: bool = False,
) -> int:
    """The number of windows along one axis. `cover_all` counts a last, partial one."""
    windows = _size_bounds(size, kernel, stride, padding, dilation)[bool(cover_all)]
    if windows <= 0:
        raise ValueError(
            f"the output size would be {windows}: a kernel of {kernel} with dilation {dilation} "
            f"does not fit in an input of {size} with padding {padding}"
        )
    return windows


def infer_cover_all(
    size: int, out_size: int, kernel: int, stride: int = 1, padding: int = 0, dilation: int = 1
) -> bool:
    """Whether it takes `cover_all` to get from `size` to `out_size` along this one axis."""
    return out_size != _size_bounds(size, kernel, stride, padding, dilation)[0]


def pair(name: str, value: Any, least: int | None = None) -> Pair:
    """An option given once for both axes, or as (height, width)."""
    values = tuple(value) if isinstance(value, Sequence) else (value, value)
    if len(values) != 2 or not all(isinstance(each, int) for each in values):
        raise ValueError(f"{name} must be one integer or a pair of them, got {value!r}")
    if least is not None and min(values) < least:
        raise ValueError(f"{name} must be at least {least}, got {value!r}")
    return values[0], values[1]


@dataclass(frozen=True)
class Geometry:
    """Everything about a convolution but its data. Here x is the image and y holds the windows."""

    weight_shape: tuple[int, ...]
    stride: Pair
    padding: Pair
    dilation: Pair
    groups: int

    @classmethod
    def of(
        cls,
        weight_shape: Sequence[int],
        stride: PerAxis,
        padding: PerAxis,
        dilation: PerAxis,
        groups: int,
    ) -> "Geometry":
        shape = tuple(weight_shape)
        if len(shape) != 4 or min(shape[2:]) < 1:
            raise ValueError(
                "the weight must have shape (out channels, in channels / groups, kh, kw) "
                f"with kh and kw at least 1, got {shape}"
            )
        if groups < 1 or shape[0] % groups:
            raise ValueError(f"cannot split {shape[0]} out channels into {groups} groups")
        steps = pair("stride", stride, 1), pair("padding", padding, 0)
        return cls(shape, *steps, pair("dilation", dilation, 1), groups)

    @property
    def x_channels(self) -> int:
        return self.weight_shape[1] * self.groups

    @property
    def y_channels(self) -> int:
        return self.weight_shape[0]

    def axis(self, index: int) -> tuple[int, int, int, int]:
        """Kernel, stride, padding and dilation along one spatial axis."""
        kernel = self.weight_shape[2 + index]
        return kernel, self.stride[index], self.padding[index], self.dilation[index]

    def y_size(self, x_size: Sequence[int], cover_all: bool | Sequence[bool]) -> Pair:
        cover = pair("cover_all", cover_all)
        height, width = (conv_out_size(x_size[i], *self.axis(i), bool(cover[i])) for i in (0, 1))
        return height, width

    def default_x_size(self, y_size: Sequence[int]) -> Pair:
        """The size that the windows cover exactly."""
        height, width = (
            stride * (windows - 1) + dilation * (kernel - 1) + 1 - 2 * padding
            for windows, (kernel, stride, padding, dilation) in zip(
                y_size, map(self.axis, (0, 1)), strict=True
            )
        )
        return height, width

    def overhang(self, x_size: Sequence[int], y_size: Sequence[int]) -> Pair:
        """The zeros to append to x so that the last window is whole, decided per axis."""
        height, width = (
            self.stride[i] - 1 if infer_cover_all(x_size[i], y_size[i], *self.axis(i)) else 0
            for i in (0, 1)
        )
        return height, width

    def require_match(self, x_size: Sequence[int], y_size: Sequence[int]) -> None:
        """Raise unless a convolution takes `x_size` to `y_size`, with or without `cover_all`."""
        for index, name in enumerate(AXIS_NAMES):
            size, windows = x_size[index], y_size[index]
            if windows <= 0:
                raise ValueError(f"the {name} of y must be positive, got {windows}")
            fewest, most = _size_bounds(size, *self.axis(index))
            if not fewest <= windows <= most:
                exact, slack = self.default_x_size(y_size)[index], self.stride[index] - 1
                raise ValueError(
                    f"impossible size: a y of {name} {windows} goes with a {name} from "
                    f"{exact - slack} to {exact + slack}, not {size}"
                )
