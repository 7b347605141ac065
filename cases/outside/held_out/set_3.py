"""Large-model training: recent model blocks, parallel layers, adapters, quantisers, RL losses."""

import torch
import torch.distributed as dist
from torch import nn

from cases.outside.calls import Call, collector

CALLS: list[Call] = []
call = collector(CALLS)

_TINY = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}


def _randn(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def _padding_mask():
    """Two sequences of six tokens; the second is padded on the right."""
    return torch.tensor([[1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0]])


def _group_of_one():
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return dist.group.WORLD


def _fairscale_model_parallel():
    from fairscale.nn.model_parallel import initialize

    _group_of_one()
    if not initialize.model_parallel_is_initialized():
        initialize.initialize_model_parallel(1)


@call("transformers.GptOssAttention", "transformers")
def attention_with_sinks():
    from transformers import GptOssConfig, GptOssModel
    from transformers.masking_utils import create_sliding_window_causal_mask

    config = GptOssConfig(
        **_TINY, head_dim=8, sliding_window=4, num_local_experts=4, num_experts_per_tok=2
    )
    model = GptOssModel(config)
    hidden, positions = _randn(2, 6, 16), torch.arange(6)[None]
    mask = create_sliding_window_causal_mask(
        config=model.config, inputs_embeds=hidden, attention_mask=_padding_mask(), cache=None
    )
    return model.layers[0].self_attn, hidden, model.rotary_emb(hidden, positions), mask


@call("transformers.Mistral4Attention", "transformers")
def latent_attention():
    from transformers import Mistral4Config, Mistral4Model
    from transformers.masking_utils import create_causal_mask

    config = Mistral4Config(
        **(_TINY | {"num_key_value_heads": 2}),
        kv_lora_rank=8,
        q_lora_rank=8,
        qk_rope_head_dim=4,
        qk_nope_head_dim=4,
        v_head_dim=8,
        moe_intermediate_size=8,
        n_routed_experts=4,
        num_experts_per_tok=2,
    )
    model = Mistral4Model(config)
    hidden, positions = _randn(2, 6, 16), torch.arange(6)[None]
    mask = create_causal_mask(
        config=model.config, inputs_embeds=hidden, attention_mask=_padding_mask(), cache=None
    )
    return model.layers[0].self_attn, hidden, model.rotary_emb(hidden, positions), mask, positions


@call("transformers.Gemma4TextDecoderLayer", "transformers")
def decoder_layer_with_per_layer_input():
    from transformers import Gemma4TextConfig, Gemma4TextModel
    from transformers.masking_utils import create_sliding_window_causal_mask

    config = Gemma4TextConfig(
        **_TINY,
        head_dim=8,
        sliding_window=4,
        vocab_size_per_layer_input=32,
        hidden_size_per_layer_input=4,
        layer_types=["sliding_attention", "full_attention"],
    )
    model = Gemma4TextModel(config)
    hidden, positions = _randn(2, 6, 16), torch.arange(6)[None]
    rotary = model.rotary_emb(hidden, positions, "sliding_attention")
    mask = create_sliding_window_causal_mask(
        config=model.config, inputs_embeds=hidden, attention_mask=None, cache=None
    )
    return model.layers[0], hidden, _randn(2, 6, 4), {}, rotary, mask, positions


@call("transformers.Qwen3NextGatedDeltaNet", "transformers")
def gated_delta_net():
    from transformers import Qwen3NextConfig
    from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextGatedDeltaNet

    config = Qwen3NextConfig(
        **_TINY,
        linear_key_head_dim=4,
        linear_value_head_dim=4,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
    )
    return Qwen3NextGatedDeltaNet(config, layer_idx=0), _randn(2, 6, 16)


@call("transformers.FalconH1Mixer", "transformers")
def state_space_mixer():
    from transformers import FalconH1Config, FalconH1Model

    config = FalconH1Config(
        **_TINY, mamba_d_ssm=16, mamba_n_heads=4, mamba_d_state=4, mamba_chunk_size=4
    )
    return FalconH1Model(config).layers[0].mamba, _randn(2, 6, 16)


@call("transformers.Lfm2ShortConv", "transformers")
def gated_short_convolution():
    from transformers import Lfm2Config
    from transformers.models.lfm2.modeling_lfm2 import Lfm2ShortConv

    config = Lfm2Config(**_TINY, layer_types=["conv", "full_attention"])
    return Lfm2ShortConv(config, layer_idx=0), _randn(2, 6, 16), None, _padding_mask()


@call("transformers.Glm4MoeMoE", "transformers")
def mixture_with_shared_expert():
    from transformers import Glm4MoeConfig, Glm4MoeModel

    config = Glm4MoeConfig(
        **_TINY, moe_intermediate_size=8, n_routed_experts=4, num_experts_per_tok=2
    )
    return Glm4MoeModel(config).layers[1].mlp, _randn(2, 6, 16)


@call("transformers.Llama4Router", "transformers")
def sigmoid_router():
    from transformers import Llama4TextConfig
    from transformers.models.llama4.modeling_llama4 import Llama4Router

    return Llama4Router(Llama4TextConfig(**_TINY, num_local_experts=4)), _randn(6, 16)


@call("transformers.OlmoHybridRMSNormGated", "transformers")
def gated_norm():
    from transformers.models.olmo_hybrid.modeling_olmo_hybrid import OlmoHybridRMSNormGated

    return OlmoHybridRMSNormGated(16), _randn(6, 16), _randn(6, 16)


@call("transformers.DeepseekV4HyperConnection", "transformers")
def hyper_connection():
    from transformers import DeepseekV4Config, DeepseekV4Model

    config = DeepseekV4Config(
        vocab_size=32,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=8,
        q_lora_rank=8,
        o_lora_rank=8,
        moe_intermediate_size=8,
        n_routed_experts=8,
    )
    return DeepseekV4Model(config).layers[0].attn_hc, _randn(2, 3, config.hc_mult, 16)


@call("fairscale.ColumnParallelLinear", "fairscale", is_handwritten=True)
def column_parallel_linear():
    from fairscale.nn.model_parallel import ColumnParallelLinear

    _fairscale_model_parallel()
    return ColumnParallelLinear(8, 12), _randn(2, 4, 8)


@call("fairscale.vocab_parallel_cross_entropy", "fairscale", is_handwritten=True)
def vocabulary_parallel_cross_entropy():
    from fairscale.nn.model_parallel import vocab_parallel_cross_entropy

    _fairscale_model_parallel()
    return vocab_parallel_cross_entropy, _randn(2, 4, 16), torch.randint(16, (2, 4))


@call("fairscale.MOELayer", "fairscale", is_handwritten=True)
def expert_parallel_layer():
    from fairscale.nn import MOELayer, Top2Gate

    experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))
    return MOELayer(Top2Gate(8, 4), experts, _group_of_one()), _randn(4, 4, 8)


