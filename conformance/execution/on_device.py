"""What must be in place while generated inputs reach a device."""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from conformance.devices import has_float64, is_capturing, kind_of, watching
from conformance.dtypes import is_inexact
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


_CHECK_INDICES = """
    index _index_put_impl_ index_select index_add index_add_ index_copy index_copy_ index_fill_
    index_reduce index_reduce_ gather scatter scatter_ scatter_add scatter_add_ scatter_reduce
    scatter_reduce_ masked_scatter_ take put_ repeat_interleave max_unpool2d max_unpool3d
    embedding_renorm_ _embedding_bag _embedding_bag_forward_only nll_loss_forward
    nll_loss2d_forward multi_margin_loss multilabel_margin_loss_forward
""".split()
_CHECK_FLOATS = "binary_cross_entropy bernoulli_ multinomial poisson _assert_async".split()


@contextmanager
def assertions_on_cpu(device: str) -> Iterator[None]:
    if device == "cpu":
        yield
        return
    key = torch._C._dispatch_key_for_device(torch.device(device).type)
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # torch warns of any override
            for name in _CHECK_INDICES + _CHECK_FLOATS:
                for primitive in _overloads(name, key):
                    own = torch.library.get_kernel(primitive, key)
                    guarded = partial(_guarded, primitive, own, name in _CHECK_FLOATS, device)
                    library.impl(primitive, guarded, key, with_keyset=True, allow_override=True)
        yield


def _overloads(name: str, key: str) -> Iterator[Any]:
    packet = getattr(torch.ops.aten, name)
    for primitive in (getattr(packet, each) for each in packet.overloads()):
        is_dispatched = torch._C._dispatch_has_kernel(primitive.name())
        if is_dispatched and all(map(primitive.has_kernel_for_dispatch_key, _keys("CPU", key))):
            yield primitive


def _keys(*names: str) -> list[Any]:
    return [getattr(torch.DispatchKey, each) for each in names]


def _guarded(
    primitive: Any, own: Any, reads_floats: bool, device: str, keys: Any, *args: Any, **kwargs: Any
) -> Any:
    if not is_capturing(device):
        on_cpu = tree_map(partial(_stand_in, reads_floats), (args, kwargs))
        state = torch.get_rng_state()
        with suppress(NotImplementedError):  # the CPU lacks this dtype
            primitive(*on_cpu[0], **on_cpu[1])
        torch.set_rng_state(state)
    return own.call_boxed(keys, *args, **kwargs)


def _stand_in(reads_floats: bool, value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return None if isinstance(value, torch.Generator) else value
    if is_inexact(value.dtype) and not reads_floats:  # so a large table is never copied
        return torch.empty(value.shape, dtype=value.dtype, device="cpu")
    return value.to("cpu", copy=True)


@contextmanager
def on_device(device: str) -> Iterator[None]:
    with watching(device), assertions_on_cpu(device), float64_on_cpu(device):
        yield
