"""Solvers, implicit layers, binarisers, spikes, tomography, wavelets, activations, losses."""

import torch

from cases.outside.calls import Call, collector

CALLS: list[Call] = []
call = collector(CALLS)


def _randn(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def _rand(*shape):
    return torch.rand(shape, requires_grad=True)


@call("DominantSparseEigenAD.CGSubspace", "dominantsparseeigenad", is_handwritten=True)
def singular_conjugate_gradient():
    from DominantSparseEigenAD.CG import CGSubspace

    root = torch.randn(10, 10, dtype=torch.float64)
    values, vectors = torch.linalg.eigh(root + root.T)
    matrix = root + root.T - values[0] * torch.eye(10, dtype=torch.float64)
    null = vectors[:, 0].clone()
    right = torch.randn(10, dtype=torch.float64)
    right -= (null @ right) * null
    return CGSubspace.apply, matrix.requires_grad_(), right.requires_grad_(), null.requires_grad_()


@call("torchidl.ImplicitModel", "torchidl", is_handwritten=True)
def implicit_model():
    from torchidl import ImplicitModel

    return ImplicitModel(hidden_dim=10, input_dim=6, output_dim=3), _randn(4, 6)


@call("torchidl.ImplicitRNN", "torchidl", is_handwritten=True)
def implicit_recurrence():
    from torchidl import ImplicitRNN

    model = ImplicitRNN(input_dim=3, output_dim=2, hidden_dim=6, implicit_hidden_dim=8)
    return model, _randn(2, 5, 3)


@call("rebasin.Sinkhorn", "sinkhorn-rebasin", is_handwritten=True)
def implicit_sinkhorn():
    from rebasin.rebasinnet.sinkhorn import Sinkhorn

    return Sinkhorn.apply, _randn(6, 6), torch.ones(6), torch.ones(6), 20, 1.0


@call("bnn.BasicInputBinarizer", "bnn", is_handwritten=True)
def input_binariser():
    from bnn.ops import BasicInputBinarizer

    return BasicInputBinarizer(), _randn(2, 3, 4, 4)


@call("bnn.XNORWeightBinarizer", "bnn", is_handwritten=True)
def weight_binariser():
    from bnn.ops import XNORWeightBinarizer

    return XNORWeightBinarizer(), _randn(4, 3, 3, 3)


@call("omnibias.binarize", "omnibias-binary", is_handwritten=True, beta=2.0)
def surrogate_binariser():
    from omnibias.binary.torch.ops import binarize

    return binarize, torch.tensor([-0.8, 0.3, 1.2], requires_grad=True)


@call("omnibias.ternarize", "omnibias-binary", is_handwritten=True, beta=2.0)
def surrogate_ternariser():
    from omnibias.binary.torch.ops import ternarize

    return ternarize, _randn(4, 6)


@call("omnibias.kbit_quantize", "omnibias-binary", is_handwritten=True, bits=2, beta=2.0)
def surrogate_quantiser():
    from omnibias.binary.torch.ops import kbit_quantize

    return kbit_quantize, _randn(4, 6)


@call("rockpool.LIFTorch", "rockpool", is_handwritten=True)
def integrate_and_fire():
    from rockpool.nn.modules import LIFTorch

    return LIFTorch(4), _rand(2, 10, 4)


@call("rockpool.stochastic_rounding", "rockpool", is_handwritten=True, num_levels=16)
def stochastic_quantiser():
    from rockpool.transform.torch_transform import stochastic_rounding

    return stochastic_rounding, _randn(4, 6)


@call("rockpool.RateTorch", "rockpool")
def rate_neurons():
    from rockpool.nn.modules import RateTorch

    return RateTorch(4), _rand(2, 10, 4)


@call("sinkhorn_transformer.SinkhornTransformer", "sinkhorn-transformer", is_handwritten=True)
def reversible_transformer():
    from sinkhorn_transformer import SinkhornTransformer

    model = SinkhornTransformer(dim=8, depth=1, heads=2, bucket_size=4, reversible=True)
    return model, _randn(1, 16, 8)


@call("pytorch_logit_logic.SignedGeomean", "pytorch-logit-logic", is_handwritten=True)
def signed_geometric_mean():
    from pytorch_logit_logic.actfuns import SignedGeomean

    return SignedGeomean(), _randn(4, 8)


@call("pytorch_logit_logic.AIL_OR", "pytorch-logit-logic")
def approximate_logit_or():
    from pytorch_logit_logic.actfuns import AIL_OR

    return AIL_OR(), _randn(4, 8)


@call("torchtomo.ParallelBeam.adjoint", "torchtomo", is_handwritten=True)
def parallel_beam_adjoint():
    from torchtomo import ParallelBeam

    return ParallelBeam(img_size=16, n_angles=12, n_det=16).adjoint, _rand(1, 1, 12, 16)


@call("torchtomo.ParallelBeam.fbp", "torchtomo", filter_name="ramp")
def filtered_backprojection():
    from torchtomo import ParallelBeam, shepp_logan

    projector = ParallelBeam(img_size=16, n_angles=12, n_det=16)
    return projector.fbp, projector(shepp_logan(size=16)).requires_grad_()


@call("torchtomo.FanBeam", "torchtomo")
def fan_beam_projection():
    from torchtomo import FanBeam, shepp_logan

    return FanBeam(img_size=16, n_angles=12), shepp_logan(size=16).requires_grad_()


@call("torchortho.HermiteActivation", "torchortho")
def hermite_activation():
    from torchortho import HermiteActivation

    return HermiteActivation(5), _rand(7, 4, 3, 2)


@call("torchortho.FourierActivation", "torchortho")
def fourier_activation():
    from torchortho import FourierActivation

    return FourierActivation(degree=4), _randn(5, 10)


@call("torchortho.TropicalActivation", "torchortho")
def tropical_activation():
    from torchortho import TropicalActivation

    return TropicalActivation(degree=4), _randn(5, 10)


@call("torchwavelets.DWT2D", "torchwavelets")
def wavelet_transform():
    from torchwavelets import DWT2D

    return DWT2D(wave="db4", J=2, mode="symmetric"), _randn(1, 1, 32, 32)


@call("torchwavelets.dwt1d", "torchwavelets", wave="db6", level=3)
def signal_wavelet_transform():
    from torchwavelets import dwt1d

    return dwt1d, _randn(2, 2, 96)


@call("torchwavelets.ScatLayer", "torchwavelets")
def scattering():
    from torchwavelets import ScatLayer

    return ScatLayer(), _randn(1, 2, 16, 16)


@call("minimal_linop.LinOp", "minimal-linop")
def coherent_imaging():
    from minimal_linop import LinOpCrop, LinOpFft, LinOpMul

    crop = LinOpCrop(in_shape=(12, 12), out_shape=(6, 6))
    probe = LinOpMul(torch.randn(6, 6, dtype=torch.complex64))
    operator = LinOpFft(dim=(-2, -1)) @ probe @ crop
    return operator.apply, _randn(2, 12, 12, dtype=torch.complex64)


@call("imbalanced_losses.SoftmaxFocalLoss", "imbalanced-losses")
def focal_loss():
    from imbalanced_losses import SoftmaxFocalLoss

    return SoftmaxFocalLoss(gamma=2.0, reduction="mean"), _randn(32, 10), torch.randint(10, (32,))


@call("imbalanced_losses.SmoothAPLoss", "imbalanced-losses")
def average_precision_loss():
    from imbalanced_losses import SmoothAPLoss

    return SmoothAPLoss(num_classes=4), _randn(32, 4), torch.randint(4, (32,))


@call("imbalanced_losses.PAUCAtBudgetLoss", "imbalanced-losses")
def partial_auc_loss():
    from imbalanced_losses import PAUCAtBudgetLoss

    loss = PAUCAtBudgetLoss(num_classes=4, alpha=0.0, beta=0.005, queue_size=1024)
    return loss, _randn(256, 4), torch.randint(4, (256,))


@call("nsvq.NSVQ", "nsvq")
def noise_substitution_quantiser():
    from nsvq import NSVQ

    return NSVQ(num_embeddings=16, embedding_dim=8), _randn(20, 8)


@call("gated_state_spaces_pytorch.GSS", "gated-state-spaces-pytorch")
def gated_state_space():
    from gated_state_spaces_pytorch import GSS

    return GSS(dim=8, dim_expansion_factor=4, dss_kernel_N=8, dss_kernel_H=4), _randn(1, 16, 8)
