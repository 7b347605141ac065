"""The small modules that stand for F and G on trial, each with its VJP in NumPy."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from reference_impls.analytic import Array

# From the cotangents of s and t to those of the half and of the parameters, by name.
ProbePullback = Callable[[Array, Array], tuple[Array, dict[str, Array]]]
_HIDDEN = 3  # a bottleneck, so that the parameters grow only linearly with the channels


class Probe(nn.Module):
    """h = tanh(up @ tanh(down @ x) + bias), along axis 1; t = h and s = gain*exp(h).

    Being bounded, h keeps s nonzero and finite whatever the input and the parameters are. Without
    a `gain` the probe is additive and returns t alone. Without `weights`, h = tanh(x).
    """

    def __init__(
        self,
        channels: int,
        gain: float | None,
        *,
        weights: bool = True,
        bias: bool = True,
        dropout: bool = False,
    ) -> None:
        super().__init__()
        self.gain, self.weights, self.dropout = gain, weights, dropout
        if weights:
            self.down = nn.Parameter(torch.randn(_HIDDEN, channels) / max(channels, 1) ** 0.5)
            self.up = nn.Parameter(torch.randn(channels, _HIDDEN) / _HIDDEN**0.5)
        self.bias = nn.Parameter(torch.randn(channels) / 2) if weights and bias else None

    def extra_repr(self) -> str:
        return f"gain={self.gain}, dropout={self.dropout}"

    def _mask(self, shape: tuple[int, ...]) -> Tensor:
        """Integers drawn on the CPU: stock dropout draws differently by dtype and device."""
        return 2 * torch.randint(2, shape, device="cpu")

    def forward(self, half: Tensor) -> Any:
        h = half.movedim(1, -1)
        if self.weights:
            h = nn.functional.linear(torch.tanh(h @ self.down.T), self.up, self.bias)
        if self.dropout:
            h = h * self._mask(h.shape).to(h.device)
        t = torch.tanh(h).movedim(-1, 1)
        return t if self.gain is None else (self.gain * t.exp(), t)

    def analytic(self, half: Array) -> tuple[Array, Array, ProbePullback]:
        """s, t and their pullback."""
        values = {name: each.numpy(force=True) for name, each in self.named_parameters()}
        x = pre = np.moveaxis(half, 1, -1)
        if self.weights:
            hidden = np.tanh(x @ values["down"].T)
            pre = hidden @ values["up"].T + values.get("bias", 0)
        mask = self._mask(pre.shape).numpy() if self.dropout else 1
        h = np.tanh(pre * mask)
        t = np.moveaxis(h, -1, 1)
        s = np.ones_like(t) if self.gain is None else self.gain * np.exp(t)

        def pullback(u: Array, v: Array) -> tuple[Array, dict[str, Array]]:
            grad = np.moveaxis(v if self.gain is None else u * s + v, 1, -1) * (1 - h**2) * mask
            if not self.weights:
                return np.moveaxis(grad, -1, 1), {}
            leading = tuple(range(grad.ndim - 1))
            inner = grad @ values["up"] * (1 - hidden**2)
            grads = {
                "down": np.tensordot(inner, x, (leading, leading)),
                "up": np.tensordot(grad, hidden, (leading, leading)),
                "bias": grad.sum(leading),
            }
            return np.moveaxis(inner @ values["down"], -1, 1), {
                name: grads[name] for name in values
            }

        return s, t, pullback
