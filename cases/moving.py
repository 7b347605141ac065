"""Putting a call that was written for the CPU on another device."""

import copy
import inspect

import torch
from torch.utils._pytree import tree_map


def moved(value, device):
    """Tensors, modules and their methods, in any container. The originals stay where they are."""
    return value if device == "cpu" else tree_map(lambda each: _moved(each, device), value)


def _moved(value, device):
    if isinstance(value, torch.Tensor):
        return value.detach().to(device).requires_grad_(value.requires_grad)
    if isinstance(value, torch.nn.Module):
        return copy.deepcopy(value).to(device)
    if inspect.ismethod(value) and isinstance(value.__self__, torch.nn.Module):
        return getattr(_moved(value.__self__, device), value.__name__)
    return value
