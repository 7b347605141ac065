"""A bad index or probability merely raises on the CPU, but costs a GPU its context for good.

So the primitives that check values inside their device kernel run on the CPU first. This is done
in the dispatcher, since under a dispatch mode torch would pick other formulas.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map

from conformance.devices import is_capturing
from conformance.dtypes import is_inexact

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
