"""Where an operator's domain differs from what its samples suggest, and why."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from conformance.generator.layouts import CONTIGUOUS


@dataclass(frozen=True)
class Limit:
    reason: str  # shown as a note in the operator's results
    # Fields of a tensor's spec that replace the inferred ones, by argument name.
    specs: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    # Which samples are kept, given their arguments by name.
    keeps: Callable[[Mapping[str, Any]], bool] = lambda _: True


def _off_degenerate(matrices: torch.Tensor) -> torch.Tensor:
    """Almost surely of full rank, with distinct singular values and eigenvalues."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(matrices.shape, dtype=matrices.dtype, generator=generator)
    return matrices + noise.to(matrices.device) * (matrices.abs().mean().item() / 4 or 1.0)


def _nonzero(values: torch.Tensor) -> torch.Tensor:
    return values.masked_fill(values == 0, 1)


def _signs(values: torch.Tensor) -> torch.Tensor:
    return _nonzero(values).sign()


_GENERIC_MATRIX = {"input": {"transform": _off_degenerate}}
_BY_NAMES = {
    "as_strided as_strided.partial_views as_strided_copy as_strided_scatter": Limit(
        "It addresses its input's storage, so another layout makes it another function.",
        {"input": {"layouts": (CONTIGUOUS,)}},
    ),
    "cov": Limit(
        "The weights are summed in their own dtype, so they are given the tested one.",
        {"aweights": {"dtype": None}},
    ),
    "lu linalg.lu linalg.lu_factor linalg.lu_factor_ex qr linalg.qr": Limit(
        "Torch documents the gradient for matrices of full rank only.", _GENERIC_MATRIX
    ),
    "svd linalg.svd linalg.eig linalg.eigh": Limit(
        "Torch documents the gradient for distinct singular values or eigenvalues only.",
        _GENERIC_MATRIX,
    ),
    "nn.functional.cosine_embedding_loss": Limit(
        "A target is 1 or -1. With the samples' own, the loss is always zero.",
        {"arg2": {"transform": _signs, "pinned": False}},
    ),
    "normal normal.number_mean": Limit(
        "Torch defines the gradient of a random draw as zero, so its parameters are constants.",
        {"input": {"constant": True}, "arg1": {"constant": True}},
    ),
    "to_sparse": Limit(
        "A zero is not stored, and by design what is not stored takes no gradient.",
        {"input": {"transform": _nonzero}},
    ),
}
LIMITS = {name: limit for names, limit in _BY_NAMES.items() for name in names.split()}
