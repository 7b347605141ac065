"""Layers that run their own backward, as in Torch7. Autograd takes no part."""

from typing import Any

import torch
from torch import Tensor, nn

from reference_impls.common import wide


class Layer(nn.Module):
    """A module whose caller keeps the input and hands it back for the backward."""

    def update_grad_input(self, x: Any, grad: Any) -> Any:
        """The gradient of the input."""
        raise NotImplementedError

    def acc_grad_parameters(self, x: Any, grad: Any, scale: float = 1) -> None:
        """Add `scale` times each parameter's gradient to its `.grad`, if there are parameters."""

    def backward(self, x: Any, grad: Any, scale: float = 1) -> Any:
        grad_input = self.update_grad_input(x, grad)
        self.acc_grad_parameters(x, grad, scale)
        return grad_input


def parameter(values: Tensor) -> nn.Parameter:
    return nn.Parameter(values, requires_grad=False)


def uniform_parameter(shape: tuple[int, ...], fan_in: int) -> nn.Parameter:
    bound = max(fan_in, 1) ** -0.5
    return parameter(torch.empty(shape).uniform_(-bound, bound))


def accumulate(target: Tensor, gradient: Tensor, scale: float) -> None:
    if target.grad is None:
        target.grad = torch.zeros_like(target)
    target.grad += scale * wide(gradient)
