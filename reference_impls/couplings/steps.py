"""A coupling is two steps. Each changes one half of the channels by a function of the other."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

Scale = Tensor | None  # None is the s = 1 of an additive coupling


@dataclass(frozen=True)
class Step:
    """new = s*old + t, where (s, t) is the module's answer to the other half."""

    name: str
    module: nn.Module
    half: int  # the one that changes
    affine: bool

    def coefficients(self, answer: Any, half: Tensor) -> tuple[Scale, Tensor]:
        """(s, t) from what the module returned."""
        parts = list(answer) if isinstance(answer, tuple | list) else [answer]
        if len(parts) != 1 + self.affine or not all(isinstance(part, Tensor) for part in parts):
            wanted = "a pair of tensors (s, t)" if self.affine else "one tensor t"
            raise TypeError(f"{self.name} must return {wanted}, got {type(answer).__name__}")
        for part in parts:
            if part.shape != half.shape:
                raise ValueError(
                    f"{self.name} must return the shape of a half, {tuple(half.shape)}, "
                    f"got {tuple(part.shape)}"
                )
        return (parts[0] if self.affine else None), parts[-1]

    def do(self, old: Tensor, s: Scale, t: Tensor) -> Tensor:
        return old + t if s is None else torch.addcmul(t, s, old)

    def undo(self, new: Tensor, s: Scale, t: Tensor) -> Tensor:
        return new - t if s is None else (new - t) / s

    def pullback(
        self, grad: Tensor, old: Tensor, new: Tensor, s: Scale
    ) -> tuple[Tensor, Scale, Tensor]:
        """The cotangents of old, s and t."""
        return (grad, None, grad) if s is None else (s * grad, grad * old, grad)


class InverseStep(Step):
    """new = (old - t)/s."""

    def do(self, old: Tensor, s: Scale, t: Tensor) -> Tensor:
        return super().undo(old, s, t)

    def undo(self, new: Tensor, s: Scale, t: Tensor) -> Tensor:
        return super().do(new, s, t)

    def pullback(
        self, grad: Tensor, old: Tensor, new: Tensor, s: Scale
    ) -> tuple[Tensor, Scale, Tensor]:
        if s is None:
            return grad, None, -grad
        scaled = grad / s
        return scaled, -scaled * new, -scaled
