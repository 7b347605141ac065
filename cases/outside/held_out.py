"""Solvers, interpolation, flows, losses, transforms and recurrent cells."""

import torch

from cases.outside.calls import Call, collector

CALLS: list[Call] = []
call = collector(CALLS)


def _randn(*shape):
    return torch.randn(shape, requires_grad=True)


def _positive_definite(size):
    factor = torch.randn(size, size)
    return (factor @ factor.T + torch.eye(size)).requires_grad_()


@call("qpth.QPFunction", "qpth", is_handwritten=True)
def qpth_qp_function():
    from qpth.qp import QPFunction

    def solve(q, p, g, h):
        return QPFunction(verbose=-1)(q, p, g, h, torch.Tensor(), torch.Tensor())

    bounds = (torch.rand(3) + 0.1).requires_grad_()
    return solve, _positive_definite(4), _randn(2, 4), _randn(3, 4), bounds


@call("xitorch.rootfinder", "xitorch", is_handwritten=True)
def xitorch_rootfinder():
    from xitorch.optimize import rootfinder

    def residual(y, a):
        return torch.tanh(a @ y + 0.1) + y / 2.0

    def root(a):
        return rootfinder(residual, torch.zeros(len(a), 1, dtype=a.dtype), params=(a,))

    return root, torch.tensor([[1.1, 0.4], [0.3, 0.8]], requires_grad=True)


@call("xitorch.symeig", "xitorch", is_handwritten=True)
def xitorch_symeig():
    from xitorch import LinearOperator
    from xitorch.linalg import symeig

    return lambda a: symeig(LinearOperator.m((a + a.T) / 2), neig=2), _randn(5, 5)


@call("torchkbnufft.KbNufft", "torchkbnufft", is_handwritten=True)
def kb_nufft():
    from torchkbnufft import KbNufft

    image = torch.randn(1, 1, 8, 8, dtype=torch.complex64, requires_grad=True)
    return KbNufft(im_size=(8, 8)), image, torch.pi * (2 * torch.rand(2, 12) - 1)


@call("interpol.grid_pull", "torch-interpol", is_handwritten=True, interpolation=3, bound="dct2")
def interpol_grid_pull():
    from interpol import grid_pull

    return grid_pull, _randn(1, 2, 6, 6), (5 * torch.rand(1, 4, 4, 2)).requires_grad_()


@call("interpol.spline_coeff_nd", "torch-interpol", is_handwritten=True, interpolation=3, dim=2)
def interpol_spline_coeff():
    from interpol import spline_coeff_nd

    return spline_coeff_nd, _randn(2, 8, 8)


@call("tslearn.SoftDTWLossPyTorch", "tslearn", is_handwritten=True)
def tslearn_soft_dtw():
    from tslearn.metrics import SoftDTWLossPyTorch

    return SoftDTWLossPyTorch(gamma=0.1), _randn(4, 3, 2), torch.randn(4, 5, 2)


@call("sparsemax.Sparsemax", "sparsemax", is_handwritten=True)
def sparsemax_module():
    from sparsemax import Sparsemax

    return Sparsemax(dim=-1), _randn(6, 5)


@call("xitorch.solve_ivp", "xitorch", is_handwritten=True)
def xitorch_solve_ivp():
    from xitorch.integrate import solve_ivp

    def trajectory(start, rate):
        times = torch.linspace(0, 1, 5, dtype=start.dtype)
        return solve_ivp(lambda t, y, rate: -rate * y, times, start, params=(rate,))

    return trajectory, _randn(3), (torch.rand(3) + 0.5).requires_grad_()


@call("zuko.NAF", "zuko", is_handwritten=True)
def zuko_inverse():
    from zuko.flows import NAF

    flow = NAF(2, 3, transforms=1, hidden_features=[8], network={"hidden_features": [8]})
    return lambda z, context: flow(context).transform.inv(z), _randn(4, 2), _randn(4, 3)


@call("zuko.NSF", "zuko")
def zuko_log_prob():
    from zuko.flows import NSF

    flow = NSF(3, 5, transforms=2, hidden_features=[16])
    return lambda x, context: flow(context).log_prob(x), _randn(4, 3), _randn(4, 5)


@call("torch_semiring_einsum.log_einsum", "torch-semiring-einsum", is_handwritten=True)
def semiring_log_einsum():
    from torch_semiring_einsum import compile_equation, log_einsum

    equation = compile_equation("bik,bkj->bij")
    return lambda a, b: log_einsum(equation, a, b, block_size=2), _randn(2, 3, 5), _randn(2, 5, 4)


@call(
    "memory_efficient_attention_pytorch.FlashAttention",
    "memory-efficient-attention-pytorch",
    is_handwritten=True,
)
def flash_attention():
    from memory_efficient_attention_pytorch.flash_attention import FlashAttention

    layer = FlashAttention(
        dim=8, heads=2, dim_head=4, causal=True, q_bucket_size=4, k_bucket_size=8
    )
    return layer, _randn(2, 12, 8)


