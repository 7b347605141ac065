"""A subscript, taken apart into a view and the rows that its index tensors pick from that view."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


class Key:
    """`x[key]` is `self.arrange(self.region(x)[self.indices])`.

    It keeps copies of the index tensors, so changing them later cannot change a gradient.
    """

    def __init__(self, key: Any, x: Tensor) -> None:
        entries = [_entry(each, x.device) for each in (key if isinstance(key, tuple) else (key,))]
        self.copies = any(isinstance(entry, Tensor) for entry in entries)
        self._basic: list[Any] = []
        self._axes: list[int] = []  # of x[basic], one for each index tensor
        indices: list[Tensor] = []
        masks: dict[int, torch.Size] = {}
        axis = 0
        for entry in entries:
            if not isinstance(entry, Tensor):
                self._basic.append(entry)
                if entry is Ellipsis:
                    axis += x.ndim - sum(map(_axes_read, entries))
                elif entry is None or isinstance(entry, slice):
                    axis += 1
            elif entry.ndim == 0 and entry.dtype != torch.bool:
                self._basic.append(int(entry))
            else:
                self._basic += [slice(None)] * _axes_read(entry) or [None]
                if entry.dtype == torch.bool:
                    masks[axis] = torch.atleast_1d(entry).shape
                    found = torch.atleast_1d(entry).nonzero(as_tuple=True)
                else:
                    found = (entry.to(torch.int64, copy=True),)
                indices += found
                self._axes += range(axis, axis + len(found))
                axis += len(found)

        view = x.detach()[tuple(self._basic)]
        for first, shape in masks.items():
            if (covered := view.shape[first : first + len(shape)]) != shape:
                raise IndexError(f"a mask of shape {tuple(shape)} cannot index {tuple(covered)}")
        indices = list(torch.broadcast_tensors(*indices))
        self.indices = tuple(index.flatten() for index in indices)
        self.indexed_extents = tuple(view.shape[axis] for axis in self._axes)
        self._block = tuple(indices[0].shape) if indices else ()
        # Adjacent index tensors leave their axes in place. Separated ones put them first.
        adjacent = indices and self._axes[-1] - self._axes[0] == len(indices) - 1
        self._at = self._axes[0] if adjacent else 0
        rest = [extent for axis, extent in enumerate(view.shape) if axis not in self._axes]
        self.shape = (*rest[: self._at], *self._block, *rest[self._at :])

    def region(self, x: Tensor) -> Tensor:
        """The view that the ints and slices leave, with the axes that tensors index first."""
        return x[tuple(self._basic)].movedim(self._axes, list(range(len(self._axes))))

    def destinations(self) -> Tensor:
        """For each row a number below the product of `indexed_extents`, equal where rows are."""
        numbers: list[Tensor] = []
        for index, extent in zip(self.indices, self.indexed_extents, strict=True):
            low, high = map(int, index.aminmax()) if len(index) else (0, -1)
            if low < -extent or high >= extent:
                culprit = low if low < -extent else high
                raise IndexError(f"index {culprit} is out of bounds for an axis of extent {extent}")
            wrapped = index % extent if low < 0 else index
            numbers.append(wrapped.add(numbers[-1], alpha=extent) if numbers else wrapped)
        return numbers[-1]

    def arrange(self, rows: Tensor) -> Tensor:
        """From one row for each index to the shape of `x[key]`."""
        return rows.movedim(0, self._at).reshape(self.shape) if self.indices else rows

    def rows(self, value: Tensor) -> Tensor:
        """From anything that may be assigned to `x[key]` to one row for each index."""
        surplus = max(value.ndim - len(self.shape), 0)
        if any(extent != 1 for extent in value.shape[:surplus]):
            raise ValueError(f"cannot assign shape {tuple(value.shape)} to shape {self.shape}")
        value = value.reshape(value.shape[surplus:]).expand(self.shape)
        if not self.indices:
            return value
        return value.flatten(self._at, self._at + len(self._block) - 1).movedim(self._at, 0)


def _entry(entry: Any, device: torch.device) -> Any:
    """Lists, arrays and bools become tensors. Ints, slices, None and Ellipsis stay."""
    if not isinstance(entry, Tensor | np.ndarray | bool | list | tuple | range):
        return entry
    tensor = torch.as_tensor(entry, device=device)
    if tensor.numel() == 0 and not isinstance(entry, Tensor) and tensor.dtype != torch.bool:
        return tensor.long()
    if tensor.dtype not in (torch.bool, torch.int32, torch.int64):
        raise IndexError(f"an index must be int64, int32 or bool, got {tensor.dtype}")
    return tensor


def _axes_read(entry: Any) -> int:
    if entry is None or entry is Ellipsis:
        return 0
    return entry.ndim if isinstance(entry, Tensor) and entry.dtype == torch.bool else 1
