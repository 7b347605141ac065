"""Cutting a whole tensor into each rank's part, and joining the parts, by DTensor's placements."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from conformance.errors import UsageError
from conformance.frameworks.ranks.failures import Misplaced
from conformance.trees import leaves, tensors_among

Placement = Any  # importing `torch.distributed.tensor` takes a second, and the ranks need none


def is_placement(value: Any) -> bool:
    kinds = sys.modules.get("torch.distributed.tensor")
    return kinds is not None and type(value) in (kinds.Partial, kinds.Replicate, kinds.Shard)


def validate(role: str, placements: Any, reductions: Sequence[str]) -> None:
    pending = [placements]
    while pending:
        each = pending.pop()
        if isinstance(each, list | tuple | Mapping):
            pending += each.values() if isinstance(each, Mapping) else each
        elif each is not None and not is_placement(each):
            raise UsageError(f"{role} takes Shard, Replicate, Partial or None, not {each!r:.60}")
        elif each is not None and each.is_partial() and each.reduce_op not in reductions:
            raise UsageError(f"a Partial in {role} must be a {' or '.join(reductions)}")


def per_tensor(placements: Any, tree: Any, name: str) -> list[Placement]:
    """One for each tensor of the tree. A single placement holds for all that lie under it."""
    if not (tensors := tensors_among(tree)):
        return []
    if isinstance(placements, list | tuple) and isinstance(tree, torch.Tensor):
        if len(placements) != 1:
            raise Misplaced(f"`{name}` is one tensor, and has {len(placements)} placements")
        return per_tensor(placements[0], tree, name)  # as DTensor writes it, for a mesh of one axis
    if isinstance(placements, list | tuple) and isinstance(tree, list | tuple):
        if len(placements) > len(tree):
            raise Misplaced(f"`{name}` has {len(placements)} placements for {len(tree)} values")
        placements, tree = dict(enumerate(placements)), dict(enumerate(tree))
    if isinstance(placements, Mapping) and isinstance(tree, Mapping):
        inner = (per_tensor(placements.get(k), v, f"{name}[{k!r}]") for k, v in tree.items())
        return [each for group in inner for each in group]
    if placements is None or isinstance(placements, list | tuple | Mapping):
        raise Misplaced(f"the tensor at `{name}` has no placement")
    for path, each in leaves(tree, name):
        is_shard = isinstance(each, torch.Tensor) and placements.is_shard()
        if is_shard and not -each.ndim <= placements.dim < each.ndim:
            raise Misplaced(f"`{path}` of shape {tuple(each.shape)} has no axis for {placements!r}")
    return [placements] * len(tensors)


def shard_sizes(extent: int, count: int) -> list[int]:
    """As DTensor cuts: the last shards may be short, or empty."""
    full = -(-extent // count)
    return [max(0, min(full, extent - rank * full)) for rank in range(count)]


def parts_of(
    whole: torch.Tensor, placement: Placement, count: int, sizes: Sequence[int] = ()
) -> list[torch.Tensor]:
    """Shards and replicas are views."""
    if placement.is_shard():
        sizes = sizes or shard_sizes(whole.shape[placement.dim], count)
        return list(whole.split(list(sizes), placement.dim))
    return _addends(whole, count) if placement.is_partial() and count > 1 else [whole] * count


def _addends(whole: torch.Tensor, count: int) -> list[torch.Tensor]:
    """Twice an entry on one rank, and its negative on the next.

    The sum is exact. With zeros for all but one, a ReLU that comes before the sum would pass.
    """
    owners = torch.arange(whole.numel(), device=whole.device).reshape(whole.shape) % count
    debts = whole.where((whole * 2).isfinite(), 0)
    return [
        (whole + debts).where(owners == rank, (-debts).where((owners + 1) % count == rank, 0))
        for rank in range(count)
    ]


def joined(parts: Sequence[torch.Tensor], placement: Placement, replica: int) -> torch.Tensor:
    if placement.is_shard():
        return torch.cat(list(parts), placement.dim)
    if placement.is_replicate():
        return parts[replica]
    stacked = torch.stack(list(parts))
    return stacked.mean(0) if placement.reduce_op == "avg" else stacked.sum(0, dtype=stacked.dtype)


def can_join(parts: Sequence[torch.Tensor], placement: Placement) -> bool:
    def form(part: torch.Tensor) -> object:
        cut = placement.dim % max(part.ndim, 1) if placement.is_shard() else None
        return part.dtype, [None if axis == cut else n for axis, n in enumerate(part.shape)]

    return all(form(each) == form(parts[0]) for each in parts)