@call("revlib.ReversibleSequential", "revlib", is_handwritten=True)
def revlib_sequential():
    from revlib import ReversibleSequential

    def block():
        return torch.nn.Sequential(torch.nn.Conv2d(2, 2, 3, padding=1), torch.nn.ReLU())

    return ReversibleSequential(block(), block()), _randn(2, 4, 5, 5)


@call("torchcurves.BSplineCurve", "torchcurves", is_handwritten=True)
def bspline_curve():
    from torchcurves import BSplineCurve

    return BSplineCurve(num_curves=3, dim=4, knots_config=8), _randn(5, 3)


@call("geomloss.sinkhorn", "geomloss")
def geomloss_sinkhorn():
    from geomloss import SamplesLoss

    return SamplesLoss("sinkhorn", p=2, blur=0.05), _randn(10, 3), torch.randn(12, 3)


@call("geomloss.energy", "geomloss", is_handwritten=True)
def geomloss_energy():
    from geomloss import SamplesLoss

    return SamplesLoss("energy"), _randn(10, 3), torch.randn(12, 3)


@call("pytorch_metric_learning.TripletMarginLoss", "pytorch-metric-learning")
def triplet_margin_loss():
    from pytorch_metric_learning.losses import TripletMarginLoss

    return TripletMarginLoss(), _randn(12, 8), torch.randint(3, (12,))


@call("pytorch_metric_learning.ArcFaceLoss", "pytorch-metric-learning")
def arc_face_loss():
    from pytorch_metric_learning.losses import ArcFaceLoss

    return ArcFaceLoss(num_classes=5, embedding_size=8), _randn(12, 8), torch.randint(5, (12,))


@call("nflows.Flow", "nflows")
def nflows_log_prob():
    from nflows import distributions, flows, transforms

    steps = [
        transforms.MaskedAffineAutoregressiveTransform(features=2, hidden_features=4),
        transforms.RandomPermutation(features=2),
    ]
    flow = flows.Flow(transforms.CompositeTransform(steps), distributions.StandardNormal([2]))
    return flow.log_prob, _randn(6, 2)


@call("ptwt.wavedec", "ptwt", wavelet="haar", mode="zero", level=2)
def ptwt_wavedec():
    from ptwt import wavedec

    return wavedec, _randn(2, 16)


@call("ptwt.MatrixWavedec", "ptwt")
def ptwt_matrix_wavedec():
    from ptwt import MatrixWavedec

    return MatrixWavedec("db2", level=2), _randn(2, 16)


@call("diffsort.DiffSortNet", "diffsort")
def diffsort_net():
    from diffsort import DiffSortNet

    return DiffSortNet("bitonic", 8, steepness=5), _randn(3, 8)


@call("torchcrf.CRF", "pytorch-crf")
def crf_likelihood():
    from torchcrf import CRF

    return CRF(5), _randn(3, 2, 5), torch.tensor([[0, 1], [2, 4], [3, 1]])


@call("ncps.CfC", "ncps")
def ncps_cfc():
    from ncps.torch import CfC

    return CfC(4, 6, backbone_units=8), _randn(2, 3, 4), torch.zeros(2, 6)


@call("ncps.LTC", "ncps")
def ncps_ltc():
    from ncps.torch import LTC
    from ncps.wirings import AutoNCP

    return LTC(2, AutoNCP(8, 1), batch_first=True), _randn(2, 4, 2)


@call("nnAudio.MelSpectrogram", "nnaudio")
def mel_spectrogram():
    from nnAudio.features import MelSpectrogram

    layer = MelSpectrogram(sr=8000, n_fft=64, n_mels=8, hop_length=16, verbose=False)
    return layer, _randn(2, 256)


@call("nnAudio.STFT", "nnaudio")
def trainable_stft():
    from nnAudio.features import STFT

    layer = STFT(n_fft=32, hop_length=8, trainable=True, output_format="Magnitude", verbose=False)
    return layer, _randn(2, 128)


@call("hypll.HLinear", "hypll")
def hyperbolic_linear():
    from hypll.manifolds.poincare_ball import Curvature, PoincareBall
    from hypll.nn import HLinear
    from hypll.tensors import TangentTensor

    ball = PoincareBall(c=Curvature(requires_grad=True))
    layer = HLinear(6, 4, manifold=ball)

    def linear(x):
        return layer(ball.expmap(TangentTensor(x, man_dim=1, manifold=ball))).tensor

    return linear, _randn(5, 6)


@call("hypll.frechet_mean", "hypll", is_handwritten=True)
def hyperbolic_mean():
    from hypll.manifolds.poincare_ball import Curvature, PoincareBall
    from hypll.tensors import TangentTensor

    ball = PoincareBall(c=Curvature())

    def mean(x):
        return ball.frechet_mean(ball.expmap(TangentTensor(x, man_dim=1, manifold=ball))).tensor

    return mean, (torch.randn(6, 3) / 2).requires_grad_()
