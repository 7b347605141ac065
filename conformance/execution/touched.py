"""What a call really touches besides its arguments, however it reaches it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from conformance.boundary import Raised
from conformance.execution.dispatch import Interceptor, is_custom_operator, is_plain, storage_of
from conformance.execution.graph import leaves_behind, nodes_behind
from conformance.execution.isolation import SavedState, restore_values
from conformance.execution.observation import same_values
from conformance.execution.torch_function import NonLeaf
from conformance.subclasses import has_own_dispatch, is_opaque
from conformance.trees import Tensors, leaves


@dataclass
class Touched:
    outputs: Tensors = field(default_factory=dict)  # none if the call raised
    modules: list[torch.nn.Module] = field(default_factory=list)  # the outermost that ran
    tensors: dict[int, torch.Tensor] = field(default_factory=dict)  # older than the call, by id
    opaque: list[torch.Tensor] = field(default_factory=list)  # subclasses that take a gradient
    opaque_outputs: list[str] = field(default_factory=list)  # those whose values are hidden
    written: set[int] = field(default_factory=set)
    used: set[str] = field(default_factory=set)  # the arguments that primitives were given
    marked: set[str] = field(default_factory=set)  # outputs given to `mark_non_differentiable`
    functions: set[Any] = field(default_factory=set)  # the `autograd.Function`s of its graph
    operators: set[Any] = field(default_factory=set)  # the custom ones that it ran


class _Watcher(Interceptor):
    """Tells the tensors that were there before the call from those that it makes."""

    stays_local = sees_collectives = True

    def __init__(self, arguments: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self.made = set(map(storage_of, arguments))
        self.read: set[int] = set()
        self.operators: set[Any] = set()
        self.old: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # each with a copy
        self._views: dict[int, torch.Tensor] = {}  # of old ones; held, so that ids stay unique

    def is_old(self, tensor: torch.Tensor) -> bool:
        is_dense = is_plain(tensor) and not torch.nn.parameter.is_lazy(tensor)
        return is_dense and storage_of(tensor) not in self.made and id(tensor) not in self._views

    def intercept(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        given = [] if name == "lift_fresh" else _tensors((args, kwargs))
        self.operators.update(filter(is_custom_operator, [primitive]))
        self.read.update(map(storage_of, given))
        for each in given:
            if id(each) not in self.old and self.is_old(each):
                self.old[id(each)] = each, each.clone()
        result = self.run(primitive, *args, **kwargs)
        storages = set(map(storage_of, given)) - self.made
        for each in _tensors(result):
            if storage_of(each) not in storages:
                self.made.add(storage_of(each))
            elif id(each) not in self.old:
                self._views[id(each)] = each
        return result


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [each for _, each in leaves(tree) if isinstance(each, torch.Tensor) and is_plain(each)]


def touched_by(
    call: Callable[[], Tensors], arguments: Tensors, known: Iterable[torch.nn.Module]
) -> Touched:
    """Run a forward once, and undo what it does to the modules and tensors that it finds.

    The `known` modules are the caller's to protect.
    """
    touched, watcher, marks = Touched(), _Watcher(arguments.values()), set[int]()
    with ExitStack() as stack:
        inside = {each for root in known for each in root.modules()}

        def on_module(module: torch.nn.Module, _: Any) -> None:
            if module not in inside:
                new = [each for each in module.modules() if each not in inside]
                inside.update(new)
                stack.enter_context(SavedState(new))
                touched.modules.append(module)

        stack.enter_context(register_module_forward_pre_hook(on_module))
        stack.enter_context(_noting_marks(marks))
        try:
            with suppress(Raised), watcher.active():
                touched.outputs = call()
        finally:
            touched.written = {k for k, pair in watcher.old.items() if not same_values(*pair)}
            touched.marked = {k for k, v in touched.outputs.items() if storage_of(v) in marks}
            touched.outputs = {name: each.clone() for name, each in touched.outputs.items()}
            restore_values(watcher.old.values())
    classes = (
        getattr(type(e), "_forward_cls", None) for e in nodes_behind(touched.outputs.values())
    )
    touched.functions, touched.operators = set(classes) - {None, NonLeaf}, watcher.operators
    touched.used = {k for k, v in arguments.items() if storage_of(v) in watcher.read}
    # A kernel that takes raw pointers shows its parameters only in the graph.
    behind = filter(watcher.is_old, leaves_behind(touched.outputs.values()))
    touched.tensors = {id(each): each for each in [*(t for t, _ in watcher.old.values()), *behind]}
    sources = leaves_behind(touched.outputs.values())
    touched.opaque = [each for each in sources if has_own_dispatch(type(each))]
    touched.modules = [each for each in touched.modules if all(map(watcher.is_old, state_of(each)))]
    return touched


def state_of(module: torch.nn.Module) -> list[torch.Tensor]:
    # A module may have an attribute of its own called `buffers`.
    state = [*torch.nn.Module.parameters(module), *torch.nn.Module.buffers(module)]
    return [each for each in state if not is_opaque(each)]


@contextmanager
def _noting_marks(storages: set[int]) -> Iterator[None]:
    context: Any = torch.autograd.function.FunctionCtx
    mark = context.mark_non_differentiable

    def noting(ctx: Any, *tensors: torch.Tensor) -> None:
        storages.update(storage_of(each) for each in _tensors(tensors))
        mark(ctx, *tensors)

    context.mark_non_differentiable = noting
    try:
        yield
    finally:
        context.mark_non_differentiable = mark
