"""Running one call by hand, for tests of stated values."""

import torch


def leaf(values, dtype=torch.float64):
    return torch.tensor(values, dtype=dtype, requires_grad=True)


def vjp(output, inputs, cotangent=None):
    """The gradients as lists. The cotangent defaults to ones."""
    if cotangent is None:
        cotangent = torch.ones_like(output)
    gradients = torch.autograd.grad(output, inputs, torch.as_tensor(cotangent, dtype=output.dtype))
    lists = [gradient.tolist() for gradient in gradients]
    return lists[0] if isinstance(inputs, torch.Tensor) else lists
