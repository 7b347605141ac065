"""Making the (s, t) of an affine coupling from a plain module's output."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd import Function

from conformance import Contract, Draw, Floats, Operator
from conformance.dtypes import REAL
from reference_impls.analytic import Array, Derivation
from reference_impls.common import wide
from reference_impls.transformable import transformable

Adapter = Callable[[Tensor], tuple[Tensor, Tensor]]


class _Naive(Function):
    @staticmethod
    def forward(ctx: Any, h: Tensor) -> tuple[Tensor, Tensor]:
        s = h.exp()
        ctx.save_for_backward(s)
        ctx.set_materialize_grads(False)  # an unused s may have overflowed, and 0*inf is NaN
        return s, h.clone()

    @staticmethod
    def backward(ctx: Any, grad_s: Tensor | None, grad_t: Tensor | None) -> Tensor | None:
        (s,) = ctx.saved_tensors
        if grad_s is None:
            return grad_t
        return grad_s * s if grad_t is None else torch.addcmul(grad_t, grad_s, s)


class _Sigmoid(Function):
    @staticmethod
    def forward(ctx: Any, h: Tensor) -> tuple[Tensor, Tensor]:
        s = (wide(h[:, 1::2]) + 2).sigmoid_().to(h.dtype)
        ctx.save_for_backward(h, s)
        return s, h[:, ::2].clone()

    @staticmethod
    def backward(ctx: Any, grad_s: Tensor, grad_t: Tensor) -> Tensor:
        h, s = ctx.saved_tensors
        rest = (-2 - wide(h[:, 1::2])).sigmoid_()  # 1 - s, which would cancel as s nears 1
        grad_logit = (rest * s).mul_(grad_s)
        return torch.stack((grad_t, grad_logit.to(h.dtype)), 2).flatten(1, 2)


@transformable
def affine_adapter_naive(h: Tensor) -> tuple[Tensor, Tensor]:
    """(exp h, h)."""
    return _Naive.apply(h)


@transformable
def affine_adapter_sigmoid(h: Tensor) -> tuple[Tensor, Tensor]:
    """s = sigmoid(channels 1, 3, 5, … + 2) and t = channels 0, 2, 4, …"""
    if h.ndim < 2:
        raise ValueError(f"the adapter splits axis 1, which shape {tuple(h.shape)} lacks")
    if h.shape[1] % 2:
        raise ValueError(f"cannot split an odd channel count, {h.shape[1]}, into s and t")
    return _Sigmoid.apply(h)


class Adapted(nn.Module):
    """A plain module, made fit for an affine coupling."""

    def __init__(self, module: nn.Module, adapter: Adapter = affine_adapter_naive) -> None:
        super().__init__()
        self.module, self.adapter = module, adapter

    def forward(self, half: Tensor) -> tuple[Tensor, Tensor]:
        return self.adapter(self.module(half))


def naive_analytic(h: Array) -> Derivation:
    return (np.exp(h), h), lambda u, v: {"h": np.where(u == 0, 0, u * np.exp(h)) + v}


def sigmoid_analytic(h: Array) -> Derivation:
    logit = h[:, 1::2] + 2
    log_s, log_rest = -np.logaddexp(0, -logit), -np.logaddexp(0, logit)

    def pullback(u: Array, v: Array) -> dict[str, Array]:
        grad = np.empty_like(h)
        grad[:, 1::2], grad[:, ::2] = u * np.exp(log_s + log_rest), v
        return {"h": grad}

    return (np.exp(log_s), h[:, ::2]), pullback


def naive_framework(h: Tensor) -> tuple[Tensor, Tensor]:
    return h.exp(), h.clone()


def sigmoid_framework(h: Tensor) -> tuple[Tensor, Tensor]:
    return torch.sigmoid(h[:, 1::2] + 2), h[:, ::2].clone()


def draw_channels(draw: Draw) -> tuple[tuple[int, ...], int]:
    """A shape whose axis 1 is even, odd or absent, and the extent of a half."""
    batch, half = draw.extent("batch", 3), draw.extent("channels per half", 2)
    rest = draw.shape("spatial", max_rank=2, plain_rank=0)
    shapes = {
        "even": (batch, 2 * half, *rest),
        "odd": (batch, 2 * half + 1, *rest),
        "absent": (2 * half,),
    }
    return draw.option("channel axis", shapes), half


def cannot_split(tensor: Tensor) -> bool:
    return tensor.ndim < 2 or tensor.shape[1] % 2 == 1


OPERATORS = [
    Operator(
        "affine_adapter_naive",
        affine_adapter_naive,
        domain=lambda draw: {"h": Floats(draw.shape("h"))},
        framework=naive_framework,
        analytic=naive_analytic,
        contract=Contract(),
        dtypes=REAL,
        order=2,
        formula="(s, t) = (exp h, h); dh = gs*s + gt",
        family="couplings",
    ),
    Operator(
        "affine_adapter_sigmoid",
        affine_adapter_sigmoid,
        domain=lambda draw: {"h": Floats(draw_channels(draw)[0])},
        framework=sigmoid_framework,
        analytic=sigmoid_analytic,
        contract=Contract(refuses=lambda h: cannot_split(h)),
        dtypes=REAL,
        order=2,
        formula="s = sigmoid(h[:, 1::2] + 2); t = h[:, ::2]; dh interleaves gt and gs*s*(1 - s)",
        family="couplings",
    ),
]
