"""Model utilities, on layers that run their own backward. None of this has a VJP of its own.

A layer follows `reference_impls.layers.base.Layer`, and may appear in a model only once. Its
parameters do not require a gradient. Once buffers are shared, call a container's `backward`, not
its two halves. Seeded property tests hold all of this to one rule: the gradients equal those of
the unshared, or uninterrupted, model, bit for bit.
"""

from reference_impls.models.architectures import ARCHITECTURES, densenet, resnet
from reference_impls.models.containers import Branches, DenseLayer, Join, Sequential
from reference_impls.models.layers import (
    AveragePool,
    BatchNorm,
    Convolution,
    Identity,
    Linear,
    ReLU,
)
from reference_impls.models.lifetimes import buffer_clashes, optimize_memory
from reference_impls.models.loading import Checkpoint, ModelOptions, setup_model
from reference_impls.models.scratch import scratch_bytes
from reference_impls.models.sharing import (
    gradient_mismatches,
    share_grad_input,
    share_prev_output,
    sharing_key,
    tagged,
)
from reference_impls.models.tree import format_branch_tree

__all__ = [
    "ARCHITECTURES",
    "AveragePool",
    "BatchNorm",
    "Branches",
    "Checkpoint",
    "Convolution",
    "DenseLayer",
    "Identity",
    "Join",
    "Linear",
    "ModelOptions",
    "ReLU",
    "Sequential",
    "buffer_clashes",
    "densenet",
    "format_branch_tree",
    "gradient_mismatches",
    "optimize_memory",
    "resnet",
    "scratch_bytes",
    "setup_model",
    "share_grad_input",
    "share_prev_output",
    "sharing_key",
    "tagged",
]
