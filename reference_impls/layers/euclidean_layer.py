"""weighted_euclidean as a layer with a cache and gradient buffers, and that layer on trial."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from conformance import Draw
from reference_impls.common import wide
from reference_impls.layers import euclidean
from reference_impls.layers.base import Layer, accumulate, parameter, uniform_parameter
from reference_impls.layers.euclidean import Distances


class WeightedEuclidean(Layer):
    """With `fast_backward`, the backward trusts that its input was the latest forward's.

    Otherwise it reruns the forward. Without `input_gradient`, `update_grad_input` returns None.
    """

    def __init__(
        self, inputs: int, outputs: int, *, fast_backward: bool = False, input_gradient: bool = True
    ) -> None:
        super().__init__()
        self.weight = uniform_parameter((inputs, outputs), inputs)
        self.diag_cov = parameter(torch.ones(inputs, outputs))
        self.fast_backward = fast_backward
        self.input_gradient = input_gradient
        self.cache: Distances | None = None

    def forward(self, x: Tensor) -> Tensor:
        self.cache = Distances.measure(x, self.weight, self.diag_cov)
        # A copy, so that a following layer may work in place.
        return self.cache.lengths.to(x.dtype, copy=True)

    def distances(self, x: Tensor) -> Distances:
        if not self.fast_backward:
            self.forward(x)
        if self.cache is None or self.cache.offsets.shape[:-1] != x.shape:
            raise RuntimeError("fast_backward needs the latest forward to have had this input")
        return self.cache

    def update_grad_input(self, x: Tensor, grad: Tensor) -> Tensor | None:
        if not self.input_gradient:
            return None
        distances = self.distances(x)
        return distances.grad_x(distances.pull(grad)).to(x.dtype)

    def acc_grad_parameters(self, x: Tensor, grad: Tensor, scale: float = 1) -> None:
        distances = self.distances(x)
        pull = distances.pull(grad)
        accumulate(self.weight, distances.grad_weight(pull), scale)
        accumulate(self.diag_cov, distances.grad_diag_cov(pull), scale)


class DriveLayer(torch.autograd.Function):
    """Makes a sequence of calls on a layer, and works one gradient out of what it accumulated."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        diag_cov: Tensor,
        layer: WeightedEuclidean,
        calls: list[str],
        scale: float,
        prefilled: bool,
    ) -> Tensor:
        # Wide parameters have wide buffers, which hold several gradients without overflowing.
        layer.weight, layer.diag_cov = parameter(wide(weight)), parameter(wide(diag_cov))
        layer.input_gradient = ctx.needs_input_grad[0]
        ctx.drive = layer, calls, scale, prefilled
        ctx.save_for_backward(x, weight, diag_cov)
        return layer(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, diag_cov = ctx.saved_tensors
        layer, calls, scale, prefilled = ctx.drive
        layer.zero_grad()
        # A fast backward needs this input in the cache. Any other must not mind what is there.
        layer(x if layer.fast_backward else x + 1)
        if prefilled:
            # With one gradient: unrelated contents would cancel, and swamp a small result.
            distances = Distances.measure(x, weight, diag_cov)
            pull = distances.pull(grad)
            accumulate(layer.weight, distances.grad_weight(pull), 1)
            accumulate(layer.diag_cov, distances.grad_diag_cov(pull), 1)
        for call in calls:
            if call == "update":
                d_x = layer.update_grad_input(x, grad)
            else:
                layer.acc_grad_parameters(x, grad, scale)
        total = prefilled + scale * calls.count("accumulate")
        d_weight, d_diag_cov = (
            (held.grad / total).to(weight.dtype) if needed else None
            for held, needed in zip(layer.parameters(), ctx.needs_input_grad[1:3], strict=True)
        )
        return d_x, d_weight, d_diag_cov, None, None, None, None


def weighted_euclidean_layer(
    x: Tensor,
    weight: Tensor,
    diag_cov: Tensor,
    scale: float = 1.0,
    fast_backward: bool = True,
    calls: str = "update accumulate",
    prefilled: bool = False,
    *,
    layer_type: type[WeightedEuclidean] = WeightedEuclidean,
) -> Tensor:
    """`weighted_euclidean`, differentiated by making `calls` on a layer, in that order.

    "update" is `update_grad_input` and "accumulate" is `acc_grad_parameters`. If `prefilled`, the
    buffers start out nonzero. For a right layer, no option changes the result.
    """
    if set(calls.split()) != {"update", "accumulate"}:
        raise ValueError(f"calls must hold 'update' and 'accumulate' and no other, got {calls!r}")
    if not scale > 0:
        raise ValueError(f"scale must be positive to be divided out again, got {scale}")
    layer = layer_type(0, 0, fast_backward=fast_backward)
    return DriveLayer.apply(x, weight, diag_cov, layer, calls.split(), scale, prefilled)


def _domain(draw: Draw) -> dict[str, Any]:
    sequences = [
        "update accumulate",
        "accumulate update",
        "update update accumulate",
        "update accumulate accumulate",
        "update accumulate update accumulate",
    ]
    return euclidean.domain(draw) | {
        # The plain call takes the paths that can go wrong: a scale that matters, and the cache.
        "scale": draw.option("scale", [0.5, 1.0, 3.0]),
        "fast_backward": draw.option("fast_backward", [True, False]),
        "calls": draw.option("calls", sequences),
        "prefilled": draw.option("prefilled", [False, True]),
    }


WEIGHTED_EUCLIDEAN_LAYER = replace(
    euclidean.WEIGHTED_EUCLIDEAN,
    name="weighted_euclidean_layer",
    implementation=weighted_euclidean_layer,
    domain=_domain,
    lacks=("jvp", "vmap"),
    framework=lambda x, weight, diag_cov, **_: euclidean.framework(x, weight, diag_cov),
    analytic=lambda x, weight, diag_cov, **_: euclidean.analytic(x, weight, diag_cov),
    order=1,
)
