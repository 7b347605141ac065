"""Spiking layers, invertible layers, solvers, circuits, routers, transforms and ranking losses."""

import torch

from cases.outside.calls import Call, collector

CALLS: list[Call] = []
call = collector(CALLS)


def _randn(*shape):
    return torch.randn(shape, requires_grad=True)


@call("invtorch.Linear", "invtorch", is_handwritten=True)
def invertible_linear():
    import invtorch.nn

    class Linear(invtorch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.randn(5, 3))
            self.bias = torch.nn.Parameter(torch.randn(5))

        def function(self, inputs):
            return inputs @ self.weight.T + self.bias

        def inverse(self, outputs):
            return (outputs - self.bias) @ self.weight.T.pinverse()

    return Linear(), torch.randn(10, 3)


@call("magic_clamp.magic_clamp", "magic-clamp", is_handwritten=True)
def conditional_clamp():
    from magic_clamp import magic_clamp

    return magic_clamp, _randn(4, 6), -1.0, 1.0


@call("magic_clamp.magic_relu", "magic-clamp", is_handwritten=True)
def conditional_relu():
    from magic_clamp import magic_relu

    return magic_relu, _randn(4, 6)


@call("gradient_reversal.GradientReversalLayer", "torch-gradient-reversal", is_handwritten=True)
def gradient_reversal():
    from gradient_reversal import GradientReversalLayer

    nn = torch.nn
    layers = nn.Linear(5, 6), nn.ReLU(), GradientReversalLayer(alpha=1.0), nn.Linear(6, 2)
    return nn.Sequential(*layers), _randn(4, 5)


@call("torchsolve.conjugate_gradient", "torchsolve", is_handwritten=True)
def conjugate_gradient():
    from torchsolve import conjugate_gradient

    def solve(matrix, target):
        def normal(x):
            return matrix.T @ (matrix @ x) + x

        return conjugate_gradient(
            normal, target, max_iter=100, rtol=1e-6, parameters=[matrix]
        ).solution

    return solve, _randn(6, 4), _randn(4)


@call("spikingtorch.LIF", "spikingtorch", is_handwritten=True)
def leaky_neuron():
    from spikingtorch.layers import LIF

    neuron = LIF(6, 4.0)

    def spikes(currents):
        return torch.stack([neuron(each, init=not step) for step, each in enumerate(currents)])

    return spikes, _randn(4, 2, 6)


@call("spikingtorch.Step", "spikingtorch", is_handwritten=True)
def spiking_step():
    from spikingtorch.layers import Step

    return Step.apply, _randn(4, 6), 3.0


@call("exact_snn.ExactTTFSLinear", "exact-snn-nn", is_handwritten=True)
def first_spike_times():
    from exact_snn import ExactTTFSLinear, latency_encode

    return ExactTTFSLinear(4, 3), latency_encode(torch.rand(4, 2)).requires_grad_()


@call("gsmc_torch.GSMCv2", "gsmc-torch", is_handwritten=True)
def spiking_memory_cell():
    from gsmc_torch import GSMCv2

    return GSMCv2(input_size=1, hidden_size=6, gradient_mode="exact"), _randn(2, 5, 1)


@call("tensorcircuit.Circuit", "tensorcircuit-ng")
def circuit_expectation():
    import tensorcircuit as tc

    tc.set_backend("pytorch")

    def expectation(angles):
        circuit = tc.Circuit(2)
        circuit.rx(0, theta=angles[0])
        circuit.cnot(0, 1)
        circuit.ry(1, theta=angles[1])
        return circuit.expectation_ps(z=[1]).real

    return expectation, _randn(2)


@call("tensorcircuit.torchqr", "tensorcircuit-ng", is_handwritten=True)
def circuit_qr():
    from tensorcircuit.backends.pytorch_ops import torchqr

    return torchqr.apply, _randn(5, 3)


@call("st_moe_pytorch.MoE", "st-moe-pytorch")
def mixture_of_experts():
    from st_moe_pytorch import MoE

    return MoE(dim=4, num_experts=3, expert_hidden_mult=2), _randn(2, 6, 4)


@call("sinkhorn_router_pytorch.SinkhornRouter", "sinkhorn-router-pytorch")
def sinkhorn_router():
    from sinkhorn_router_pytorch import SinkhornRouter

    experts = torch.nn.Parameter(torch.randn(2, 2, 4, 3))
    router = SinkhornRouter(dim=4, experts=experts, competitive=True, causal=False)
    return router, _randn(1, 2, 6, 4)


