"""Freeing a tensor's storage, and putting its values back."""

import weakref

import torch
from torch import Tensor


def is_freed(tensor: Tensor) -> bool:
    return tensor.numel() > 0 and tensor.untyped_storage().nbytes() == 0


def spans_storage(tensor: Tensor) -> bool:
    """Whether every byte of the storage is exactly one of the tensor's entries."""
    dense = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    return dense.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()


def can_free(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()
    # Memory borrowed from NumPy or shared between processes is not ours to release.
    shared = tensor.device.type == "cpu" and storage.is_shared()
    return spans_storage(tensor) and storage.resizable() and not shared


class Vacancy:
    """The place where a freed tensor's values belong.

    It holds the storage weakly. Otherwise a graph would keep every refilled activation of a chain
    until the end of backward, and memory would grow with depth after all.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.storage = weakref.ref(tensor.untyped_storage())
        self.shape, self.strides, self.dtype = tensor.shape, tensor.stride(), tensor.dtype

    def refill(self, first: Tensor, second: Tensor) -> None:
        """Write the two halves of axis 1, unless the storage is gone or already full."""
        storage = self.storage()
        if storage is None or storage.nbytes():
            return
        storage.resize_(self.shape.numel() * self.dtype.itemsize)
        # A new tensor has its own version counter, so graphs that saved an alias stay valid.
        alias = torch.empty(0, dtype=self.dtype, device=storage.device)
        alias.set_(storage, 0, self.shape, self.strides)
        for place, half in zip(alias.tensor_split(2, 1), (first, second), strict=True):
            place.copy_(half)
