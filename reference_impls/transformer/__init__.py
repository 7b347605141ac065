"""The operators that kernel authors write for transformers.

They take the four real dtypes, compute half precision in float32, and are twice differentiable.
"""

from reference_impls.transformer.activations import GELU, SOFTMAX, SWIGLU, gelu, softmax, swiglu
from reference_impls.transformer.dot_product_attention import ATTENTION, attention
from reference_impls.transformer.losses import (
    CROSS_ENTROPY,
    LINEAR_CROSS_ENTROPY,
    cross_entropy,
    linear_cross_entropy,
)
from reference_impls.transformer.norms import LAYER_NORM, RMS_NORM, layer_norm, rms_norm
from reference_impls.transformer.rotary import ROPE, rope

__all__ = [
    "OPERATORS",
    "attention",
    "cross_entropy",
    "gelu",
    "layer_norm",
    "linear_cross_entropy",
    "rms_norm",
    "rope",
    "softmax",
    "swiglu",
]

OPERATORS = [
    SOFTMAX,
    LAYER_NORM,
    RMS_NORM,
    GELU,
    SWIGLU,
    CROSS_ENTROPY,
    LINEAR_CROSS_ENTROPY,
    ROPE,
    ATTENTION,
]
