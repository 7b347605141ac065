"""Memory as a compiled kernel sees it: a pointer, and whatever strides the author assumes."""

from collections.abc import Sequence

import torch
from torch import Tensor


def load(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """Read from the tensor's pointer with other strides. Past the allocation, it finds zeros."""
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    if not tensor.numel():
        return tensor
    offsets = torch.tensor(tensor.storage_offset(), device=tensor.device)
    for extent, stride in zip(tensor.shape, strides, strict=True):
        offsets = offsets[..., None] + stride * torch.arange(extent, device=tensor.device)
    return tensor.detach().as_strided((size,), (1,), 0)[offsets % size].where(offsets < size, 0)


def load_dense(tensor: Tensor) -> Tensor:
    return load(tensor, torch.empty(tensor.shape, device="meta").stride())


def store(tensor: Tensor, values: Tensor) -> Tensor:
    """Write through the pointer, which autograd's version counter does not see."""
    tensor.data.copy_(values)
    return tensor
