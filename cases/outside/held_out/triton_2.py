"""Released Triton kernels with a backward, each called as on an NVIDIA GPU: the second set."""

import torch

from cases.outside.calls import Call, collector
from cases.outside.held_out.gpu_tensors import normal, random_labels, rotary_angles, routed
from cases.outside.held_out.submodules import submodule

CALLS: list[Call] = []
call = collector(CALLS)


@call("flash_attn.layer_norm_fn", "flash-attn", is_handwritten=True, eps=1e-5, prenorm=True)
def residual_layer_norm():
    layer_norm_fn = submodule("flash_attn.ops.triton.layer_norm").layer_norm_fn

    weight, bias = normal(128, std=0.1, mean=1.0), normal(128, std=0.1)
    return layer_norm_fn, normal(2, 16, 128), weight, bias, normal(2, 16, 128)


@call("flash_attn.cross_entropy_loss", "flash-attn", is_handwritten=True, lse_square_scale=1e-4)
def cross_entropy_with_z_loss():
    loss = submodule("flash_attn.ops.triton.cross_entropy").cross_entropy_loss

    labels = random_labels(128, 32)
    labels[:3] = -100
    return loss, normal(32, 128), labels


@call("flash_attn.apply_rotary_emb", "flash-attn", is_handwritten=True)
def rotary():
    apply_rotary_emb = submodule("flash_attn.layers.rotary").apply_rotary_emb

    angles = rotary_angles(16, 32)
    return apply_rotary_emb, normal(2, 16, 4, 32), angles.cos().bfloat16(), angles.sin().bfloat16()


@call("flash_attn.flash_attn_triton.flash_attn_func", "flash-attn", is_handwritten=True)
def causal_attention():
    flash_attn_func = submodule("flash_attn.flash_attn_triton").flash_attn_func

    bias, is_causal = None, True
    return flash_attn_func, *(normal(1, 32, 2, 64) for _ in "qkv"), bias, is_causal


@call("deepspeed.swiglu", "deepspeed", is_handwritten=True)
def swiglu_activation():
    from deepspeed.ops.triton_ops.swiglu_triton import swiglu

    return swiglu, normal(32, 128), normal(32, 128)


@call("deepspeed.fused_rms_norm", "deepspeed", is_handwritten=True, eps=1e-6)
def rms_norm():
    from deepspeed.ops.triton_ops.fused_rms_norm import fused_rms_norm

    return fused_rms_norm, normal(2, 16, 128), normal(128, std=0.1, mean=1.0)


@call("deepspeed.group_gemm_triton", "deepspeed", is_handwritten=True, trans_b=True)
def grouped_gemm():
    from deepspeed.ops.triton_ops.group_gemm_triton import group_gemm_triton

    ends = torch.tensor([12, 32, 41, 64], device="cuda", dtype=torch.int32)
    return group_gemm_triton, normal(64, 64), normal(4, 32, 64, std=0.1), ends


@call("deepspeed.vocab_parallel_kl_div", "deepspeed", is_handwritten=True)
def distillation_loss():
    from deepspeed.ops.triton_ops.vocab_parallel_ops import vocab_parallel_kl_div

    return vocab_parallel_kl_div, normal(2, 16, 128), normal(2, 16, 128).detach()


@call("axolotl.parallel_linear", "axolotl", is_handwritten=True)
def scattered_experts():
    kernels = submodule("axolotl.integrations.kernels.libs.scattermoe_lora.parallel_experts")

    def first_projection(tokens, weights, experts, order, ends):
        return kernels.parallel_linear(
            tokens, weights.transpose(1, 2), 2, experts, order, ends, grouped_out=True
        )

    experts, order = routed(32, 4, 2).indices.flatten().sort()
    ends = experts.bincount(minlength=4).cumsum(0)
    return first_projection, normal(32, 64), normal(4, 32, 64, std=0.1), experts, order, ends


@call("axolotl.sliding_attn", "axolotl", is_handwritten=True, sliding_window=16)
def sliding_attention_with_sinks():
    sliding_attn = submodule("axolotl.integrations.kernels.libs.dsv4.attention").sliding_attn

    q, k, v = normal(1, 2, 32, 64), normal(1, 1, 32, 64), normal(1, 1, 32, 64)
    return sliding_attn, q, k, v, normal(2)


