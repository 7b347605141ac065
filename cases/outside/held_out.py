"""Circuits, convex programs, operators, robots, dispersion, attention and projections."""

import torch

from cases.outside.calls import Call, collector

CALLS: list[Call] = []
call = collector(CALLS)

_ARM = """<robot name="arm">
<link name="base"/><link name="upper"/><link name="lower"/><link name="hand"/>
<joint name="shoulder" type="continuous"><parent link="base"/><child link="upper"/>
<origin xyz="0 0 0.2"/><axis xyz="0 0 1"/></joint>
<joint name="elbow" type="continuous"><parent link="upper"/><child link="lower"/>
<origin xyz="0.4 0 0.1"/><axis xyz="0 1 0"/></joint>
<joint name="wrist" type="continuous"><parent link="lower"/><child link="hand"/>
<origin xyz="0.3 0 0"/><axis xyz="1 0 0"/></joint>
</robot>"""


def _randn(*shape):
    return torch.randn(shape, requires_grad=True)


def _arm():
    import pytorch_kinematics as pk

    return pk.build_serial_chain_from_urdf(_ARM, "hand")


def _methanol():
    positions = [
        [-0.09, 1.25, 0.0],
        [-0.09, -1.43, 0.0],
        [-2.06, 1.85, 0.0],
        [0.83, 2.04, 1.68],
        [0.83, 2.04, -1.68],
        [1.63, -2.00, 0.0],
    ]
    return torch.tensor([6, 8, 1, 1, 1, 1]), torch.tensor(positions, requires_grad=True)


def _rotations(count):
    from scipy.spatial.transform import Rotation

    return torch.tensor(Rotation.random(count, random_state=0).as_matrix(), dtype=torch.float32)


def _density_matrix():
    factor = torch.randn(4, 4)
    gram = factor @ factor.T
    return (gram / gram.trace()).requires_grad_()


class _OnParts(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, real, imag):
        return self.layer(torch.complex(real, imag))


@call("pennylane.TorchLayer", "pennylane", is_handwritten=True)
def pennylane_torch_layer():
    import pennylane as qml

    @qml.qnode(qml.device("default.qubit", wires=2), diff_method="parameter-shift")
    def circuit(inputs, weights):
        qml.AngleEmbedding(inputs, wires=range(2))
        qml.BasicEntanglerLayers(weights, wires=range(2))
        return [qml.expval(qml.PauliZ(wire)) for wire in range(2)]

    return qml.qnn.TorchLayer(circuit, {"weights": (3, 2)}), _randn(2)


@call("pennylane.QNode", "pennylane", is_handwritten=True)
def pennylane_qnode():
    import pennylane as qml

    @qml.qnode(qml.device("default.qubit", wires=3), interface="torch", diff_method="adjoint")
    def circuit(weights):
        qml.StronglyEntanglingLayers(weights, wires=range(3))
        return qml.expval(qml.PauliZ(0))

    return circuit, _randn(2, 3, 3)


@call("pennylane.fidelity", "pennylane", is_handwritten=True)
def pennylane_fidelity():
    import pennylane as qml

    return qml.math.fidelity, _density_matrix(), _density_matrix()


@call("proxsuite.QPFunction", "proxsuite", is_handwritten=True)
def proxsuite_qp_function():
    import cmeel_pth  # noqa: F401  (what cmeel.pth runs in a normal install)
    from proxsuite.torch.qplayer import QPFunction

    def solve(*problem):
        return QPFunction()(*problem)[0]

    factor, point = torch.randn(5, 5), torch.randn(5)
    equalities, inequalities = torch.randn(2, 5), torch.randn(3, 5)
    problem = (
        factor @ factor.T + torch.eye(5),
        torch.randn(2, 5),
        equalities,
        equalities @ point,
        inequalities,
        inequalities @ point - 1,
        inequalities @ point + 1,
    )
    return solve, *(tensor.requires_grad_() for tensor in problem)


@call("odl.MatrixOperator", "odl", is_handwritten=True)
def odl_matrix_operator():
    import odl
    from odl.contrib.torch import OperatorModule

    return OperatorModule(odl.MatrixOperator(torch.randn(4, 8).numpy())), _randn(3, 8)


@call("odl.Laplacian", "odl", is_handwritten=True)
def odl_laplacian():
    import odl
    from odl.contrib.torch import OperatorModule

    space = odl.uniform_discr([0, 0], [1, 1], (6, 6), dtype="float32")
    return OperatorModule(odl.Laplacian(space)), _randn(2, 6, 6)


