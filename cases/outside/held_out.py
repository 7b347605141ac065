"""Circuits, implicit layers, activations, attention, pipelines and losses."""

import torch

from cases.outside.calls import Call, collector

CALLS: list[Call] = []
call = collector(CALLS)


def _randn(*shape):
    return torch.randn(shape, requires_grad=True)


def _cheapest_of_five():
    from pyepo.model.opt import optModel

    class Cheapest(optModel):
        def _getModel(self):
            return None, list(range(5))

        def setObj(self, c):
            self.costs = torch.as_tensor(c)

        def solve(self):
            best = int(self.costs.argmin())
            return torch.eye(5)[best].numpy(), self.costs[best].item()

    return Cheapest()


@call("torchopt.custom_root", "torchopt", is_handwritten=True)
def torchopt_ridge():
    import torchopt

    def stationarity(weights, penalty, features, targets):
        return features.T @ (features @ weights - targets) + penalty * weights

    solve = torchopt.linear_solve.solve_normal_cg(maxiter=20)

    @torchopt.diff.implicit.custom_root(stationarity, argnums=1, solve=solve)
    def ridge(weights, penalty, features, targets):
        gram = features.T @ features + penalty * torch.eye(len(weights))
        return torch.linalg.solve(gram, features.T @ targets)

    penalty = torch.tensor(2.0, requires_grad=True)
    return ridge, torch.zeros(3), penalty, torch.randn(8, 3), torch.randn(8)


@call("qiskit_machine_learning.TorchConnector", "qiskit-machine-learning", is_handwritten=True)
def qiskit_connector():
    from qiskit import QuantumCircuit
    from qiskit.circuit import Parameter
    from qiskit_machine_learning.connectors import TorchConnector
    from qiskit_machine_learning.neural_networks import EstimatorQNN

    feature, weight, circuit = Parameter("x"), Parameter("w"), QuantumCircuit(1)
    circuit.h(0)
    circuit.ry(feature, 0)
    circuit.rx(weight, 0)
    network = EstimatorQNN(
        circuit=circuit, input_params=[feature], weight_params=[weight], input_gradients=True
    )
    return TorchConnector(network), _randn(3, 1)


@call("performer_pytorch.Performer", "performer-pytorch", is_handwritten=True)
def performer_reversible():
    from performer_pytorch import Performer

    return Performer(dim=8, depth=1, heads=2, dim_head=4, reversible=True), _randn(1, 6, 8)


@call("performer_pytorch.FastAttention", "performer-pytorch")
def performer_attention():
    from performer_pytorch import FastAttention

    layer = FastAttention(dim_heads=4, nb_features=8)
    return layer, _randn(1, 2, 6, 4), _randn(1, 2, 6, 4), _randn(1, 2, 6, 4)


@call("h_transformer_1d.HAttention1D", "h-transformer-1d")
def hierarchical_attention():
    from h_transformer_1d.h_transformer_1d import HAttention1D

    return HAttention1D(8, heads=2, dim_head=4, block_size=2), _randn(1, 16, 8)


@call("activations_plus.Entmax", "activations-plus", is_handwritten=True)
def plus_entmax():
    from activations_plus import Entmax

    return Entmax(), _randn(4, 6)


@call("activations_plus.Sparsemax", "activations-plus", is_handwritten=True)
def plus_sparsemax():
    from activations_plus import Sparsemax

    return Sparsemax(), _randn(4, 6)


@call("echoAI.BReLU", "echoAI", is_handwritten=True)
def echo_brelu():
    from echoAI.Activation.Torch.brelu import BReLU

    return BReLU.apply, _randn(4, 6)


@call("cola.solve", "cola-ml", is_handwritten=True)
def cola_solve():
    import cola

    def solve(matrix, target):
        return cola.solve(cola.PSD(cola.ops.Dense(matrix)), target, cola.CG())

    factor = torch.randn(5, 5)
    return solve, (factor @ factor.T + torch.eye(5)).requires_grad_(), torch.randn(5)


@call("sphericart.SphericalHarmonics", "sphericart-torch", is_handwritten=True)
def spherical_harmonics():
    from sphericart.torch import SphericalHarmonics

    return SphericalHarmonics(l_max=3), _randn(6, 3)


@call("torchgpipe.GPipe", "torchgpipe", is_handwritten=True)
def gpipe():
    from torchgpipe import GPipe

    model = torch.nn.Sequential(torch.nn.Linear(6, 5), torch.nn.Tanh(), torch.nn.Linear(5, 2))
    return GPipe(model, balance=[2, 1], devices=["cpu", "cpu"], chunks=2), _randn(4, 6)


@call("pyepo.SPOPlus", "pyepo", is_handwritten=True)
def spo_plus():
    from pyepo.func import SPOPlus

    costs = torch.rand(4, 5)
    least, best = costs.min(1, keepdim=True)
    return (
        SPOPlus(_cheapest_of_five(), processes=1),
        _randn(4, 5),
        costs,
        torch.eye(5)[best[:, 0]],
        least,
    )


