"""One natural call of each of Liger's kernels: the function, its arguments and its keywords."""

import liger_kernel.transformers.functional as liger
import torch
from liger_kernel.ops.experimental.embedding import LigerEmbeddingFunction

from cases.libraries.examples import labels, mapped, normal, single


def log_shares(*shape):
    return mapped(lambda x: x.log_softmax(-1), single(*shape))


def shares(*shape):
    return mapped(lambda x: x.softmax(-1), single(*shape))


def rotations(*shape):
    angles = torch.rand(*shape[:-1], shape[-1] // 2, device="cuda").mul(6).tile(2)
    return angles.cos().bfloat16(), angles.sin().bfloat16()


def weight(width):
    return mapped(lambda x: 1 + x, normal(width, scale=0.1))


CALLS = {
    "cross_entropy": lambda: (liger.liger_cross_entropy, single(6, 50), labels(6, 50)),
    "fused_linear_cross_entropy": lambda: (
        liger.liger_fused_linear_cross_entropy,
        normal(6, 32),
        normal(50, 32, scale=0.2),
        labels(6, 50),
    ),
    "fused_linear_jsd": lambda: (
        liger.liger_fused_linear_jsd,
        single(6, 16),
        single(40, 16, scale=0.2),
        single(6, 24).detach(),
        single(40, 24, scale=0.2).detach(),
    ),
    "fused_linear_kl_div": lambda: (
        liger.liger_fused_linear_kl_div,
        single(6, 16),
        single(40, 16, scale=0.2),
        shares(6, 40).detach(),
    ),
    "jsd": lambda: (liger.liger_jsd, log_shares(6, 40), log_shares(6, 40).detach()),
    "kl_div": lambda: (liger.liger_kl_div, log_shares(6, 40), shares(6, 40).detach()),
    "tvd": lambda: (liger.liger_tvd, shares(6, 40), shares(6, 40).detach()),
    "geglu": lambda: (liger.liger_geglu, normal(2, 4, 48), normal(2, 4, 48)),
    "swiglu": lambda: (liger.liger_swiglu, normal(2, 4, 48), normal(2, 4, 48)),
    "relu_squared": lambda: (liger.liger_relu_squared, normal(2, 4, 48)),
    "softmax": lambda: (liger.liger_softmax, normal(6, 48)),
    "sparsemax": lambda: (liger.liger_sparsemax, single(6, 48)),
    "rms_norm": lambda: (liger.liger_rms_norm, normal(2, 4, 64), weight(64), 1e-6),
    "fused_add_rms_norm": lambda: (
        liger.liger_fused_add_rms_norm,
        normal(2, 4, 64),
        normal(2, 4, 64),
        weight(64),
        1e-6,
    ),
    "modulated_rms_norm": lambda: (
        liger.liger_modulated_rms_norm,
        normal(2, 4, 64),
        weight(64),
        normal(2, 64, scale=0.1),
        normal(2, 64, scale=0.1),
    ),
    "layer_norm": lambda: (liger.liger_layer_norm, normal(2, 4, 64), weight(64), normal(64), 1e-6),
    "group_norm": lambda: (
        liger.liger_group_norm,
        single(2, 6, 20),
        single(6),
        single(6),
        6,
        3,
        1e-6,
    ),
    "poly_norm": lambda: (liger.liger_poly_norm, single(6, 64), single(3), single()),
    "dyt": lambda: (liger.liger_dyt, normal(2, 4, 64), normal(1), weight(64), normal(64)),
    "rope": lambda: (
        liger.liger_rope,
        normal(2, 4, 6, 16),
        normal(2, 2, 6, 16),
        *rotations(1, 6, 16),
    ),
    "qwen2vl_mrope": lambda: (
        liger.liger_qwen2vl_mrope,
        normal(2, 4, 6, 16),
        normal(2, 2, 6, 16),
        *rotations(3, 2, 6, 16),
        [2, 3, 3],
    ),
    "multi_token_attention": lambda: (
        liger.liger_multi_token_attention,
        single(2, 3, 8, 8),
        single(3, 3, 3, 3, scale=0.2),
        single(3),
        1,
        1,
    ),
    "fused_neighborhood_attention": lambda: (
        liger.liger_fused_neighborhood_attention,
        *(normal(1, 2, 12, 32) for _ in range(3)),
    ),
    "attn_res": lambda: (
        liger.liger_attn_res,
        normal(3, 2, 4, 32),
        normal(32, scale=0.2),
        weight(32),
    ),
    "mhc_coeffs": lambda: (
        liger.liger_mhc_coeffs,
        normal(2, 3, 4, 16),
        normal(64, 24, scale=0.1),
        single(24, scale=0.1),
        *(single() for _ in range(3)),
    ),
    "mhc_pre": lambda: (liger.liger_mhc_pre, normal(2, 3, 4, 32), single(2, 3, 4)),
    "mhc_post_res": lambda: (
        liger.liger_mhc_post_res,
        normal(2, 3, 4, 32),
        normal(2, 3, 32),
        single(2, 3, 4),
        single(2, 3, 4, 4),
    ),
    "embedding": lambda: (LigerEmbeddingFunction.apply, single(20, 32), labels(6, 20)),
}
