"""Watching a step. It makes every call just as it would have been made, and only takes copies."""

import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import nn

from conformance.audit import calls
from conformance.audit.backward_hooks import BackwardHooks
from conformance.audit.callers import Callers
from conformance.audit.calls import Call, Caller, Cell, Group, Kernel, Store, Unseen
from conformance.audit.kernels import KernelCall, is_compiled, kernel_call
from conformance.audit.overwrites import SHARING_NODE, Waiting
from conformance.audit.shield import Shield
from conformance.devices import autocast_dtype, device_among, is_capturing
from conformance.execution import graph
from conformance.execution.dispatch import is_ordinary, is_tracing
from conformance.subclasses import is_opaque
from conformance.trees import tensors_among

_MOST_ROOTS = 32
_GRADS_A_STEP = 100  # calls of `autograd.grad`, in a script that never calls `backward`
_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)
_COMPILED = (
    "Kernels inside a compiled region cannot be seen. To audit them, "
    "set TORCH_COMPILE_DISABLE=1 for the audit."
)
_NATIVE = "Its backward is C++ code, of which the graph shows only the name."
_WRAPPED = "Its tensors are nested, of a subclass, under a transform or in a graph capture."


class Recorder:
    def __init__(self, model: nn.Module | None, memory_budget: int, keeps_roots: bool) -> None:
        self.kernels: dict[Cell, Kernel] = {}
        self.unseen: dict[Cell, Unseen] = {}
        self.roots: dict[nn.Module, Call] = {}  # the first call of each outermost module
        self.model, self.callers = model, Callers(model)
        self.store = Store(memory_budget)
        self.on_step: Callable[[], None] = lambda: None  # after each outermost backward
        self._keeps_roots = keeps_roots
        self._names: dict[Hashable, str] = {}
        self.shield = Shield()
        self._waiting = Waiting(self.shield)
        self._grads = 0

    @contextmanager
    def active(self) -> Iterator[None]:
        with (
            self.callers.watching(self._on_root),
            graph.around_forwards(self._forward),
            graph.around_backwards(self._backward),
        ):
            yield

    def name_for(self, identity: Hashable, name: str) -> str:
        """Two kernels of one name get a result each."""
        if identity not in self._names:
            choices = (name if number == 1 else f"{name} ({number})" for number in count(1))
            self._names[identity] = next(e for e in choices if e not in self._names.values())
        return self._names[identity]

    def _on_root(self, root: nn.Module, args: Any, kwargs: Any) -> None:
        is_new = self._keeps_roots and root not in self.roots and len(self.roots) < _MOST_ROOTS
        if not is_new or graph.running_node() or self.callers.current() is None:
            return
        with self.shield():
            tensors = [*tensors_among((args, kwargs)), *nn.Module.parameters(root)]
            call = Call(root, (), {}, autocast_dtype(device_among(tensors)), self.callers.of(root))
            if not is_tracing() and (arguments := self.store.copy(call, (args, kwargs))):
                call.args, call.kwargs = arguments
                call.training = {each: each.training for each in root.modules()}
                self.roots[root] = call

    def _forward(self, forward: graph.Forward) -> Any:
        finish = None
        with self.shield():
            finish = self._begin(forward)
        result = forward.run()
        if finish:
            with self.shield():
                finish(result)
        return result

    def _begin(self, forward: graph.Forward) -> Callable[[Any], None] | None:
        inputs = [each for each in forward.arguments if isinstance(each, torch.Tensor)]
        if not any(each.requires_grad for each in inputs) or is_tracing():
            return None
        if (caller := self.callers.current()) is None:
            return None
        if is_compiled(forward):
            self._list(Cell.of("torch.compile", inputs), Unseen(_COMPILED), caller)
        if (made := kernel_call(forward)) is None:
            return None
        cell = Cell.of(self.name_for(made.identity, made.name), inputs)
        is_plain = all(
            is_ordinary(e) or e.layout in _SPARSE or _is_frozen_weight(e) for e in inputs
        )
        if not is_plain or is_capturing(cell.device):
            self._list(cell, Unseen(_WRAPPED, made.place), caller)
            return None
        kernel = self.kernels.setdefault(cell, Kernel(made.place))
        kernel.callers[caller] = None
        group, call = self._file(kernel, made, caller, autocast_dtype(cell.device), forward.node)
        hooks = BackwardHooks(kernel, group, caller, call, self.store, self._waiting)
        return partial(hooks.attach, forward, made)

    def _list(self, cell: Cell, unseen: Unseen, caller: Caller) -> None:
        self.unseen.setdefault(cell, unseen).callers[caller] = None

    def _file(
        self, kernel: Kernel, made: KernelCall, caller: Caller, autocast: Any, node: Any
    ) -> tuple[Group, Call | None]:
        """The call's group, and its copy if it is to be kept."""
        self._forget_abandoned(kernel)
        arguments = made.args, made.kwargs
        key = calls.group_key(arguments, autocast)
        if key not in kernel.groups and len(kernel.groups) == calls.MOST_GROUPS:
            kernel.ungrouped += 1
            return Group(), None
        group = kernel.groups.setdefault(key, Group())
        group.callers[caller] = None
        if not group.wants(traits := calls.traits_of(arguments) | {made.fn}):
            return group, None
        call = Call(made.fn, (), {}, autocast, caller, traits, node=weakref.ref(node))
        if (copies := self.store.copy(call, arguments)) is None:
            kernel.unaffordable += 1
            return group, None
        call.args, call.kwargs = copies
        group.kept.append(call)
        return group, call

    def _forget_abandoned(self, kernel: Kernel) -> None:
        """A call whose graph is gone will get no backward, and gives up its place."""
        for key, group in list(kernel.groups.items()):
            for call in [each for each in group.kept if each.node and each.node() is None]:
                self.store.drop(group, call)
                if not group.kept:
                    del kernel.groups[key]

    def _backward(self, run: Callable[[], Any], roots: Any, accumulates: bool) -> Any:
        if is_tracing() or self.callers.current() is None:
            return run()
        hooks, is_outermost = [], graph.running_node() is None
        tensors = [each for each in roots if isinstance(each, torch.Tensor)]
        for node in graph.nodes_behind(tensors):
            if graph.is_native(node):
                name = graph.node_name(node).removeprefix("torch::autograd::")
                self._list(Cell.of(name, tensors), Unseen(_NATIVE), Caller())
            elif self.kernels and type(node).__name__ == SHARING_NODE:
                hooks.append(node.register_hook(self._waiting.add))
        try:
            result = run()
        finally:
            for each in hooks:
                each.remove()
            if is_outermost:
                self._waiting.clear()
        self._grads += is_outermost and not accumulates
        if is_outermost and (accumulates or not self._grads % _GRADS_A_STEP):
            self.on_step()
        return result


def _is_frozen_weight(tensor: torch.Tensor) -> bool:
    """Return whether it is such as a quantised weight, which a repeated call gets as it is."""
    return is_opaque(tensor) and not tensor.requires_grad
