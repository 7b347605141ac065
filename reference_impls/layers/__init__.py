"""Layers and losses from Torch7 and Faster R-CNN."""

from reference_impls.layers.euclidean import WEIGHTED_EUCLIDEAN, weighted_euclidean
from reference_impls.layers.euclidean_layer import WEIGHTED_EUCLIDEAN_LAYER, WeightedEuclidean
from reference_impls.layers.pointwise import BINARY_STEP, SMOOTH_L1, binary_step, smooth_l1

__all__ = ["OPERATORS", "WeightedEuclidean", "binary_step", "smooth_l1", "weighted_euclidean"]

OPERATORS = [WEIGHTED_EUCLIDEAN, WEIGHTED_EUCLIDEAN_LAYER, SMOOTH_L1, BINARY_STEP]
