"""attention: scaled dot products, with masks and grouped heads."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from conformance import Draw, Floats, Mask
from reference_impls import analytic
from reference_impls.analytic import Array, Derivation
from reference_impls.common import unbroadcast, wide, without_autocast
from reference_impls.transformable import transformable
from reference_impls.transformer.activations import softmax_vjp
from reference_impls.transformer.family import declare


def _by_key_head(rows: Tensor, key: Tensor) -> Tensor:
    """Stack the rows of all query heads that share a key head, so that keys need no copy."""
    group = rows.shape[-3] // key.shape[-3] if key.ndim > 2 and key.shape[-3] else 1
    return wide(rows).reshape(*key.shape[:-2], group * rows.shape[-2], rows.shape[-1])


def _by_query_head(rows: Tensor, query: Tensor) -> Tensor:
    return rows.reshape(*query.shape[:-1], rows.shape[-1])


def _future(query: Tensor, key: Tensor) -> Tensor:
    shape = query.shape[-2], key.shape[-2]
    return torch.ones(shape, dtype=torch.bool, device=query.device).triu_(1)


def _probabilities(
    query: Tensor, key: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> Tensor:
    scores = _by_query_head((_by_key_head(query, key) * scale) @ wide(key).mT, query)
    if causal:
        scores.masked_fill_(_future(query, key), -math.inf)
    if mask is None or not scores.numel():
        return _by_key_head(scores.softmax(-1), key)
    if mask.dtype == torch.bool:
        scores.masked_fill_(~mask, -math.inf)
    else:
        scores += mask
    # Clearing such rows only after the softmax would leave NaN in the second derivative.
    blind = scores.detach().amax(-1, keepdim=True).isneginf()
    return _by_key_head(scores.masked_fill_(blind, 0).softmax(-1) * ~blind, key)


class Attention(torch.autograd.Function):
    """The probabilities are not kept: the backward computes them again."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        causal: bool,
        scale: float,
    ) -> Tensor:
        ctx.causal, ctx.scale = causal, scale
        ctx.save_for_backward(query, key, value, mask)
        mixed = _probabilities(query, key, mask, causal, scale) @ wide(value)
        return _by_query_head(mixed, query).to(query.dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, mask = ctx.saved_tensors
        needs_query, needs_key, needs_value, needs_mask = ctx.needs_input_grad[:4]
        probabilities = _probabilities(query, key, mask, ctx.causal, ctx.scale)
        grad = _by_key_head(grad, key)
        d_query = d_key = d_value = d_mask = None
        if needs_value:
            d_value = (probabilities.mT @ grad).to(value.dtype)
        if needs_query or needs_key or needs_mask:
            d_scores = softmax_vjp(probabilities, grad @ wide(value).mT, -1)
        if needs_query:
            d_query = _by_query_head(d_scores @ wide(key) * ctx.scale, query).to(query.dtype)
        if needs_key:
            d_key = (d_scores.mT @ _by_key_head(query, key) * ctx.scale).to(key.dtype)
        if needs_mask:
            d_mask = unbroadcast(_by_query_head(d_scores, query), mask.shape).to(mask.dtype)
        return d_query, d_key, d_value, d_mask, None, None


@transformable
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """softmax(scale * query @ keyᵀ + mask) @ value, on tensors (..., heads, positions, width).

    Consecutive query heads share a key head. A boolean mask is true where a query may look.
    `causal` lets query i see keys 0 to i. A query that sees no key gives zeros.
    """
    shapes = f"query {tuple(query.shape)}, key {tuple(key.shape)} and value {tuple(value.shape)}"
    if (
        not 2 <= query.ndim == key.ndim
        or (query.shape[:-3], query.shape[-1]) != (key.shape[:-3], key.shape[-1])
        or key.shape[:-1] != value.shape[:-1]
    ):
        raise ValueError(f"{shapes} do not fit together as (..., heads, positions, width)")
    if query.shape[:-2] != key.shape[:-2] and (
        not key.shape[-3] or query.shape[-3] % key.shape[-3]
    ):
        raise ValueError(f"the query heads are not a multiple of the key heads in {shapes}")
    if scale is None:
        scale = max(query.shape[-1], 1) ** -0.5
    with without_autocast(query):
        return Attention.apply(query, key, value, mask, causal, scale)


def _framework(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    if causal and mask is not None:  # Torch takes one or the other.
        hidden = False if mask.dtype == torch.bool else -math.inf
        mask, causal = torch.where(_future(query, key), hidden, mask), False
    grouped = query.shape[:-2] != key.shape[:-2]
    with sdpa_kernel(SDPBackend.MATH):  # The fused backends have no second derivative.
        return F.scaled_dot_product_attention(
            query, key, value, mask, is_causal=causal, scale=scale, enable_gqa=grouped
        )


def _analytic(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None = None,
    causal: bool = False,
    scale: float | None = None,
) -> Derivation:
    factor = 1 / np.sqrt(query.shape[-1]) if scale is None else scale
    group = 1 if query.shape[:-2] == key.shape[:-2] else query.shape[-3] // key.shape[-3]
    keys, values = (each if group == 1 else each.repeat(group, -3) for each in (key, value))
    scores = factor * query @ keys.swapaxes(-1, -2)
    if mask is not None:
        scores = scores + (np.where(mask, 0, -np.inf) if mask.dtype == bool else mask)
    if causal:
        scores = np.where(np.tri(query.shape[-2], key.shape[-2]), scores, -np.inf)
    powers = np.exp(scores - scores.max(-1, keepdims=True, initial=np.finfo(float).min))
    # The sum is at least 1 wherever a key is visible.
    weights = powers / np.maximum(powers.sum(-1, keepdims=True), 1)

    def sum_groups(gradient: Array, like: Array) -> Array:
        return gradient.reshape(*like.shape[:-2], group, *like.shape[-2:]).sum(-3)

    def pullback(g: Array) -> dict[str, Array]:
        d_weights = g @ values.swapaxes(-1, -2)
        d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True))
        gradients = {
            "query": factor * d_scores @ keys,
            "key": sum_groups(factor * d_scores.swapaxes(-1, -2) @ query, key),
            "value": sum_groups(weights.swapaxes(-1, -2) @ g, value),
        }
        if mask is not None and mask.dtype != bool:
            gradients["mask"] = analytic.unbroadcast(d_scores, mask.shape)
        return gradients

    return weights @ values, pullback


