"""Released Triton kernels with a backward, each called as on an NVIDIA GPU: the first set."""

import os

import torch
import torch.utils.cpp_extension
from torch import nn

from cases.outside.calls import Call, collector
from cases.outside.held_out.gpu_tensors import normal, random_labels, rotary_angles, routed
from cases.outside.held_out.submodules import bare_package, submodule

CALLS: list[Call] = []
call = collector(CALLS)

# Emulation supplies neither `nvidia-smi` nor the toolkit, which two of these packages look for.
os.environ["GEMS_VENDOR"] = "nvidia"
torch.utils.cpp_extension.CUDA_HOME = torch.utils.cpp_extension.CUDA_HOME or "cuda"


def _unsloth(name):
    bare_package("unsloth_zoo.temporary_patches")
    device_type = submodule("unsloth.device_type").DEVICE_TYPE
    # The kernels' modules read this constant from the top-level packages.
    bare_package("unsloth").DEVICE_TYPE = bare_package("unsloth_zoo").DEVICE_TYPE = device_type
    return submodule(f"unsloth.kernels.{name}")


@call("unsloth.fast_rms_layernorm", "unsloth", is_handwritten=True)
def unsloth_rms_norm():
    fast_rms_layernorm = _unsloth("rms_layernorm").fast_rms_layernorm

    # Unsloth trains adapters, so the norm's weight is frozen.
    norm = nn.RMSNorm(128, eps=1e-6, device="cuda", dtype=torch.bfloat16).requires_grad_(False)
    nn.init.normal_(norm.weight, mean=1.0, std=0.1)
    return lambda hidden: fast_rms_layernorm(norm, hidden), normal(2, 16, 128)


@call("unsloth.fast_cross_entropy_loss", "unsloth", is_handwritten=True)
def unsloth_cross_entropy():
    loss = _unsloth("cross_entropy_loss").fast_cross_entropy_loss

    labels = random_labels(128, 2, 16)
    labels[:, :3] = -100
    return loss, normal(2, 16, 128), labels


@call("unsloth.fast_rope_embedding", "unsloth", is_handwritten=True)
def unsloth_rotary():
    fast_rope_embedding = _unsloth("rope_embedding").fast_rope_embedding

    def rotate(q, k, cos, sin):
        # The kernel may write in place, so it is given activations, not leaves.
        return fast_rope_embedding(q.clone().transpose(1, 2), k.clone().transpose(1, 2), cos, sin)

    angles = rotary_angles(16, 32).repeat(1, 2)
    q, k = normal(2, 16, 4, 32), normal(2, 16, 2, 32)
    return rotate, q, k, angles.cos().bfloat16(), angles.sin().bfloat16()


@call("unsloth.grouped_gemm", "unsloth", is_handwritten=True)
def unsloth_grouped_gemm():
    interface = _unsloth("moe.grouped_gemm.interface")

    def first_projection(tokens, weights, counts, order):
        return interface.grouped_gemm(
            tokens,
            weights,
            counts,
            topk=2,
            gather_indices=order,
            permute_x=True,
            kernel_config_fwd=interface.KernelConfigForward(),
            kernel_config_bwd_dX=interface.KernelConfigBackward_dX(),
            kernel_config_bwd_dW=interface.KernelConfigBackward_dW(),
        )

    experts = routed(32, 4, 2).indices.flatten()
    counts, order = experts.bincount(minlength=4).int(), experts.argsort(stable=True)
    return first_projection, normal(32, 64), normal(4, 32, 64, std=0.1), counts, order


