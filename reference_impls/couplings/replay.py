"""Calling a module again, later, exactly as it was called the first time."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


def _random_state(device: torch.device) -> list[Tensor]:
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    return states


def _set_random_state(device: torch.device, states: list[Tensor]) -> None:
    torch.set_rng_state(states[0])
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(states[1], device)


def _private(half: Tensor) -> Tensor:
    """A module may overwrite its input, and dropout's mask follows the input's strides."""
    return half.clone(memory_format=torch.contiguous_format)


class Replay:
    """One call of a module. `first` makes it, and `again` repeats it without side effects."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self.module, self.device = module, device
        self.training = {part: part.training for part in module.modules()}
        self.buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
        self.autocast = torch.is_autocast_enabled(device.type)
        self.autocast_dtype = torch.get_autocast_dtype(device.type)
        self.random_state: list[Tensor] | None = None

    def first(self, half: Tensor) -> Any:
        before = _random_state(self.device)
        result = self.module(_private(half))
        if not all(map(torch.equal, before, _random_state(self.device))):
            self.random_state = before
        return result

    def again(self, half: Tensor, parameters: Mapping[str, Tensor]) -> Any:
        # Batch norm updates copies of its statistics, so that one step counts once.
        buffers = {name: buffer.clone() for name, buffer in self.buffers.items()}
        autocast = torch.autocast(
            self.device.type, self.autocast_dtype, self.autocast, cache_enabled=False
        )
        with self._as_before(), autocast:
            state = {**parameters, **buffers}
            return torch.func.functional_call(self.module, state, (_private(half),))

    @contextmanager
    def _as_before(self) -> Iterator[None]:
        training = {part: part.training for part in self.training}
        present = _random_state(self.device) if self.random_state else None
        try:
            self._enter(self.training, self.random_state)
            yield
        finally:
            self._enter(training, present)

    def _enter(self, training: dict[nn.Module, bool], random_state: list[Tensor] | None) -> None:
        for part, flag in training.items():
            part.training = flag
        if random_state:
            _set_random_state(self.device, random_state)
