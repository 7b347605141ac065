"""Where an operator is not simply called on values like its samples', and why."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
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
    has_zero_gradient: bool = False  # then it is checked beside a skip connection
    is_stopped: bool = False  # its gradient is by design not the derivative
    around: Callable[[], AbstractContextManager[None]] = nullcontext  # each forward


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


@contextmanager
def _fresh_memory_filled() -> Iterator[None]:
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode(mode or "warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)


_FLAT = """
    angle bernoulli ceil div.floor_rounding div.trunc_rounding fill floor
    max_pool2d_with_indices_backward round round.decimals_0 round.decimals_3 round.decimals_neg_3
    sgn sign trunc zero_
"""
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
    _FLAT: Limit(
        "Its derivative is zero. An error in a zero has no relative size, so the inputs are "
        "returned too, and the operator must add nothing to their gradient.",
        has_zero_gradient=True,
    ),
    "normal normal.number_mean": Limit(
        "Torch stops the gradient of a random draw by design, so it is not held to the derivative. "
        "The inputs are returned too, to give that zero a scale.",
        has_zero_gradient=True,
        is_stopped=True,
    ),
    "linalg.lstsq linalg.lstsq.grad_oriented": Limit(
        "Its default driver reads fresh memory, which is filled so that each run is the same.",
        around=_fresh_memory_filled,
    ),
    "to_sparse": Limit(
        "A zero is not stored, and by design what is not stored takes no gradient.",
        {"input": {"transform": _nonzero}},
    ),
}
LIMITS = {name: limit for names, limit in _BY_NAMES.items() for name in names.split()}
