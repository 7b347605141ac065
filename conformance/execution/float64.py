"""For a device that has no float64: whatever needs it runs on the CPU, oracles and all."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from conformance.devices import has_float64, kind_of
from conformance.generator.call import CallSpec
from conformance.trees import Tensors

_WIDE = (torch.float64, torch.complex128)
_WIDENING = ("double", "cdouble")
_AS_THEY_ARE = (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward)


class _Float64OnCpu(TorchFunctionMode):
    """It lies above autograd, so gradients follow each move back."""

    active: "_Float64OnCpu | None" = None

    def __init__(self, device: str) -> None:
        super().__init__()
        self._kind, self.is_paused = kind_of(device), False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_paused or func in _AS_THEY_ARE:
            return func(*args, **kwargs)
        given = tree_leaves((args, kwargs))
        tensors = [each for each in given if isinstance(each, torch.Tensor)]
        dtypes = [each for each in given if isinstance(each, torch.dtype)]
        if func is torch.Tensor.to:
            is_wide = (dtypes[0] if dtypes else tensors[-1].dtype) in _WIDE
        else:
            is_wide = func.__name__ in _WIDENING or any(e in _WIDE for e in dtypes)
            is_wide |= any(each.dtype in _WIDE for each in tensors)
            is_wide |= len({each.is_cpu for each in tensors}) > 1  # one was derived from float64
        if not is_wide:
            return func(*args, **kwargs)
        moved, moved_kwargs = tree_map(self._on_cpu, (args, kwargs))
        is_copied = bool(args) and isinstance(args[0], torch.Tensor) and moved[0] is not args[0]
        version = moved[0]._version if is_copied else 0
        result = func(*moved, **moved_kwargs)
        if is_copied and moved[0]._version > version:  # it works in place
            return args[0].copy_(moved[0])
        return result

    def _on_cpu(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.cpu()
        is_place = isinstance(value, torch.device | str) and str(value).split(":")[0] == self._kind
        return "cpu" if is_place else value


@contextmanager
def float64_on_cpu(device: str) -> Iterator[None]:
    if has_float64(device):
        yield
        return
    with _Float64OnCpu(device) as mode:
        _Float64OnCpu.active = mode
        try:
            yield
        finally:
            _Float64OnCpu.active = None


def lacks_float64() -> bool:
    """Whether the device on trial does."""
    return _Float64OnCpu.active is not None


def placed_for(call: CallSpec, inputs: Tensors) -> Tensors:
    """All on the CPU for a wide run, and each on its own device for any other."""
    if not lacks_float64():
        return inputs
    if _are_wide(inputs):
        return {name: each.cpu() for name, each in inputs.items()}
    return {k: v.to(call.device_of(k)) if k in call.slots else v for k, v in inputs.items()}


def native_unless_wide(inputs: Tensors) -> AbstractContextManager[None]:
    """The kernel on trial meets the device as it is."""
    mode = _Float64OnCpu.active
    return _paused(mode) if mode and not _are_wide(inputs) else nullcontext()


def _are_wide(inputs: Tensors) -> bool:
    return any(each.dtype in _WIDE for each in inputs.values())


@contextmanager
def _paused(mode: _Float64OnCpu) -> Iterator[None]:
    before, mode.is_paused = mode.is_paused, True
    try:
        yield
    finally:
        mode.is_paused = before
