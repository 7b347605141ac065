"""Transforms and filters of sound and images."""

import torch

from cases.outside.calls import Call, collector

CALLS: list[Call] = []
call = collector(CALLS)


@call("torch_dct.dct", "torch-dct", norm="ortho")
def torch_dct_dct():
    from torch_dct import dct

    return dct, torch.randn(4, 32, requires_grad=True)


@call("torch_dct.idct_2d", "torch-dct")
def torch_dct_idct_2d():
    from torch_dct import idct_2d

    return idct_2d, torch.randn(2, 8, 8, requires_grad=True)


@call("julius.resample_frac", "julius")
def julius_resample_frac():
    from julius import resample_frac

    return resample_frac, torch.randn(2, 120, requires_grad=True), 3, 2


@call("julius.fft_conv1d", "julius")
def julius_fft_conv1d():
    from julius import fft_conv1d

    return (
        fft_conv1d,
        torch.randn(2, 2, 64, requires_grad=True),
        torch.randn(3, 2, 9, requires_grad=True),
        torch.randn(3, requires_grad=True),
    )


@call("kornia.gaussian_blur2d", "kornia")
def kornia_gaussian_blur2d():
    from kornia.filters import gaussian_blur2d

    return gaussian_blur2d, torch.rand(1, 3, 10, 10, requires_grad=True), (3, 3), (1.5, 1.5)


@call("kornia.rgb_to_lab", "kornia")
def kornia_rgb_to_lab():
    from kornia.color import rgb_to_lab

    return rgb_to_lab, torch.rand(2, 3, 6, 6, requires_grad=True)


@call("monai.HilbertTransform", "monai")
def monai_hilbert_transform():
    from monai.networks.layers import HilbertTransform

    return HilbertTransform(axis=2), torch.randn(2, 2, 32, requires_grad=True)
