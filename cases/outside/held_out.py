"""Spikes, quantisers, sparse solvers, SPD layers, matching, splines, scans and losses."""

import torch

from cases.outside.calls import Call, collector

CALLS: list[Call] = []
call = collector(CALLS)


def _randn(*shape):
    return torch.randn(shape, requires_grad=True)


def _uniform(low, high, *shape):
    return torch.empty(shape).uniform_(low, high).requires_grad_()


def _positive_definite(*shape):
    root = torch.randn(*shape, shape[-1])
    return (root @ root.mT + shape[-1] * torch.eye(shape[-1])).requires_grad_()


def _tridiagonal():
    dense = torch.tensor([[4, -1, 0], [-1, 4, -1], [0, -1, 4]], dtype=torch.float64)
    rows, columns = dense.nonzero().T
    return dense[rows, columns].requires_grad_(), rows, columns


@call("norse.super_fn", "norse", is_handwritten=True)
def super_spike():
    from norse.torch.functional.superspike import super_fn

    return super_fn, _randn(4, 6)


@call("norse.LIFCell", "norse", is_handwritten=True)
def integrate_and_fire():
    from norse.torch import LIFCell

    return LIFCell(), _randn(5, 8)


@call("norse.LICell", "norse")
def leaky_integrator():
    from norse.torch import LICell

    return LICell(), _randn(5, 8)


@call("qsparse.quantize_with_decimal", "qsparse", is_handwritten=True, bits=8, decimal=5)
def fixed_point_quantiser():
    from qsparse.quantize import quantize_with_decimal

    return quantize_with_decimal, _randn(4, 6)


@call("qsparse.quantize_with_scaler", "qsparse", is_handwritten=True, bits=8, scaler=0.1)
def scaled_quantiser():
    from qsparse.quantize import quantize_with_scaler

    return quantize_with_scaler, _randn(2, 3, 4, 4)


@call("iunets.InvertibleDownsampling2D", "iunets", is_handwritten=True)
def invertible_downsampling():
    from iunets.layers import InvertibleDownsampling2D

    return InvertibleDownsampling2D(3), _randn(2, 3, 8, 8)


@call("iunets.expm", "iunets", is_handwritten=True)
def matrix_exponential():
    from iunets.expm import expm

    return expm.apply, _randn(3, 4, 4)


@call("torch_sla.spsolve", "torch-sla", is_handwritten=True)
def sparse_solve():
    from torch_sla import spsolve

    right = torch.tensor([1, 2, 3], dtype=torch.float64, requires_grad=True)
    return spsolve, *_tridiagonal(), (3, 3), right


@call("torch_sla.SparseTensor.det", "torch-sla", is_handwritten=True)
def sparse_determinant():
    from torch_sla import SparseTensor

    def determinant(values, rows, columns):
        return SparseTensor(values, rows, columns, (3, 3)).det()

    return determinant, *_tridiagonal()


@call("pytopk.NoisedTopK", "pytopk", is_handwritten=True)
def noised_top_k():
    from pytopk import NoisedTopK

    scores = torch.tensor([[-1.5, 2.0, 0.7, 3.8], [-1.1, -5.4, 0.1, 2.3]], requires_grad=True)
    return NoisedTopK(k=3, dim=-1), scores


@call("pytopk.BalNoisedTopK", "pytopk", is_handwritten=True)
def top_k_loss():
    from pytopk import BalNoisedTopK

    scores = torch.tensor([[2.0, 1.5, -3.0], [7.5, 4.0, -1.5]], requires_grad=True)
    return BalNoisedTopK(k=2, epsilon=1.0), scores, torch.tensor([0, 2])


@call("snake.Snake", "torch-snake", is_handwritten=True)
def snake():
    from snake.activations import Snake

    return Snake(8, a=0.5), _randn(4, 8)


@call("spd_learn.LogEig", "spd-learn", is_handwritten=True)
def eigenvalue_logarithm():
    from spd_learn import LogEig

    return LogEig(), _positive_definite(3, 4)


@call("spd_learn.ReEig", "spd-learn", is_handwritten=True)
def eigenvalue_rectifier():
    from spd_learn import ReEig

    return ReEig(), _positive_definite(3, 4)


@call("spd_learn.bures_wasserstein_distance", "spd-learn", is_handwritten=True)
def bures_distance():
    from spd_learn.functional import bures_wasserstein_distance

    return bures_wasserstein_distance, _positive_definite(3, 4), _positive_definite(3, 4)


