"""Two-dimensional convolution, its transpose and its weight gradient, after Chainer."""

from reference_impls.convolution.declarations import OPERATORS
from reference_impls.convolution.functions import conv2d, conv2d_grad_weight, deconv2d
from reference_impls.convolution.geometry import conv_out_size, infer_cover_all

__all__ = [
    "OPERATORS",
    "conv2d",
    "conv2d_grad_weight",
    "conv_out_size",
    "deconv2d",
    "infer_cover_all",
]