@call("difftopk.TopKCrossEntropyLoss", "difftopk")
def top_k_loss():
    from difftopk import TopKCrossEntropyLoss

    loss = TopKCrossEntropyLoss(
        "odd_even", inverse_temperature=2, p_k=[0.5, 0.0, 0.5], n=8, m=6, distribution="cauchy"
    )
    return loss, _randn(4, 8), torch.randint(8, (4,))


@call("torch_cif.cif_function", "torch-cif")
def integrate_and_fire():
    from torch_cif import cif_function

    return cif_function, _randn(2, 8, 3), torch.rand(2, 8, requires_grad=True)


@call("coral_pytorch.corn_loss", "coral-pytorch", num_classes=5)
def corn_loss():
    from coral_pytorch.losses import corn_loss

    return corn_loss, _randn(8, 4), torch.tensor([0, 1, 2, 2, 2, 3, 4, 4])


@call("nystrom_attention.NystromAttention", "nystrom-attention")
def nystrom_attention():
    from nystrom_attention import NystromAttention

    layer = NystromAttention(dim=8, dim_head=4, heads=2, num_landmarks=4, residual_conv_kernel=5)
    return layer, _randn(1, 12, 8)


@call("slot_attention.SlotAttention", "slot-attention")
def slot_attention():
    from slot_attention import SlotAttention

    return SlotAttention(num_slots=3, dim=8, iters=3, hidden_dim=8), _randn(2, 6, 8)


@call("rtdl_num_embeddings.PeriodicEmbeddings", "rtdl-num-embeddings")
def periodic_embeddings():
    from rtdl_num_embeddings import PeriodicEmbeddings

    return PeriodicEmbeddings(3, 4, n_frequencies=5, lite=False), _randn(6, 3)


@call("dsntnn.dsnt", "dsntnn")
def dsnt_coordinates():
    import dsntnn

    return lambda scores: dsntnn.dsnt(dsntnn.flat_softmax(scores)), _randn(2, 3, 5, 5)


@call("blitz.BayesianLinear", "blitz-bayesian-pytorch")
def bayesian_linear():
    from blitz.modules import BayesianLinear

    return BayesianLinear(6, 4), _randn(5, 6)


@call("power_spherical.PowerSpherical", "power-spherical", is_handwritten=True)
def power_spherical_sample():
    from power_spherical import PowerSpherical

    location = torch.tensor([0.0, 1.0], requires_grad=True)
    scale = torch.tensor(4.0, requires_grad=True)
    return lambda loc, scale: PowerSpherical(loc, scale).rsample(), location, scale


@call("echoAI.APL", "echoAI")
def echo_apl():
    from echoAI.Activation.Torch.apl import APL

    return APL(6, S=2), _randn(4, 6)


@call("h_transformer_1d.HTransformer1D", "h-transformer-1d", is_handwritten=True)
def hierarchical_transformer():
    from h_transformer_1d import HTransformer1D

    model = HTransformer1D(
        num_tokens=10,
        dim=8,
        depth=1,
        max_seq_len=8,
        heads=2,
        dim_head=4,
        block_size=2,
        reversible=True,
    )
    return model, torch.randint(10, (1, 8))


@call("cola.logdet", "cola-ml")
def cola_logdet():
    import cola

    def logdet(first, second):
        return cola.logdet(cola.ops.Kronecker(cola.ops.Dense(first), cola.ops.Dense(second)))

    return logdet, _randn(3, 3), _randn(2, 2)


@call("dsntnn.js_reg_losses", "dsntnn", sigma_t=1.0)
def dsnt_regulariser():
    import dsntnn

    heatmaps = dsntnn.flat_softmax(torch.randn(2, 3, 5, 5)).requires_grad_()
    return dsntnn.js_reg_losses, heatmaps, 2 * torch.rand(2, 3, 2) - 1


@call("rtdl_num_embeddings.PiecewiseLinearEncoding", "rtdl-num-embeddings")
def piecewise_linear_encoding():
    from rtdl_num_embeddings import PiecewiseLinearEncoding, compute_bins

    return PiecewiseLinearEncoding(compute_bins(torch.randn(50, 3), n_bins=4)), _randn(6, 3)


@call("minGRU_pytorch.minGRU", "minGRU-pytorch")
def min_gru():
    from minGRU_pytorch import minGRU

    return minGRU(6), _randn(2, 10, 6)


@call("dropblock.DropBlock2D", "dropblock")
def drop_block():
    from dropblock import DropBlock2D

    return DropBlock2D(block_size=3, drop_prob=0.3), _randn(2, 3, 8, 8)


@call("pyepo.perturbedFenchelYoung", "pyepo", is_handwritten=True)
def fenchel_young():
    from pyepo.func import perturbedFenchelYoung

    loss = perturbedFenchelYoung(_cheapest_of_five(), n_samples=3, sigma=1.0, processes=1)
    return loss, _randn(4, 5), torch.eye(5)[torch.randint(5, (4,))]


@call("torchopt.adam", "torchopt")
def torchopt_inner_step():
    import torchopt

    def adapted(weights, targets):
        optimiser = torchopt.adam(lr=0.1, eps_root=1e-8)
        updates, _ = optimiser.update([weights - targets], optimiser.init([weights]), inplace=False)
        return torchopt.apply_updates([weights], updates, inplace=False)[0]

    return adapted, _randn(6), _randn(6)
