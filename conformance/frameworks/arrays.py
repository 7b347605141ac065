"""These functions turn tensors into another library's arrays and back, in the same memory."""

import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np
import torch

from conformance.trees import leaves, map_leaves

TORCH, NUMPY, JAX = "torch", "numpy", "jax.numpy"


def library_of(value: Any) -> str | None:
    """Return the module whose array this is, or None. Any with DLPack will do, such as `cupy`."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return TORCH if isinstance(value, torch.Tensor) else NUMPY
    if "jax" in sys.modules and isinstance(value, sys.modules["jax"].Array):
        return JAX
    package = type(value).__module__.partition(".")[0]
    is_array = hasattr(value, "__dlpack__") and hasattr(sys.modules.get(package), "from_dlpack")
    return package if is_array else None


def libraries_among(tree: Any) -> set[str]:
    return set(filter(None, (library_of(leaf) for _, leaf in leaves(tree))))


def _as_array(tensor: torch.Tensor, library: str) -> Any:
    tensor = tensor.detach()
    if library == TORCH:
        return tensor
    tensor = tensor.resolve_conj().resolve_neg()
    if library != NUMPY:
        return import_module(library).from_dlpack(tensor)
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(import_module("ml_dtypes").bfloat16)
    return tensor.numpy()


def as_tensor(array: Any) -> torch.Tensor:
    if isinstance(array, torch.Tensor):
        return array
    if library_of(array) not in (NUMPY, None):
        return torch.from_dlpack(array)
    array = np.asarray(array)
    if not array.flags.writeable or min(array.strides, default=0) < 0:
        array = array.copy()  # torch has no such views
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def as_arrays(tree: Any, library: str) -> Any:
    def converted(_: str, leaf: Any) -> Any:
        return _as_array(leaf, library) if isinstance(leaf, torch.Tensor) else leaf

    return map_leaves(converted, tree)


def as_tensors(result: Any, library: str, inputs: Sequence[torch.Tensor] = ()) -> Any:
    """Return a function's result with tensors in it. A view of one of its `inputs` stays one."""

    def converted(_: str, leaf: Any) -> Any:
        is_number = isinstance(leaf, np.number | np.bool_ | float | complex)  # a full reduction
        return _as_view(as_tensor(leaf), inputs) if is_number or library_of(leaf) else leaf

    return result if library == TORCH else map_leaves(converted, result)


def _as_view(tensor: torch.Tensor, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
    """Return the tensor as a view of the input in whose memory it lies, if there is one."""
    for base in inputs:
        offset = tensor.data_ptr() - base.untyped_storage().data_ptr()
        is_inside = 0 <= offset < base.untyped_storage().nbytes() and tensor.numel()
        if is_inside and base.dtype == tensor.dtype:
            return base.as_strided(tensor.shape, tensor.stride(), offset // base.itemsize)
    return tensor
