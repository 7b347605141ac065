"""A model that neither read nor ran the checker rebuilt this second set of public reports.

The reports were taken in the order that searches for wrong gradients returned them. Each is known
from an excerpt, so some mechanisms and signatures are simplified or inferred. A `*_from` builder
gives the kernel around a Function, or the eager reference if it is given none.
"""

import re

import torch
import torch.nn.functional as F

from cases.faults.records import Pair, loss_call, matrix, normal, two_matrices, uniform
from cases.faults.unseen_2 import layers, operators, recurrences


def _pair(kind, build, faulty, example, report, check="gradient"):
    return Pair(
        name=re.sub("(?<=[a-z])(?=[A-Z])", "_", faulty.__name__).lower(),
        kind=kind,
        faulty=build(faulty),
        repaired=build(faulty.__base__),
        reference=build(),
        example=example,
        check=check,
        report=report,
    )


def _leaves(*tensors):
    return tuple(t.requires_grad_() for t in tensors)


def _scan_call():
    dt, rate = _leaves(F.softplus(torch.randn(2, 16, 2) - 4), -torch.rand(2).exp())
    return normal(2, 16, 2, 8), dt, rate, normal(2, 16, 1, 4), normal(2, 16, 1, 4)


def _delta_rule_call():
    q, k = F.normalize(torch.randn(2, 2, 8, 2, 4), dim=-1)
    v, g = torch.randn(2, 8, 2, 4), F.logsigmoid(torch.randn(2, 8, 2, 4))
    return _leaves(q.clone(), k.clone(), v, g, torch.randn(2, 8, 2).sigmoid())


def _moe_call():
    weights, index = torch.randn(6, 4).softmax(1).topk(2)
    projections = _leaves(torch.randn(4, 32, 8) / 4, torch.randn(4, 8, 16) / 4)
    return normal(6, 8), *projections, index, weights.requires_grad_()


def _rnn_call():
    return normal(5, 2, 4), *_leaves(torch.randn(8, 4) / 4, torch.randn(8, 8) / 4), normal(8)


UNSEEN: list[Pair] = [
    _pair(
        "cotangent value",
        operators.total_scores_from,
        operators.TotalScoresReturnsPosteriors,
        lambda: (normal(2, 5, 3),),
        "k2-fsa/k2/issues/341",
    ),
    _pair(
        "size",
        recurrences.chunk_scan_from,
        recurrences.ChunkScanClearsTheNextBlock,
        _scan_call,
        "state-spaces/mamba/pull/537",
    ),
    _pair(
        "size",
        layers.volume_conv_from,
        layers.VolumeConvStoresAtOutputDepth,
        lambda: (normal(2, 3, 1, 8, 8), normal(4, 3, 1, 3, 3)),
        "NervanaSystems/neon/issues/111",
    ),
    _pair(
        "cotangent layout",
        operators.two_products_from,
        operators.TwoProductsAssumesPackedCotangents,
        lambda: (normal(4, 16), normal(16)),
        "pytorch/pytorch/issues/194719",  # pull request 195210 there gives the mechanism
        check="layout",
    ),
    _pair(
        "uninitialised",
        operators.take_from,
        operators.TakeClearsOnlyForFirstAxis,
        lambda: (normal(6, 4), torch.tensor([4, 0, 2])),
        "apache/mxnet/issues/19817",  # pull request 20166 there gives the mechanism
        check="memory",
    ),
    _pair(
        "option",
        recurrences.delta_rule_from,
        recurrences.ShardedDeltaRuleSendsWithFirstGates,
        _delta_rule_call,
        "fla-org/flash-linear-attention/issues/1115",
    ),
    _pair(
        "formula",
        layers.moe_from,
        layers.FusedMoeKeepsOneOfTwoProducts,
        _moe_call,
        "linkedin/Liger-Kernel/pull/1413",
    ),
    _pair(
        "formula",
        operators.mse_loss_from,
        operators.MseLossReadsPastItsCotangent,
        two_matrices,
        "flagos-ai/FlagGems/issues/5212",
    ),
    _pair(
        "option",
        operators.sequence_mask_from,
        operators.SequenceMaskFillsItsGradient,
        lambda: (normal(5, 3, 4), torch.tensor([5, 2, 3]), True),
        "apache/mxnet/pull/4986",
    ),
    _pair(
        "size",
        operators.isotonic_from,
        operators.IsotonicTakesFirstAxisForBatch,
        matrix,
        "tensorflow/tensorflow/pull/127475",  # pull request 127550 there gives the mechanism
    ),
    _pair(
        "zeros",
        operators.covariance_product_from,
        operators.CovarianceProductDividesByEachPart,
        lambda: (uniform(2, 6, 6, low=0.1),),
        "SheffieldML/GPy/pull/174",
    ),
    _pair(
        "formula",
        recurrences.rnn_from,
        recurrences.TanhRnnCarriesNothingBack,
        _rnn_call,
        "qixianbiao/RNN/issues/2",
    ),
    _pair(
        "size",
        operators.weighted_softmax_loss_from,
        operators.WeightedSoftmaxLossScalesLaterSamples,
        lambda: (*loss_call(), 2.0),
        "shicai/Weighted_Softmax_Loss/issues/1",
    ),
    _pair(
        "formula",
        layers.dilated_conv_from,
        layers.DilatedConvLosesOverlappingWrites,
        lambda: (normal(2, 16, 4), normal(3, 4), 1),
        "jmschrei/cherimoya/issues/25",
    ),
    _pair(
        "uninitialised",
        layers.swiglu_from,
        layers.ScaledSwigluStoresEveryRowFirst,
        lambda: (normal(4, 16), uniform(4)),
        "ByteDance-Seed/Triton-distributed/pull/185",
        check="memory",
    ),
]
