"""This module draws the shapes of a generated call from those of the example."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch

from conformance.declaration.draw import Draw, Guess, Kind
from conformance.declaration.specs import Floats
from conformance.errors import UsageError
from conformance.frameworks.ranks.messages import Misplaced
from conformance.frameworks.ranks.placements import Placement
from conformance.frameworks.ranks.whole import OnRanks
from conformance.generator.axes import ADDED_AXIS, BATCH_AXES, FIXED, POINTWISE, link_axis
from conformance.inference.callables import adapters_named_by
from conformance.inference.example_tensors import ExampleTensors
from conformance.inference.stated import StatedDomain
from conformance.trees import Tensors, leaves, tensors_among

Shapes = dict[str, tuple[int, ...]]  # by the name of the tensor

AS_IN_EXAMPLE = "as in the example"
# For each label: how many batch axes are added, and whether only the first tensor gets them.
_RANKS = {
    AS_IN_EXAMPLE: (0, False),
    "one higher": (1, False),
    "two higher": (2, False),
    "one lower": (-1, False),
    "one higher in the first input": (1, True),
}


class ExampleShapes:
    """The extents, ranks and broadcasts that the example's tensors may be given.

    An axis is named as in `x.shape[1]`. Axes that are equally long in the example are linked: they
    share the extent that is named after the first of them, unless the search unlinks them.
    """

    def __init__(self, example: ExampleTensors, stated: StatedDomain, sharded: set[str]) -> None:
        self._example, self._stated = example, stated
        self._with_fixed_rank = example.with_fixed_rank | sharded
        self.axes: dict[int, list[str]] = defaultdict(list)  # by their extent in the example
        self._ones: list[str] = []  # axes that are there to broadcast, unless found to grow
        tensors = example.tensors
        for name, tensor in tensors.items():
            for axis, extent in enumerate(tensor.shape):
                if extent > 1 or _is_batch_of_one(tensor, axis, next(iter(tensors.values()))):
                    self.axes[extent].append(f"{name}.shape[{axis}]")
                elif extent == 1:
                    self._ones.append(f"{name}.shape[{axis}]")
        known = [*(axis for linked in self.axes.values() for axis in linked), *self._ones]
        limits = stated.domain.limits
        for name in [*limits, *(limit.like or "" for limit in limits.values())]:
            if ".shape[" in name and name not in known:
                listed = ", ".join(known)
                raise UsageError(f"the domain limits {name}, but the extents are {listed}")

    def of_example(self) -> Shapes:
        return {name: tuple(tensor.shape) for name, tensor in self._example.tensors.items()}

    def drawn(self, draw: Draw) -> Shapes:
        """Return the shapes of one call, and note in `draw` what is guessed about them."""
        if draw.wants_example:
            return self.of_example()
        shapes = {name: self._shape(draw, name) for name in self._example.tensors}
        if not self._stated.is_complete:
            draw.note_guess(Guess.APART, _has_unlinked_axes(draw))
        if not self._stated.has_shapes:
            self._vary_rank(draw, shapes)
            self._vary_rank_after_parameters(draw, shapes)
            self._vary_broadcast(draw, shapes)
        return shapes

    def extent(self, draw: Draw, extent: int, axis: str = "") -> int:
        """Return what an extent of the example becomes: on `axis`, or on the first that has it."""
        if draw.wants_example or extent in self._fixed_extents:
            return extent
        axis = axis or next(iter(self.axes.get(extent, ())), "")
        name = self._extent_name(draw, axis, extent)
        if name is None:
            return extent
        stated = self._stated.linked_extent(draw, extent)
        return self._stated.domain.extent(draw, name, {name: extent}) if stated is None else stated

    def least_extent(self, draw: Draw, extent: int) -> int:
        """Return the shortest length among the axes that have this extent in the example."""
        return min(self.extent(draw, extent, axis) for axis in self.axes.get(extent, [""]))

    # These two are first read after the reference has been asked about the integer tensors.
    @cached_property
    def _fixed_extents(self) -> set[int]:
        """Return the extents that a sparse pattern, or offsets that cannot vary, describe."""
        extents = set(self._example.sparse_extents)
        for name, integers in self._example.integers.items():
            if name not in self._example.offsets:
                extents.update(integers.described_extents)
        return extents

    @cached_property
    def _tied_extents(self) -> set[int]:
        """Return the extents whose axes stay linked, as values or a stated shape tie them."""
        extents: set[int] = set()
        for name, tensor in self._example.tensors.items():
            integers = self._example.integers.get(name)
            if integers and (integers.described_extents or integers.is_permutation):
                extents.update(integers.described_extents, tensor.shape)
            if self._example.is_structured(name) or self._stated.has_shapes:
                extents.update(tensor.shape)
        return extents

    def _extent_name(self, draw: Draw, axis: str, extent: int) -> str | None:
        """Return the name of the extent that an axis follows, or None if it keeps its length."""
        if axis in self._ones:
            labels = [FIXED, *self._ones]
        elif axis in self.axes.get(extent, ()):
            labels = self.axes[extent]
        else:
            return None
        labels = labels[: labels.index(axis) + 1]  # it may follow an earlier axis, or itself
        limit = self._stated.domain.limits.get(axis)
        label = labels[0]
        if len(labels) > 1 and extent not in self._tied_extents and not (limit and limit.like):
            label = draw.option(link_axis(axis), labels, kind=Kind.ASSUMPTION)
        return None if label == FIXED else label

    def _shape(self, draw: Draw, name: str) -> tuple[int, ...]:
        tensor = self._example.tensors[name]

        def inferred(axis: int) -> int:
            return self.extent(draw, tensor.shape[axis], f"{name}.shape[{axis}]")

        stated = self._stated.shape(draw, name, inferred)
        return tuple(map(inferred, range(tensor.ndim))) if stated is None else stated

    def _added_axes(self, draw: Draw, count: int) -> tuple[int, ...]:
        low = self._stated.domain.least_batch
        return tuple(
            draw.extent(f"{ADDED_AXIS} {axis}", 2 + axis, low=low) for axis in range(count)
        )

    def _vary_rank(self, draw: Draw, shapes: Shapes) -> None:
        """Add or drop batch axes, in the tensors whose first axis is that of the first tensor."""
        example, tensors = self._example, self._example.tensors
        if not tensors or any(integers.described_extents for integers in example.integers.values()):
            return
        first_name, first = next(iter(tensors.items()))
        batched = [name for name, tensor in tensors.items() if tensor.shape[:1] == first.shape[:1]]
        if self._with_fixed_rank.intersection(batched):
            return
        can_drop_axis = first.ndim > 1 and not any(map(example.is_structured, batched))
        ranks = {
            label: (added, only_first)
            for label, (added, only_first) in _RANKS.items()
            if (added >= 0 or can_drop_axis) and (len(batched) > 1 or not only_first)
        }
        added, only_first = draw.option("the rank", ranks, kind=Kind.RANK)
        draw.note_guess(Guess.RANK, added != 0)
        draw.note_guess(Guess.BROADCAST, only_first)
        batch = self._added_axes(draw, added)
        for name in [first_name] if only_first else batched:
            shapes[name] = shapes[name][1:] if added < 0 else batch + shapes[name]

    def _vary_rank_after_parameters(self, draw: Draw, shapes: Shapes) -> None:
        """Add a batch axis to `x` in `f(parameters, x)`, where the first tensor has no batch."""
        arguments = self._example.arguments
        direct = [name for name in shapes if name in arguments]  # those in no container
        if not (direct and isinstance(next(iter(arguments.values())), Mapping)):
            return
        first = direct[0]
        if first not in self._example.specs or first in self._with_fixed_rank:
            return
        if draw.option(f"the rank of {first}", {AS_IN_EXAMPLE: 0, "one higher": 1}, kind=Kind.RANK):
            draw.note_guess(Guess.RANK)
            batch, rows = self._added_axes(draw, 1), shapes[first][:1]
            shapes |= {name: batch + shapes[name] for name in direct if shapes[name][:1] == rows}

    def _vary_broadcast(self, draw: Draw, shapes: Shapes) -> None:
        """Let floating tensors broadcast, once the search has found that the kernel allows it."""
        floating = [name for name, spec in self._example.specs.items() if isinstance(spec, Floats)]
        is_structured = any(map(self._example.is_structured, floating))
        if len(floating) < 2 or is_structured or self._with_fixed_rank:
            return
        pointwise = draw.option(POINTWISE, [False, True, BATCH_AXES], kind=Kind.ASSUMPTION)
        before = dict(shapes)
        if pointwise is True:
            shapes |= {name: draw.broadcastable(name, shapes[name]) for name in floating}
        elif pointwise == BATCH_AXES:
            for name in floating[1:]:
                batch, matrix = shapes[name][:-2], shapes[name][-2:]
                if batch:
                    shapes[name] = draw.broadcastable(name, batch) + matrix
        draw.note_guess(Guess.BROADCAST, shapes != before)


def _has_unlinked_axes(draw: Draw) -> bool:
    """Return whether two axes that are equally long in the example differ in this call."""
    return any(
        draw.taken.get(str(label), 1) != draw.taken.get(str(draw.axes[name].plain), 1)
        for name, label in draw.taken.items()
        if name.startswith(link_axis(""))
    )


def _is_batch_of_one(tensor: torch.Tensor, axis: int, first: torch.Tensor) -> bool:
    is_batch = axis == 0 and first.shape[:1] == (1,) and tensor.ndim >= min(first.ndim, 2)
    return is_batch and len(tensor) == 1


def sharded_from_front(fn: Any, args: tuple[Any, ...], tensors: Tensors) -> set[str]:
    """Return the tensors that must keep their rank, since `on_ranks` counts their axes."""
    blocks = [adapter for adapter in adapters_named_by(fn) if isinstance(adapter, OnRanks)]
    if not blocks:
        return set()
    block = blocks[0]
    if block.function is not fn:  # then it is unknown which tensor has which placement
        return set(tensors) if _counts_from_front((block.inputs, block.outputs)) else set()
    try:
        pairs = list(zip(tensors_among(args), block.input_placements((args, {})), strict=True))
    except Misplaced as error:
        raise UsageError(f"on_ranks does not fit the example: {error}") from None
    if _counts_from_front(block.outputs):
        return set(tensors)
    sharded = {id(tensor) for tensor, placement in pairs if _counts_from_front(placement)}
    return {name for name, tensor in tensors.items() if id(tensor) in sharded}


def _counts_from_front(placements: Placement) -> bool:
    """Return whether a placement, or one in a tree of them, shards an axis that is not negative."""
    shards = [leaf for _, leaf in leaves(placements) if leaf is not None and leaf.is_shard()]
    return any(shard.dim >= 0 for shard in shards)
