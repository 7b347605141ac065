"""One natural call of each of these operators of flash-linear-attention."""

import torch
import torch.nn.functional as F
from fla import ops

from cases.libraries.examples import mapped, normal, single

BATCH, LENGTH, HEADS, WIDTH = 1, 24, 2, 32
SHAPE = (BATCH, LENGTH, HEADS, WIDTH)


def qkv(width=WIDTH):
    return [normal(BATCH, LENGTH, HEADS, width) for _ in range(3)]


def qkv_with_unit_keys():
    q, k, v = qkv()
    return q, mapped(lambda x: F.normalize(x, dim=-1), k), v


def log_decay(*shape):
    return mapped(lambda x: F.logsigmoid(x + 2), single(*shape))


def strength():
    return mapped(torch.sigmoid, normal(*SHAPE[:3]))


CALLS = {
    "chunk_simple_gla": lambda: (ops.chunk_simple_gla, *qkv(), log_decay(*SHAPE[:3])),
    "fused_chunk_simple_gla": lambda: (ops.fused_chunk_simple_gla, *qkv(), log_decay(*SHAPE[:3])),
    "fused_recurrent_simple_gla": lambda: (
        ops.fused_recurrent_simple_gla,
        *qkv(),
        log_decay(*SHAPE[:3]),
    ),
    "parallel_simple_gla": lambda: (ops.parallel_simple_gla, *qkv(), log_decay(*SHAPE[:3])),
    "chunk_gla": lambda: (ops.chunk_gla, *qkv(), log_decay(*SHAPE)),
    "fused_recurrent_gla": lambda: (ops.fused_recurrent_gla, *qkv(), log_decay(*SHAPE)),
    "chunk_retention": lambda: (ops.chunk_retention, *qkv()),
    "parallel_retention": lambda: (ops.parallel_retention, *qkv()),
    "chunk_linear_attn": lambda: (ops.chunk_linear_attn, *qkv()),
    "chunk_delta_rule": lambda: (ops.chunk_delta_rule, *qkv_with_unit_keys(), strength()),
    "fused_recurrent_delta_rule": lambda: (
        ops.fused_recurrent_delta_rule,
        *qkv_with_unit_keys(),
        strength(),
    ),
    "chunk_gated_delta_rule": lambda: (
        ops.chunk_gated_delta_rule,
        *qkv_with_unit_keys(),
        log_decay(*SHAPE[:3]),
        strength(),
    ),
    "fused_recurrent_hgrn": lambda: (
        ops.fused_recurrent_hgrn,
        normal(2, LENGTH, WIDTH),
        log_decay(2, LENGTH, WIDTH),
    ),
    "parallel_attn": lambda: (ops.parallel_attn, *qkv()),
    "parallel_forgetting_attn": lambda: (
        ops.parallel_forgetting_attn,
        *qkv(),
        log_decay(*SHAPE[:3]),
    ),
    "parallel_based": lambda: (ops.parallel_based, *qkv(16)),
}
