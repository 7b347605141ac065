"""Ordinary tensors for the examples, as code for a GPU would make them."""

import torch


def normal(*shape, dtype=torch.bfloat16, scale=1.0):
    return (scale * torch.randn(shape, device="cuda")).to(dtype).requires_grad_()


def single(*shape, scale=1.0):
    return normal(*shape, dtype=torch.float32, scale=scale)


def mapped(function, tensor):
    """Return a new leaf with the function's values."""
    return function(tensor.detach().float()).to(tensor.dtype).requires_grad_()


def labels(count, classes):
    return torch.randint(classes, (count,), device="cuda")
