"""Small summaries of large tensors. None of them reads a value back from a device.

A *sample* is a few entries. A *sketch* adds every entry, with a fixed random sign, into a few
sums. So it is linear, nearly keeps distances, and shows a NaN anywhere.
"""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch

from conformance.dtypes import ALL, INTEGER_OF_SIZE, at_least, roundoff, widen
from conformance.execution.dispatch import is_ordinary
from conformance.generator.layouts import span_of

_SAMPLE_SIZE = 512  # entries
_PRIME = 1_000_003  # a step that no row length divides
_SUMS, _SIGNS = 509, 1021  # of a sketch; they are primes, so that no row length lines up with them
_BLOCK = _SUMS * _SIGNS  # entries that are added at a time
_MOST_WAITING = 2**14  # pairs of samples


def is_readable(tensor: torch.Tensor) -> bool:
    """Return whether it is plain and has its storage, which a reversible layer may free."""
    if not is_ordinary(tensor):
        return False
    return tensor.untyped_storage().nbytes() >= span_of(tensor) * tensor.itemsize


def sample(tensor: torch.Tensor) -> torch.Tensor:
    """Return a few entries, from the same places in every tensor of one shape."""
    values = (
        tensor.detach() if tensor.dtype in ALL else tensor.view(INTEGER_OF_SIZE[tensor.itemsize])
    )
    return values.take(_positions(tensor.numel(), tensor.device))


@lru_cache(256)
def _positions(count: int, device: torch.device) -> torch.Tensor:
    steps = torch.arange(min(count, _SAMPLE_SIZE), device=device)
    if count > _SAMPLE_SIZE:  # the last entry, the first, and then strides that wrap around
        steps = ((steps - 1) * _PRIME).clamp(min=-1) % count
    return steps


def differ(first: torch.Tensor, second: torch.Tensor, dtype: torch.dtype | None = None) -> bool:
    """Return whether they differ by far more than their dtype rounds, or than this one does."""
    if first.shape != second.shape or first.dtype not in ALL or second.dtype not in ALL:
        return not torch.equal(first, second)
    unit = max(roundoff(first.dtype), roundoff(dtype or first.dtype))
    return not torch.equal(first, second) and distance(first, second) > unit**0.5


def distance(first: torch.Tensor, second: torch.Tensor) -> float:
    """Return their relative distance. An entry that is finite in only one makes it infinite."""
    first, second = widen(first.cpu()), widen(second.cpu())
    if not torch.equal(first.isfinite(), second.isfinite()):
        return torch.inf
    first, second = first.nan_to_num(0, 0, 0), second.nan_to_num(0, 0, 0)
    return float((first - second).norm() / max(first.norm(), second.norm(), sys.float_info.min))


class LateComparisons:
    """Comparisons of samples that are made after the step, since waiting in it may hide a race."""

    def __init__(self) -> None:
        self._waiting: list[tuple[Callable[[], bool], Callable[[], object]]] = []

    def if_different(
        self, first: Any, second: Any, action: Callable[[], object], dtype: Any = None
    ) -> None:
        self.if_true(partial(differ, first, second, dtype), action)

    def if_true(self, condition: Callable[[], bool], action: Callable[[], object]) -> None:
        self._waiting.append((condition, action))
        if len(self._waiting) > _MOST_WAITING:
            self.run()

    def run(self) -> None:
        waiting, self._waiting = self._waiting, []
        for condition, action in waiting:
            if condition():
                action()


