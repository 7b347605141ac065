"""Faults that need an option, a shape or a state that the example does not have."""

import torch
from torch import Tensor

from cases.faults import assumptions, options
from cases.faults.records import Pair, matrix, normal


def wrapped(kind, kernels, example, report="", check="gradient") -> Pair:
    """The pair of `kernels`: a faulty function, its repaired twin and their reference."""
    roles = dict(zip(("faulty", "repaired", "reference"), kernels, strict=True))
    name = roles["faulty"].__name__
    return Pair(name=name, kind=kind, example=example, check=check, report=report, **roles)


def offsets(*bounds: int) -> Tensor:
    return torch.tensor(bounds, dtype=torch.int32)


def _packed_call():
    return *(normal(12, 2, 8) for _ in "qkv"), offsets(0, 5, 8, 12), offsets(0, 5, 8, 12), 5


BEHIND_OPTIONS = [
    wrapped(
        "option",
        (
            options.packed_attention_ignores_the_cap,
            options.packed_attention,
            options.eager_packed_attention,
        ),
        _packed_call,
        "Dao-AILab/flash-attention/pull/2544",
    ),
    wrapped(
        "option",
        (options.scan_reverses_before_cutting, options.scan, options.eager_scan),
        matrix,
        "Theano/Theano/pull/166",
    ),
    wrapped(
        "optional tensor",
        (
            options.logistic_loss_weighs_the_wrong_term,
            options.logistic_loss,
            options.eager_logistic_loss,
        ),
        lambda: (normal(4, 16), torch.rand(4, 16)),
        "PaddlePaddle/Paddle/pull/64253",
    ),
    wrapped(
        "three conditions",
        (
            options.grouped_scores_wrong_divisor,
            options.grouped_scores,
            options.eager_grouped_scores,
        ),
        lambda: (normal(4, 6, 8), normal(4, 6, 8)),
        "XunhaoLai/native-sparse-attention-triton/issues/27",
    ),
    wrapped(
        "random state",
        (options.sine_dropout_draws_again, options.sine_dropout, options.eager_sine_dropout),
        matrix,
        "openai/guided-diffusion/issues/167",
    ),
    wrapped(
        "stale cache",
        (
            assumptions.block_cumsum_stale_kernel,
            assumptions.block_cumsum,
            assumptions.eager_block_cumsum,
        ),
        lambda: (normal(4, 64),),
        "Dao-AILab/flash-attention/pull/2645",
    ),
    wrapped(
        "side buffer",
        (
            assumptions.projection_unwritten_placeholder,
            assumptions.projection,
            assumptions.eager_projection,
        ),
        lambda: (normal(4, 16), normal(8, 16)),
        "NVIDIA/TransformerEngine/pull/545",
        check="memory",
    ),
    wrapped(
        "shape",
        (assumptions.transpose_assumes_square, assumptions.transpose, assumptions.eager_transpose),
        lambda: (normal(8, 8),),
    ),
    wrapped(
        "shape",
        (
            assumptions.embedding_sums_in_input_dtype,
            assumptions.embedding,
            assumptions.eager_embedding,
        ),
        lambda: (normal(20, 16, dtype=torch.bfloat16), torch.randperm(20)[:16]),
        check="precision",
    ),
    wrapped(
        "shape",
        (
            assumptions.segment_sum_skips_empty_segments,
            assumptions.segment_sum,
            assumptions.eager_segment_sum,
        ),
        lambda: (normal(12, 16), offsets(0, 5, 8, 12)),
    ),
    Pair(
        name="frozen_batch_norm_forgets_the_mean",
        kind="state",
        faulty=assumptions.FrozenBatchNorm(assumptions._FrozenNormForgetsTheMean.apply).eval(),
        repaired=assumptions.FrozenBatchNorm(assumptions._FrozenNorm.apply).eval(),
        reference=assumptions.FrozenBatchNorm(assumptions._frozen_norm).eval(),
        example=matrix,
        check="gradient",
    ),
]
