"""Models of public reports, written by a model that neither read nor ran the checker.

Each is known from an excerpt, so some mechanisms and signatures are simplified or inferred.
A `*_from` builder gives the kernel around a Function, or the eager reference if given none.
"""

import re

import torch

from cases.faults.records import Pair, loss_call, matrix, normal
from cases.faults.unseen import layers, norms, operators


def _pair(kind, build, faulty, example, report, reference=None):
    return Pair(
        name=re.sub("(?<=[a-z])(?=[A-Z])", "_", faulty.__name__).lower(),
        kind=kind,
        faulty=build(faulty),
        repaired=build(faulty.__base__),
        reference=reference or build(),
        example=example,
        check="gradient",
        report=report,
    )


def _heads():
    return normal(2, 2, 6, 8), normal(2, 2, 6, 8), normal(2, 2, 6, 8)


def _scan_call():
    forget = torch.polar(torch.rand(2, 3, 16), torch.randn(2, 3, 16))
    return forget.requires_grad_(), normal(2, 3, 16, dtype=torch.complex64)


def _solve_call():
    return (torch.rand(4, 4).tril() + 2 * torch.eye(4)).requires_grad_(), normal(4, 3)


UNSEEN = [
    _pair(
        "option",
        layers.avg_pool_from,
        layers.AvgPoolDividesByWholeKernel,
        lambda: (normal(2, 3, 8, 8), 2),
        "tracel-ai/burn/issues/5604",
    ),
    _pair(
        "option",
        layers.upsample_from,
        layers.UpsampleScansTooFewOutputs,
        lambda: (normal(2, 3, 8), 16),
        "flagos-ai/FlagGems/issues/5218",
        layers.eager_upsample,
    ),
    _pair(
        "option",
        layers.conv_from,
        layers.ConvRunsFirstPhaseOnly,
        lambda: (normal(2, 4, 8, 8), normal(6, 4, 3, 3), normal(6)),
        "ROCm/rocm-libraries/pull/7732",
    ),
    _pair(
        "formula",
        norms.group_norm_from,
        norms.GroupNormPicksGroupByRemainder,
        lambda: (normal(2, 8, 4, 4), 2, normal(8), normal(8)),
        "tenstorrent/tt-metal/pull/56202",
    ),
    _pair(
        "option",
        lambda function: norms.BatchNorm1d(function, 16),
        norms.BatchNormAlwaysTrains,
        matrix,
        "pytorch/xla/issues/913",  # issue 3361 there gives the mechanism
        torch.nn.BatchNorm1d(16),
    ),
    _pair(
        "option",
        norms.attention_from,
        norms.AttentionBackwardAlwaysCausal,
        lambda: (*_heads(), True, 8**-0.5),
        "triton-lang/triton/issues/4541",
    ),
    _pair(
        "formula",
        norms.window_attention_from,
        norms.WindowAttentionBackwardUnmasked,
        _heads,
        "meta-pytorch/MSLK/pull/263",
    ),
    _pair(
        "formula",
        norms.softmax_from,
        norms.SoftmaxCopiesItsCotangent,
        matrix,
        "pjreddie/darknet/pull/96",
    ),
    _pair(
        "size",
        layers.scan_from,
        layers.ComplexScanScalesTheBlock,
        _scan_call,
        "proger/accelerated-scan/pull/15",
    ),
    _pair(
        "option",
        operators.cross_entropy_from,
        operators.CrossEntropyAlwaysAverages,
        loss_call,
        "paiml/aprender/pull/2182",
    ),
    _pair(
        "cotangent value",
        operators.huber_from,
        operators.HuberIgnoresItsCotangent,
        lambda: (normal(4, 16), normal(4, 16), 1.0),
        "chainer/chainer/pull/1178",
    ),
    _pair(
        "formula",
        operators.scatter_from,
        operators.ScatterPaysReplacedRows,
        lambda: (normal(6, 4), torch.tensor([4, 0, 2]), normal(3, 4)),
        "PaddlePaddle/Paddle/pull/30604",
    ),
    _pair(
        "zeros",
        operators.scatter_mul_from,
        operators.ScatterMulDivides,
        lambda: (normal(4, 6), torch.tensor([0, 1, 0, 2, 1, 2])),
        "rusty1s/pytorch_scatter/issues/189",
    ),
    _pair(
        "option",
        operators.elu_from,
        operators.EluBranchesOnItsOutput,
        matrix,
        "pytorch/pytorch/issues/47671",
    ),
    _pair(
        "formula",
        operators.solve_from,
        operators.TriangularSolveDropsTheMatrix,
        _solve_call,
        "tensor4all/tenferro-rs/issues/772",
    ),
]