@call("odl.L2NormSquared", "odl", is_handwritten=True)
def odl_l2_norm_squared():
    import odl
    from odl.contrib.torch import OperatorModule

    space = odl.rn(8, dtype="float32")
    return OperatorModule(odl.functionals.L2NormSquared(space)), _randn(3, 8)


@call("pytorch_kinematics.forward_kinematics", "pytorch-kinematics", is_handwritten=True)
def kinematics_forward():
    arm = _arm()
    return lambda angles: arm.forward_kinematics(angles).get_matrix(), _randn(8, 3)


@call("pytorch_kinematics.jacobian", "pytorch-kinematics", is_handwritten=True)
def kinematics_jacobian():
    return _arm().jacobian, _randn(8, 3)


@call("pytorch_kinematics.axis_angle_to_quaternion", "pytorch-kinematics")
def kinematics_axis_angle_to_quaternion():
    from pytorch_kinematics import axis_angle_to_quaternion

    return axis_angle_to_quaternion, _randn(10, 3)


@call("tad_dftd3.dftd3", "tad-dftd3")
def dftd3_energy():
    from tad_dftd3 import dftd3

    def energy(numbers, positions, a1, s8, a2):
        return dftd3(numbers, positions, {"a1": a1, "s8": s8, "a2": a2})

    damping = (torch.tensor(value, requires_grad=True) for value in (0.4948, 0.7898, 5.7308))
    return energy, *_methanol(), *damping


@call("tad_dftd3.atomic_c6", "tad-dftd3")
def dftd3_atomic_c6():
    from tad_dftd3 import model, ncoord, reference

    table = reference.Reference(dtype=torch.float32)
    numbers, positions = _methanol()
    weights = model.weight_references(numbers, ncoord.cn_d3(numbers, positions), table)

    def c6(numbers, weights):
        return model.atomic_c6(numbers, weights, table)

    return c6, numbers, weights.detach().requires_grad_()


@call(
    "linear_attention_transformer.LinearAttentionTransformer",
    "linear-attention-transformer",
    is_handwritten=True,
)
def linear_attention_reversible():
    from linear_attention_transformer import LinearAttentionTransformer

    model = LinearAttentionTransformer(dim=8, depth=1, max_seq_len=8, heads=2, reversible=True)
    return model, _randn(2, 8, 8)


@call("linear_attention_transformer.ImageLinearAttention", "linear-attention-transformer")
def linear_attention_image():
    from linear_attention_transformer.images import ImageLinearAttention

    return ImageLinearAttention(chan=4, heads=2, key_dim=4, value_dim=4), _randn(1, 4, 6, 6)


@call("se3_transformer_pytorch.SE3Transformer", "se3-transformer-pytorch", is_handwritten=True)
def se3_transformer():
    import os

    os.environ.setdefault("CLEAR_CACHE", "1")  # keep the basis out of the home directory
    from se3_transformer_pytorch import SE3Transformer

    model = SE3Transformer(dim=4, heads=1, depth=1, dim_head=4, num_degrees=2, reversible=True)
    return model, _randn(1, 6, 4), torch.randn(1, 6, 3), torch.ones(1, 6, dtype=torch.bool)


@call("se3_transformer_pytorch.NormSE3", "se3-transformer-pytorch")
def se3_norm():
    from se3_transformer_pytorch.se3_transformer_pytorch import Fiber, NormSE3

    return NormSE3(Fiber.create(2, 4)), {"0": _randn(1, 6, 4, 1), "1": _randn(1, 6, 4, 3)}


@call("fairscale.checkpoint_wrapper", "fairscale", is_handwritten=True)
def fairscale_checkpoint_wrapper():
    from fairscale.nn import checkpoint_wrapper

    block = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 8))
    return checkpoint_wrapper(block), _randn(4, 8)


@call("fairscale.Top2Gate", "fairscale")
def fairscale_top2_gate():
    from fairscale.nn import Top2Gate

    return Top2Gate(8, 4), _randn(12, 8)


@call("complexPyTorch.ComplexConv2d", "complexPyTorch")
def complex_conv2d():
    from complexPyTorch.complexLayers import ComplexConv2d

    return _OnParts(ComplexConv2d(1, 3, 3)), _randn(2, 1, 6, 6), _randn(2, 1, 6, 6)


