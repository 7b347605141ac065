"""This module decides whether an integer tensor holds indices, offsets or plain numbers."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from conformance.declaration.specs import Indices, Offsets, Spec
from conformance.dtypes import is_inexact
from conformance.trees import Tensors

# A shorter vector may well be sorted, or a permutation, by chance.
_SHORTEST_SORTED, _SHORTEST_PERMUTATION = 6, 4


@dataclass
class IntegerExample:
    """An integer tensor of the example, and the limits that generated values must keep."""

    example: torch.Tensor
    low: int = 0
    high: int | None = None  # a fixed bound, where the values may not exceed the example's
    stays_below: tuple[int, ...] = ()  # extents of the example, which the values may index
    may_reach: tuple[int, ...] = ()  # extents that the values may also equal, as lengths do
    ignore: int | None = None
    # Only offsets have these: their own length, their last value, and the lengths that they cut.
    described_extents: tuple[int, ...] = ()
    is_permutation: bool = False
    is_sorted: bool = False

    def spec(self, shape: tuple[int, ...], extent_of: Callable[[int], int]) -> Spec:
        """Return the spec for one call. `extent_of` maps the example's extents to that call's."""
        if self.described_extents:
            return Spec(shape, example=self.example, pinned=True)
        bounds = [extent_of(extent) for extent in self.stays_below]
        bounds += [extent_of(extent) + 1 for extent in self.may_reach]
        return Indices(
            shape,
            example=self.example,
            low=self.low,
            high=min(bounds if self.high is None else [*bounds, self.high]),
            ignore=self.ignore,
            unique=self.is_permutation,
            dtype=self.example.dtype,
            transform=(lambda values: values.sort().values) if self.is_sorted else None,
        )


def infer_integers(
    example: torch.Tensor,
    extents: Collection[int],
    vector_lengths: Collection[int],
    accepts: Callable[[int], bool | None],
) -> IntegerExample:
    """Return what an integer tensor seems to be.

    `extents` are all those of the example, and `vector_lengths` those of its integer vectors.
    `accepts` says whether the reference takes a value in this tensor, or None if that is unknown.
    """
    values = example.detach().flatten().cpu().long()
    negatives = values[values < 0].unique().tolist()
    # One negative value among others is a marker, such as -100 or -1 for padding.
    ignore = negatives[0] if len(negatives) == 1 and (values >= 0).any() else None
    values = values if ignore is None else values[values >= 0]
    if not len(values):
        return IntegerExample(example, high=1)
    least, most, count = int(values.min()), int(values.max()), len(values)
    integers = IntegerExample(example, least, most + 1, ignore=ignore)

    # Offsets rise from 0, and either end at an extent or cut another integer vector into parts.
    is_ascending = example.ndim == 1 and ignore is None and bool((values.diff() >= 0).all())
    cut_lengths = [length for length in vector_lengths if length > most and length != count]
    if is_ascending and count > 1 and least == 0 and (most in extents or cut_lengths):
        integers.described_extents = (count, most, *cut_lengths)
    integers.is_sorted = is_ascending and count >= _SHORTEST_SORTED and least < most

    # The indexed extent is the first value that the reference refuses.
    larger = sorted(extent for extent in extents if extent > most)
    refused = next((extent for extent in larger if accepts(extent) is False), None)
    if refused is not None and accepts(refused - 1):
        integers.low = 0 if accepts(0) else least
        integers.high, integers.stays_below = None, (refused,)
        if not cut_lengths:
            integers.described_extents = ()
    elif least >= 0:  # any extent might be the one indexed, so the values stay below them all
        integers.low, integers.stays_below = min(least, 1), tuple(larger)
        integers.may_reach = (most,) if most in extents else ()

    has_each_once = example.ndim == 1 and len(values.unique()) == count == most + 1
    is_shuffled = count >= _SHORTEST_PERMUTATION and not is_ascending
    if has_each_once and is_shuffled and count in integers.stays_below:
        integers.is_permutation, integers.high, integers.stays_below = True, None, (count,)
    return integers


def packed_offsets(
    integers: Mapping[str, IntegerExample], tensors: Tensors, arguments: Mapping[str, Any]
) -> dict[str, Offsets]:
    """Return specs for the offsets that cut packed rows into segments, so that they can vary.

    None are returned if another integer vector or option might describe the segments too.
    """
    totals = {
        name: integer.described_extents[1]
        for name, integer in integers.items()
        if integer.described_extents and name in arguments
    }
    others = [tensor for name, tensor in tensors.items() if name not in totals]
    if any(tensor.ndim == 1 and not is_inexact(tensor.dtype) for tensor in others):
        return {}
    row_counts = {next((size for size in tensor.shape if size > 1), None) for tensor in others}
    if not all(
        len(tensors[name]) < total and total in row_counts for name, total in totals.items()
    ):
        return {}
    longest_segments = {int(tensors[name].diff().max()) for name in totals}
    numbers = {name: value for name, value in arguments.items() if type(value) is int and value > 1}
    for name, value in numbers.items():
        if value not in longest_segments and not ("max" in name and "len" in name):
            return {}
    return {
        name: Offsets(
            total=total, longest=list(numbers), example=tensors[name], dtype=tensors[name].dtype
        )
        for name, total in totals.items()
    }