@call("pytorch_optimizer.BiTemperedLogisticLoss", "pytorch-optimizer", is_handwritten=True)
def bi_tempered_loss():
    from pytorch_optimizer import BiTemperedLogisticLoss

    return BiTemperedLogisticLoss(t1=0.5, t2=2.0), _randn(6, 4), torch.randint(4, (6,))


@call("pytorch_optimizer.LovaszHingeLoss", "pytorch-optimizer")
def lovasz_loss():
    from pytorch_optimizer import LovaszHingeLoss

    return LovaszHingeLoss(), _randn(2, 4, 4), torch.randint(2, (2, 4, 4)).float()


@call("pytorch_optimizer.SoftF1Loss", "pytorch-optimizer")
def soft_f1_loss():
    from pytorch_optimizer import SoftF1Loss

    return SoftF1Loss(), _uniform(0, 1, 10), torch.randint(2, (10,)).float()


@call("pygmtools.sinkhorn", "pygmtools", backend="pytorch")
def sinkhorn():
    import pygmtools

    return pygmtools.sinkhorn, _uniform(0, 1, 5, 5)


@call("pygmtools.rrwm", "pygmtools", n1max=4, n2max=4, max_iter=10, sk_iter=5, backend="pytorch")
def random_walk_matching():
    import pygmtools

    affinity = torch.rand(2, 16, 16)
    return pygmtools.rrwm, ((affinity + affinity.mT) / 2).requires_grad_()


@call("torch_frft.frft", "torch-frft")
def fractional_fourier():
    from torch_frft.frft_module import frft

    return frft, _uniform(0, 1, 4, 16), 0.5


@call("torch_frft.DFrFTLayer", "torch-frft")
def discrete_fractional_fourier():
    from torch_frft.layer import DFrFTLayer

    return DFrFTLayer(order=0.75, dim=-1), _randn(4, 16)


@call("gateloop_transformer.SimpleGateLoopLayer", "gateloop-transformer")
def gate_loop():
    from gateloop_transformer import SimpleGateLoopLayer

    return SimpleGateLoopLayer(8), _randn(2, 16, 8)


@call("gateloop_transformer.gate_loop_operator", "gateloop-transformer")
def gate_loop_scan():
    from gateloop_transformer.gateloop_transformer import gate_loop_operator

    gates = torch.randn(2, 8, 4, 1, dtype=torch.complex64, requires_grad=True)
    return gate_loop_operator, _randn(2, 8, 4), _randn(2, 8, 4), _randn(2, 8, 4), gates


@call("torch_cubic_spline_grids.CubicBSplineGrid2d", "torch-cubic-spline-grids")
def b_spline_grid():
    from torch_cubic_spline_grids import CubicBSplineGrid2d

    return CubicBSplineGrid2d.from_grid_data(torch.randn(1, 5, 3)), _uniform(0, 1, 10, 2)


@call("torch_cubic_spline_grids.CubicCatmullRomGrid1d", "torch-cubic-spline-grids")
def catmull_rom_grid():
    from torch_cubic_spline_grids import CubicCatmullRomGrid1d

    return CubicCatmullRomGrid1d.from_grid_data(torch.randn(2, 6)), _uniform(0, 1, 10, 1)


def _noisy_sine():
    times = torch.linspace(0, 2 * torch.pi, 100)
    return (times.sin() + 0.1 * torch.randn(100)).requires_grad_(), times


@call("torch_dxdt.SavitzkyGolay", "torch-dxdt")
def savitzky_golay_derivative():
    from torch_dxdt import SavitzkyGolay

    return SavitzkyGolay(window_length=11, polyorder=3).d, *_noisy_sine()


@call("torch_dxdt.dxdt", "torch-dxdt", kind="spectral")
def spectral_derivative():
    from torch_dxdt import dxdt

    return dxdt, *_noisy_sine()


@call("torchkde.KernelDensity", "torch-kde")
def kernel_density():
    from torchkde import KernelDensity

    def log_density(data, queries):
        estimator = KernelDensity(bandwidth=1.0, kernel="gaussian")
        estimator.fit(data)
        return estimator.score_samples(queries)

    return log_density, _randn(50, 2), _randn(10, 2)


@call("torch_frft.FrFTLayer", "torch-frft")
def trainable_fractional_fourier():
    from torch_frft.layer import FrFTLayer

    return FrFTLayer(order=1.25, dim=-1), _randn(4, 16)
