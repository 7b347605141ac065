"""Attention and position embeddings."""

import torch

from cases.outside.calls import Call, collector

CALLS: list[Call] = []
call = collector(CALLS)


@call("x_transformers.Attention", "x-transformers")
def x_transformers_attention():
    from x_transformers import Attention

    return Attention(dim=16, dim_head=8, heads=2, causal=True), torch.randn(
        2, 8, 16, requires_grad=True
    )


@call("x_transformers.Encoder", "x-transformers")
def x_transformers_encoder():
    from x_transformers import Encoder

    return Encoder(dim=16, depth=1, heads=2, attn_dim_head=8), torch.randn(
        2, 8, 16, requires_grad=True
    )


@call("rotary_embedding_torch.rotate_queries_or_keys", "rotary-embedding-torch")
def rotary_embedding_torch_rotate_queries_or_keys():
    from rotary_embedding_torch import RotaryEmbedding

    return RotaryEmbedding(dim=8).rotate_queries_or_keys, torch.randn(
        1, 2, 10, 16, requires_grad=True
    )


@call("reformer_pytorch.Reformer", "reformer-pytorch", is_handwritten=True)
def reformer_pytorch_reformer():
    from reformer_pytorch import Reformer

    model = Reformer(dim=16, depth=1, heads=2, bucket_size=4, n_hashes=2, causal=True)
    return model, torch.randn(1, 16, 16, requires_grad=True)


@call("reformer_pytorch.LSHAttention", "reformer-pytorch")
def reformer_pytorch_lsh_attention():
    from reformer_pytorch import LSHAttention

    return (
        LSHAttention(bucket_size=4, n_hashes=2, causal=True),
        torch.randn(2, 16, 8, requires_grad=True),
        torch.randn(2, 16, 8, requires_grad=True),
    )


@call("einops.einsum", "einops")
def einops_einsum():
    from einops import einsum

    return (
        einsum,
        torch.randn(2, 2, 6, 8, requires_grad=True),
        torch.randn(2, 2, 6, 8, requires_grad=True),
        "b h i d, b h j d -> b h i j",
    )