@call("axolotl.LoRA_MLP", "axolotl", is_handwritten=True)
def lora_geglu_block():
    lora = submodule("axolotl.kernels.lora")

    gate, up, down = (normal(*shape, std=0.1).detach() for shape in [(96, 64), (96, 64), (64, 96)])

    def projection(weight, a, b):
        # No base bias, quantisation state, adapter bias or DoRA magnitude.
        return weight, None, None, a, b, 2.0, None, None

    def block(x, gate_a, gate_b, up_a, up_b, down_a, down_b):
        # The backward reuses the input's memory, so it is given an activation, not a leaf.
        return lora.LoRA_MLP.apply(
            x.clone(),
            None,
            *projection(gate, gate_a, gate_b),
            *projection(up, up_a, up_b),
            *projection(down, down_a, down_b),
            lora.geglu_forward,
            lora.geglu_backward,
            True,
        )

    shapes = [(8, 64), (96, 8), (8, 64), (96, 8), (8, 96), (64, 8)]
    return block, normal(2, 16, 64), *(normal(*shape, std=0.1) for shape in shapes)


@call("axolotl.selective_log_softmax", "axolotl", is_handwritten=True)
def token_log_probabilities():
    kernels = submodule("axolotl.monkeypatch.trainer.utils")

    return kernels.selective_log_softmax, normal(2, 16, 128), random_labels(128, 2, 16)


def _mlstm_inputs():
    """Queries, keys, values, and the input and forget gates before their activations."""
    return *(normal(1, 2, 64, 32) for _ in "qkv"), normal(1, 2, 64), normal(1, 2, 64, mean=3.0)


@call(
    "mlstm_kernels.mlstm_chunkwise__xl_chunk", "mlstm-kernels", is_handwritten=True, chunk_size=32
)
def chunkwise_mlstm():
    from mlstm_kernels.torch.chunkwise.triton_xl_chunk import mlstm_chunkwise__xl_chunk

    return mlstm_chunkwise__xl_chunk, *_mlstm_inputs()


@call("mlstm_kernels.mlstm_parallel__limit_headdim", "mlstm-kernels", is_handwritten=True)
def parallel_mlstm():
    from mlstm_kernels.torch.parallel.triton_limit_headdim import mlstm_parallel__limit_headdim

    return mlstm_parallel__limit_headdim, *_mlstm_inputs()


@call("accelerated_scan.scalar.scan", "accelerated-scan", is_handwritten=True)
def first_order_scan():
    from accelerated_scan.scalar import scan

    forget = torch.empty(2, 16, 64, device="cuda").uniform_(0.8, 1.0).requires_grad_()
    return scan, forget, normal(2, 16, 64, dtype=torch.float32)


@call("spikingjelly.LIFNode", "spikingjelly", is_handwritten=True)
def leaky_integrate_and_fire():
    from spikingjelly.activation_based.neuron import LIFNode

    neuron = LIFNode(tau=2.0, step_mode="m").to("cuda")

    def fire(currents):
        neuron.reset()
        return neuron(currents)

    return fire, normal(16, 4, 32, dtype=torch.float32, mean=1.0)


@call("verl.linear_cross_entropy", "verl", is_handwritten=True)
def log_probabilities_and_entropy():
    loss = submodule("verl.utils.kernel.linear_cross_entropy").linear_cross_entropy

    # The hidden size must be a multiple of 128.
    hidden, weight = normal(2, 16, 128), normal(128, 128, std=0.1)
    return loss, hidden, weight, random_labels(128, 2, 16), 1.0, "none"


@call("verl.QATLinear", "verl", is_handwritten=True)
def float4_aware_linear():
    qat = submodule("verl.utils.qat.linear")

    layer = qat.QATLinear(64, 64, mode=qat.QATMode.W4A16, device="cuda", dtype=torch.bfloat16)
    return layer, normal(2, 16, 64)


@call("megablocks.scatter", "megablocks", is_handwritten=True, top_k=2)
def combine_expert_outputs():
    scatter = submodule("megablocks.ops.scatter").scatter

    weights, experts = routed(32, 4, 2)
    experts, order = experts.flatten().sort()
    ends = experts.bincount(minlength=4).cumsum(0)
    weights = weights.flatten().bfloat16().requires_grad_()
    return scatter, normal(64, 64), order.int(), experts.int(), weights, ends.int()


@call("stk.sdd", "stanford-stk", is_handwritten=True)
def block_sparse_product():
    import stk

    # Two experts, each with one block of the only size that the kernels take, 128 by 128.
    block = torch.ones(128, 128, dtype=torch.float16)
    topology = stk.ops.to_sparse(torch.block_diag(block, block), blocking=128).to("cuda")

    def first_projection(tokens, weights):
        return stk.ops.sdd(tokens, weights.t(), topology).data

    tokens = normal(256, 128, dtype=torch.float16)
    return first_projection, tokens, normal(256, 128, dtype=torch.float16, std=0.1)
