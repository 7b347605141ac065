"""Adding errors of the size of rounding to a run, to learn how far rounding can move it."""

import torch

from conformance.audit.samples import is_readable, local_part
from conformance.dtypes import INTEGER_OF_SIZE

_AMPLITUDE = 1.5  # roundoffs; with less, most entries of a narrow dtype would round back
_BLOCK = 2**20  # entries of a parameter that are changed at a time
_TYPICAL_SPACING = 0.7  # of neighbouring numbers, relative to them and in epsilons


class Perturbation:
    """A source of such errors, which leaves the run's own random numbers as they are.

    A negative roundoff gives the same errors with the other sign.
    """

    def __init__(self, roundoff: float) -> None:
        self._limit = _AMPLITUDE * roundoff
        self._generators: dict[torch.device, torch.Generator] = {}
        self._moved: dict[int, torch.Tensor] = {}  # parameters, by id

    def error_for(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return what to add to a tensor. No entry overflows by it."""
        device, values = tensor.device, tensor.detach()
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(0)
        moved = (values + values * self._shares(values, self._generators[device])).to(values.dtype)
        return (moved - values).nan_to_num(0, 0, 0)

    def move(self, parameter: torch.Tensor) -> None:
        """Perturb a parameter until `restore`, unless that has been done."""
        if id(parameter) not in self._moved:
            self._shift(parameter, len(self._moved), 1)
            self._moved[id(parameter)] = parameter

    def restore(self) -> None:
        """Undo each `move`, so that the script saves no perturbed weight."""
        for seed, parameter in enumerate(self._moved.values()):
            self._shift(parameter, seed, -1)
        self._moved.clear()

    def _shift(self, parameter: torch.Tensor, seed: int, sign: int) -> None:
        """Add whole numbers to a parameter's bits, which can be undone exactly and with no copy."""
        local = local_part(parameter).data
        if not is_readable(local):  # a sharded model has freed it
            return
        generator = torch.Generator(local.device).manual_seed(seed)
        limits = torch.finfo(local.dtype)
        for block in local.view(-1).split(_BLOCK) if local.is_contiguous() else [local]:
            places = self._shares(block, generator).div_(_TYPICAL_SPACING * limits.eps).round_()
            is_normal = (block.abs() > limits.tiny) & block.isfinite()
            bits = block.view(INTEGER_OF_SIZE[block.itemsize])
            bits += places.mul_(is_normal).to(bits.dtype) * sign

    def _shares(self, like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        shares = torch.empty(like.shape, dtype=torch.float32, device=like.device)
        return shares.uniform_(-1, 1, generator=generator).mul_(self._limit)
