"""Floating-point numbers whose exponent is kept apart, so that no product leaves their range."""

from dataclasses import dataclass
from math import log2
from typing import Any, Self

import torch
from torch import Tensor

# Below any exponent that a product can reach, so that a zero never sets the scale of a sum.
_EXPONENT_OF_ZERO = -(2**60)


@dataclass
class Unbounded:
    """mantissa * 2**exponent, with the part of Tensor's interface that a recurrence needs."""

    mantissa: Tensor
    exponent: Tensor

    @classmethod
    def of(cls, values: Tensor, exponent: Tensor | int = 0) -> Self:
        size = values.abs()
        shift = size.nan_to_num(1, posinf=1).frexp().exponent.long()
        exponent = (shift + exponent).masked_fill_(size == 0, _EXPONENT_OF_ZERO)
        return cls(_times_power_of_two(values, -shift), exponent)

    def rounded(self) -> Tensor:
        return _times_power_of_two(self.mantissa, self.exponent)

    @property
    def shape(self) -> torch.Size:
        return self.mantissa.shape

    def __getitem__(self, key: Any) -> Self:
        return type(self)(self.mantissa[key], self.exponent[key])

    def copy_(self, other: Self) -> None:
        self.mantissa.copy_(other.mantissa)
        self.exponent.copy_(other.exponent)

    def __mul__(self, other: Self) -> Self:
        return self.of(self.mantissa * other.mantissa, self.exponent + other.exponent)

    def addcmul_(self, left: Self, right: Self) -> None:
        product = left * right
        top = torch.maximum(self.exponent, product.exponent)
        own, added = (_times_power_of_two(t.mantissa, t.exponent - top) for t in (self, product))
        self.copy_(self.of(own + added, top))

    def cumprod_(self) -> None:
        """Along the last axis: multiply pairs, scan those, then fill in the entries between."""
        if self.shape[-1] > 1:
            evens, odds = self[..., 0::2], self[..., 1::2]
            odds.copy_(evens[..., : odds.shape[-1]] * odds)
            odds.cumprod_()
            between = evens[..., 1:]
            between.copy_(odds[..., : between.shape[-1]] * between)


def _times_power_of_two(values: Tensor, power: Tensor) -> Tensor:
    # In three steps, as one factor that spans the whole range would itself overflow.
    real = values.dtype.to_real()
    limit = int(2.5 * log2(torch.finfo(real).max))
    power = power.clamp(-limit, limit)
    third = power // 3
    step = third.to(real).exp2()
    return values * (power - 2 * third).to(real).exp2() * step * step
