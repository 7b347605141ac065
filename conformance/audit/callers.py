"""Which module and which line make a call.

Both are read from the stack, since hooks would change how a model compiles.
"""

import re
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from traceback import walk_stack
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

from conformance.audit.recorded_calls import Caller, numbered
from conformance.execution.dispatch import is_tracing, never_compiled
from conformance.inference.source import line_in, package_of

_CALL_CODE = nn.Module._call_impl.__code__
# A kernel that is called from one of these is being checked, and is no part of the step.
_CHECKING_MODULES = (
    "conformance.dropin",
    "conformance.execution.torch_function",
    "conformance.inference",
)
_WRAPPERS = re.compile(r"\.(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\b")


def users_line() -> str:
    """Return the innermost running line that is neither torch's nor ours."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not package_of(frame.f_globals):
        frame = frame.f_back
    return _line_in(frame.f_code, frame.f_lineno) if frame else "a line of torch's"


_line_in = lru_cache(4096)(line_in)


def unwrapped(module: nn.Module) -> nn.Module:
    """Return the module inside any wrappers for data parallelism and compilation."""
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrapped(module.module)
    children: Any = module._modules  # that of a TorchScript module is no dict
    return unwrapped(children["_orig_mod"]) if "_orig_mod" in children else module


class Callers:
    """The path of each module, from the given model or else from the outermost module."""

    def __init__(self, model: nn.Module | None, numbers_models: bool = True) -> None:
        self.is_in_module = False
        self.version = 0  # it grows whenever paths are added
        self._models: Counter[str] | None = Counter() if numbers_models else None  # by class
        self._lock = threading.Lock()
        self._callers: Any = WeakIdKeyDictionary()
        self._parents: Any = WeakIdKeyDictionary()  # by module, a weak reference to its parent
        self._given: set[nn.Module] = set()
        if model is not None:
            self._add_paths(unwrapped(model))
            self._given = set(model.modules())

    def of(self, module: nn.Module) -> Caller:
        """Return a module's path, or only its class if it is in no known model."""
        return self._callers.get(module, Caller(type(module).__name__))

    def known(self) -> list[tuple[nn.Module, Caller]]:
        with self._lock:
            return list(self._callers.items())

    def include_uncalled(self) -> None:
        """If no model has been called outside compiled code, take every one that was built."""
        if not any(caller.path for _, caller in self.known()):
            for child in list(self._parents):
                if child not in self._callers:
                    self._add_paths(unwrapped(self._top_of(child)))

    def current(self) -> Caller | None:
        """Return the innermost running module, or None inside a recomputation or a check."""
        innermost = None
        for frame, _ in walk_stack(sys._getframe()):
            module_name = frame.f_globals.get("__name__", "")
            is_repeat = (
                frame.f_code.co_name == "recompute_fn" and module_name == "torch.utils.checkpoint"
            )
            if is_repeat or module_name.startswith(_CHECKING_MODULES):
                return None
            if innermost is None and frame.f_code is _CALL_CODE:
                innermost = self.of(unwrapped(frame.f_locals["self"]))
        return innermost or Caller()

    @contextmanager
    def watching(self, on_root: Callable[[nn.Module, Any, Any], None]) -> Iterator[None]:
        """Call `on_root` before each call of an outermost module that may need gradients.

        This patches `nn.Module.__call__`, and undoes that during each such call, so that the
        modules inside run unpatched.
        """
        module_class: Any = nn.Module
        call, is_active = module_class.__call__, True

        def outermost(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return call(module, *args, **kwargs)
            note_root(unwrapped(module), args, kwargs)
            module_class.__call__, self.is_in_module = call, True
            try:
                return call(module, *args, **kwargs)
            finally:
                self.is_in_module = False
                if is_active:
                    module_class.__call__ = outermost

        @never_compiled
        def note_root(root: nn.Module, args: Any, kwargs: Any) -> None:
            if not isinstance(root, Hashable):
                return  # torch cannot list its modules or parameters either
            if root not in self._callers:
                self._add_paths(unwrapped(self._top_of(root)))
            if root not in self._callers:  # it has been taken out of its parent
                self._add_paths(root)
            if torch.is_grad_enabled() and not is_tracing() and self._belongs_to_model(root):
                on_root(root, args, kwargs)

        @never_compiled
        def note_parent(parent: nn.Module, _: str, child: nn.Module | None) -> None:
            if child is not None:
                self._parents[child] = weakref.ref(parent)

        module_class.__call__ = never_compiled(outermost, with_callees=False)
        try:
            with register_module_module_registration_hook(note_parent):
                yield
        finally:
            module_class.__call__, is_active = call, False

    def _top_of(self, module: nn.Module) -> nn.Module:
        """Return the outermost module that was seen to take this one in. It may never be called."""
        chain: list[Any] = [module]
        while (link := self._parents.get(chain[-1])) and (parent := link()) is not None:
            if not isinstance(parent, Hashable) or any(parent is each for each in chain):
                break
            chain.append(parent)
        return chain[-1]

    def _belongs_to_model(self, root: nn.Module) -> bool:
        """Return whether it holds a part of the given model. Without one, every module does."""
        return not self._given or not self._given.isdisjoint(root.modules())

    def _add_paths(self, root: nn.Module) -> None:
        """Name the modules of a model, apart from those that the given model has named."""
        self.version += 1
        model = type(root).__name__
        if self._models is not None and next(nn.Module.parameters(root), None) is not None:
            if root in self._callers and not self._callers[root].path:
                model = self._callers[root].root
            else:
                model = numbered(model, self._models)
        for path, module in root.named_modules():
            if module not in self._given:
                path = _WRAPPERS.sub("", f".{path}").removeprefix(".")
                with self._lock:
                    self._callers[module] = Caller(model, path)