class Piece(NamedTuple):
    """The part of a tensor that this rank holds. A plain tensor is all of itself."""

    offsets: tuple[int, ...] = ()
    ranks: tuple[int, ...] = ()  # that hold the pieces between them
    copies: int = 1  # among those ranks, of each piece


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """Return what this rank holds of a distributed tensor, and any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def piece_of(tensor: Any) -> Piece | None:
    """Return which part of a tensor is here, or None if its values cannot be read."""
    distributed: Any = sys.modules.get("torch.distributed.tensor")
    if not (distributed and isinstance(tensor, distributed.DTensor)):
        return Piece() if tensor.is_sparse or is_readable(tensor) else None
    mesh, placements = tensor.device_mesh, tensor.placements
    kinds = distributed.Shard, distributed.Replicate, distributed.Partial
    if not is_readable(tensor._local_tensor) or any(type(each) not in kinds for each in placements):
        return None
    _, offsets = distributed._utils.compute_local_shape_and_global_offset(
        tensor.shape, mesh, placements
    )
    pairs = list(zip(mesh.shape, mesh.get_coordinate(), placements, strict=True))
    addends = [position for _, position, placement in pairs if placement.is_partial()]
    copies = math.prod(size for size, _, placement in pairs if placement.is_replicate())
    return Piece((*offsets, *addends), tuple(mesh.mesh.flatten().tolist()), copies)


def sample_of_piece(tensor: Any) -> torch.Tensor:
    """Return the entries of the whole tensor's sample that this rank holds, among zeros."""
    piece, local = piece_of(tensor), local_part(tensor).detach()
    dtype = at_least(local.dtype, torch.float32)
    if not (piece and piece.ranks):
        return sample(local).to(dtype)
    positions = _positions(tensor.numel(), local.device)
    is_here, index = torch.ones_like(positions, dtype=torch.bool), torch.zeros_like(positions)
    for axis, whole in enumerate(torch.unravel_index(positions, tensor.shape)):
        own = whole - piece.offsets[axis]
        is_here &= (own >= 0) & (own < local.shape[axis])
        index = index * local.shape[axis] + own
    values = local.take(index * is_here) if local.numel() else local.new_zeros(len(index))
    return (values * is_here).to(dtype) / piece.copies


def sketch(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return the sketch of this rank's piece, or None if that cannot be read.

    Summed over the ranks that hold a distributed tensor, it is the sketch of the whole.
    """
    if (piece := piece_of(tensor)) is None:
        return None
    local: Any = local_part(tensor).detach()
    local, shape = local.to_dense() if local.is_sparse else local, tensor.shape
    offsets = piece.offsets[: len(shape)] or (0,) * len(shape)
    if local.is_complex():
        local, shape = torch.view_as_real(local.resolve_conj()), torch.Size([*shape, 2])
        offsets += (0,)
    sums = local.new_zeros(_SUMS, dtype=at_least(local.dtype, torch.float32))
    signs = _signs(local.device)
    for start, block in _blocks(local, shape, offsets):
        before = start % _SUMS
        if before or len(block) % _SUMS:
            block = torch.constant_pad_nd(block, (before, -(before + len(block)) % _SUMS))
        rows, first = block.view(-1, _SUMS), start // _SUMS % _SIGNS
        sums += (rows * signs[first : first + len(rows)]).sum(0)
    return sums[: shape.numel()] / piece.copies


def _blocks(
    local: torch.Tensor, shape: Sequence[int], offsets: Sequence[int]
) -> Iterator[tuple[int, torch.Tensor]]:
    """Yield flat, short runs of a piece's entries, each with its position in the whole tensor."""
    if not local.numel():
        return
    row = math.prod(shape[1:])
    start = offsets[0] * row if offsets else 0
    has_whole_rows = local.shape[1:] == shape[1:]
    is_flat = has_whole_rows and (local.is_contiguous() or local.ndim < 2)
    for rows in [local] if is_flat else local.split(max(_BLOCK // row, 1)):
        if not has_whole_rows:
            spare = zip(offsets[1:], local.shape[1:], shape[1:], strict=True)
            sides = [(offset, whole - offset - extent) for offset, extent, whole in spare]
            rows = torch.constant_pad_nd(rows, [side for pair in sides[::-1] for side in pair])
        for block in rows.reshape(-1).split(_BLOCK):
            yield start, block.contiguous()
            start += len(block)


@lru_cache(16)
def _signs(device: torch.device) -> torch.Tensor:
    """Return a column of signs that repeats, so that a block may start at any of them."""
    steps = torch.arange(3 * _SIGNS, device=device) % _SIGNS
    bits = (steps + 1) ** 3 * _PRIME % (2**31 - 1) // 2**15 % 2
    return (2 * bits - 1).to(torch.float32)[:, None]
