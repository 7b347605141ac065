"""Activations, wavelets, quantisers, Lie groups, transport, attention, scans and losses."""

import torch

from cases.outside.calls import Call, collector

CALLS: list[Call] = []
call = collector(CALLS)


def _randn(*shape):
    return torch.randn(shape, requires_grad=True)


def _uniform(low, high, *shape):
    return torch.empty(shape).uniform_(low, high).requires_grad_()


@call("geffnet.mish_me", "geffnet", is_handwritten=True)
def mish():
    from geffnet.activations.activations_me import mish_me

    return mish_me, _randn(4, 6)


@call("geffnet.HardSwishMe", "geffnet", is_handwritten=True)
def hard_swish():
    from geffnet.activations.activations_me import HardSwishMe

    return HardSwishMe(), _randn(2, 3, 4, 4)


@call("torchlip.SpectralLinear", "deel-torchlip")
def lipschitz_linear():
    from deel.torchlip import SpectralLinear

    return SpectralLinear(6, 4), _randn(3, 6)


@call("torchlip.GroupSort2", "deel-torchlip")
def group_sort():
    from deel.torchlip import GroupSort2

    return GroupSort2(), _randn(3, 8)


@call("torchlip.sqrt_with_gradeps", "deel-torchlip", is_handwritten=True)
def guarded_root():
    from deel.torchlip.utils import sqrt_with_gradeps

    return sqrt_with_gradeps, _uniform(0, 2, 4, 6)


@call("fft_conv_pytorch.fft_conv", "fft-conv-pytorch", padding=1)
def fourier_convolution():
    from fft_conv_pytorch import fft_conv

    return fft_conv, _randn(2, 3, 16), _randn(4, 3, 5), _randn(4)


@call("pytorch_wavelets.DWTForward", "pytorch-wavelets", is_handwritten=True)
def wavelet_transform():
    from pytorch_wavelets import DWTForward

    return DWTForward(J=2, wave="db2", mode="zero"), _randn(2, 3, 16, 16)


@call("pytorch_wavelets.DTCWTForward", "pytorch-wavelets", is_handwritten=True)
def dual_tree_transform():
    from pytorch_wavelets import DTCWTForward

    return DTCWTForward(J=2), _randn(1, 2, 16, 16)


@call("pytorch_wavelets.ScatLayer", "pytorch-wavelets", is_handwritten=True)
def scattering_layer():
    from pytorch_wavelets import ScatLayer

    return ScatLayer(), _randn(2, 3, 8, 8)


@call("kymatio.Scattering1D", "kymatio", is_handwritten=True)
def scattering():
    from kymatio.scattering1d.frontend.torch_frontend import ScatteringTorch1D

    return ScatteringTorch1D(J=2, shape=64, Q=2), _randn(2, 64)


@call("spikingjelly.ATan", "spikingjelly", is_handwritten=True)
def arctangent_spike():
    from spikingjelly.activation_based.surrogate import ATan

    return ATan(), _randn(4, 6)


@call("spikingjelly.k_bit_quantize", "spikingjelly", is_handwritten=True)
def k_bit_quantiser():
    from spikingjelly.activation_based.quantize import k_bit_quantize

    return k_bit_quantize, _uniform(0, 1, 4, 6), 4


@call("pypose.se3_exp", "pypose", is_handwritten=True)
def moved_points():
    import pypose

    return lambda twist, points: pypose.se3(twist).Exp().Act(points), _randn(4, 6), _randn(4, 3)


@call("pypose.so3_log", "pypose", is_handwritten=True)
def composed_rotations():
    import pypose

    def composed(first, second):
        return (pypose.so3(first).Exp() @ pypose.so3(second).Exp()).Log().tensor()

    return composed, _randn(4, 3), _randn(4, 3)


@call("ot.emd2", "pot", is_handwritten=True)
def earth_movers_distance():
    import ot

    def distance(x, y):
        a, b = (each.new_full([len(each)], 1 / len(each)) for each in (x, y))
        return ot.emd2(a, b, ot.dist(x, y))

    return distance, _randn(5, 2), _randn(6, 2)


@call("ot.sinkhorn2", "pot")
def sinkhorn():
    import ot

    return ot.sinkhorn2, torch.full([5], 1 / 5), torch.full([4], 1 / 4), _uniform(0, 1, 5, 4), 0.5


