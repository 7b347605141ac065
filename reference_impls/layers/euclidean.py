"""weighted_euclidean: the distances from a point to centres, each with its own axis weights."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from conformance import Contract, Draw, Floats, Operator
from conformance.dtypes import REAL, roundoff
from reference_impls.analytic import Array, Derivation
from reference_impls.common import unbroadcast, wide
from reference_impls.transformable import transformable


class Distances(NamedTuple):
    """A forward pass in the accumulation dtype, with what its gradients need."""

    offsets: Tensor  # ([batch,] inputs, outputs)
    diag_cov: Tensor
    lengths: Tensor  # ([batch,] outputs)

    @classmethod
    def measure(cls, x: Tensor, weight: Tensor, diag_cov: Tensor) -> "Distances":
        if x.ndim not in (1, 2):
            raise ValueError(f"x must be (inputs) or (batch, inputs), got shape {tuple(x.shape)}")
        if weight.ndim != 2 or weight.shape != diag_cov.shape or len(weight) != x.shape[-1]:
            raise ValueError(
                f"weight and diag_cov must both be ({x.shape[-1]}, outputs), "
                f"got {tuple(weight.shape)} and {tuple(diag_cov.shape)}"
            )
        offsets, diag_cov = wide(x).unsqueeze(-1) - wide(weight), wide(diag_cov)
        squares = (offsets * diag_cov).square_().sum(-2)
        # The root is kept away from 0, where its own derivative would be infinite.
        vanished = squares == 0
        return cls(offsets, diag_cov, squares.masked_fill(vanished, 1).sqrt() * ~vanished)

    def pull(self, grad: Tensor) -> Tensor:
        """q·c·δ, the factor that all three gradients have in common."""
        vanished = self.lengths == 0
        rate = (grad / self.lengths.masked_fill(vanished, 1)).masked_fill(vanished, 0)
        return (self.offsets * self.diag_cov).mul_(rate.unsqueeze(-2))

    def grad_x(self, pull: Tensor) -> Tensor:
        return (pull * self.diag_cov).sum(-1)

    def grad_weight(self, pull: Tensor) -> Tensor:
        return -self.diag_cov * unbroadcast(pull, self.diag_cov.shape)

    def grad_diag_cov(self, pull: Tensor) -> Tensor:
        return unbroadcast(pull * self.offsets, self.diag_cov.shape)

    def gradients(self, grad: Tensor, needed: Sequence[bool]) -> tuple[Tensor | None, ...]:
        pull = self.pull(grad)
        rules = self.grad_x, self.grad_weight, self.grad_diag_cov
        return tuple(
            rule(pull).to(grad.dtype) if wanted else None
            for rule, wanted in zip(rules, needed, strict=True)
        )


class WeightedDistance(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, diag_cov: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, diag_cov)
        return Distances.measure(x, weight, diag_cov).lengths.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return Distances.measure(*ctx.saved_tensors).gradients(grad, ctx.needs_input_grad)


@transformable
def weighted_euclidean(x: Tensor, weight: Tensor, diag_cov: Tensor) -> Tensor:
    """y[j] = ‖diag_cov[:, j] * (x - weight[:, j])‖, for one point or a batch of them."""
    return WeightedDistance.apply(x, weight, diag_cov)


def framework(x: Tensor, weight: Tensor, diag_cov: Tensor) -> Tensor:
    return torch.linalg.vector_norm(diag_cov * (x.unsqueeze(-1) - weight), dim=-2)


def analytic(x: Array, weight: Array, diag_cov: Array) -> Derivation:
    delta = np.atleast_2d(x)[:, :, None] - weight
    y = np.sqrt((diag_cov**2 * delta**2).sum(1))

    def pullback(g: Array) -> dict[str, Array]:
        q = np.divide(np.atleast_2d(g), y, out=np.zeros_like(y), where=y != 0)[:, None, :]
        along_delta = q * diag_cov**2 * delta
        return {
            "x": along_delta.sum(2).reshape(x.shape),
            "weight": -along_delta.sum(0),
            "diag_cov": (q * diag_cov * delta**2).sum(0),
        }

    return (y[0] if x.ndim == 1 else y), pullback


def _around_landmark(axis: int, distance: float) -> Callable[[Tensor], Tensor]:
    """Moves the first vector along `axis` to about `distance` from one fixed point."""

    def transform(values: Tensor) -> Tensor:
        moved = values.clone(memory_format=torch.contiguous_format)
        first = torch.atleast_2d(moved.movedim(axis, -1))[:1]
        landmark = torch.arange(first.shape[-1], device=values.device) % 7 / 4 - 0.75
        first.mul_(distance).add_(landmark)
        return moved

    return transform


def domain(draw: Draw) -> dict[str, Any]:
    batch = draw.shape("batch", max_rank=1, plain_rank=1)
    centres = draw.extent("inputs"), draw.extent("outputs")
    gap = draw.option(
        "distance from x to a centre",
        {"any": None, "zero": 0.0, "tiny": roundoff(draw.dtype) ** 0.5},
    )
    return {
        "x": Floats(
            (*batch, centres[0]), transform=None if gap is None else _around_landmark(-1, gap)
        ),
        "weight": Floats(centres, transform=None if gap is None else _around_landmark(0, 0.0)),
        "diag_cov": Floats(centres),
    }


WEIGHTED_EUCLIDEAN = Operator(
    "weighted_euclidean",
    weighted_euclidean,
    domain=domain,
    framework=framework,
    analytic=analytic,
    contract=Contract(),
    dtypes=REAL,
    order=2,
    family="layers",
    formula="δ = x - weight; c = diag_cov; q = g / y, and 0 where y = 0; "
    "dx = Σⱼ q * c² * δ; dweight = -q * c² * δ; ddiag_cov = q * c * δ²",
)