@call("complexPyTorch.ComplexBatchNorm2d", "complexPyTorch")
def complex_batch_norm2d():
    from complexPyTorch.complexLayers import ComplexBatchNorm2d

    return _OnParts(ComplexBatchNorm2d(3)), _randn(2, 3, 4, 4), _randn(2, 3, 4, 4)


@call("complexPyTorch.ComplexMaxPool2d", "complexPyTorch")
def complex_max_pool2d():
    from complexPyTorch.complexLayers import ComplexMaxPool2d

    return _OnParts(ComplexMaxPool2d(2, 2)), _randn(2, 2, 4, 4), _randn(2, 2, 4, 4)


@call("torch_fourier_slice.project_2d_to_1d", "torch-fourier-slice")
def fourier_slice_project():
    from torch_fourier_slice import project_2d_to_1d

    angles = torch.tensor([0.0, 30.0, 60.0]).deg2rad()
    cos, sin = angles.cos(), angles.sin()
    rotations = torch.stack([cos, -sin, sin, cos], dim=1).reshape(3, 2, 2)
    return project_2d_to_1d, _randn(12, 12), rotations


@call("torch_fourier_slice.backproject_2d_to_3d", "torch-fourier-slice")
def fourier_slice_backproject():
    from torch_fourier_slice import backproject_2d_to_3d

    return backproject_2d_to_3d, _randn(3, 6, 6), _rotations(3)


@call("g_mlp_pytorch.gMLPVision", "g-mlp-pytorch")
def gmlp_vision():
    from g_mlp_pytorch import gMLPVision

    model = gMLPVision(image_size=8, patch_size=4, num_classes=5, dim=8, depth=1)
    return model, _randn(1, 3, 8, 8)


@call("lambda_networks.LambdaLayer", "lambda-networks")
def lambda_layer():
    from lambda_networks import LambdaLayer

    return LambdaLayer(dim=4, dim_out=4, r=3, dim_k=4, heads=2, dim_u=1), _randn(1, 4, 6, 6)


@call("torchquad.Simpson", "torchquad")
def torchquad_simpson():
    from torchquad import Simpson

    def integral(coefficients, domain):
        def integrand(x):
            return torch.sin(x @ coefficients).sum(dim=1)

        return Simpson().integrate(integrand, dim=2, N=121, integration_domain=domain)

    return integral, _randn(2, 6), torch.tensor([[0.0, 1.0], [-1.0, 1.0]], requires_grad=True)


@call("torchquad.MonteCarlo", "torchquad")
def torchquad_monte_carlo():
    from torchquad import MonteCarlo

    def integral(coefficients, domain):
        def integrand(x):
            return torch.sin(x @ coefficients).sum(dim=1)

        return MonteCarlo().integrate(integrand, dim=2, N=200, integration_domain=domain)

    return integral, _randn(2, 6), torch.tensor([[0.0, 1.0], [-1.0, 1.0]], requires_grad=True)


@call("torch_image_interpolation.sample_image_2d", "torch-image-interpolation")
def interpolation_sample_image_2d():
    from torch_image_interpolation import sample_image_2d

    return sample_image_2d, _randn(8, 8), (7 * torch.rand(10, 2)).requires_grad_()


@call("cvxpylayers.CvxpyLayer.least_absolute", "cvxpylayers", is_handwritten=True)
def cvxpylayers_least_absolute():
    import cvxpy as cp
    from cvxpylayers.torch import CvxpyLayer

    x, matrix, target = cp.Variable(3), cp.Parameter((6, 3)), cp.Parameter(6)
    problem = cp.Problem(cp.Minimize(0.5 * cp.pnorm(matrix @ x - target, p=1)), [x >= 0])
    return CvxpyLayer(problem, parameters=[matrix, target], variables=[x]), _randn(6, 3), _randn(6)


@call("cvxpylayers.CvxpyLayer.softmax", "cvxpylayers", is_handwritten=True)
def cvxpylayers_softmax():
    import cvxpy as cp
    from cvxpylayers.torch import CvxpyLayer

    y, logits = cp.Variable(6), cp.Parameter(6)
    problem = cp.Problem(cp.Minimize(-logits @ y - cp.sum(cp.entr(y))), [cp.sum(y) == 1])
    return CvxpyLayer(problem, parameters=[logits], variables=[y]), _randn(3, 6)
