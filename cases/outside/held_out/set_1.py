"""Matrix functions, ODE solvers, alignment, optics, quantisers and losses."""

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


class _Field(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(2, 2)

    def forward(self, t, y, args=None, history=None):
        rate = self.linear(y).tanh()
        return rate if history is None else rate * (1 - history[0])


class _Flow(torch.nn.Module):
    """A neural differential equation: `solve(field, y0)` with the field's parameters."""

    def __init__(self, solve):
        super().__init__()
        self.field = _Field()
        self.solve = solve

    def forward(self, y0):
        return self.solve(self.field, y0)


def _options(method, h, rtol, atol):
    return {"method": method, "h": h, "t0": 0.0, "t1": 1.0, "rtol": rtol, "atol": atol}


@call("torchspd.sqrtm", "torchspd", is_handwritten=True)
def matrix_root():
    from torchspd import sqrtm

    return sqrtm, _positive_definite(8)


@call("torchspd.powm", "torchspd", is_handwritten=True)
def matrix_power():
    from torchspd import powm

    return powm, _positive_definite(8), 0.3


@call("torchspd.proj_psd", "torchspd")
def cone_projection():
    from torchspd import proj_psd

    matrix = torch.randn(8, 8)
    return proj_psd, ((matrix + matrix.T) / 2).requires_grad_()


@call("TorchDiffEqPack.odesolve_adjoint", "torchdiffeqpack", is_handwritten=True)
def checkpoint_adjoint():
    from TorchDiffEqPack import odesolve_adjoint

    def solve(field, y0):
        return odesolve_adjoint(field, y0, _options("dopri5", None, 1e-5, 1e-6))

    return _Flow(solve), _randn(3, 2)


@call("TorchDiffEqPack.odesolve_adjoint_sym12", "torchdiffeqpack", is_handwritten=True)
def leapfrog_adjoint():
    from TorchDiffEqPack import odesolve_adjoint_sym12

    def solve(field, y0):
        return odesolve_adjoint_sym12(field, y0, _options("fixedstep_sym12async", 0.1, 1e-2, 1e-3))

    return _Flow(solve), _randn(3, 2)


@call("TorchDiffEqPack.odesolve", "torchdiffeqpack")
def runge_kutta():
    from TorchDiffEqPack import odesolve

    return _Flow(lambda f, y0: odesolve(f, y0, _options("rk4", 0.1, 1e-5, 1e-6))), _randn(3, 2)


@call("ddtw.SDTW", "ddtw", is_handwritten=True)
def soft_time_warping():
    from ddtw import SDTW

    return SDTW(backend="torch"), _randn(2, 5, 4), torch.randn(2, 4, 4)


@call("ddtw.sparseDTW", "ddtw", is_handwritten=True)
def sparse_time_warping():
    from ddtw import sparseDTW

    return sparseDTW(backend="torch"), _randn(2, 5, 4), torch.randn(2, 4, 4)


@call("ddtw.subSDTW", "ddtw", is_handwritten=True)
def subsequence_time_warping():
    from ddtw import subSDTW

    return subSDTW(backend="torch"), _randn(2, 3, 4), torch.randn(2, 6, 4)


@call("pytorch_spiking.SpikingActivation", "pytorch-spiking", is_handwritten=True)
def spiking_activation():
    from pytorch_spiking import SpikingActivation

    return SpikingActivation(torch.nn.ReLU(), dt=0.01), _uniform(-20, 100, 2, 10, 4)


@call("pytorch_spiking.Lowpass", "pytorch-spiking")
def lowpass():
    from pytorch_spiking import Lowpass

    return Lowpass(tau=0.1, units=4, dt=0.01), _randn(2, 10, 4)


@call("torchdde.integrate_ode", "torchdde", is_handwritten=True)
def ordinary_equation():
    from torchdde import RK2, integrate

    def solve(field, y0):
        ts = torch.linspace(0, 1, 6).to(y0)
        return integrate(field, RK2(), ts[0], ts[-1], ts, y0, None, dt0=ts[1] - ts[0])

    return _Flow(solve), _randn(3, 2)


@call("torchdde.integrate_dde", "torchdde", is_handwritten=True)
def delay_equation():
    from torchdde import RK2, integrate

    def solve(field, y0):
        ts = torch.linspace(0, 2, 9).to(y0)
        options = {"dt0": ts[1] - ts[0], "delays": field.delays}
        return integrate(field, RK2(), ts[0], ts[-1], ts, lambda t: y0, None, **options)

    flow = _Flow(solve)
    flow.field.delays = torch.nn.Parameter(torch.ones(1))
    return flow, torch.rand(3, 2)


@call("dcb.DCBLayer", "diffcb", is_handwritten=True)
def critical_bandwidth():
    from dcb import DCBLayer

    return DCBLayer(), _randn(50)


@call("FDEint.FDEint", "fdeint")
def fractional_equation():
    from FDEint import FDEint

    def solve(y0, order):
        times = torch.linspace(0, 1, 11).to(y0)
        return FDEint(lambda t, y: -y, times, y0, order, dtype=y0.dtype)

    return solve, _randn(2, 2), torch.tensor([0.6], requires_grad=True)


@call("siren_pytorch.SirenNet", "siren-pytorch")
def sine_network():
    from siren_pytorch import SirenNet

    network = SirenNet(2, 16, 3, 3, final_activation=torch.nn.Sigmoid(), w0_initial=30.0)
    return network, _randn(4, 2)


@call("bitlinear.BitLinear", "bitlinear")
def ternary_linear():
    from bitlinear import BitLinear

    return BitLinear(8, 4), _randn(3, 8)


@call("diveq.DIVEQ", "diveq")
def vector_quantiser():
    from diveq import DIVEQ

    return DIVEQ(num_embeddings=16, embedding_dim=4), _randn(20, 4)


def _segmentation():
    return torch.randn(2, 3, 4, 4).softmax(1).requires_grad_(), torch.randint(3, (2, 4, 4))


@call("unified_focal_loss.AsymmetricUnifiedFocalLoss", "unified-focal-loss-pytorch")
def unified_focal_loss():
    from unified_focal_loss import AsymmetricUnifiedFocalLoss

    return AsymmetricUnifiedFocalLoss(delta=0.7, gamma=0.5, ignore_index=2), *_segmentation()


@call("unified_focal_loss.FocalTverskyLoss", "unified-focal-loss-pytorch")
def focal_tversky_loss():
    from unified_focal_loss import FocalTverskyLoss

    return FocalTverskyLoss(), *_segmentation()


def _truncation():
    return _randn(4), _uniform(0.5, 2, 4), _uniform(-2, -1, 4), _uniform(1, 2, 4)


@call("stable_trunc_gaussian.moments", "stable-trunc-gaussian")
def truncated_moments():
    from stable_trunc_gaussian import TruncatedGaussian

    def moments(mu, sigma, a, b):
        distribution = TruncatedGaussian(mu, sigma, a, b)
        return distribution.mean, distribution.variance

    return moments, *_truncation()


@call("stable_trunc_gaussian.log_prob", "stable-trunc-gaussian")
def truncated_density():
    from stable_trunc_gaussian import TruncatedGaussian

    def log_prob(mu, sigma, a, b, x):
        return TruncatedGaussian(mu, sigma, a, b).log_prob(x)

    return log_prob, *_truncation(), _uniform(-1, 1, 4)


@call("pytorch_tcn.TCN", "pytorch-tcn")
def temporal_network():
    from pytorch_tcn import TCN

    return TCN(num_inputs=3, num_channels=[4, 4]), _randn(2, 3, 16)


@call("pytorch_tcn.TemporalConv1d", "pytorch-tcn")
def causal_convolution():
    from pytorch_tcn import TemporalConv1d

    return TemporalConv1d(3, 4, 3), _randn(2, 3, 16)


@call("torchoptics.propagate_to_z", "torchoptics")
def free_propagation():
    from torchoptics import Field

    def propagated(data):
        return Field(data, wavelength=700e-9, spacing=10e-6).propagate_to_z(0.01).data

    return propagated, torch.randn(8, 8, dtype=torch.complex128, requires_grad=True)


@call("torchoptics.PhaseModulator", "torchoptics")
def phase_modulation():
    from torchoptics import Field
    from torchoptics.elements import PhaseModulator

    def intensity(data, phase):
        field = PhaseModulator(phase, spacing=10e-6)(Field(data, wavelength=700e-9, spacing=10e-6))
        return field.propagate_to_z(0.01).intensity()

    return intensity, _uniform(0, 1, 8, 8), _randn(8, 8)


@call("pytorch_spiking.spiking_activation", "pytorch-spiking", is_handwritten=True)
def spiking_function():
    from pytorch_spiking.functional import spiking_activation

    def spikes(x, voltage):
        return spiking_activation(x, torch.nn.ReLU(), 0.01, voltage, True, True, True)

    return spikes, _uniform(-20, 100, 2, 10, 4), torch.rand(2, 4)


@call("torchrl.safetanh", "torchrl", is_handwritten=True)
def safe_tanh():
    from torchrl.modules.distributions.utils import safetanh

    return safetanh, _randn(4, 6), 1e-6


@call("torchrl.safeatanh", "torchrl", is_handwritten=True)
def safe_inverse_tanh():
    from torchrl.modules.distributions.utils import safeatanh

    return safeatanh, _uniform(-1, 1, 4, 6), 1e-6


@call("torchrl.TanhNormal", "torchrl", is_handwritten=True)
def squashed_normal_density():
    from torchrl.modules import TanhNormal

    def log_prob(loc, scale, action):
        return TanhNormal(loc, scale).log_prob(action)

    return log_prob, _randn(4, 3), _uniform(0.5, 1.5, 4, 3), _uniform(-1, 1, 4, 3)
