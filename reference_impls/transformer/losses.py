"""cross_entropy, alone and fused with the projection that makes its logits. Classes come last."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from conformance import Draw, Floats, Indices
from reference_impls.analytic import Array, Derivation
from reference_impls.common import wide, without_autocast
from reference_impls.transformable import transformable
from reference_impls.transformer.family import batch_shape, declare, optional

_REDUCTIONS = ("mean", "sum", "none")


@dataclass(frozen=True)
class _Criterion:
    """The loss and its gradient, on logits that are already in the accumulation dtype."""

    ignore_index: int
    reduction: str
    smoothing: float

    def __post_init__(self) -> None:
        if self.reduction not in _REDUCTIONS:
            raise ValueError(f"reduction must be one of {_REDUCTIONS}, got {self.reduction!r}")
        if not 0 <= self.smoothing <= 1:
            raise ValueError(f"label_smoothing must be from 0 to 1, got {self.smoothing}")

    def _labels(self, target: Tensor) -> tuple[Tensor, Tensor]:
        """Which positions count, and an index into the class axis that is valid at all of them."""
        counted = target != self.ignore_index
        return counted, target.where(counted, 0).unsqueeze(-1).long()

    def loss(self, logits: Tensor, target: Tensor) -> Tensor:
        if logits.ndim == 0 or target.shape != logits.shape[:-1]:
            raise ValueError(
                f"target has shape {tuple(target.shape)}, which is not that of the logits, "
                f"{tuple(logits.shape)}, without the last axis"
            )
        if target.is_floating_point():
            raise TypeError(f"target must hold class indices, got {target.dtype}")
        counted, labels = self._labels(target)
        log_p = logits.log_softmax(-1)
        losses = -log_p.gather(-1, labels).squeeze(-1)
        if self.smoothing:  # Otherwise a class masked with -inf would give 0 * inf.
            losses = (1 - self.smoothing) * losses - self.smoothing * log_p.mean(-1)
        losses = losses.where(counted, 0)
        if self.reduction == "none":
            return losses
        return losses.sum() / counted.sum() if self.reduction == "mean" else losses.sum()

    def gradient(self, logits: Tensor, target: Tensor, grad: Tensor) -> Tensor:
        counted, labels = self._labels(target)
        share = wide(grad)
        if self.reduction == "mean":
            share = share / counted.sum().clamp(min=1)
        share = share.where(counted, 0).unsqueeze(-1)
        d_logits = logits.softmax(-1) * share
        if self.smoothing:
            d_logits -= share * (self.smoothing / logits.shape[-1])
        return d_logits.scatter_add_(-1, labels, share * (self.smoothing - 1))


class CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, criterion: _Criterion) -> Tensor:
        ctx.criterion = criterion
        ctx.save_for_backward(logits, target)
        return criterion.loss(wide(logits), target).to(logits.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        logits, target = ctx.saved_tensors
        return ctx.criterion.gradient(wide(logits), target, grad).to(logits.dtype), None, None


@transformable
def cross_entropy(
    logits: Tensor,
    target: Tensor,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    return CrossEntropy.apply(logits, target, _Criterion(ignore_index, reduction, label_smoothing))


def _project(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(wide(x), wide(weight), None if bias is None else wide(bias))


class LinearCrossEntropy(torch.autograd.Function):
    """The logits are not kept: the backward projects again."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        target: Tensor,
        bias: Tensor | None,
        criterion: _Criterion,
    ) -> Tensor:
        ctx.criterion = criterion
        ctx.save_for_backward(x, weight, target, bias)
        return criterion.loss(_project(x, weight, bias), target).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, target, bias = ctx.saved_tensors
        d_logits = ctx.criterion.gradient(_project(x, weight, bias), target, grad)
        rows = d_logits.reshape(target.numel(), len(weight))
        d_x = d_weight = d_bias = None
        if ctx.needs_input_grad[0]:
            d_x = (d_logits @ wide(weight)).to(x.dtype)
        if ctx.needs_input_grad[1]:
            d_weight = (rows.T @ wide(x).reshape(len(rows), x.shape[-1])).to(weight.dtype)
        if ctx.needs_input_grad[3]:
            d_bias = rows.sum(0).to(bias.dtype)
        return d_x, d_weight, None, d_bias, None


