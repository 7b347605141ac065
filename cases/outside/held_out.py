"""Spikes, equivariance, attention, equilibria, complex layers, survival and paths."""

import torch

from cases.outside.calls import Call, collector

CALLS: list[Call] = []
call = collector(CALLS)


def _currents():
    return torch.rand(2, 8, 6, requires_grad=True)


def _outcomes():
    return torch.rand(16) < 0.7, torch.randint(1, 100, (16,)).float()


class _FromRest(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        self.layer.reset_states()
        return self.layer(x)


class _Equilibrium(torch.nn.Module):
    def __init__(self, deq):
        super().__init__()
        self.deq = deq
        self.linear = torch.nn.Linear(6, 6)

    def forward(self, x):
        states, _ = self.deq(lambda z: torch.tanh(self.linear(z) + x), torch.zeros_like(x))
        return states[-1]


class _OnParts(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, real, imag):
        from cplxmodule import Cplx

        out = self.layer(Cplx(real, imag))
        return out.real, out.imag


def _parts(*shape):
    return torch.randn(shape, requires_grad=True), torch.randn(shape, requires_grad=True)


@call("sinabs.LIF", "sinabs", is_handwritten=True)
def sinabs_lif():
    from sinabs.layers import LIF

    return _FromRest(LIF(tau_mem=10.0, norm_input=False)), _currents()


@call("sinabs.IAF", "sinabs", is_handwritten=True)
def sinabs_iaf():
    from sinabs.layers import IAF

    return _FromRest(IAF()), _currents()


@call("sinabs.ALIF", "sinabs", is_handwritten=True)
def sinabs_alif():
    from sinabs.layers import ALIF

    return _FromRest(ALIF(tau_mem=10.0, tau_adapt=20.0, norm_input=False)), _currents()


@call("sinabs.NeuromorphicReLU", "sinabs", is_handwritten=True)
def sinabs_neuromorphic_relu():
    from sinabs.layers import NeuromorphicReLU

    return NeuromorphicReLU(), (3 * torch.randn(4, 12)).requires_grad_()


@call("sinabs.StochasticRounding", "sinabs", is_handwritten=True)
def sinabs_stochastic_rounding():
    from sinabs.activation import StochasticRounding

    return StochasticRounding.apply, (3 * torch.randn(4, 12)).requires_grad_()


@call("sinabs.ExpLeak", "sinabs")
def sinabs_exp_leak():
    from sinabs.layers import ExpLeak

    return _FromRest(ExpLeak(tau_mem=10.0)), _currents()


@call("torch_betainc.betainc", "torch-betainc", is_handwritten=True)
def torch_betainc_betainc():
    from torch_betainc import betainc

    return (
        betainc,
        torch.tensor([1.0, 2.0, 3.0], requires_grad=True),
        torch.tensor([2.0, 3.0, 4.0], requires_grad=True),
        torch.tensor([0.3, 0.5, 0.7], requires_grad=True),
    )


@call("torch_betainc.StudentT.cdf", "torch-betainc", is_handwritten=True)
def torch_betainc_student_t_cdf():
    from torch_betainc import StudentT

    def cdf(x, df):
        return StudentT(df).cdf(x)

    return cdf, torch.randn(6, requires_grad=True), torch.tensor(5.0, requires_grad=True)


@call(
    "ring_attention_pytorch.ring_flash_attn",
    "ring-attention-pytorch",
    is_handwritten=True,
    causal=True,
    bucket_size=4,
)
def ring_attention_ring_flash_attn():
    from ring_attention_pytorch import ring_flash_attn

    return ring_flash_attn, *(torch.randn(2, 8, 2, 8, requires_grad=True) for _ in range(3))


@call("ring_attention_pytorch.RingAttention", "ring-attention-pytorch", is_handwritten=True)
def ring_attention_ring_attention():
    from ring_attention_pytorch import RingAttention

    attention = RingAttention(
        dim=16, dim_head=8, heads=2, causal=True, bucket_size=4, use_cuda_kernel=False
    )
    return attention, torch.randn(2, 8, 16, requires_grad=True)


@call("e3nn.soft_unit_step", "e3nn", is_handwritten=True)
def e3nn_soft_unit_step():
    from e3nn.math import soft_unit_step

    return soft_unit_step, torch.randn(24, requires_grad=True)


@call(
    "e3nn.soft_one_hot_linspace",
    "e3nn",
    is_handwritten=True,
    start=0.0,
    end=2.0,
    number=6,
    basis="smooth_finite",
    cutoff=True,
)
def e3nn_soft_one_hot_linspace():
    from e3nn.math import soft_one_hot_linspace

    return soft_one_hot_linspace, (2 * torch.rand(12)).requires_grad_()


@call("e3nn.SphericalHarmonics", "e3nn")
def e3nn_spherical_harmonics():
    from e3nn import o3

    harmonics = o3.SphericalHarmonics([0, 1, 2], normalize=True, normalization="component")
    return harmonics, torch.randn(8, 3, requires_grad=True)


@call("e3nn.FullyConnectedTensorProduct", "e3nn")
def e3nn_fully_connected_tensor_product():
    from e3nn import o3

    return (
        o3.FullyConnectedTensorProduct("2x0e + 2x1o", "0e + 1o", "2x0e + 2x1o"),
        torch.randn(4, 8, requires_grad=True),
        torch.randn(4, 4, requires_grad=True),
    )


@call("e3nn.NormActivation", "e3nn")
def e3nn_norm_activation():
    from e3nn.nn import NormActivation

    return NormActivation("3x1o", torch.sigmoid), torch.randn(4, 9, requires_grad=True)


@call("torchdeq.get_deq", "torchdeq", is_handwritten=True)
def torchdeq_get_deq():
    from torchdeq import get_deq

    return _Equilibrium(get_deq(ift=True)), torch.randn(4, 6, requires_grad=True)


@call("torchdeq.mem_gc", "torchdeq", is_handwritten=True)
def torchdeq_mem_gc():
    from torchdeq import mem_gc

    class Checkpointed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.block = torch.nn.Sequential(
                torch.nn.Linear(6, 12), torch.nn.GELU(), torch.nn.Linear(12, 6)
            )

        def forward(self, x):
            return mem_gc(self.block, (x,))

    return Checkpointed(), torch.randn(4, 6, requires_grad=True)


@call("cplxmodule.CplxLinearVD", "cplxmodule", is_handwritten=True)
def cplxmodule_linear_vd():
    from cplxmodule.nn.relevance import CplxLinearVD, penalties

    class WithPenalty(_OnParts):
        def forward(self, real, imag):
            return *super().forward(real, imag), sum(penalties(self.layer))

    return WithPenalty(CplxLinearVD(6, 4)), *_parts(4, 6)


@call("cplxmodule.CplxBatchNorm1d", "cplxmodule")
def cplxmodule_batch_norm():
    from cplxmodule.nn import CplxBatchNorm1d

    return _OnParts(CplxBatchNorm1d(4)), *_parts(12, 4)


@call("cplxmodule.CplxModReLU", "cplxmodule")
def cplxmodule_mod_relu():
    from cplxmodule.nn import CplxModReLU

    return _OnParts(CplxModReLU(threshold=0.5)), *_parts(4, 8)


@call("torchcde.cdeint", "torchcde", is_handwritten=True)
def torchcde_cdeint():
    import torchcde

    class Field(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(3, 6)

        def forward(self, t, z):
            return self.linear(z).tanh().view(-1, 3, 2)

    class Solve(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.field = Field()

        def forward(self, z0, series):
            coeffs = torchcde.hermite_cubic_coefficients_with_backward_differences(series)
            path = torchcde.CubicSpline(coeffs)
            return torchcde.cdeint(
                path, self.field, z0, path.interval, method="rk4", options={"step_size": 0.5}
            )

    series = torch.stack([torch.linspace(0, 1, 4).expand(2, 4), torch.rand(2, 4)], -1)
    return Solve(), torch.randn(2, 3, requires_grad=True), series


@call("torchcde.natural_cubic_coeffs", "torchcde")
def torchcde_natural_cubic_coeffs():
    from torchcde import natural_cubic_coeffs

    return natural_cubic_coeffs, torch.randn(2, 7, 3, requires_grad=True)


@call("torchsurv.neg_partial_log_likelihood", "torchsurv")
def torchsurv_cox():
    from torchsurv.loss.cox import neg_partial_log_likelihood

    return neg_partial_log_likelihood, torch.randn(16, requires_grad=True), *_outcomes()


@call("torchsurv.neg_log_likelihood_weibull", "torchsurv")
def torchsurv_weibull():
    from torchsurv.loss.weibull import neg_log_likelihood_weibull

    return neg_log_likelihood_weibull, torch.randn(16, 2, requires_grad=True), *_outcomes()


@call("torchsurv.neg_log_likelihood", "torchsurv")
def torchsurv_survival():
    from torchsurv.loss.survival import neg_log_likelihood

    return (
        neg_log_likelihood,
        torch.randn(16, 6, requires_grad=True),
        *_outcomes(),
        torch.linspace(0, 100, 6),
    )


@call("geotorch.orthogonal", "geotorch")
def geotorch_orthogonal():
    import geotorch

    layer = torch.nn.Linear(6, 4)
    geotorch.orthogonal(layer, "weight")
    return layer, torch.randn(4, 6, requires_grad=True)


@call("geotorch.sphere", "geotorch")
def geotorch_sphere():
    import geotorch

    layer = torch.nn.Linear(6, 4)
    geotorch.sphere(layer, "weight")
    return layer, torch.randn(4, 6, requires_grad=True)


@call("geotorch.low_rank", "geotorch")
def geotorch_low_rank():
    import geotorch

    layer = torch.nn.Linear(6, 5)
    geotorch.low_rank(layer, "weight", rank=2)
    return layer, torch.randn(4, 6, requires_grad=True)


@call("geotorch.positive_definite", "geotorch")
def geotorch_positive_definite():
    import geotorch

    layer = torch.nn.Linear(5, 5)
    geotorch.positive_definite(layer, "weight")
    return layer, torch.randn(4, 5, requires_grad=True)


@call("cplxmodule.CplxConv1d", "cplxmodule")
def cplxmodule_conv():
    from cplxmodule.nn import CplxConv1d

    return _OnParts(CplxConv1d(2, 3, kernel_size=3)), *_parts(2, 2, 10)
