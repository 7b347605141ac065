"""A convolution stack whose cotangent shrinks layer by layer."""

import torch
from torch.nn import functional as F

from reference_impls.convolution import conv2d
from reference_impls.loss_scaling import keep_scale, loss_scale, scaled_conv2d, unscale


def make_stack(depth, channels, size):
    """An input, weights and a tiny cotangent, in float32 but exact in float16."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape, scale):
        return (torch.randn(shape, generator=generator) * scale).half().float()

    weights = [draw(channels, channels, 3, 3, scale=0.12 / channels**0.5) for _ in range(depth)]
    biases = [draw(channels, scale=1) for _ in range(depth)]
    images = 4, channels, size, size
    return draw(*images, scale=1), weights, biases, draw(*images, scale=2**-13)


def gradients(stack, dtype, scale=None, weight_dtype=None, **options):
    """dx and each dW in float32, with scaled layers if there is an initial `scale`."""
    x, weights, biases, cotangent = stack
    x = x.clone().requires_grad_()
    weight_dtype = weight_dtype or dtype
    weights = [weight.to(weight_dtype, copy=True).requires_grad_() for weight in weights]
    h = unscale(x, dtype) if scale else x.to(dtype)
    for weight, bias in zip(weights, biases, strict=True):
        bias = bias.to(weight_dtype)
        if scale:
            h = keep_scale(F.silu, scaled_conv2d(h, weight, bias, padding=1, **options))
        else:
            h = F.silu(conv2d(h, weight, bias, padding=1))
    y = loss_scale(h, scale, torch.float32) if scale else h.float()
    return [each.float() for each in torch.autograd.grad(y, [x, *weights], cotangent)]


def lost_share(got, true):
    """Of the entries that are nonzero in `true`, the share that is zero in `got`."""
    return ((got == 0) & (true != 0)).sum().item() / true.count_nonzero().item()
