"""A sparse input that needs a gradient is checked as the vector of its stored values."""

from dataclasses import dataclass
from typing import Any

import torch

LAYOUTS = (torch.sparse_coo, torch.sparse_csr)


class Pattern:
    """The places of a sparse matrix's values. It is no container, so that nothing varies it."""

    def __init__(self, example: torch.Tensor) -> None:
        self.size, is_coo = list(example.shape), example.layout == torch.sparse_coo
        self.indices = (
            [example.indices()] if is_coo else [example.crow_indices(), example.col_indices()]
        )


@dataclass
class Sparse:
    """A sparse argument, taken apart into a dense vector of values and their places."""

    values: Any
    pattern: Pattern

    @classmethod
    def of(cls, example: torch.Tensor) -> "Sparse":
        plain = example.detach()
        plain = plain.coalesce() if plain.layout == torch.sparse_coo else plain
        return cls(plain.values().clone().requires_grad_(example.requires_grad), Pattern(plain))


def assembled(indices: Any, values: Any, size: Any) -> Any:
    """Return the sparse tensor of these parts, which is COO if it has one tensor of indices."""
    indices = [index.to(values.device) for index in indices]
    if len(indices) == 1:
        return torch.sparse_coo_tensor(
            indices[0], values, size, is_coalesced=True, check_invariants=True
        )
    return torch.sparse_csr_tensor(
        indices[0], indices[1], values.contiguous(), size, check_invariants=True
    )
