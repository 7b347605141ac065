"""Torch helpers shared by the implementations. All are differentiable."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from conformance.devices import autocast_dtype

Scalar = int | float | complex


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which sums of `dtype` are formed: never half precision."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def wide(tensor: Tensor) -> Tensor:
    """The tensor in its accumulation dtype: a copy only if it is in half precision."""
    return tensor.to(accumulation_dtype(tensor.dtype))


def without_autocast(tensor: Tensor) -> AbstractContextManager[object]:
    """For a forward that its backward repeats, which must then give the same values."""
    kind = tensor.device.type
    return torch.autocast(kind, enabled=False) if autocast_dtype(kind) else nullcontext()


def unbroadcast(grad: Tensor, shape: Sequence[int]) -> Tensor:
    """Sum `grad` over the axes along which a tensor of `shape` was broadcast."""
    shape = tuple(shape)
    if grad.shape == shape:
        return grad
    # An assigned value may have more axes than its destination, if the surplus ones are unit axes.
    padded = ((1,) * grad.ndim + shape)[len(shape) :]
    axes = [axis for axis, extent in enumerate(padded) if extent != grad.shape[axis]]
    if axes:
        grad = grad.sum(axes, keepdim=True, dtype=accumulation_dtype(grad.dtype)).to(grad.dtype)
    return grad.reshape(shape)


def wrap_dim(dim: int, rank: int) -> int:
    """`dim` counted from the front. As in torch, rank 0 takes 0 and -1."""
    rank = max(rank, 1)
    if not -rank <= dim < rank:
        raise IndexError(f"dim must be between {-rank} and {rank - 1}, got {dim}")
    return dim % rank
