"""What the implementations that write into a tensor have in common."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from reference_impls.common import Scalar, wide


@contextmanager
def accumulating(x: Tensor) -> Iterator[Tensor]:
    """A stand-in for `x` to add into, so that half precision is rounded once, at the end."""
    total = wide(x)
    yield total
    if total is not x:
        x.copy_(total)


def last_writers(destinations: Tensor, extent: int) -> tuple[Tensor, Tensor]:
    """For a list of writes: the last write to each one's destination, and those that are lost."""
    narrowest = torch.int32 if len(destinations) < 2**31 else torch.int64
    order = torch.arange(len(destinations), dtype=narrowest, device=destinations.device)
    # A maximum does not depend on the order in which a device visits the writes.
    last = order.new_zeros(extent).scatter_reduce_(0, destinations, order, "amax")
    winners = last.index_select(0, destinations)
    return winners, (winners != order).nonzero().flatten()


def require_scalar(value: Scalar) -> None:
    if isinstance(value, Tensor):
        raise TypeError("value must be a Python scalar: a tensor would get no gradient")
