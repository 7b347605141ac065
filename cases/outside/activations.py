"""Activations, norms and small layers."""

import torch

from cases.outside.calls import Call, collector

CALLS: list[Call] = []
call = collector(CALLS)


@call("pytorch_tabnet.Sparsemax", "pytorch-tabnet", is_handwritten=True)
def pytorch_tabnet_sparsemax():
    from pytorch_tabnet.sparsemax import Sparsemax

    return Sparsemax(dim=-1), torch.randn(16, 12, requires_grad=True)


@call("pytorch_tabnet.Entmax15", "pytorch-tabnet", is_handwritten=True)
def pytorch_tabnet_entmax15():
    from pytorch_tabnet.sparsemax import Entmax15

    return Entmax15(dim=-1), torch.randn(16, 12, requires_grad=True)


@call("pytorch_tabnet.entmoid15", "pytorch-tabnet", is_handwritten=True)
def pytorch_tabnet_entmoid15():
    from pytorch_tabnet.sparsemax import entmoid15

    return entmoid15, torch.randn(16, 12, requires_grad=True)


@call("pytorch_tabnet.GBN", "pytorch-tabnet")
def pytorch_tabnet_gbn():
    from pytorch_tabnet.tab_network import GBN

    return GBN(8, virtual_batch_size=16), torch.randn(32, 8, requires_grad=True)


@call("pytorch_tabnet.AttentiveTransformer", "pytorch-tabnet", is_handwritten=True)
def pytorch_tabnet_attentive_transformer():
    from pytorch_tabnet.tab_network import AttentiveTransformer

    layer = AttentiveTransformer(8, 10, group_matrix=torch.eye(10), virtual_batch_size=16)
    return layer, torch.ones(16, 10), torch.randn(16, 8, requires_grad=True)


@call("efficientnet_pytorch.MemoryEfficientSwish", "efficientnet-pytorch", is_handwritten=True)
def efficientnet_pytorch_memory_efficient_swish():
    from efficientnet_pytorch.utils import MemoryEfficientSwish

    return MemoryEfficientSwish(), torch.randn(2, 4, 6, 6, requires_grad=True)


@call("efficientnet_pytorch.Conv2dDynamicSamePadding", "efficientnet-pytorch")
def efficientnet_pytorch_conv2d_dynamic_same_padding():
    from efficientnet_pytorch.utils import Conv2dDynamicSamePadding

    return Conv2dDynamicSamePadding(3, 4, kernel_size=3, stride=2), torch.randn(
        2, 3, 8, 8, requires_grad=True
    )


@call("monai.MemoryEfficientSwish", "monai")
def monai_memory_efficient_swish():
    from monai.networks.blocks import MemoryEfficientSwish

    return MemoryEfficientSwish(), torch.randn(2, 4, 6, 6, requires_grad=True)


@call("monai.ChannelSELayer", "monai")
def monai_channel_se_layer():
    from monai.networks.blocks import ChannelSELayer

    return ChannelSELayer(spatial_dims=2, in_channels=4), torch.randn(
        2, 4, 6, 6, requires_grad=True
    )


@call("pytorch_revgrad.RevGrad", "pytorch-revgrad", is_handwritten=True)
def pytorch_revgrad_rev_grad():
    from pytorch_revgrad import RevGrad

    return RevGrad(), torch.randn(16, 10, requires_grad=True)


@call("x_transformers.RMSNorm", "x-transformers")
def x_transformers_rms_norm():
    from x_transformers import RMSNorm

    return RMSNorm(16), torch.randn(2, 8, 16, requires_grad=True)


@call(
    "x_transformers.FeedForward",
    "x-transformers",
)
def x_transformers_feed_forward():
    from x_transformers import FeedForward

    return FeedForward(16, mult=2, glu=True, swish=True), torch.randn(2, 8, 16, requires_grad=True)


@call("einops.reduce", "einops", h2=2, w2=2)
def einops_reduce():
    from einops import reduce

    return (
        reduce,
        torch.randn(2, 3, 8, 8, requires_grad=True),
        "b c (h h2) (w w2) -> b c h w",
        "max",
    )


@call("gpytorch.log_normal_cdf", "gpytorch", is_handwritten=True)
def gpytorch_log_normal_cdf():
    from gpytorch.functions import log_normal_cdf

    return log_normal_cdf, torch.randn(128, requires_grad=True)
