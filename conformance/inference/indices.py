"""What an integer example tensor is: indices into an axis, offsets, or plain numbers."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from conformance.declaration.specs import Indices, Offsets, Spec
from conformance.dtypes import is_inexact
from conformance.trees import Tensors


@dataclass
class IntegerExample:
    example: torch.Tensor
    low: int = 0
    high: int | None = None  # a fixed bound, where the values may not exceed the example's
    bounds: tuple[int, ...] = ()  # the example's extents that the values stay below,
    reaches: tuple[int, ...] = ()  # and those that they may equal, as lengths do
    ignore: int | None = None
    # Offsets cut a sequence into parts. They keep their values, and these extents their lengths.
    fixes: tuple[int, ...] = ()
    is_permutation: bool = False
    is_sorted: bool = False

    def spec(self, shape: tuple[int, ...], extent_of: Callable[[int], int]) -> Spec:
        if self.fixes:
            return Spec(shape, example=self.example, pinned=True)
        limits = [*map(extent_of, self.bounds), *(extent_of(each) + 1 for each in self.reaches)]
        return Indices(
            shape,
            example=self.example,
            low=self.low,
            high=min([*limits, *([] if self.high is None else [self.high])]),
            ignore=self.ignore,
            unique=self.is_permutation,
            dtype=self.example.dtype,
            transform=(lambda values: values.sort().values) if self.is_sorted else None,
        )


def packed_offsets(
    integers: Mapping[str, IntegerExample], tensors: Tensors, arguments: Mapping[str, Any]
) -> dict[str, Offsets]:
    """The offsets that may vary: all or none, since anything else might describe them too."""
    found = {name: each for name, each in integers.items() if each.fixes and name in arguments}
    vectors = [k for k, v in tensors.items() if v.ndim == 1 and not is_inexact(v.dtype)]
    rows = {next((n for n in v.shape if n > 1), None) for k, v in tensors.items() if k not in found}
    if len(vectors) > len(found) or not all(
        e.fixes[0] < e.fixes[1] in rows for e in found.values()
    ):
        return {}
    lengths = {int(each.example.diff().max()) for each in found.values()}
    numbers = {name: each for name, each in arguments.items() if type(each) is int and each > 1}
    longest = [k for k, v in numbers.items() if v in lengths or ("max" in k and "len" in k)]
    if len(longest) < len(numbers):
        return {}
    return {
        name: Offsets(total=e.fixes[1], longest=longest, example=e.example, dtype=e.example.dtype)
        for name, e in found.items()
    }


def infer_integers(
    example: torch.Tensor,
    extents: Collection[int],
    sequences: Collection[int],
    accepts: Callable[[int], bool | None],
) -> IntegerExample:
    """`sequences` are the lengths of the call's integer vectors.

    `accepts` says whether the reference takes a value in this tensor; None if that is unknown.
    """
    values = example.detach().flatten().cpu().long()
    negatives = values[values < 0].unique().tolist()
    # One negative value among others is a marker, such as -100 or -1 for padding.
    ignore = negatives[0] if len(negatives) == 1 and (values >= 0).any() else None
    values = values if ignore is None else values[values >= 0]
    if not len(values):
        return IntegerExample(example, high=1)
    least, most = int(values.min()), int(values.max())
    found = IntegerExample(example, least, most + 1, ignore=ignore)
    is_ascending = example.ndim == 1 and ignore is None and bool((values.diff() >= 0).all())
    cut = [length for length in sequences if length > most and length != len(values)]
    if is_ascending and len(values) > 1 and least == 0 and (most in extents or cut):
        found.fixes = (len(values), most, *cut)
    found.is_sorted = is_ascending and len(values) >= 6 and least < most
    above = sorted(extent for extent in extents if extent > most)
    refused = next((extent for extent in above if accepts(extent) is False), None)
    if refused is not None and accepts(refused - 1):
        found.low, found.high, found.bounds = (0 if accepts(0) else least), None, (refused,)
        found.fixes = found.fixes if cut else ()
    elif least >= 0:
        # Any extent might be the one indexed, so the values stay below them all.
        found.bounds = tuple(above)
        found.reaches = (most,) if most in extents else ()
        found.low = min(least, 1)
    is_complete = example.ndim == 1 and len(values.unique()) == len(values) == most + 1 >= 4
    if is_complete and len(values) in found.bounds and not is_ascending:
        found.is_permutation, found.high, found.bounds = True, None, (len(values),)
    return found
