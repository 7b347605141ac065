"""Adaptive loss scaling, after Zhao et al.'s for Chainer."""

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
