"""Waves, control, quantisers, sparse algebra, flows, finance and structured models."""

import torch

from cases.outside.calls import Call, collector

CALLS: list[Call] = []
call = collector(CALLS)


def _randn(*shape):
    return torch.randn(shape, requires_grad=True)


@call("deepwave.scalar", "deepwave", is_handwritten=True)
def deepwave_scalar():
    import deepwave

    def record(velocity, amplitudes):
        return deepwave.scalar(
            velocity,
            grid_spacing=4.0,
            dt=0.001,
            source_amplitudes=amplitudes,
            source_locations=torch.tensor([[[1, 2]]]),
            receiver_locations=torch.tensor([[[1, 5], [4, 4]]]),
            pml_width=4,
            pml_freq=25.0,
        )[-1]

    velocity = (1500 + 100 * torch.rand(8, 8)).requires_grad_()
    return record, velocity, deepwave.wavelets.ricker(50.0, 30, 0.001, 0.015).reshape(1, 1, -1)


@call("quanto.quantize_activation", "optimum-quanto", is_handwritten=True)
def quanto_activation():
    from optimum.quanto import absmax_scale, qint8, quantize_activation

    def fake_quantise(x):
        return quantize_activation(x, qint8, absmax_scale(x, qint8)).dequantize()

    return fake_quantise, _randn(4, 8)


@call("quanto.QLinear", "optimum-quanto", is_handwritten=True)
def quanto_linear():
    from optimum.quanto import qint8, quantize

    model = torch.nn.Sequential(torch.nn.Linear(8, 6))
    quantize(model, weights=qint8)
    return model, _randn(4, 8)


@call("pysdtw.SoftDTW", "pysdtw", is_handwritten=True)
def pysdtw_soft_dtw():
    import pysdtw

    distance = pysdtw.SoftDTW(
        gamma=1.0, dist_func=pysdtw.distance.pairwise_l2_squared, use_cuda=False
    )
    return distance, torch.rand(4, 5, 3, requires_grad=True), torch.rand(4, 7, 3)


@call("torchsparsegradutils.sparse_mm", "torchsparsegradutils", is_handwritten=True)
def sparse_mm():
    from torchsparsegradutils import sparse_mm

    indices = torch.tensor([[0, 0, 1, 2, 3, 3], [0, 2, 1, 4, 0, 3]])

    def product(values, dense):
        return sparse_mm(torch.sparse_coo_tensor(indices, values, (4, 5)).coalesce(), dense)

    return product, _randn(6), _randn(5, 3)


@call("pytorch_finufft.finufft_type1", "pytorch-finufft", is_handwritten=True)
def finufft_type1():
    from pytorch_finufft.functional import finufft_type1

    points = (2 * torch.pi * torch.rand(2, 10)).requires_grad_()
    return finufft_type1, points, torch.randn(10, dtype=torch.complex64, requires_grad=True), (6, 6)


@call("pytorch_finufft.finufft_type2", "pytorch-finufft", is_handwritten=True)
def finufft_type2():
    from pytorch_finufft.functional import finufft_type2

    points = (2 * torch.pi * torch.rand(1, 10, dtype=torch.float64)).requires_grad_()
    return finufft_type2, points, torch.randn(8, dtype=torch.complex128, requires_grad=True)


@call("bitorch.QConv2d", "bitorch", is_handwritten=True)
def bitorch_conv():
    from bitorch.layers import QConv2d

    layer = QConv2d(2, 3, kernel_size=3, input_quantization="sign", weight_quantization="sign")
    return layer, _randn(2, 2, 5, 5)


@call("bitorch.Pact", "bitorch", is_handwritten=True)
def bitorch_pact():
    from bitorch.layers import Pact

    return Pact(bits=4), _randn(4, 8)


@call("torchode.BacksolveAdjoint", "torchode", is_handwritten=True)
def torchode_backsolve():
    import torchode

    class Field(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 2)

        def forward(self, t, y):
            return self.layer(y).tanh()

    term = torchode.ODETerm(Field())
    controller = torchode.IntegralController(atol=1e-6, rtol=1e-3, term=term)
    solver = torchode.BacksolveAdjoint(term, torchode.Tsit5(term=term), controller)

    def solve(start):
        span = start.new_zeros(len(start)), start.new_ones(len(start))
        return solver.solve(torchode.InitialValueProblem(start, *span)).ys

    return solve, _randn(3, 2)


@call("mpc.MPC", "mpc", is_handwritten=True)
def mpc_control():
    from mpc import mpc

    def control(start, cost, linear_cost, dynamics):
        solver = mpc.MPC(n_state=2, n_ctrl=1, T=3, lqr_iter=20, verbose=-1, exit_unconverged=False)
        return solver(start, mpc.QuadCost(cost, linear_cost), mpc.LinDx(dynamics))[:2]

    factor = torch.randn(3, 2, 3, 3)
    cost = (factor.mT @ factor).requires_grad_()
    return control, _randn(2, 2), cost, _randn(3, 2, 3), _randn(2, 2, 2, 3)


@call("torchlie.SO3.exp", "torchlie", is_handwritten=True)
def torchlie_exp():
    from torchlie.functional import SO3

    return SO3.exp, _randn(5, 3)


@call("torchlie.SE3.transform", "torchlie", is_handwritten=True)
def torchlie_transform():
    from torchlie.functional import SE3

    return lambda twist, points: SE3.transform(SE3.exp(twist), points), _randn(5, 6), _randn(5, 3)


@call("torch_struct.LinearChainCRF", "torch-struct")
def struct_linear_chain():
    from torch_struct import LinearChainCRF

    return lambda potentials: LinearChainCRF(potentials).marginals, _randn(2, 4, 3, 3)


