"""The leaf layers of a small residual or dense network."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight

from reference_impls.common import wide
from reference_impls.layers.base import Layer, accumulate, parameter, uniform_parameter
from reference_impls.models.scratch import BufferedLayer


class Identity(Layer):
    """Has no buffer: it hands on the very tensor that it was given."""

    def forward(self, x: Tensor) -> Tensor:
        return x

    def update_grad_input(self, x: Tensor, grad: Tensor) -> Tensor:
        return grad


class ReLU(BufferedLayer):
    def forward(self, x: Tensor) -> Tensor:
        return x.relu()

    def update_grad_input(self, x: Tensor, grad: Tensor) -> Tensor:
        return self.store(grad.where(x > 0, 0))


class AveragePool(BufferedLayer):
    """(batch, channels, height, width) to (batch, channels)."""

    def forward(self, x: Tensor) -> Tensor:
        return x.mean((2, 3))

    def update_grad_input(self, x: Tensor, grad: Tensor) -> Tensor:
        return self.store((grad / x.shape[2:].numel())[:, :, None, None].expand_as(x))


class Linear(BufferedLayer):
    """(batch, inputs) to (batch, outputs)."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = uniform_parameter((outputs, inputs), inputs)
        self.bias = uniform_parameter((outputs,), inputs)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    def update_grad_input(self, x: Tensor, grad: Tensor) -> Tensor:
        return self.store(grad @ self.weight)

    def acc_grad_parameters(self, x: Tensor, grad: Tensor, scale: float = 1) -> None:
        accumulate(self.weight, wide(grad).T @ wide(x), scale)
        accumulate(self.bias, wide(grad).sum(0), scale)


class Convolution(BufferedLayer):
    """3 by 3, keeping the image's size, with no bias."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = uniform_parameter((outputs, inputs, 3, 3), inputs * 9)

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.weight, padding=1)

    def update_grad_input(self, x: Tensor, grad: Tensor) -> Tensor:
        return self.store(conv2d_input(x.shape, self.weight, grad, padding=1))

    def acc_grad_parameters(self, x: Tensor, grad: Tensor, scale: float = 1) -> None:
        gradient = conv2d_weight(wide(x), self.weight.shape, wide(grad), padding=1)
        accumulate(self.weight, gradient, scale)


class BatchNorm(BufferedLayer):
    """Over the channels of (batch, channels, height, width)."""

    running_mean: Tensor
    running_var: Tensor
    _AXES = (0, 2, 3)

    def __init__(self, channels: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.eps = eps
        self.weight = parameter(torch.ones(channels))
        self.bias = parameter(torch.zeros(channels))
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))

    def forward(self, x: Tensor) -> Tensor:
        statistics = self.running_mean, self.running_var
        return F.batch_norm(x, *statistics, self.weight, self.bias, self.training, eps=self.eps)

    def _normalize(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if self.training:
            variance, mean = torch.var_mean(wide(x), self._AXES, correction=0)
        else:
            variance, mean = wide(self.running_var), wide(self.running_mean)
        reciprocal = (variance + self.eps).rsqrt()[:, None, None]
        return (x - mean[:, None, None]) * reciprocal, reciprocal

    def update_grad_input(self, x: Tensor, grad: Tensor) -> Tensor:
        normal, reciprocal = self._normalize(x)
        h = wide(grad) * self.weight[:, None, None]
        if self.training:  # The statistics depend on x too.
            along_normal = (h * normal).mean(self._AXES, keepdim=True)
            h = h - h.mean(self._AXES, keepdim=True) - normal * along_normal
        return self.store((h * reciprocal).to(x.dtype))

    def acc_grad_parameters(self, x: Tensor, grad: Tensor, scale: float = 1) -> None:
        normal, _ = self._normalize(x)
        accumulate(self.weight, (grad * normal).sum(self._AXES), scale)
        accumulate(self.bias, wide(grad).sum(self._AXES), scale)
