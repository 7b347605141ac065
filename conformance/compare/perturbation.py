"""Adding errors of the size of rounding to a run, to learn how far rounding can move it."""

from typing import Any

import torch

_AMPLITUDE = 1.5  # roundoffs; with less, most entries of a narrow dtype would round back
_BLOCK = 2**20  # entries of a parameter that are changed at a time


class Perturbation:
    """A source of such errors, which leaves the run's own random numbers as they are.

    A negative roundoff gives the same errors with the other sign.
    """

    def __init__(self, roundoff: float) -> None:
        self._limit = _AMPLITUDE * roundoff
        self._generators: dict[torch.device, torch.Generator] = {}

    def error_for(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return what to add to a tensor. No entry overflows by it."""
        device, values = tensor.device, tensor.detach()
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(0)
        shares = torch.empty(values.shape, dtype=torch.float32, device=device)
        shares.uniform_(-1, 1, generator=self._generators[device]).mul_(self._limit)
        moved = (values + values * shares).to(values.dtype)
        return (moved - values).nan_to_num(0, 0, 0)

    def move(self, parameter: Any) -> None:
        local = getattr(parameter, "_local_tensor", parameter).data
        for block in local.view(-1).split(_BLOCK) if local.is_contiguous() else [local]:
            block += self.error_for(block)