@call("fairscale.checkpoint_wrapper", "fairscale", is_handwritten=True)
def checkpointed_feed_forward():
    from fairscale.nn import checkpoint_wrapper

    block = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Dropout(0.1), nn.Linear(16, 8))
    return checkpoint_wrapper(block), _randn(2, 4, 8)


@call("torchtitan.HiMidLoLinear", "torchtitan", is_handwritten=True)
def high_precision_linear():
    from torchtitan.models.common.linear.hi_mid_lo_linear import HiMidLoLinear

    layer = HiMidLoLinear.Config(in_features=16, out_features=4).build()
    return layer.to(torch.bfloat16), _randn(6, 16, dtype=torch.bfloat16)


@call("torchtitan.compute_logprobs", "torchtitan", is_handwritten=True)
def vocabulary_parallel_log_probabilities():
    from torchtitan.components.loss import compute_logprobs

    group = _group_of_one()

    def log_probabilities(logits, labels):
        return compute_logprobs(logits, labels, vocab_parallel_group=group, global_vocab_size=16)

    return log_probabilities, _randn(6, 16), torch.tensor([3, 0, 15, 7, -100, -100])


@call("torchtitan.ComplexRoPE", "torchtitan")
def complex_rotary_embedding():
    from torchtitan.models.common.rope import ComplexRoPE

    rope = ComplexRoPE.Config(dim=8, max_context_length=16).build()
    return rope, _randn(6, 2, 8), _randn(6, 1, 8), torch.arange(6)