@transformable
def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`cross_entropy(x @ weight.T + bias, target)`."""
    criterion = _Criterion(ignore_index, reduction, label_smoothing)
    with without_autocast(x):
        return LinearCrossEntropy.apply(x, weight, target, bias, criterion)


def _cross_entropy_framework(logits: Tensor, target: Tensor, **options: Any) -> Tensor:
    if logits.ndim <= 2:
        return F.cross_entropy(logits, target, **options)
    loss = F.cross_entropy(logits.flatten(0, -2), target.flatten(), **options)
    return loss.view(target.shape) if loss.ndim else loss


def _linear_cross_entropy_framework(
    x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None, **options: Any
) -> Tensor:
    return _cross_entropy_framework(F.linear(x, weight, bias), target, **options)


def _cross_entropy_analytic(
    logits: Array,
    target: Array,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Derivation:
    classes = logits.shape[-1]
    counted = np.asarray(target != ignore_index)
    if np.any(counted & ((target < 0) | (target >= classes))):
        raise IndexError(f"a target is neither one of {classes} classes nor {ignore_index}")
    one_hot = np.expand_dims(target, -1) == np.arange(classes)
    wanted = one_hot * (1 - label_smoothing) + label_smoothing / classes
    shifted = logits - logits.max(-1, keepdims=True)
    log_p = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    losses = np.where(counted, -(wanted * np.where(wanted > 0, log_p, 0)).sum(-1), 0)
    divisor = counted.sum() if reduction == "mean" else 1

    def pullback(g: Array) -> dict[str, Array]:
        share = np.where(counted, g / max(divisor, 1), 0)
        return {"logits": share[..., None] * (np.exp(log_p) - wanted)}

    if reduction == "none":
        return losses, pullback
    return np.asarray(losses.sum() / divisor if divisor else np.nan), pullback


def _linear_cross_entropy_analytic(
    x: Array, weight: Array, target: Array, bias: Array | None = None, **options: Any
) -> Derivation:
    logits = x @ weight.T + (0 if bias is None else bias)
    loss, loss_pullback = _cross_entropy_analytic(logits, target, **options)
    batch = tuple(range(x.ndim - 1))

    def pullback(g: Array) -> dict[str, Array]:
        h = loss_pullback(g)["logits"]
        gradients = {"x": h @ weight, "weight": np.tensordot(h, x, (batch, batch))}
        return gradients if bias is None else gradients | {"bias": h.sum(batch)}

    return loss, pullback


def _target_and_options(draw: Draw, batch: tuple[int, ...], classes: int) -> dict[str, Any]:
    ignore_index = draw.option("ignore_index", [-100, -1, 0])
    return {
        "target": Indices(batch, high=classes, ignore=ignore_index),
        "ignore_index": ignore_index,
        "reduction": draw.option("reduction", _REDUCTIONS),
        "label_smoothing": draw.option("label_smoothing", [0.0, 0.1, 1.0]),
    }


def _batch_and_classes(draw: Draw) -> tuple[tuple[int, ...], int]:
    batch, classes = batch_shape(draw), draw.extent("classes", low=1)
    # Torch reads classes from axis 1. A kernel that follows it must refuse these logits rather
    # than take them for another valid call.
    draw.require(len(batch) < 2 or set(batch[1:]) != {classes})
    return batch, classes


def _cross_entropy_domain(draw: Draw) -> dict[str, Any]:
    batch, classes = _batch_and_classes(draw)
    return {"logits": Floats((*batch, classes)), **_target_and_options(draw, batch, classes)}


def _linear_cross_entropy_domain(draw: Draw) -> dict[str, Any]:
    batch, classes = _batch_and_classes(draw)
    width = draw.extent("width")
    return {
        "x": Floats((*batch, width)),
        "weight": Floats((classes, width)),
        "bias": optional(draw, "bias", (classes,)),
        **_target_and_options(draw, batch, classes),
    }


CROSS_ENTROPY = declare(
    "cross_entropy",
    cross_entropy,
    domain=_cross_entropy_domain,
    framework=_cross_entropy_framework,
    analytic=_cross_entropy_analytic,
    formula="dlogits = g * (softmax(logits) - (1 - ε) * one_hot(target) - ε / classes), "
    "0 in ignored rows, divided by the number of counted rows for a mean",
)

LINEAR_CROSS_ENTROPY = declare(
    "linear_cross_entropy",
    linear_cross_entropy,
    domain=_linear_cross_entropy_domain,
    framework=_linear_cross_entropy_framework,
    analytic=_linear_cross_entropy_analytic,
    formula="h = cross_entropy's dlogits; dx = h @ weight; dweight = hᵀ @ x; dbias = Σ h",
)
