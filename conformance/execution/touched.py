"""Finding what a call touches besides its arguments, and how much memory it takes."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from conformance.boundary import Raised
from conformance.execution.dispatch import (
    Interceptor,
    is_custom_operator,
    is_plain,
    storage_of,
    tensors_in,
)
from conformance.execution.function import Function, floating, same_values, snapshot
from conformance.execution.graph import function_of, leaves_behind, nodes_behind
from conformance.execution.isolation import SavedState, restore_values
from conformance.execution.torch_function import NonLeaf
from conformance.subclasses import has_own_dispatch, is_opaque
from conformance.trees import Tensors, tensors_among


@dataclass
class Touched:
    """What one forward has read, written and run."""

    outputs: Tensors = field(default_factory=dict)  # none if the call raised
    modules: list[torch.nn.Module] = field(default_factory=list)  # the outermost that ran
    tensors: dict[int, torch.Tensor] = field(default_factory=dict)  # older than the call, by id
    opaque: list[torch.Tensor] = field(default_factory=list)  # subclasses that take a gradient
    opaque_outputs: list[str] = field(default_factory=list)  # those whose values are hidden
    written: set[int] = field(default_factory=set)  # the ids of those `tensors` that it changed
    used: set[str] = field(default_factory=set)  # the arguments that primitives were given
    marked: set[str] = field(default_factory=set)  # outputs given to `mark_non_differentiable`
    functions: set[Any] = field(default_factory=set)  # the `autograd.Function`s of its graph
    operators: set[Any] = field(default_factory=set)  # the custom ones that it ran


class _OldTensors(Interceptor):
    """An interceptor that tells the tensors that were there before a call from those it makes."""

    stays_local = sees_collectives = True

    def __init__(self, arguments: Iterable[torch.Tensor]) -> None:
        super().__init__()
        # Both hold storages. Each that the call was given or has made comes with its addresses.
        self.made = {storage_of(tensor): _addresses(tensor) for tensor in arguments}
        self.read: set[int] = set()
        self.operators: set[Any] = set()
        self.old: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # each with a copy
        self._views: dict[int, torch.Tensor] = {}  # of old ones; held, so that ids stay unique

    def is_old(self, tensor: torch.Tensor) -> bool:
        """Return whether a tensor is older than the call, and is no view that the call took."""
        is_dense = is_plain(tensor) and not torch.nn.parameter.is_lazy(tensor)
        if not is_dense or storage_of(tensor) in self.made or id(tensor) in self._views:
            return False
        # `torch.frombuffer` can view the call's own memory, which is freed before it is restored.
        is_borrowed, start = not tensor.untyped_storage().resizable(), _addresses(tensor).start
        return not (is_borrowed and any(start in addresses for addresses in self.made.values()))

    def intercept(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        given = [] if name == "lift_fresh" else _tensors((args, kwargs))
        if is_custom_operator(primitive):
            self.operators.add(primitive)
        self.read.update(map(storage_of, given))
        for tensor in given:
            if id(tensor) not in self.old and self.is_old(tensor):
                self.old[id(tensor)] = tensor, tensor.clone()
        result = self.run(primitive, *args, **kwargs)
        storages = {storage for storage in map(storage_of, given) if storage not in self.made}
        for tensor in _tensors(result):
            if storage_of(tensor) not in storages:
                self.made[storage_of(tensor)] = _addresses(tensor)
            elif id(tensor) not in self.old:
                self._views[id(tensor)] = tensor
        return result


def _addresses(tensor: torch.Tensor) -> range:
    storage = tensor.untyped_storage()
    return range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())


def _tensors(tree: Any) -> list[torch.Tensor]:
    return list(filter(is_plain, tensors_among(tree)))


def touched_by(
    call: Callable[[], Tensors], arguments: Tensors, known: Iterable[torch.nn.Module]
) -> Touched:
    """Return what one forward touches, and undo its changes to those modules and tensors.

    The caller must protect the `known` modules.
    """
    touched, watcher, marks = Touched(), _OldTensors(arguments.values()), set[int]()
    with ExitStack() as stack:
        inside = {module for root in known for module in root.modules()}

        def on_module(module: torch.nn.Module, _: Any) -> None:
            if module not in inside:
                new = [child for child in module.modules() if child not in inside]
                inside.update(new)
                stack.enter_context(SavedState(new))
                touched.modules.append(module)

        stack.enter_context(register_module_forward_pre_hook(on_module))
        stack.enter_context(_noting_marks(marks))
        try:
            with suppress(Raised), watcher.active():
                touched.outputs = call()
        finally:
            old, outputs = watcher.old, touched.outputs
            touched.written = {key for key, pair in old.items() if not same_values(*pair)}
            touched.marked = {name for name in outputs if storage_of(outputs[name]) in marks}
            touched.outputs = {name: output.clone() for name, output in outputs.items()}
            restore_values(old.values())
    functions = set(map(function_of, nodes_behind(touched.outputs.values())))
    touched.functions, touched.operators = functions - {None, NonLeaf}, watcher.operators
    touched.used = {name for name in arguments if storage_of(arguments[name]) in watcher.read}
    touched.tensors = {key: tensor for key, (tensor, _) in watcher.old.items()}
    # A kernel that takes raw pointers shows its parameters only in the graph.
    sources = leaves_behind(touched.outputs.values())
    touched.tensors |= {id(source): source for source in sources if watcher.is_old(source)}
    touched.opaque = [source for source in sources if has_own_dispatch(type(source))]
    # A module that the call has built for itself is not the user's to keep.
    touched.modules = [
        module for module in touched.modules if all(map(watcher.is_old, state_of(module)))
    ]
    return touched


def state_of(module: torch.nn.Module) -> list[torch.Tensor]:
    """Return the parameters and buffers of a module whose values can be varied."""
    # A module may have an attribute of its own called `buffers`.
    state = [*torch.nn.Module.parameters(module), *torch.nn.Module.buffers(module)]
    return [tensor for tensor in state if not is_opaque(tensor)]


def _noting_marks(storages: set[int]) -> AbstractContextManager[object]:
    """Return a context that collects the storages that `mark_non_differentiable` is given."""
    context: Any = torch.autograd.function.FunctionCtx
    mark = context.mark_non_differentiable

    def noting(ctx: Any, *tensors: torch.Tensor) -> None:
        storages.update(map(storage_of, _tensors(tensors)))
        mark(ctx, *tensors)

    return mock.patch.object(context, "mark_non_differentiable", noting)


class Footprint(Interceptor):
    """An interceptor that adds up the storages that primitives allocate, while they live."""

    stays_local = True

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0  # bytes that its primitives held at once
        self._live: dict[int, int] = {}  # the bytes of each storage
        self._held = 0

    def intercept(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        given = list(filter(is_plain, tensors_in([*args, *kwargs.values()])))
        result = self.run(primitive, *args, **kwargs)
        known = set(map(storage_of, given))
        for tensor in filter(is_plain, tensors_in(result)):
            key = storage_of(tensor)
            if key not in self._live and key not in known:
                self._live[key] = tensor.untyped_storage().nbytes()
                self._held += self._live[key]
                weakref.finalize(tensor.untyped_storage(), self._release, key)
        self.peak = max(self.peak, self._held)
        return result

    def _release(self, key: int) -> None:
        self._held -= self._live.pop(key)


def footprint_of(
    function: Function, inputs: Tensors, wrt: Sequence[str], with_backward: bool
) -> Footprint:
    """Return the footprint of one call, as far as the call gets."""
    footprint, inputs = Footprint(), function.copies(inputs)
    with suppress(Raised, torch.OutOfMemoryError), footprint.active():
        outputs, pullback = function.vjp(inputs, wrt)
        cotangents = snapshot(floating(outputs))
        if with_backward:
            pullback(cotangents)
    return footprint
