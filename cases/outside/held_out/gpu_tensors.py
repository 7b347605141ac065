"""The tensors of the Triton sets' examples, as code for a GPU makes them."""

import torch


def normal(*shape, dtype=torch.bfloat16, std=1.0, mean=0.0):
    return (mean + std * torch.randn(shape, device="cuda", dtype=dtype)).requires_grad_()


def random_labels(vocabulary, *shape):
    return torch.randint(vocabulary, shape, device="cuda")


def rotary_angles(length, width):
    """Rotary angles, of shape (length, width / 2)."""
    frequencies = 10000.0 ** (-torch.arange(0, width, 2, device="cuda") / width)
    return torch.arange(length, device="cuda")[:, None] * frequencies


def routed(tokens, experts, top_k):
    """Each token's router weights and its chosen experts."""
    return torch.randn(tokens, experts, device="cuda").softmax(-1).topk(top_k)
