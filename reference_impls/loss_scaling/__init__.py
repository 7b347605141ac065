"""Adaptive loss scaling, after Zhao et al.'s for Chainer.

A cotangent g carries a scale S, and stands for g/S. `loss_scale` starts it, and `unscale` ends it.
Each scaled layer multiplies g by a factor β that keeps its input gradient within float16's range,
and passes on the scale β·S. `ScaleChooser` chooses β.

Limits:
- Any other operation outside `keep_scale`, or using a tensor twice without `scaled_branch`, may
  drop the scale. The next scaled layer then raises `MissingScale`, as does a double backward.
- Only `scaled_conv2d` unscales the gradients of parameters. A parameter that is used in any other
  way gets a scaled one.
- A parameter's gradient carries no scale, so in float16 it can still underflow. Give
  `scaled_conv2d` float32 parameters with a float16 input to keep it.
"""

from reference_impls.loss_scaling.carrier import (
    MissingScale,
    carried_scale,
    keep_scale,
    loss_scale,
    unscale,
    with_scale,
)
from reference_impls.loss_scaling.declarations import OPERATORS
from reference_impls.loss_scaling.functions import scaled_branch, scaled_conv2d
from reference_impls.loss_scaling.rules import ScaleChooser, choose_loss_scale
from reference_impls.loss_scaling.sanity import SanityLog, SanityRecord, loss_scale_sanity_check

__all__ = [
    "OPERATORS",
    "MissingScale",
    "SanityLog",
    "SanityRecord",
    "ScaleChooser",
    "carried_scale",
    "choose_loss_scale",
    "keep_scale",
    "loss_scale",
    "loss_scale_sanity_check",
    "scaled_branch",
    "scaled_conv2d",
    "unscale",
    "with_scale",
]
