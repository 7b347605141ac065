"""These are the only calls of the kernel while it is declared. Most kernels need neither."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from conformance.boundary import Raised, Stage, users_code
from conformance.devices import device_among
from conformance.dtypes import is_inexact
from conformance.errors import UsageError, one_line
from conformance.execution.collectives import has_ranks, largest_group
from conformance.execution.function import Pullback, snapshot
from conformance.execution.graph import leaves_behind
from conformance.execution.isolation import isolated, seed_generators
from conformance.execution.touched import state_of, touched_by
from conformance.frameworks.ranks.whole import open_blocks
from conformance.inference.callables import adapters_named_by, modules_of
from conformance.inference.example_tensors import marks_gradients
from conformance.subclasses import is_opaque, is_wrapper
from conformance.trees import Tensors, leaves, map_leaves, output_tensors

Args = tuple[Any, ...]
Kwargs = Mapping[str, Any]


class ExampleRun:
    """What only a call of the kernel can show. One call is made, if any of this is in doubt."""

    def __init__(self, fn: Any, args: Args, kwargs: Kwargs, needs_parameters: bool) -> None:
        self.parameters: list[torch.Tensor] = []  # those that the call reached, by whatever way
        self.largest_group = 0  # the most ranks in one of its collectives
        named = adapters_named_by(fn)
        # The kernel may reach an open `on_ranks` block by a way that no name shows.
        calls_before = {block: block.calls for block in open_blocks if block not in named}
        if has_ranks():  # a collective may be in the backward alone
            self.largest_group = largest_group(lambda: self._run(fn, args, kwargs, True))
        elif needs_parameters or calls_before:
            self._run(fn, args, kwargs, False)
        called = [block for block, calls in calls_before.items() if block.calls > calls]
        self.adapters = (*named, *called)

    def _run(self, fn: Any, args: Args, kwargs: Kwargs, with_backward: bool) -> None:
        def call() -> Tensors:
            outputs = _call_on_copies(fn, args, kwargs, is_tracked=with_backward)
            if with_backward:
                sources = {str(id(leaf)): leaf for leaf in leaves_behind(outputs.values())}
                with suppress(Raised):
                    Pullback(sources, outputs)(snapshot(outputs))
            return outputs

        with isolated(_device_of(fn, args, kwargs)):
            touched = touched_by(call, {}, ())
        self.parameters = [tensor for tensor in touched.tensors.values() if tensor.requires_grad]


def with_lazy_modules_initialised(fn: Any, args: Args, kwargs: Kwargs) -> Any:
    """Return `fn` with its lazy modules shaped by the example. A module is copied first."""
    passed = [leaf for _, leaf in leaves((args, kwargs)) if isinstance(leaf, torch.nn.Module)]
    state = [tensor for root in (*modules_of(fn).values(), *passed) for tensor in state_of(root)]
    if not any(map(torch.nn.parameter.is_lazy, state)):
        return fn
    if isinstance(getattr(fn, "__self__", fn), torch.nn.Module):
        fn = copy.deepcopy(fn)
    device = _device_of(fn, args, kwargs)
    try:
        with isolated(device):
            seed_generators(0, device)
            _call_on_copies(fn, args, kwargs, is_tracked=False)
    except Raised as raised:
        error = one_line(raised.error)
        raise UsageError(f"the lazy module raises on the example: {error}") from raised.error
    return fn


def _device_of(fn: Any, args: Args, kwargs: Kwargs) -> str:
    given = [leaf for _, leaf in leaves((args, kwargs, modules_of(fn)))]
    given = [leaf for leaf in given if not (torch.is_tensor(leaf) and is_wrapper(leaf))]
    modules = [leaf for leaf in given if isinstance(leaf, torch.nn.Module)]
    given += [tensor for module in modules for tensor in state_of(module)]
    return device_among(leaf for leaf in given if not getattr(leaf, "is_meta", False))


def _call_on_copies(fn: Any, args: Args, kwargs: Kwargs, is_tracked: bool) -> Tensors:
    is_marked = marks_gradients((args, kwargs))

    def copied(_: str, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor) or is_opaque(leaf):
            return leaf
        is_variable = leaf.requires_grad if is_marked else is_inexact(leaf.dtype)
        return leaf.detach().requires_grad_(is_tracked and is_variable).clone()

    args, kwargs = map_leaves(copied, (args, kwargs))
    with users_code(Stage.FORWARD):
        return output_tensors(fn(*args, **kwargs))