@call("olmo_core.MoELinearRouter", "ai2-olmo-core")
def router_with_auxiliary_losses():
    from olmo_core.nn.moe.router import MoELinearRouter

    router = MoELinearRouter(
        d_model=16, num_experts=4, top_k=2, lb_loss_weight=0.01, z_loss_weight=0.001
    )
    return router, _randn(2, 6, 16)


@call("olmo_core.attach_auxiliary_loss", "ai2-olmo-core", is_handwritten=True)
def attached_auxiliary_loss():
    from olmo_core.ops import attach_auxiliary_loss

    return attach_auxiliary_loss, _randn(2, 4, 8), torch.tensor(0.3, requires_grad=True)


@call("olmo_core.cross_entropy_loss", "ai2-olmo-core", compute_z_loss=True)
def cross_entropy_with_z_loss():
    from olmo_core.nn.functional import cross_entropy_loss

    return cross_entropy_loss, _randn(6, 16), torch.tensor([3, 0, 15, 7, 9, -100])


@call("olmo_core.Attention", "ai2-olmo-core")
def attention_with_normalised_queries_and_keys():
    from olmo_core.nn.attention import Attention
    from olmo_core.nn.layer_norm import LayerNormConfig
    from olmo_core.nn.rope import RoPEConfig

    norm = LayerNormConfig(name="rms", bias=False)
    layer = Attention(d_model=16, n_heads=2, bias=False, rope=RoPEConfig(), qk_norm=norm)
    return layer, _randn(2, 6, 16)


@call("colossalai.GeLUFunction", "colossalai", is_handwritten=True)
def fused_bias_gelu():
    from colossalai.kernel.jit.bias_gelu import GeLUFunction

    return GeLUFunction.apply, _randn(2, 4, 8), _randn(8)


@call("colossalai.all_to_all_uneven", "colossalai", is_handwritten=True)
def uneven_all_to_all():
    from colossalai.moe._operation import all_to_all_uneven

    group = _group_of_one()

    def dispatch(tokens):
        return all_to_all_uneven(tokens, [6], [6], group)[0]

    return dispatch, _randn(6, 8)


@call("optimum.quanto.quantize_activation", "optimum-quanto", is_handwritten=True)
def quantised_activation():
    from optimum.quanto import absmax_scale, qint8, quantize_activation

    def round_trip(activation, scale):
        return quantize_activation(activation, qint8, scale).dequantize()

    activation = _randn(4, 8)
    return round_trip, activation, absmax_scale(activation.detach(), qint8)


@call("optimum.quanto.QLinear", "optimum-quanto", is_handwritten=True)
def quantisation_aware_linear():
    from optimum.quanto import QLinear, qint8

    return QLinear.from_module(nn.Linear(16, 8), weights=qint8), _randn(2, 4, 16)


@call("optimum.quanto.QConv2d", "optimum-quanto")
def frozen_quantised_convolution():
    from optimum.quanto import freeze, qint8, quantize

    model = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1))
    quantize(model, weights=qint8)
    freeze(model)
    return model[0], _randn(1, 3, 6, 6)


@call("hqq.HQQLinear", "hqq", is_handwritten=True)
def four_bit_linear():
    from hqq.core.quantize import BaseQuantizeConfig, HQQLinear

    config = BaseQuantizeConfig(nbits=4, group_size=8)
    layer = HQQLinear(nn.Linear(16, 8), config, compute_dtype=torch.float32, device="cpu")
    return layer, _randn(2, 4, 16)


@call("lycoris.LohaModule", "lycoris-lora", is_handwritten=True)
def hadamard_adapter():
    from lycoris.modules.loha import LohaModule

    base = nn.Linear(8, 12).requires_grad_(False)
    return LohaModule("adapter", base, lora_dim=2, alpha=1), _randn(4, 8)