def _mask(draw: Draw, scores: tuple[int, ...]) -> Mask | Floats | None:
    plane = scores[-2:]
    padding = (*scores[:-3], *(1 for _ in scores[-3:-1]), scores[-1])
    return draw.option(
        "mask",
        {
            "boolean": Mask(plane),
            "None": None,
            "boolean, per key": Mask(padding),
            "boolean, per head": Mask(scores),
            "additive": Floats(plane),
            "additive, per key": Floats(padding),
            "additive, per head": Floats(scores),
        },
    )


def _domain(draw: Draw) -> dict[str, Any]:
    batch = draw.shape("batch", max_rank=2, plain_rank=1)
    heads = draw.extent("key heads", 2)
    group = draw.option("query heads per key head", [1, 2, 3])
    # Keys follow queries, and values follow keys, until they are chosen themselves.
    queries = draw.extent("queries", 5)
    keys = draw.extent("keys", queries)
    width = draw.extent("width", 4, low=1)
    value_width = draw.extent("value width", width)
    return {
        "query": Floats((*batch, heads * group, queries, width)),
        "key": Floats((*batch, heads, keys, width)),
        "value": Floats((*batch, heads, keys, value_width)),
        "mask": _mask(draw, (*batch, heads * group, queries, keys)),
        "causal": draw.option("causal", [False, True]),
        "scale": draw.option("scale", [None, 1.0, 0.3]),
    }


ATTENTION = declare(
    "attention",
    attention,
    domain=_domain,
    framework=_framework,
    analytic=_analytic,
    formula="P = softmax(scale * query @ keyᵀ + mask); h = g @ valueᵀ; S = P * (h - sum(P * h)); "
    "dquery = scale * S @ key; dkey = scale * Sᵀ @ query; dvalue = Pᵀ @ g; dmask = U(S, mask)",
)
