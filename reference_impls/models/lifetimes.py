"""When each input-gradient buffer is in use, measured on a sample run."""

import copy
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from reference_impls.layers.base import Layer
from reference_impls.models.scratch import Scratch, buffered_layers


class Lifetime(NamedTuple):
    """The first and the last torch call to touch a buffer, by number, and its size in bytes."""

    first: int
    last: int
    size: int

    def overlaps(self, other: "Lifetime") -> bool:
        return self.first <= other.last and other.first <= self.last


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for part in value:
            yield from _tensors(part)


class _Recorder(TorchFunctionMode):
    """Watches storages, so that a buffer stays alive through views and through `Identity`."""

    def __init__(self, scratches: dict[str, Scratch]) -> None:
        super().__init__()
        self.owners = {each.memory.untyped_storage(): name for name, each in scratches.items()}
        self.lifetimes: dict[str, Lifetime] = {}
        self.clock = 0

    def touch(self, values: Any) -> None:
        self.clock += 1
        for tensor in _tensors(values):
            storage = tensor.untyped_storage()
            if (name := self.owners.get(storage)) is not None:
                first = self.lifetimes[name].first if name in self.lifetimes else self.clock
                self.lifetimes[name] = Lifetime(first, self.clock, storage.nbytes())

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        self.touch([args, list(kwargs.values())])
        return func(*args, **kwargs)


def buffer_lifetimes(model: Layer, sample: Tensor) -> dict[str, Lifetime]:
    """By layer name, in order of first use, for a training-mode backward with nothing shared."""
    # A copy, or the sample would end up in the running statistics and the gradients.
    model = copy.deepcopy(model).train()
    layers = buffered_layers(model)
    for layer in layers.values():
        layer.grad_input = Scratch()
        layer.grad_input.take((0,), sample)  # Moves it to the device, where it is to be watched.
    recorder = _Recorder({name: layer.grad_input for name, layer in layers.items()})
    with torch.no_grad():
        cotangent = torch.ones_like(model(sample))
        with recorder:
            grad_input = model.backward(sample, cotangent)
    recorder.touch(grad_input)  # The caller reads it after everything else.
    return recorder.lifetimes


def optimize_memory(model: Layer, sample: Tensor) -> None:
    """Let input-gradient buffers share storage where their lifetimes do not overlap.

    Outputs stay unshared, and no layer is rewritten to work in place.
    """
    layers = buffered_layers(model)
    pool: dict[Scratch, Lifetime] = {}  # each storage's latest use, at its largest size
    for name, lifetime in buffer_lifetimes(model, sample).items():
        misfits = {
            scratch: abs(use.size - lifetime.size)
            for scratch, use in pool.items()
            if not use.overlaps(lifetime)
        }
        scratch = min(misfits, key=misfits.__getitem__, default=Scratch())
        pool[scratch] = lifetime._replace(size=max(lifetime.size, pool.get(scratch, lifetime).size))
        layers[name].grad_input = scratch


def buffer_clashes(model: Layer, sample: Tensor) -> list[tuple[str, str]]:
    """The pairs of layers (a, b) where b overwrites a's input gradient while it is still needed."""
    layers = buffered_layers(model)
    lifetimes = buffer_lifetimes(model, sample)
    return [
        (earlier, later)
        for earlier, later in combinations(lifetimes, 2)
        if layers[earlier].grad_input is layers[later].grad_input
        and lifetimes[earlier].overlaps(lifetimes[later])
    ]