@call("mamba_ssm.mamba_chunk_scan_combined", "mamba-ssm", is_handwritten=True)
def mamba_2_scan():
    ssd = submodule("mamba_ssm.ops.triton.ssd_combined")

    def scan(x, dt, A, B, C, D, dt_bias):
        return ssd.mamba_chunk_scan_combined(
            x, dt, A, B, C, chunk_size=32, D=D, dt_bias=dt_bias, dt_softplus=True
        )

    x, dt = normal(1, 64, 2, 32), normal(1, 64, 2)
    A = torch.empty(2, device="cuda").uniform_(-16, -1).requires_grad_()
    B, C = normal(1, 64, 1, 16), normal(1, 64, 1, 16)
    D, dt_bias = normal(2, dtype=torch.float32), normal(2, dtype=torch.float32, mean=-4.0)
    return scan, x, dt, A, B, C, D, dt_bias


@call("mamba_ssm.mamba3_siso_combined", "mamba-ssm", is_handwritten=True)
def mamba_3_scan():
    kernels = submodule("mamba_ssm.ops.triton.mamba3.mamba3_siso_combined")

    q, k, v = normal(1, 64, 1, 64), normal(1, 64, 1, 64), normal(1, 64, 2, 32)
    dt = torch.empty(1, 2, 64, device="cuda").uniform_(0.001, 0.1)
    log_decay = (-dt * torch.empty_like(dt).uniform_(0.5, 2.0)).requires_grad_()
    trapezoid = torch.rand(1, 2, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    biases = (normal(2, 64, dtype=torch.float32, std=0.1, mean=1.0) for _ in "qk")
    angles, skip = normal(1, 64, 2, 16), normal(2, dtype=torch.float32)
    steps = log_decay, dt.requires_grad_(), trapezoid
    return kernels.mamba3_siso_combined, q, k, v, *steps, *biases, angles, skip


@call("mamba_ssm.rmsnorm_fn", "mamba-ssm", is_handwritten=True, eps=1e-5, norm_before_gate=False)
def mamba_gated_rms_norm():
    rmsnorm_fn = submodule("mamba_ssm.ops.triton.layernorm_gated").rmsnorm_fn

    return rmsnorm_fn, normal(2, 16, 128), normal(128, std=0.1, mean=1.0), None, normal(2, 16, 128)


@call("mamba_ssm.swiglu", "mamba-ssm", is_handwritten=True)
def mamba_swiglu():
    return submodule("mamba_ssm.ops.triton.k_activations").swiglu, normal(2, 16, 128)


@call("flag_gems.scaled_dot_product_attention", "flag-gems", is_handwritten=True, is_causal=True)
def gems_attention():
    from flag_gems import scaled_dot_product_attention

    return scaled_dot_product_attention, *(normal(1, 2, 64, 32) for _ in "qkv")


@call("flag_gems.gelu_and_mul", "flag-gems", is_handwritten=True, approximate="tanh")
def gems_geglu():
    from flag_gems import gelu_and_mul

    return gelu_and_mul, normal(32, 128), normal(32, 128)


@call("flag_gems.conv2d", "flag-gems", is_handwritten=True, padding=1)
def gems_convolution():
    from flag_gems import conv2d

    images = normal(2, 16, 8, 8, dtype=torch.float32)
    weight = normal(16, 16, 3, 3, dtype=torch.float32, std=0.1)
    return conv2d, images, weight, normal(16, dtype=torch.float32, std=0.1)


@call("flag_gems.instance_norm", "flag-gems", is_handwritten=True)
def gems_instance_norm():
    from flag_gems import instance_norm

    images = normal(2, 8, 12, 12, dtype=torch.float32)
    weight = normal(8, dtype=torch.float32, std=0.1, mean=1.0)
    return instance_norm, images, weight, normal(8, dtype=torch.float32, std=0.1)


@call(
    "cut_cross_entropy.linear_cross_entropy", "cut-cross-entropy", is_handwritten=True, shift=True
)
def cut_linear_cross_entropy():
    from cut_cross_entropy import linear_cross_entropy

    return (
        linear_cross_entropy,
        normal(2, 16, 64),
        normal(128, 64, std=0.1),
        random_labels(128, 2, 16),
    )


@call("trifast.triangle_attention", "trifast", is_handwritten=True)
def triangle_self_attention():
    from trifast import triangle_attention

    q, k, v = (normal(1, 1, 16, 16, 32) for _ in "qkv")
    is_padding = torch.zeros(1, 16, 16, device="cuda", dtype=torch.bool)
    is_padding[..., 14:] = True
    return triangle_attention, q, k, v, normal(1, 1, 16, 16), is_padding


@call(
    "native_sparse_attention_pytorch.native_sparse_attend",
    "native-sparse-attention-pytorch",
    is_handwritten=True,
)
def native_sparse_attention():
    kernels = submodule("native_sparse_attention_pytorch.triton_native_sparse_attention")

    q, k, v = normal(1, 2, 64, 64), normal(1, 1, 64, 64), normal(1, 1, 64, 64)
    # Each query selects up to two of the blocks before its own.
    is_earlier = torch.arange(4, device="cuda") < torch.arange(64, device="cuda")[:, None] // 16
    importance, blocks = (torch.rand(1, 1, 64, 4, device="cuda") * is_earlier).topk(2)
    return kernels.native_sparse_attend, q, k, v, 16, blocks, importance > 0


@call("torchao.Int8MixedPrecisionTrainingLinear", "torchao", is_handwritten=True)
def int8_linear():
    from torchao.prototype.quantized_training.int8_mixed_precision import (
        Int8MixedPrecisionTrainingConfig,
        Int8MixedPrecisionTrainingLinear,
    )

    layer = Int8MixedPrecisionTrainingLinear(
        64, 64, config=Int8MixedPrecisionTrainingConfig(), device="cuda", dtype=torch.bfloat16
    )
    return layer, normal(2, 32, 64)


@call("torchao.Float8BlockwiseLinear", "torchao", is_handwritten=True)
def float8_blockwise_linear():
    from torchao.prototype.blockwise_fp8_training.linear import Float8BlockwiseLinear

    # Every dimension is a multiple of the scaling block, 128.
    layer = Float8BlockwiseLinear(128, 128, bias=False, device="cuda", use_triton=True)
    return layer.bfloat16(), normal(1, 128, 128)


@call("flashrnn.flashrnn", "flashrnn", is_handwritten=True, function="lstm", backend="triton_fused")
def fused_lstm():
    from flashrnn import flashrnn

    # (batch, time, gates, heads, width); the kernel works on 16 sequences at a time.
    inputs = normal(16, 16, 4, 1, 16)
    return flashrnn, inputs, normal(4, 1, 16, 16, std=0.25), normal(4, 1, 16, std=0.1)


@call("megatron.fused_apply_mla_rope_for_q", "megatron-core", is_handwritten=True)
def latent_attention_rotary():
    from megatron.core.fusions import fused_mla_yarn_rope_apply as kernels

    def rotate(q, cos, sin):
        # The kernel writes in place, so it is given an activation, not a leaf.
        return kernels.fused_apply_mla_rope_for_q(q.clone(), cos, sin, qk_head_dim=32, emb_dim=16)

    angles = rotary_angles(16, 16).repeat(1, 2)[:, None, None]
    return rotate, normal(16, 2, 4, 48), angles.cos().bfloat16(), angles.sin().bfloat16()


@call("xformers.scaled_index_add", "xformers", is_handwritten=True)
def stochastic_depth_residual():
    import xformers  # noqa: F401

    bare_package("xformers.ops")
    from xformers.ops.indexing import scaled_index_add

    def add_residual(x, kept, residual, layer_scale):
        # The kernel writes in place, so it is given an activation, not a leaf.
        return scaled_index_add(x.clone(), kept, residual, scaling=layer_scale, alpha=2.0)

    x, residual = normal(4, 16, 64, dtype=torch.float16), normal(2, 16, 64, dtype=torch.float16)
    kept = torch.randperm(4, device="cuda")[:2]
    return add_residual, x, kept, residual, normal(64, dtype=torch.float16)