@call("torchskradon.skradon", "torchskradon")
def radon():
    from torchskradon.functional import skradon

    return skradon, _randn(1, 1, 8, 8), torch.linspace(0, 180, 9)[:-1]


@call("torchskradon.skiradon", "torchskradon", filter_name="ramp")
def inverse_radon():
    from torchskradon.functional import skiradon

    return skiradon, _randn(1, 1, 8, 8), torch.linspace(0, 180, 9)[:-1]


@call("proxy_losses.SmoothAPLoss", "proxy-losses")
def smooth_average_precision():
    from proxy_losses import SmoothAPLoss

    loss = SmoothAPLoss(num_classes=4, queue_size=16, temperature=0.01)
    return loss, _randn(12, 4), torch.randint(4, (12,))


@call("dctorch.dct2", "dctorch")
def cosine_transform():
    from dctorch.functional import dct2

    return dct2, _randn(2, 6, 8)


@call("neuralop.SpectralConv", "neuraloperator")
def spectral_conv():
    from neuralop.layers.spectral_convolution import SpectralConv

    return SpectralConv(2, 3, n_modes=(4, 4)), _randn(2, 2, 8, 8)


@call("neuralop.H1Loss", "neuraloperator")
def sobolev_loss():
    from neuralop import H1Loss

    return H1Loss(d=2), _randn(2, 1, 6, 6), torch.randn(2, 1, 6, 6)


@call("torch_kmeans.SoftKMeans", "torch-kmeans")
def soft_k_means():
    from torch_kmeans import SoftKMeans

    model = SoftKMeans(n_clusters=2, verbose=False)
    return lambda x: model(x).soft_assignment, _randn(2, 10, 3)


@call("neuralop.FNO", "neuraloperator")
def fourier_neural_operator():
    from neuralop.models import FNO

    model = FNO(n_modes=(4,), hidden_channels=4, in_channels=1, out_channels=1, n_layers=1)
    return model, _randn(2, 1, 16)


@call("proxy_losses.RecallAtQuantileLoss", "proxy-losses")
def recall_at_quantile():
    from proxy_losses import RecallAtQuantileLoss

    loss = RecallAtQuantileLoss(num_classes=4, quantile=0.25, queue_size=16)
    return loss, _randn(12, 4), torch.randint(4, (12,))


@call("st_moe_pytorch.TopNGating", "st-moe-pytorch")
def top_n_gating():
    from st_moe_pytorch.st_moe_pytorch import TopNGating

    return TopNGating(dim=4, num_gates=3), _randn(2, 6, 4)


@call("exact_snn.latency_cross_entropy", "exact-snn-nn")
def latency_loss():
    from exact_snn import latency_cross_entropy

    return (
        latency_cross_entropy,
        (40 * torch.rand(3, 6)).requires_grad_(),
        torch.randint(3, (6,)),
        40.0,
    )


@call("dctorch.idct", "dctorch")
def inverse_cosine_transform():
    from dctorch.functional import idct

    return idct, _randn(3, 8)


@call("spikingtorch.IF", "spikingtorch", is_handwritten=True)
def integrating_neuron():
    from spikingtorch.layers import IF

    neuron = IF(6)

    def spikes(currents):
        return torch.stack([neuron(each, init=not step) for step, each in enumerate(currents)])

    return spikes, _randn(4, 2, 6)


@call("torchsolve.gauss_newton", "torchsolve", is_handwritten=True)
def gauss_newton():
    from torchsolve import gauss_newton

    def fit(data):
        return gauss_newton(torch.exp, data, torch.zeros_like(data), iterations=4).solution

    return fit, (torch.rand(5) + 0.5).requires_grad_()


@call("tensorcircuit.sqrtmh", "tensorcircuit-ng", is_handwritten=True)
def matrix_square_root():
    from tensorcircuit.backends.pytorch_ops import adaware_sqrtmh

    factor = torch.randn(4, 4)
    return adaware_sqrtmh, (factor @ factor.T).requires_grad_()


@call("magic_clamp.magic_hardsigmoid", "magic-clamp", is_handwritten=True)
def conditional_hard_sigmoid():
    from magic_clamp import magic_hardsigmoid

    return magic_hardsigmoid, _randn(4, 6)


@call("neuralop.LpLoss", "neuraloperator")
def relative_loss():
    from neuralop import LpLoss

    return LpLoss(d=2, p=2), _randn(2, 1, 6, 6), torch.randn(2, 1, 6, 6)
