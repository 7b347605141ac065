"""Two-dimensional convolution, its transpose and its weight gradient, after Chainer.

They take real dtypes. Half precision is summed in float32, and TF32 is off. Stride, padding,
dilation, `cover_all` and `output_size` take one value or a (height, width) pair.
"""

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
