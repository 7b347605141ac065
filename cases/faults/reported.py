"""Small models of publicly reported faults. Some mechanisms are simplified or inferred."""

import torch
import torch.nn.functional as F

from cases.faults import eager, formulas, layouts, shapes, side_effects, values
from cases.faults.records import (
    Pair,
    attention_call,
    layer_norm_call,
    loss_call,
    matrix,
    normal,
    rms_norm_call,
    twins,
    uniform,
)

_LAYER_NORM = eager.layer_norm, layer_norm_call
_RMS_NORM = eager.rms_norm, rms_norm_call
_LOSS = eager.token_losses, loss_call
_ATTENTION = eager.attention, attention_call

REPORTED = [
    twins(
        "formula", formulas.LayerNormMeanTwice, *_LAYER_NORM, "tenstorrent/tt-metal/issues/53204"
    ),
    twins("formula", formulas.RmsNormNoWeightGradient, *_RMS_NORM, "unslothai/unsloth/issues/4533"),
    twins(
        "rank", shapes.LayerNormFlattensTrailingAxes, *_LAYER_NORM, "flagos-ai/FlagGems/issues/5392"
    ),
    twins(
        "cotangent value",
        formulas.TokenLossesFirstUpstream,
        *_LOSS,
        "linkedin/Liger-Kernel/pull/1298",
    ),
    twins(
        "cotangent value",
        formulas.AttentionDropsLse,
        *_ATTENTION,
        "Dao-AILab/flash-attention/issues/1817",
    ),
    twins(
        "cotangent layout",
        layouts.TokenLossesDenseCotangent,
        *_LOSS,
        "ROCm/TransformerEngine/pull/623",
    ),
    twins(
        "cotangent layout",
        layouts.AttentionChecksLastStride,
        *_ATTENTION,
        "Dao-AILab/flash-attention/issues/355",
    ),
    twins(
        "input layout",
        layouts.RmsNormUnitColumnStride,
        *_RMS_NORM,
        "ByteDance-Seed/VeOmni/pull/958",
    ),
    twins(
        "broadcast",
        shapes.FmodKeepsOneCopy,
        torch.fmod,
        lambda: (normal(4, 16), uniform(4, 16, low=0.5)),
        "Oneflow-Inc/oneflow/issues/8769",
    ),
    twins(
        "duplicates",
        values.LookupOverwrites,
        eager.lookup,
        lambda: (normal(10, 16), torch.tensor([1, 7, 4])),
        "pytorch/pytorch/issues/1631",
    ),
    twins(
        "negative dim",
        shapes.SoftmaxLosesNegativeAxis,
        eager.softmax,
        lambda: (normal(4, 16), 1),
        "SKaiNET-developers/SKaiNET/issues/863",
    ),
    twins(
        "zeros", values.CumprodDivides, eager.cumprod, matrix, "tensorflow/tensorflow/issues/119430"
    ),
    twins("ties", values.RowMaxPaysEveryTie, eager.row_max, matrix, "apache/mxnet/issues/18563"),
    twins("NaN", values.RmsNormRecoversItsInput, *_RMS_NORM, "ServiceNow/Fast-LLM/issues/220"),
    twins(
        "block tail",
        shapes.GatedScanLosesTheCarry,
        eager.gated_scan,
        lambda: (normal(2, 16), uniform(2, 16)),
        "fla-org/flash-linear-attention/issues/1142",
    ),
    twins("size", shapes.LayerNormLastBlockOnly, *_LAYER_NORM, "tenstorrent/tt-metal/pull/53215"),
    twins(
        "precision",
        shapes.RmsNormSumsInInputDtype,
        eager.rms_norm,
        lambda: rms_norm_call(torch.bfloat16),
        "linkedin/Liger-Kernel/pull/950",
    ),
    twins(
        "mutation",
        side_effects.RmsNormOverwritesCotangent,
        *_RMS_NORM,
        "linkedin/Liger-Kernel/pull/376",
    ),
    twins(
        "mutation", side_effects.TokenLossesOverwriteLogits, *_LOSS, "unslothai/unsloth/issues/5002"
    ),
    # The gradient is lost at some strides, whichever other inputs require one.
    twins(
        "subset",
        layouts.ProjectionAsksTheCopy,
        F.linear,
        lambda: (normal(2, 5, 16), normal(8, 16)),
        "verl-project/verl/pull/6913",
        check="layout",
    ),
    twins(
        "uninitialised",
        side_effects.FitRowsLeavesRowsUnwritten,
        eager.fit_rows,
        lambda: (normal(5, 16), 8),
        "pytorch/FBGEMM/pull/5754",
    ),
    twins(
        "complex",
        formulas.MatmulUnconjugated,
        torch.mm,
        lambda: (normal(4, 6, dtype=torch.complex64), normal(6, 5, dtype=torch.complex64)),
        "tensorflow/tensorflow/issues/4859",
    ),
    twins(
        "second order",
        formulas.SinhKeepsItsSlope,
        torch.sinh,
        matrix,
        "pytorch/pytorch/issues/58509",
        order=2,
    ),
    Pair(
        name="fused_mlp_keeps_activations",
        kind="state",
        faulty=side_effects.FusedMlpKeepsActivations(),
        repaired=side_effects.FusedMlp(),
        reference=side_effects.EagerMlp(),
        example=matrix,
        check="state",
        report="NVlabs/tiny-cuda-nn/issues/39",
    ),
]
