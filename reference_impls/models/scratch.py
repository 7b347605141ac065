"""Reusable memory. Two modules share a buffer by holding the same `Scratch`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from reference_impls.layers.base import Layer


class Scratch:
    """One storage, which grows to the largest request and never shrinks."""

    def __init__(self) -> None:
        self.memory = torch.empty(0, dtype=torch.uint8)

    def take(self, shape: Sequence[int], like: Tensor) -> Tensor:
        """A tensor at offset 0, in the dtype and on the device of `like`."""
        size = math.prod(shape) * like.element_size()
        self.memory = self.memory.to(like.device)
        if len(self.memory) < size:
            self.memory.resize_(size)
        return self.memory[:size].view(like.dtype).view(tuple(shape))


class BufferedLayer(Layer):
    """A layer that returns its input's gradient in a buffer, valid until that is next written."""

    def __init__(self) -> None:
        super().__init__()
        self.grad_input = Scratch()

    def store(self, gradient: Tensor) -> Tensor:
        return self.grad_input.take(gradient.shape, gradient).copy_(gradient)


def buffered_layers(model: nn.Module) -> dict[str, BufferedLayer]:
    """By name, in traversal order."""
    return {
        name: module for name, module in model.named_modules() if isinstance(module, BufferedLayer)
    }


def scratch_bytes(model: nn.Module) -> int:
    """The memory that the model's buffers have grown to, counting a shared one once."""
    held = {value for module in model.modules() for value in _scratches(module)}
    return sum(len(scratch.memory) for scratch in held)


def _scratches(module: nn.Module) -> list[Scratch]:
    return [value for value in vars(module).values() if isinstance(value, Scratch)]
