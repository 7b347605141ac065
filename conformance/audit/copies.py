"""What a recording takes from a tensor: a few entries of each, and a copy of some."""

from functools import lru_cache
from typing import Any

import torch

from conformance.dtypes import ALL, roundoff, widen
from conformance.execution.dispatch import is_ordinary
from conformance.generator.layouts import memory_of, span_of
from conformance.subclasses import is_opaque
from conformance.trees import map_leaves, tensors_among

SAMPLED = 512  # entries
_PRIME = 1_000_003  # a step that no row length divides
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_readable(tensor: torch.Tensor) -> bool:
    """A reversible layer, or a sharded model, frees the storage of tensors that it still holds."""
    if not is_ordinary(tensor):
        return False
    return tensor.untyped_storage().nbytes() >= span_of(tensor) * tensor.itemsize


def sample(tensor: torch.Tensor) -> torch.Tensor:
    """The same entries of every tensor of one shape, the first and the last among them."""
    values = tensor.detach() if tensor.dtype in ALL else tensor.view(_BITS[tensor.itemsize])
    return values.take(_positions(tensor.numel(), tensor.device))


@lru_cache(256)
def _positions(count: int, device: torch.device) -> torch.Tensor:
    steps = torch.arange(min(count, SAMPLED), device="cpu")
    return (steps if count <= SAMPLED else ((steps - 1) * _PRIME).clamp(min=-1) % count).to(device)


def differ(first: torch.Tensor, second: torch.Tensor) -> bool:
    """By more than rounding could, as when a reversible layer restores its input."""
    if first.shape != second.shape or first.dtype not in ALL:
        return not torch.equal(first, second)
    return not torch.equal(first, second) and distance(first, second) > roundoff(first.dtype) ** 0.5


def distance(first: torch.Tensor, second: torch.Tensor) -> float:
    """Relative to the larger. An entry that is finite in only one of them makes it infinite."""
    first, second = widen(first.cpu()), widen(second.cpu())
    if not torch.equal(first.isfinite(), second.isfinite()):
        return torch.inf
    first, second = first.nan_to_num(0, 0, 0), second.nan_to_num(0, 0, 0)
    return float((first - second).norm() / max(first.norm(), second.norm(), 1e-300))


def size_of(tree: Any) -> int:
    """The bytes that `copied` takes."""
    tensors = {id(each): each for each in tensors_among(tree)}
    return sum(span_of(each) * each.itemsize for each in tensors.values() if is_readable(each))


def copied(tree: Any) -> Any:
    """With the strides and attributes of its tensors. One that appears twice is copied once."""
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
