"""Which axes of the example share an extent. Equal ones do, until the search finds otherwise."""

from collections import defaultdict
from collections.abc import Collection

import torch

from conformance.declaration.domain import Domain
from conformance.declaration.draw import Draw, Kind
from conformance.errors import UsageError
from conformance.generator.axes import FIXED, link_axis
from conformance.trees import Tensors


class Links:
    """An axis is named as in `x.shape[1]`, and an extent after the first axis that has it."""

    def __init__(self, tensors: Tensors, stated: Domain) -> None:
        self._limits = stated.limits
        self.axes: dict[int, list[str]] = defaultdict(list)  # by their extent in the example
        self._ones: list[str] = []  # they are there to broadcast, unless found to grow
        for name, tensor in tensors.items():
            for axis, extent in enumerate(tensor.shape):
                if extent > 1 or _is_batch_of_one(tensor, axis, next(iter(tensors.values()))):
                    self.axes[extent].append(f"{name}.shape[{axis}]")
                elif extent:
                    self._ones.append(f"{name}.shape[{axis}]")
        known = [*(each for names in self.axes.values() for each in names), *self._ones]
        named = [*self._limits, *(each.like or "" for each in self._limits.values())]
        for name in (each for each in named if ".shape[" in each and each not in known):
            raise UsageError(f"the domain limits {name}, but the extents are {', '.join(known)}")

    def name(self, draw: Draw, axis: str, extent: int, bound: Collection[int]) -> str | None:
        """That of an axis's extent, or None if it is fixed. Axes of `bound` extents stay linked."""
        if axis in self._ones:
            labels = [FIXED, *self._ones[: self._ones.index(axis) + 1]]
        elif axis in self.axes.get(extent, ()):
            labels = self.axes[extent][: self.axes[extent].index(axis) + 1]
        else:
            return None
        is_stated = axis in self._limits and self._limits[axis].like
        label = labels[0]
        if len(labels) > 1 and extent not in bound and not is_stated:
            label = draw.option(link_axis(axis), labels, kind=Kind.ASSUMPTION)
        return None if label == FIXED else label

    @staticmethod
    def are_apart(draw: Draw) -> bool:
        """Return whether two axes that are equally long in the example differ in this call."""
        return any(
            draw.taken.get(str(label), 1) != draw.taken.get(str(draw.axes[name].plain), 1)
            for name, label in draw.taken.items()
            if name.startswith(link_axis(""))
        )


def _is_batch_of_one(tensor: torch.Tensor, axis: int, first: torch.Tensor) -> bool:
    is_batch = axis == 0 and first.shape[:1] == (1,) and tensor.ndim >= min(first.ndim, 2)
    return is_batch and len(tensor) == 1