@call("torch_struct.DependencyCRF", "torch-struct")
def struct_dependency():
    from torch_struct import DependencyCRF

    return lambda potentials: DependencyCRF(potentials).partition, _randn(2, 5, 5)


@call("torchode.AutoDiffAdjoint", "torchode")
def torchode_solve():
    import torchode

    term = torchode.ODETerm(lambda t, y: -0.5 * y)
    controller = torchode.IntegralController(atol=1e-6, rtol=1e-3, term=term)
    solver = torchode.AutoDiffAdjoint(torchode.Dopri5(term=term), controller)

    def solve(start, times):
        return solver.solve(torchode.InitialValueProblem(y0=start, t_eval=times)).ys

    times = torch.stack((torch.linspace(0, 5, 10), torch.linspace(3, 4, 10)))
    return solve, torch.tensor([[1.2], [5.0]], requires_grad=True), times


@call("normflows.AffineCouplingBlock", "normflows")
def normflows_real_nvp():
    import normflows

    coupling = normflows.flows.AffineCouplingBlock(normflows.nets.MLP([1, 8, 2], init_zeros=True))
    flows = [coupling, normflows.flows.Permute(2, mode="swap")]
    model = normflows.NormalizingFlow(normflows.distributions.DiagGaussian(2), flows)
    return model.forward_kld, _randn(8, 2)


@call("normflows.Residual", "normflows", is_handwritten=True)
def normflows_residual():
    import normflows

    net = normflows.nets.LipschitzMLP([3, 8, 3], init_zeros=False, lipschitz_const=0.9)
    return normflows.flows.Residual(net, reduce_memory=True).inverse, _randn(4, 3)


@call("FrEIA.AllInOneBlock", "FrEIA")
def freia_block():
    from FrEIA.framework import SequenceINN
    from FrEIA.modules import AllInOneBlock

    def subnet(inputs, outputs):
        nn = torch.nn
        return nn.Sequential(nn.Linear(inputs, 8), nn.ReLU(), nn.Linear(8, outputs))

    model = SequenceINN(4)
    model.append(AllInOneBlock, subnet_constructor=subnet, permute_soft=True)
    return model, _randn(5, 4)


@call("DCLS.Dcls1d", "dcls")
def dcls_1d():
    from DCLS.construct.modules import Dcls1d

    return Dcls1d(2, 3, kernel_count=3, dilated_kernel_size=7, version="gauss"), _randn(2, 2, 12)


@call("DCLS.Dcls2d", "dcls")
def dcls_2d():
    from DCLS.construct.modules import Dcls2d

    return Dcls2d(2, 2, kernel_count=3, dilated_kernel_size=5, padding=2), _randn(1, 2, 6, 6)


@call("pfhedge.bs_european_price", "pfhedge")
def black_scholes_price():
    from pfhedge.nn.functional import bs_european_price

    moneyness, maturity, volatility = torch.randn(6) / 10, torch.rand(6), 0.1 + torch.rand(6) / 5
    return bs_european_price, *(e.requires_grad_() for e in (moneyness, maturity, volatility))


@call("pfhedge.ExpectedShortfall", "pfhedge")
def expected_shortfall():
    from pfhedge.nn import ExpectedShortfall

    return ExpectedShortfall(0.5), _randn(20)


@call("tltorch.TRL", "tensorly-torch")
def tensor_regression():
    from tltorch import TRL

    layer = TRL((3, 4), (2,), rank=(2, 2, 2), factorization="tucker")
    layer.init_from_random()
    return layer, _randn(5, 3, 4)


@call("tltorch.FactorizedConv", "tensorly-torch")
def factorized_conv():
    from tltorch import FactorizedConv

    layer = FactorizedConv.from_conv(torch.nn.Conv2d(3, 4, 3), rank=3, factorization="cp")
    return layer, _randn(2, 3, 6, 6)


@call("asteroid_filterbanks.ParamSincFB", "asteroid-filterbanks")
def sinc_filterbank():
    from asteroid_filterbanks import Encoder, ParamSincFB

    return Encoder(ParamSincFB(n_filters=4, kernel_size=15, stride=4)), _randn(2, 1, 64)


@call("torchpme.EwaldCalculator", "torch-pme")
def ewald_potential():
    from torchpme import CoulombPotential, EwaldCalculator

    calculator = EwaldCalculator(CoulombPotential(smearing=1.0), lr_wavelength=1.5)
    pairs = torch.tensor([[0, 1], [0, 2], [1, 2]])

    def potential(charges, cell, positions):
        distances = (positions[pairs[:, 0]] - positions[pairs[:, 1]]).norm(dim=1)
        return calculator(charges, cell, positions, pairs, distances)

    cell, positions = 4 * torch.eye(3), 4 * torch.rand(3, 3)
    return potential, _randn(3, 1), cell.requires_grad_(), positions.requires_grad_()


@call("opacus.DPLSTM", "opacus")
def opacus_lstm():
    from opacus.layers import DPLSTM

    return DPLSTM(4, 5, batch_first=True), _randn(2, 3, 4)


@call("opacus.GradSampleModule", "opacus", is_handwritten=True)
def opacus_grad_sample():
    from opacus import GradSampleModule

    model = torch.nn.Sequential(torch.nn.Linear(6, 5), torch.nn.Tanh(), torch.nn.Linear(5, 2))
    return GradSampleModule(model), _randn(4, 6)


@call("torchsparsegradutils.sparse_generic_solve", "torchsparsegradutils", is_handwritten=True)
def sparse_solve():
    from torchsparsegradutils import sparse_generic_solve

    matrix = (4 * torch.eye(5) - torch.ones(4).diag(1) - torch.ones(4).diag(-1)).to_sparse_csr()
    return lambda target: sparse_generic_solve(matrix, target), _randn(5, 2)
