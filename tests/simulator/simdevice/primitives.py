"""The primitives that behave as CUDA's do, and not as the CPU's."""

import torch

_order = torch.Generator()  # no seed of the user's reaches it


def _shuffle(length, axis):
    order = torch.randperm(length, generator=_order, device="cpu")
    return order, (slice(None),) * axis + (order,)


def index_add_(self, dim, index, source, *, alpha=1):
    """In a varying order, as with atomic additions."""
    if index.ndim == 1 and source.ndim and len(index) == source.shape[dim]:
        order, along_dim = _shuffle(len(index), dim % source.ndim)
        index, source = index[order], source[along_dim]
    return torch.index_add(self, dim, index, source, alpha=alpha, out=self)


def scatter_add_(self, dim, index, src):
    """In a varying order, as with atomic additions."""
    if index.ndim and index.ndim == src.ndim and index.shape[dim] <= src.shape[dim]:
        _, along_dim = _shuffle(index.shape[dim], dim % index.ndim)
        index, src = index[along_dim], src[along_dim]
    return torch.scatter_add(self, dim, index, src, out=self)


def native_dropout(x, p, train):
    """It draws for 16 bytes at a time, so its mask depends on the dtype."""
    if train is False or p == 1:
        return x * (train is False), torch.full_like(x, train is False, dtype=torch.bool)
    lanes = max(n for n in (1, 2, 4, 8) if n * x.element_size() <= 16 and x.numel() % n == 0)
    drawn = torch.rand(x.numel() // lanes, 8, dtype=torch.float32, device=x.device)
    mask = drawn[:, :lanes].reshape(x.shape) < 1 - p
    return x * mask * (1 / (1 - p)), mask


def lstm(x, states, weights, has_biases, layers, dropout, train, *options):
    """As with cuDNN, it has a backward only in training mode."""
    states, weights = ([each.cpu() for each in group] for group in (states, weights))
    outputs = torch.lstm(x.cpu(), states, weights, has_biases, layers, dropout, train, *options)
    if not train and any(output.requires_grad for output in outputs):
        message = "sim RNN backward can only be called in training mode"
        outputs = torch._C._functions.DelayedError(message, len(outputs))(*outputs)
    return tuple(output.to(x.device) for output in outputs)


OWN = {each.__name__: each for each in (index_add_, scatter_add_, native_dropout)}
