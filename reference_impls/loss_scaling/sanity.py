"""Counting what half precision loses of an input gradient, with and without the local factor."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from reference_impls.loss_scaling.carrier import rescaled


@dataclass(frozen=True)
class SanityRecord:
    iteration: int
    call: int  # from 0 in each iteration, in the order of backward
    scale: float  # β·S
    nonzero_scaled: int  # half precision, from β·g
    nonzero_unscaled: int  # half precision, from g
    nonzero_float32: int
    # Against float32, in percent of all entries: underflow is negative.
    scaled_percent: float
    unscaled_percent: float


@dataclass
class SanityLog:
    """Shared by the layers of a network. The training loop sets `iteration`.

    Pass it as each layer's `log`. A record is due when `iteration` is a multiple of `period`.
    """

    period: int = 1000
    iteration: int = 0
    records: list[SanityRecord] = field(default_factory=list)
    _latest: tuple[int, int] | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        if self.period < 1:
            raise ValueError(f"period must be at least 1, got {self.period!r}")

    def next_call(self) -> int:
        iteration, call = self._latest or (None, 0)
        self._latest = self.iteration, call + 1 if iteration == self.iteration else 0
        return self._latest[1]


@torch.no_grad()
def loss_scale_sanity_check(
    g: Tensor,
    weight: Tensor,
    factor: float,
    prev_scale: float,
    log: SanityLog,
    input_gradient: Callable[[Tensor, Tensor], Tensor] = torch.matmul,
) -> SanityRecord | None:
    """Add a record to the log, if one is due. `input_gradient(g, weight)` is the layer's dx.

    A call that meets NaN takes a number, but logs nothing.
    """
    if log.iteration % log.period:
        return None
    call = log.next_call()
    half = torch.bfloat16 if g.dtype == torch.bfloat16 else torch.float16
    scaled = input_gradient(rescaled(g, factor).to(half), weight.to(half))
    unscaled = input_gradient(g.to(half), weight.to(half))
    if any(tensor.isnan().any() for tensor in (g, weight, scaled, unscaled)):
        return None
    exact = input_gradient(g.float(), weight.float())
    with_factor, without, true = (int(dx.count_nonzero()) for dx in (scaled, unscaled, exact))
    percents = (100 * (count - true) / max(exact.numel(), 1) for count in (with_factor, without))
    record = SanityRecord(
        log.iteration, call, factor * prev_scale, with_factor, without, true, *percents
    )
    log.records.append(record)
    return record
