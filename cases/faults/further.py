"""The reported kinds of fault, on other operators."""

import torch
import torch.nn.functional as F

from cases.faults import eager, formulas, layouts, shapes, side_effects, values
from cases.faults.records import linear_call, matrix, normal, twins, two_matrices

FURTHER = [
    twins("formula", formulas.TanhGeluForgetsThePower, eager.tanh_gelu, matrix),
    twins("formula", formulas.SwigluSwapped, eager.swiglu, two_matrices),
    twins("rank", shapes.SoftmaxSumsAxisOne, eager.softmax, matrix),
    twins("cotangent value", formulas.SquaredErrorAssumesItIsLast, F.mse_loss, two_matrices),
    twins(
        "cotangent value",
        formulas.AddRmsNormDropsTheStream,
        eager.add_rms_norm,
        lambda: (*two_matrices(), normal(16)),
    ),
    twins("cotangent layout", layouts.SiluDenseCotangent, F.silu, matrix),
    twins("input layout", layouts.SwigluSavesTheStridedGate, eager.swiglu, two_matrices),
    twins("broadcast", shapes.ProductAveragesCopies, torch.mul, two_matrices),
    twins(
        "duplicates",
        values.GatherOverwrites,
        eager.gather,
        lambda: (normal(4, 16), torch.randn(4, 16).topk(3).indices),
    ),
    twins(
        "negative dim", shapes.CumsumMissesNegativeAxis, torch.cumsum, lambda: (normal(4, 16), 1)
    ),
    twins("zeros", values.RowNormDividesByZero, eager.row_norm, matrix),
    twins("ties", values.MaximumPaysBoth, torch.maximum, two_matrices),
    twins("NaN", values.SoftplusOverflows, F.softplus, matrix),
    twins("block tail", shapes.LinearSkipsTheLastRows, F.linear, linear_call),
    twins("size", shapes.RowMaxByteIndex, eager.row_max, matrix),
    twins(
        "precision", shapes.LinearSumsBiasInInputDtype, F.linear, lambda: linear_call(torch.float16)
    ),
    twins("mutation", side_effects.SoftmaxShiftsItsInput, eager.softmax, matrix),
    twins("subset", side_effects.LinearBiasFollowsWeight, F.linear, linear_call),
    twins("uninitialised", side_effects.PoolPairsLeavesTheOddColumn, eager.pool_pairs, matrix),
    twins(
        "complex",
        formulas.SineUnconjugated,
        torch.sin,
        lambda: (normal(4, 16, dtype=torch.complex64),),
    ),
    twins("second order", formulas.SiluReusesItsSigmoid, F.silu, matrix, order=2),
    twins("state", side_effects.SiluReturnsItsWorkspace, F.silu, matrix),
    twins("state", side_effects.TanhScalesItsSlopeInPlace, torch.tanh, matrix),
]
