"""The historic faults of weighted_euclidean and smooth_l1, each rebuilt on the right code."""

from dataclasses import replace
from functools import partial

from conformance.declaration.operator import Operator
from reference_impls.common import unbroadcast, wide
from reference_impls.layers.base import accumulate
from reference_impls.layers.euclidean import WEIGHTED_EUCLIDEAN, Distances, WeightedDistance
from reference_impls.layers.euclidean_layer import (
    WEIGHTED_EUCLIDEAN_LAYER,
    WeightedEuclidean,
    weighted_euclidean_layer,
)
from reference_impls.layers.pointwise import SMOOTH_L1, SmoothL1, smooth_l1


class ScaleLeftOff(WeightedEuclidean):
    """For a single point, the gradient of diag_cov is added without its scale."""

    def acc_grad_parameters(self, x, grad, scale=1):
        distances = self.distances(x)
        pull = distances.pull(grad)
        accumulate(self.weight, distances.grad_weight(pull), scale)
        accumulate(self.diag_cov, distances.grad_diag_cov(pull), 1 if x.ndim == 1 else scale)


class OverwritesCache(WeightedEuclidean):
    """Accumulating squares the cached offsets where they lie."""

    def acc_grad_parameters(self, x, grad, scale=1):
        super().acc_grad_parameters(x, grad, scale)
        self.cache = self.cache._replace(offsets=self.cache.offsets.square())


# The old layer had one overwrite and two symptoms. Each of these shows only one, so that each has
# to be found on its own.
class StaleCache(OverwritesCache):
    """A fast input gradient reads what accumulating left behind."""

    def acc_grad_parameters(self, x, grad, scale=1):
        self.forward(x)
        super().acc_grad_parameters(x, grad, scale)


class AccumulatesTwice(OverwritesCache):
    """A second accumulation reads what the first left behind."""

    def update_grad_input(self, x, grad):
        left_behind = self.cache
        self.forward(x)
        grad_input = super().update_grad_input(x, grad)
        self.cache = left_behind
        return grad_input


class DividesByCovariance(Distances):
    def grad_diag_cov(self, pull):
        recovered = self.offsets * self.diag_cov / self.diag_cov
        return unbroadcast(pull * recovered, self.diag_cov.shape)


class DividesByPaddedLength(Distances):
    def pull(self, grad):
        return self.offsets * self.diag_cov * (grad / (self.lengths + 1e-7)).unsqueeze(-2)


def _with_layer(layer_type):
    implementation = partial(weighted_euclidean_layer, layer_type=layer_type)
    return replace(WEIGHTED_EUCLIDEAN_LAYER, implementation=implementation)


def _with_distances(distances_type):
    class Faulty(WeightedDistance):
        @staticmethod
        def backward(ctx, grad):
            return distances_type.measure(*ctx.saved_tensors).gradients(grad, ctx.needs_input_grad)

    def implementation(x, weight, diag_cov):
        return Faulty.apply(x, weight, diag_cov)

    return replace(WEIGHTED_EUCLIDEAN, implementation=implementation)


def smooth_l1_downcast(x, target, weight, sigma):
    """Computes in float32 whatever it is given."""
    return smooth_l1(x.float(), target.float(), weight.float(), sigma).to(x.dtype)


class Blended(SmoothL1):
    """Multiplies the unused branch by 0, though it may have overflowed."""

    @staticmethod
    def forward(ctx, x, target, weight, sigma):
        SmoothL1.forward(ctx, x, target, weight, sigma)
        size = (weight * (wide(x) - wide(target))).abs()
        inside = (size < 1 / sigma**2).to(size.dtype)
        losses = inside * (sigma**2 * size**2 / 2) + (1 - inside) * (size - 0.5 / sigma**2)
        return losses.sum().to(x.dtype)


def smooth_l1_blend(x, target, weight, sigma):
    return Blended.apply(x, target, weight, sigma)


FAULTS: dict[str, Operator] = {
    "euclidean_scale": _with_layer(ScaleLeftOff),
    "euclidean_zero_cov": _with_distances(DividesByCovariance),
    "euclidean_epsilon": _with_distances(DividesByPaddedLength),
    "euclidean_stale_cache": _with_layer(StaleCache),
    "euclidean_accumulate_twice": _with_layer(AccumulatesTwice),
    "smooth_l1_downcast": replace(SMOOTH_L1, implementation=smooth_l1_downcast),
    "smooth_l1_blend": replace(SMOOTH_L1, implementation=smooth_l1_blend),
}
