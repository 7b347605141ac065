"""The two safeguards that a check needs on an accelerator, both of which `on_device` sets up.

A device without float64 has that arithmetic done on the CPU. And a primitive that would assert on
the device, which leaves it unusable, is first run on the CPU, where it merely raises.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from conformance.devices import has_float64, is_capturing, kind_of, watching
from conformance.dtypes import is_inexact
from conformance.generator.call import CallSpec
from conformance.trees import Tensors, leaves, map_leaves

_WIDE = (torch.float64, torch.complex128)
_WIDENING = ("double", "cdouble")
_AS_THEY_ARE = (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward)
# These primitives assert on the values of their indices, and the others on their floats too.
_CHECK_INDICES = """
    index _index_put_impl_ index_select index_add index_add_ index_copy index_copy_ index_fill_
    index_reduce index_reduce_ gather scatter scatter_ scatter_add scatter_add_ scatter_reduce
    scatter_reduce_ masked_scatter_ take put_ repeat_interleave max_unpool2d max_unpool3d
    embedding_renorm_ _embedding_bag _embedding_bag_forward_only nll_loss_forward
    nll_loss2d_forward multi_margin_loss multilabel_margin_loss_forward
""".split()
_CHECK_FLOATS = "binary_cross_entropy bernoulli_ multinomial poisson _assert_async".split()


@contextmanager
def on_device(device: str) -> Iterator[None]:
    """Set up both safeguards, and raise `DeviceLost` if the block leaves the device unusable."""
    with watching(device), assertions_on_cpu(device), ExitStack() as stack:
        if not has_float64(device):
            _Float64OnCpu.active = stack.enter_context(_Float64OnCpu(device))
            stack.callback(setattr, _Float64OnCpu, "active", None)
        yield


class _Float64OnCpu(TorchFunctionMode):
    """A mode that moves each call that involves float64 to the CPU.

    It lies above autograd, so gradients follow each move back.
    """

    active: "_Float64OnCpu | None" = None

    def __init__(self, device: str) -> None:
        super().__init__()
        self._kind, self.is_paused = kind_of(device), False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_paused or func in _AS_THEY_ARE or not _involves_float64(func, args, kwargs):
            return func(*args, **kwargs)
        moved, moved_kwargs = map_leaves(self._on_cpu, (args, kwargs))
        is_copied = bool(args) and isinstance(args[0], torch.Tensor) and moved[0] is not args[0]
        version = moved[0]._version if is_copied else 0
        result = func(*moved, **moved_kwargs)
        if is_copied and moved[0]._version > version:  # it works in place
            return args[0].copy_(moved[0])
        return result

    def _on_cpu(self, _: str, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.cpu()
        is_place = isinstance(value, torch.device | str) and str(value).split(":")[0] == self._kind
        return "cpu" if is_place else value


def _involves_float64(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    given = [leaf for _, leaf in leaves((args, kwargs))]
    tensors = [value for value in given if isinstance(value, torch.Tensor)]
    dtypes = [value for value in given if isinstance(value, torch.dtype)]
    if func is torch.Tensor.to:
        return (dtypes[0] if dtypes else tensors[-1].dtype) in _WIDE
    dtypes += [tensor.dtype for tensor in tensors]
    is_split = len({tensor.is_cpu for tensor in tensors}) > 1  # one was derived from float64
    return func.__name__ in _WIDENING or is_split or any(dtype in _WIDE for dtype in dtypes)


def lacks_float64() -> bool:
    """Return whether the device that is being checked has no float64."""
    return _Float64OnCpu.active is not None


def placed_for(call: CallSpec, inputs: Tensors) -> Tensors:
    """Return the inputs on the devices where they can be used.

    Where float64 is lacking, that is the CPU for a wide run, and each one's own for any other.
    """
    if not lacks_float64():
        return inputs
    if _are_wide(inputs):
        return {name: tensor.cpu() for name, tensor in inputs.items()}
    return {
        name: tensor.to(call.device_of(name)) if name in call.slots else tensor
        for name, tensor in inputs.items()
    }


def native_unless_wide(inputs: Tensors) -> AbstractContextManager[object]:
    """Return a context in which nothing is moved to the CPU, unless some input is in float64."""
    mode = _Float64OnCpu.active
    is_native = mode and not _are_wide(inputs)
    return mock.patch.object(mode, "is_paused", True) if is_native else nullcontext()


def _are_wide(inputs: Tensors) -> bool:
    return any(tensor.dtype in _WIDE for tensor in inputs.values())


def assertions_on_cpu(device: str) -> AbstractContextManager[object]:
    """Return a context in which each primitive that asserts runs on the CPU first."""
    if device == "cpu":
        return nullcontext()
    return overriding("aten", _CHECK_INDICES + _CHECK_FLOATS, device, partial(_guarded, device))


@contextmanager
def overriding(
    namespace: str, names: Iterable[str], device: str, handle: Callable[..., Any]
) -> Iterator[None]:
    """Let `handle(primitive, run, args, kwargs)` stand in for these primitives on a device."""

    def kernel(primitive: Any, own: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        return handle(primitive, partial(own.call_boxed, keys, *args, **kwargs), args, kwargs)

    key = torch._C._dispatch_key_for_device(kind_of(device))
    packets = (getattr(getattr(torch.ops, namespace), name) for name in names)
    with torch.library._scoped_library(namespace, "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # torch warns of any override
            for primitive in (each for packet in packets for each in _overloads(packet, key)):
                bound = partial(kernel, primitive, torch.library.get_kernel(primitive, key))
                library.impl(primitive, bound, key, with_keyset=True, allow_override=True)
        yield


def _overloads(packet: Any, key: str) -> Iterator[Any]:
    """Yield the overloads of a primitive that have kernels both for the CPU and for this key."""
    keys = [torch.DispatchKey.CPU, getattr(torch.DispatchKey, key)]
    for overload in packet.overloads():
        primitive = getattr(packet, overload)
        is_dispatched = torch._C._dispatch_has_kernel(primitive.name())
        if is_dispatched and all(map(primitive.has_kernel_for_dispatch_key, keys)):
            yield primitive


def _guarded(device: str, primitive: Any, run: Callable[[], Any], args: Any, kwargs: Any) -> Any:
    """Return the result of the device's own kernel, once the CPU's has taken the arguments."""
    if not is_capturing(device):
        reads_floats = primitive.overloadpacket.__name__ in _CHECK_FLOATS
        cpu_args, cpu_kwargs = map_leaves(partial(_stand_in, reads_floats), (args, kwargs))
        state = torch.get_rng_state()
        with suppress(NotImplementedError):  # the CPU lacks this dtype
            primitive(*cpu_args, **cpu_kwargs)
        torch.set_rng_state(state)
    return run()


def _stand_in(reads_floats: bool, _: str, value: Any) -> Any:
    """Return a CPU argument that passes or fails a primitive's checks as this one would."""
    if not isinstance(value, torch.Tensor):
        return None if isinstance(value, torch.Generator) else value
    if is_inexact(value.dtype) and not reads_floats:  # so a large table is never copied
        return torch.empty(value.shape, dtype=value.dtype, device="cpu")
    return value.to("cpu", copy=True)
