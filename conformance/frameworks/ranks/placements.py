"""These functions cut a whole tensor into parts for the ranks, and join them, as DTensor does."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from conformance.errors import UsageError
from conformance.frameworks.ranks.messages import Misplaced
from conformance.trees import leaves, tensors_among

Placement = Any  # importing `torch.distributed.tensor` takes a second, and the ranks need none


def is_placement(value: Any) -> bool:
    kinds = sys.modules.get("torch.distributed.tensor")
    return kinds is not None and type(value) in (kinds.Partial, kinds.Replicate, kinds.Shard)


def validate(role: str, placements: Any, reductions: Sequence[str]) -> None:
    """Raise UsageError unless a tree holds only None and placements with these reductions.

    `role` is the argument of `on_ranks` that the tree was given as.
    """
    if isinstance(placements, list | tuple | Mapping):
        for branch in placements.values() if isinstance(placements, Mapping) else placements:
            validate(role, branch, reductions)
    elif not (placements is None or is_placement(placements)):
        raise UsageError(f"{role} takes Shard, Replicate, Partial or None, not {placements!r:.60}")
    elif placements and placements.is_partial() and placements.reduce_op not in reductions:
        raise UsageError(f"a Partial in {role} must be a {' or '.join(reductions)}")


def per_tensor(placements: Any, tree: Any, name: str) -> list[Placement]:
    """Return a placement for each tensor of a tree. A single one holds for all under it."""
    tensors = tensors_among(tree)
    if not tensors:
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
        return [
            placement
            for key, branch in tree.items()
            for placement in per_tensor(placements.get(key), branch, f"{name}[{key!r}]")
        ]
    if placements is None or isinstance(placements, list | tuple | Mapping):
        raise Misplaced(f"the tensor at `{name}` has no placement")
    for path, leaf in leaves(tree, name):
        is_shard = isinstance(leaf, torch.Tensor) and placements.is_shard()
        if is_shard and not -leaf.ndim <= placements.dim < leaf.ndim:
            raise Misplaced(f"`{path}` of shape {tuple(leaf.shape)} has no axis for {placements!r}")
    return [placements] * len(tensors)


def shard_sizes(extent: int, count: int) -> list[int]:
    """Return the length of each rank's shard. As in DTensor, the last may be short or empty."""
    full = -(-extent // count)
    return [max(0, min(full, extent - rank * full)) for rank in range(count)]


def parts_of(
    whole: torch.Tensor, placement: Placement, count: int, sizes: Sequence[int] = ()
) -> list[torch.Tensor]:
    """Return each rank's part of a tensor. Shards and replicas are views of it."""
    if placement.is_shard():
        sizes = sizes or shard_sizes(whole.shape[placement.dim], count)
        return list(whole.split(list(sizes), placement.dim))
    return _addends(whole, count) if placement.is_partial() and count > 1 else [whole] * count


def _addends(whole: torch.Tensor, count: int) -> list[torch.Tensor]:
    """Return parts that sum to `whole`: one rank has twice an entry, and the next its negative.

    The sum is exact. If all ranks but one had zeros, a ReLU that comes before the sum would pass.
    """
    owners = torch.arange(whole.numel(), device=whole.device).reshape(whole.shape) % count
    extra = whole.where((whole * 2).isfinite(), 0)
    return [
        (whole + extra).where(owners == rank, (-extra).where((owners + 1) % count == rank, 0))
        for rank in range(count)
    ]


def joined(parts: Sequence[torch.Tensor], placement: Placement, replica: int) -> torch.Tensor:
    """Return the whole tensor. Of replicated parts, that of the rank `replica` is taken."""
    if placement.is_shard():
        return torch.cat(list(parts), placement.dim)
    if placement.is_replicate():
        return parts[replica]
    stacked = torch.stack(list(parts))
    return stacked.mean(0) if placement.reduce_op == "avg" else stacked.sum(0, dtype=stacked.dtype)


def can_join(parts: Sequence[torch.Tensor], placement: Placement) -> bool:
    """Return whether the parts agree in dtype, and in all extents but a sharded one."""

    def form(part: torch.Tensor) -> object:
        cut = placement.dim % max(part.ndim, 1) if placement.is_shard() else None
        return part.dtype, [None if axis == cut else size for axis, size in enumerate(part.shape)]

    return all(form(part) == form(parts[0]) for part in parts)
