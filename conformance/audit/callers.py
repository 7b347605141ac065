"""Which module makes a call, found without hooks, which would change how a model runs."""

import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from traceback import walk_stack
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from conformance.audit.calls import Caller
from conformance.execution.dispatch import never_compiled

_CALL_CODE = nn.Module._call_impl.__code__
_OWN_CHECKS = (
    "conformance.dropin",
    "conformance.execution.torch_function",
    "conformance.inference",
)


def unwrapped(module: nn.Module) -> nn.Module:
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrapped(module.module)
    compiled = vars(module)["_modules"].get("_orig_mod")
    return module if compiled is None else unwrapped(compiled)


class Callers:
    def __init__(self, model: nn.Module | None) -> None:
        self._callers: Any = WeakIdKeyDictionary()
        self._given: set[nn.Module] = set()
        if model is not None:
            self._name(unwrapped(model))
            self._given = set(model.modules())

    def of(self, module: nn.Module) -> Caller:
        return self._callers.get(module, Caller(type(module).__name__))

    def current(self) -> Caller | None:
        """None where the call is no part of the step: it repeats one, or we are making it."""
        found = None
        for frame, _ in walk_stack(sys._getframe()):
            scope = frame.f_globals.get("__name__", "")
            is_repeat = frame.f_code.co_name == "recompute_fn" and scope == "torch.utils.checkpoint"
            if is_repeat or scope.startswith(_OWN_CHECKS):
                return None
            if found is None and frame.f_code is _CALL_CODE:
                found = self.of(unwrapped(frame.f_locals["self"]))
        return found or Caller()

    @contextmanager
    def watching(self, on_root: Callable[[nn.Module, Any, Any], None]) -> Iterator[None]:
        """The patch lifts itself for each outermost call, so the model's insides never meet it."""
        kind: Any = nn.Module
        call, is_active = kind.__call__, True

        def outermost(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return call(module, *args, **kwargs)
            note(unwrapped(module), args, kwargs)
            kind.__call__ = call
            try:
                return call(module, *args, **kwargs)
            finally:
                if is_active:
                    kind.__call__ = outermost

        @never_compiled
        def note(root: nn.Module, args: Any, kwargs: Any) -> None:
            if not isinstance(root, Hashable):
                return  # torch cannot list its modules or parameters either
            if root not in self._callers:
                self._name(root)
            if torch.is_grad_enabled() and (root in self._given or self._is_around_given(root)):
                on_root(root, args, kwargs)

        kind.__call__ = never_compiled(outermost, with_callees=False)
        try:
            yield
        finally:
            kind.__call__, is_active = call, False

    def _is_around_given(self, root: nn.Module) -> bool:
        return not self._given or not self._given.isdisjoint(root.modules())

    def _name(self, root: nn.Module) -> None:
        for path, module in root.named_modules():
            if module not in self._given:
                path = f".{path}".replace("._orig_mod", "").removeprefix(".")
                self._callers[module] = Caller(type(root).__name__, path)
