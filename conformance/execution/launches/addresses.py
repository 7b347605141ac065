"""Finding the tensor behind a raw address, or behind an argument that stands for one."""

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


def tensor_behind(argument: Any) -> torch.Tensor | None:
    """Return the tensor that a launch's argument points into, if it is a pointer.

    Triton takes for one anything with a `data_ptr` and a `dtype`.
    """
    for tensor in (argument, getattr(argument, "base", None)):  # a descriptor has a base
        if isinstance(tensor, torch.Tensor):
            return tensor
    if not hasattr(argument, "data_ptr") or (whole := tensor_at(argument.data_ptr())) is None:
        return None
    with torch._C._DisableTorchDispatch():
        return whole[(argument.data_ptr() - whole.untyped_storage().data_ptr()) // whole.itemsize :]