@call("lycoris.LokrModule", "lycoris-lora")
def weight_decomposed_kronecker_adapter():
    from lycoris.modules.lokr import LokrModule

    base = nn.Linear(16, 16).requires_grad_(False)
    return LokrModule("adapter", base, lora_dim=1, factor=4, weight_decompose=True), _randn(4, 16)


@call("trl.selective_log_softmax", "trl")
def selected_log_probabilities():
    from trl.trainer.utils import selective_log_softmax

    return selective_log_softmax, _randn(2, 4, 16), torch.randint(16, (2, 4))


@call("trl.ChunkedLogProbFunction", "trl", is_handwritten=True)
def chunked_log_probabilities():
    from trl.kernels.chunked_logprob import ChunkedLogProbFunction

    targets = torch.randint(16, (6,))
    return ChunkedLogProbFunction.apply, _randn(6, 8), _randn(16, 8), None, targets, 0.7, 8


@call("trl.ChunkedDivergenceFunction", "trl", is_handwritten=True)
def chunked_distillation_loss():
    from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

    student = _randn(6, 8), _randn(16, 8), None
    teacher = torch.randn(6, 12), torch.randn(16, 12), None
    return ChunkedDivergenceFunction.apply, *student, *teacher, 0.5


@call("verl.FusedLinearForPPO", "verl", is_handwritten=True, temperature=0.7)
def fused_policy_head():
    from verl.utils.experimental.torch_functional import FusedLinearForPPO

    tokens = torch.randint(16, (2, 4))
    return FusedLinearForPPO(chunk_size=4), _randn(2, 4, 8), _randn(16, 8), tokens


@call("verl.TiledMLP", "verl", is_handwritten=True)
def tiled_feed_forward():
    from transformers import LlamaConfig
    from transformers.models.llama.modeling_llama import LlamaMLP
    from verl.models.transformers.tiled_mlp import TiledMLP

    mlp = LlamaMLP(LlamaConfig(**_TINY))
    return TiledMLP.apply, LlamaMLP.forward, mlp, _randn(2, 8, 16), 4, list(mlp.parameters())


@call("verl.compute_policy_loss", "verl", cliprange=0.2)
def clipped_policy_loss():
    from verl.trainer.ppo.core_algos import compute_policy_loss

    old = -1 - torch.rand(2, 6)
    new = (old + 0.2 * torch.randn(2, 6)).requires_grad_()
    return compute_policy_loss, old, new, torch.randn(2, 6), _padding_mask()


@call("diffusers.FluxTransformerBlock", "diffusers")
def dual_stream_block():
    from diffusers.models.transformers.transformer_flux import FluxTransformerBlock

    block = FluxTransformerBlock(dim=16, num_attention_heads=2, attention_head_dim=8)
    return block, _randn(1, 4, 16), _randn(1, 3, 16), _randn(1, 16)


@call("diffusers.ResnetBlock2D", "diffusers")
def time_conditioned_residual_block():
    from diffusers.models.resnet import ResnetBlock2D

    block = ResnetBlock2D(in_channels=4, out_channels=8, temb_channels=8, groups=2)
    return block, _randn(2, 4, 4, 4), _randn(2, 8)


@call("diffusers.VectorQuantizer", "diffusers")
def latent_codebook():
    from diffusers.models.autoencoders.vae import VectorQuantizer

    return VectorQuantizer(n_e=16, vq_embed_dim=4, beta=0.25), _randn(1, 4, 3, 3)


@call("torchscale.MultiheadAttention", "torchscale")
def sub_normalised_attention():
    from torchscale.architecture.config import EncoderConfig
    from torchscale.component.multihead_attention import MultiheadAttention

    layer = MultiheadAttention(EncoderConfig(), 8, 2, self_attention=True, subln=True)
    tokens = _randn(2, 6, 8)
    return layer, tokens, tokens, tokens


@call(
    "ring_attention_pytorch.ring_flash_attn",
    "ring-attention-pytorch",
    is_handwritten=True,
    causal=True,
    bucket_size=4,
)
def bucketed_flash_attention():
    from ring_attention_pytorch import ring_flash_attn

    return ring_flash_attn, _randn(1, 8, 2, 4), _randn(1, 8, 2, 4), _randn(1, 8, 2, 4)
