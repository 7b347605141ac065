"""Tensor subclasses. The engine works on plain values, and wraps them again for each call.

Where no plain tensor holds the values, as in a quantised weight, the call gets the user's own.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from conformance.boundary import Raised, Stage, users_code

Wrap = Callable[[torch.Tensor], torch.Tensor]  # it makes a subclass from values, differentiably

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Return whether it refuses torch's functions. The tensor inside is found when it is used."""
    if type(tensor) in _PLAIN:
        return False
    try:
        with users_code(Stage.DECLARATION):
            tensor.is_complex()
    except Raised:
        return True
    return False


def has_own_dispatch(kind: Any) -> bool:
    """Return whether tensors of this class turn each primitive into others, on what they hold."""
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_opaque(tensor: torch.Tensor) -> bool:
    """Return whether it is of a subclass whose values cannot be varied."""
    return _is_subclass(tensor) and wrap_of(tensor) is None


def wrap_of(tensor: torch.Tensor) -> Wrap | None:
    """Return what makes a tensor of this one's kind from other values, if it is a subclass."""
    if not _is_subclass(tensor) or is_wrapper(tensor):
        return None
    untyped: Any = tensor
    if tensor.layout == torch.jagged:
        return partial(_jagged, untyped.offsets(), untyped.lengths(), untyped._ragged_idx)
    if _is_distributed(tensor) and untyped.device_mesh.size() == 1:
        return partial(
            untyped.from_local, device_mesh=untyped.device_mesh, placements=untyped.placements
        )
    # A subclass of integers holds the codes of a quantised weight, which its attributes describe.
    is_floating = tensor.is_floating_point() or tensor.is_complex()
    if is_floating and not has_own_dispatch(type(tensor)):
        return partial(_as_subclass, type(tensor))
    return None


def values_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return a plain tensor with the same values and gradient, or None if there is no way to."""
    if not _is_subclass(tensor):
        return tensor
    if is_wrapper(tensor):
        return None
    untyped: Any = tensor
    if tensor.layout == torch.jagged:
        return tensor.values()
    if _is_distributed(tensor):
        return values_of(untyped.to_local())
    if not has_own_dispatch(type(tensor)):
        with torch._C.DisableTorchFunctionSubclass():
            return tensor.as_subclass(torch.Tensor)
    # Adding it to a plain tensor reads its values as the next layer of a model would.
    with suppress(Raised), users_code(Stage.DECLARATION):
        total = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device) + tensor
        return None if _is_subclass(total) else total
    return None


def example_values(tensor: torch.Tensor) -> torch.Tensor:
    """Return the values of a tensor that is not opaque, as a leaf with the same attributes."""
    if not _is_subclass(tensor):
        return tensor
    with torch.no_grad():
        values = values_of(tensor)
    assert values is not None
    values = values.detach().requires_grad_(tensor.requires_grad)
    if isinstance(tensor, torch.nn.Parameter):
        values = torch.nn.Parameter(values, tensor.requires_grad)
    if not has_own_dispatch(type(tensor)):
        vars(values).update(vars(tensor))
    return values


def _is_subclass(tensor: torch.Tensor) -> bool:
    return type(tensor) not in _PLAIN and not torch.nn.parameter.is_lazy(tensor)


def _is_distributed(tensor: torch.Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def _jagged(offsets: Any, lengths: Any, axis: int, values: torch.Tensor) -> torch.Tensor:
    return torch.nested.nested_tensor_from_jagged(values, offsets, lengths, jagged_dim=axis)


def _as_subclass(kind: type[torch.Tensor], values: torch.Tensor) -> torch.Tensor:
    alias = values.as_subclass(kind)
    vars(alias).update(vars(values))
    return alias
