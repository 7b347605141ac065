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
    order: int = 2  # the highest that is checked
    # Maps the outputs to one form, where torch may return any of several.
    canonical: Callable[[Any], Any] = lambda outputs: outputs


def _off_degenerate(matrices: torch.Tensor) -> torch.Tensor:
    """Almost surely of full rank, with distinct singular values and eigenvalues."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(matrices.shape, dtype=matrices.dtype, generator=generator)
    return matrices + noise.to(matrices.device) * (matrices.abs().mean().item() / 4 or 1.0)


def _sorted_eigenvalues(values: torch.Tensor, *vectors: torch.Tensor) -> list[torch.Tensor]:
    order = (values.real + values.imag / 8).argsort()  # conjugates have equal real parts
    columns = (each.take_along_dim(order.unsqueeze(-2), -1) for each in vectors)
    return [values.take_along_dim(order, -1), *columns]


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
    "linalg.eig": Limit(
        "Eigenvalues come in any order, and torch documents the gradient for distinct ones only.",
        _GENERIC_MATRIX,
        canonical=lambda outputs: _sorted_eigenvalues(*outputs),
    ),
    "linalg.eigvals": Limit("Eigenvalues come in any order.", canonical=_sorted_eigenvalues),
    "svd linalg.svd linalg.eigh": Limit(
        "Torch documents the gradient for distinct singular values or eigenvalues only.",
        _GENERIC_MATRIX,
    ),
    "nn.functional.cosine_embedding_loss": Limit(
        "The target is a label, 1 or -1. At any other value the loss is zero.",
        {"arg2": {"transform": _signs, "constant": True}},
    ),
    "nn.functional.linear_cross_entropy.chunked nn.functional.linear_cross_entropy.chunked_none": (
        Limit("Torch documents that the chunked form has no second derivative.", order=1)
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
