"""What a recording takes from a tensor: a few entries of each, and a copy of some."""

import sys
from functools import lru_cache
from typing import Any

import torch

from conformance.dtypes import ALL, roundoff, widen
from conformance.execution.dispatch import is_ordinary
from conformance.generator.layouts import memory_of, span_of
from conformance.subclasses import is_opaque
from conformance.trees import map_leaves, tensors_among

_SAMPLE_SIZE = 512  # entries
_PRIME = 1_000_003  # a step that no row length divides
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_readable(tensor: torch.Tensor) -> bool:
    """Return whether it is plain and has its storage, which a reversible layer may free."""
    if not is_ordinary(tensor):
        return False
    return tensor.untyped_storage().nbytes() >= span_of(tensor) * tensor.itemsize


def sample(tensor: torch.Tensor) -> torch.Tensor:
    """Return a few entries, from the same places in every tensor of one shape."""
    values = tensor.detach() if tensor.dtype in ALL else tensor.view(_BITS[tensor.itemsize])
    return values.take(_positions(tensor.numel(), tensor.device))


@lru_cache(256)
def _positions(count: int, device: torch.device) -> torch.Tensor:
    steps = torch.arange(min(count, _SAMPLE_SIZE), device="cpu")
    if count > _SAMPLE_SIZE:  # the last entry, the first, and then strides that wrap around
        steps = ((steps - 1) * _PRIME).clamp(min=-1) % count
    return steps.to(device)


def differ(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Return whether they differ by more than rounding, which a restored input may show."""
    if first.shape != second.shape or first.dtype not in ALL:
        return not torch.equal(first, second)
    return not torch.equal(first, second) and distance(first, second) > roundoff(first.dtype) ** 0.5


def distance(first: torch.Tensor, second: torch.Tensor) -> float:
    """Return their relative distance. An entry that is finite in only one makes it infinite."""
    first, second = widen(first.cpu()), widen(second.cpu())
    if not torch.equal(first.isfinite(), second.isfinite()):
        return torch.inf
    first, second = first.nan_to_num(0, 0, 0), second.nan_to_num(0, 0, 0)
    return float((first - second).norm() / max(first.norm(), second.norm(), sys.float_info.min))


def size_of(tree: Any) -> int:
    """Return the bytes that `copied` would take."""
    tensors = {id(tensor): tensor for tensor in tensors_among(tree)}
    return sum(
        span_of(tensor) * tensor.itemsize for tensor in tensors.values() if is_readable(tensor)
    )


def copied(tree: Any) -> Any:
    """Return a copy with each tensor's strides and attributes. A repeated one is copied once."""
    copies: dict[int, torch.Tensor] = {}

    def copy(_: str, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor) or is_opaque(leaf):
            return leaf
        if id(leaf) not in copies:
            copies[id(leaf)] = _copy(leaf.detach()).requires_grad_(leaf.requires_grad)
            vars(copies[id(leaf)]).update(vars(leaf))
        return copies[id(leaf)]

    return map_leaves(copy, tree)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    if not is_readable(tensor):
        return tensor
    return memory_of(tensor).clone().as_strided(tensor.shape, tensor.stride())
