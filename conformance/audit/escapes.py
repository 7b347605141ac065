"""Where values leave autograd in a module's own code.

Stock operators differentiate themselves. So a module's gradient can be wrong, while those of its
parts are right, only if a value that needs a gradient is read where autograd does not follow.
"""

import inspect
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from traceback import walk_stack
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from conformance.audit.calls import kind_of_argument
from conformance.audit.copies import copied
from conformance.dtypes import is_inexact
from conformance.execution.dispatch import unobserved
from conformance.execution.graph import Forward, around_forwards, is_native
from conformance.inference.source import package_of
from conformance.trees import leaves, map_leaves, tensors_among

_POINTERS = ("data_ptr", "untyped_storage", "__dlpack__")
_SHAPE_ONLY = ("new_", "empty_like", "zeros_like", "ones_like", "full_like", "rand")


@dataclass
class Visit:
    """One call of a module."""

    module: nn.Module
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    escapes: dict[str, None] = field(default_factory=dict)  # as "file.py:12"

    @property
    def kind(self) -> tuple[Any, ...]:
        """Modules of one kind differ in their weights, and in integers such as their position."""
        settings = vars(self.module).values()
        telling = (e for e in settings if isinstance(e, float | bool | str) or inspect.isroutine(e))
        return type(self.module), *self.escapes, *map(kind_of_argument, telling)


class Escapes(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.found: dict[Any, list[Visit]] = {}  # by kind; a module comes after those inside it
        self._visits: list[Visit] = []
        self._is_in_kernel = False

    @contextmanager
    def watching(self, root: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            for each in root.modules():
                if not isinstance(each, torch.jit.ScriptModule):
                    stack.enter_context(
                        each.register_forward_pre_hook(self._enter, with_kwargs=True)
                    )
                    stack.enter_context(each.register_forward_hook(self._leave, always_call=True))
            stack.enter_context(around_forwards(self._run_kernel))
            stack.enter_context(self)
            stack.callback(sys.setprofile, sys.getprofile())
            sys.setprofile(self._on_event)
            yield

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._visits.append(Visit(module, (args, kwargs)))

    def _leave(self, *_: Any) -> None:
        visit = self._visits.pop()
        if visit.escapes:
            alike = self.found.setdefault(visit.kind, [])
            with unobserved():
                visit.arguments = alike[0].arguments if alike else copied(visit.arguments)
            alike.append(visit)

    def _run_kernel(self, forward: Forward) -> Any:
        if issubclass(forward.function, CheckpointFunction):  # or its layers would have no graph
            layers, _, *args = forward.arguments
            with torch.enable_grad():
                outputs = layers(*args)
            with unobserved():
                return map_leaves(lambda _, e: e.detach() if torch.is_tensor(e) else e, outputs)
        before, self._is_in_kernel = self._is_in_kernel, True
        try:
            return forward.run()
        finally:
            self._is_in_kernel = before

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not self._is_in_kernel and _escapes(func, (args, kwargs), result):
            self._note(sys._getframe())
        return result

    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        """A compiled extension takes tensors without a word to torch."""
        if event == "c_call" and not self._is_in_kernel:
            if package_of({"__name__": function.__module__ or ""}):
                self._note(frame)

    def _note(self, innermost: FrameType) -> None:
        for frame, line in walk_stack(innermost):
            if frame.f_code is nn.Module._call_impl.__code__:
                return  # the module's code is torch's
            if package_of(frame.f_globals) and self._visits:
                self._visits[-1].escapes[f"{Path(frame.f_code.co_filename).name}:{line}"] = None
                return


def _escapes(function: Any, arguments: Any, result: Any) -> bool:
    name = getattr(function, "__name__", "")
    if name.startswith(_SHAPE_ONLY) or not any(e.requires_grad for e in tensors_among(arguments)):
        return False
    values = [each for _, each in leaves(result)]
    tensors = [e for e in values if isinstance(e, torch.Tensor) and is_inexact(e.dtype)]
    if isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket) and not tensors:
        return True  # it writes its answer into an argument
    if not torch.is_grad_enabled() and (tensors or name == "__setitem__"):
        return True
    is_lost = bool(tensors) and not any(each.requires_grad for each in tensors)
    is_read = name in _POINTERS or any(isinstance(each, float | complex) for each in values)
    return is_lost or is_read or any(is_native(each.grad_fn) for each in tensors)
