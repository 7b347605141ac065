"""Finding the tensor behind a raw address, for kernels that read a table of pointers."""

import weakref
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch

# The storages whose addresses the user's code has taken, each with its dtype
_addressed: weakref.WeakKeyDictionary[Any, torch.dtype] = weakref.WeakKeyDictionary()


def noting_addresses() -> AbstractContextManager[object]:
    """Return a context that remembers each tensor whose address is taken, for `tensor_at`."""
    take = torch.Tensor.data_ptr

    def data_ptr(tensor: torch.Tensor) -> int:
        address = take(tensor)
        if address and tensor.is_cpu:
            _addressed[tensor.untyped_storage()] = tensor.dtype
        return address

    return mock.patch.object(torch.Tensor, "data_ptr", data_ptr)


def tensor_at(address: int) -> torch.Tensor | None:
    """Return all of the storage that an address lies in, if that address was taken."""
    for storage, dtype in list(_addressed.items()):
        if 0 <= address - storage.data_ptr() < storage.nbytes():
            with torch._C._DisableTorchDispatch():
                return torch.empty(0, dtype=dtype).set_(storage)
    return None