@call("ot.sliced_wasserstein_distance", "pot", n_projections=10, seed=0)
def sliced_distance():
    import ot

    return ot.sliced_wasserstein_distance, _randn(8, 3), _randn(6, 3)


@call("pyro.safe_log", "pyro-ppl", is_handwritten=True)
def safe_logarithm():
    from pyro.ops.special import safe_log

    return safe_log, _uniform(0, 1, 4, 6)


@call("pyro.log_beta", "pyro-ppl", tol=0.1)
def log_beta():
    from pyro.ops.special import log_beta

    return log_beta, _uniform(0.5, 5, 6), _uniform(0.5, 5, 6)


@call("egnn_pytorch.EGNN", "egnn-pytorch")
def equivariant_layer():
    from egnn_pytorch import EGNN

    return EGNN(dim=4, m_dim=4), _randn(2, 5, 4), _randn(2, 5, 3)


@call("alias_free_torch.Activation1d", "alias-free-torch")
def antialiased_activation():
    from alias_free_torch import Activation1d

    return Activation1d(torch.nn.LeakyReLU(0.1)), _randn(2, 3, 16)


@call("dasp_pytorch.compressor", "dasp-pytorch")
def compressor():
    from dasp_pytorch.functional import compressor

    ranges = (-30, -10), (2, 6), (1, 10), (20, 100), (2, 8), (0, 6)
    return compressor, _randn(2, 1, 64), 16000, *(_uniform(*each, 2) for each in ranges)


@call("hl_gauss_pytorch.HLGaussLoss", "hl-gauss-pytorch")
def histogram_loss():
    from hl_gauss_pytorch import HLGaussLoss

    loss = HLGaussLoss(min_value=0.0, max_value=5.0, num_bins=8, sigma=0.5)
    return loss, _randn(3, 4, 8), 5 * torch.rand(3, 4)


@call("fvcore.giou_loss", "fvcore")
def box_loss():
    from fvcore.nn import giou_loss

    def boxes():
        corners = 4 * torch.rand(5, 2)
        return torch.cat([corners, corners + 1 + 3 * torch.rand(5, 2)], 1)

    return giou_loss, boxes().requires_grad_(), boxes()


@call("fvcore.sigmoid_focal_loss", "fvcore", alpha=0.25, reduction="mean")
def focal_loss():
    from fvcore.nn import sigmoid_focal_loss

    return sigmoid_focal_loss, _randn(6, 4), torch.randint(2, (6, 4)).float()


@call("revtorch.ReversibleSequence", "revtorch", is_handwritten=True)
def reversible_blocks():
    from revtorch import ReversibleBlock, ReversibleSequence

    def half():
        return torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Tanh())

    blocks = torch.nn.ModuleList(ReversibleBlock(half(), half()) for _ in range(2))
    return ReversibleSequence(blocks), _randn(4, 6)


@call("s5.S5", "s5-pytorch")
def state_space_scan():
    from s5 import S5

    return S5(4, 4), _randn(2, 8, 4)


@call("torchao.FakeQuantizedLinear", "torchao", is_handwritten=True)
def fake_quantised_linear():
    from torchao.quantization.qat import FakeQuantizedLinear, IntxFakeQuantizeConfig

    activations = IntxFakeQuantizeConfig(torch.int8, "per_token", is_symmetric=False)
    weights = IntxFakeQuantizeConfig(torch.int4, group_size=8)
    return FakeQuantizedLinear(16, 4, False, activations, weights), _randn(3, 16)


@call("torchao.linear_nf4", "torchao", is_handwritten=True)
def four_bit_linear():
    from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import linear_nf4, to_nf4

    weight = to_nf4(torch.randn(8, 16), 16, 2)
    return lambda x: linear_nf4(x, weight), _randn(3, 16)


@call("taylor_series_linear_attention.TaylorSeriesLinearAttn", "taylor-series-linear-attention")
def taylor_attention():
    from taylor_series_linear_attention import TaylorSeriesLinearAttn

    return TaylorSeriesLinearAttn(dim=8, dim_head=4, heads=2), _randn(2, 6, 8)
