"""Pickling what a script can neither spell out nor import: closures, local classes, objects."""

import io
import pkgutil
import weakref
from collections.abc import Callable
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle
import torch

from conformance.errors import one_line
from conformance.reproducer.script import Unwritable, shown_path


class Copier(cloudpickle.Pickler):
    """`name` gives the script's own expression for a part, or None if it is to be copied."""

    def __init__(self, name: Callable[[Any], str | None]) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file)
        self._name = name
        self.variables: list[str] = []
        self.left_out: list[str] = []

    def pickled(self, value: Any, what: str) -> bytes:
        try:
            self.dump(value)
        except Exception as error:  # pickling runs the user's code
            raise Unwritable(f"{what}, which cannot be pickled ({one_line(error)})") from None
        return self._file.getvalue()

    def persistent_id(self, part: Any) -> int | None:
        if not (text := self._name(part)):
            return None
        if text not in self.variables:
            self.variables.append(text)
        return self.variables.index(text)

    def reducer_override(self, part: Any) -> Any:
        if isinstance(part, MethodType) and is_attribute(part):
            return getattr, (part.__self__, part.__name__)  # cloudpickle would copy its code
        if isinstance(part, ModuleType) and type(part) is not ModuleType:  # such as `torch.ops`
            return pkgutil.resolve_name, (part.__name__,)
        if isinstance(part, weakref.ref):
            return weakref.ref, (part(),)
        if isinstance(part, torch.nn.Module) and not isinstance(part, torch.jit.ScriptModule):
            # Its own recipe would give up on a lock, or on a parametrization.
            state = {key: each for key, each in vars(part).items() if self._can_copy(key, each)}
            return object.__new__, (type(part),), state, None, None, torch.nn.Module.__setstate__
        # Code and its globals may each bring an absolute path.
        if isinstance(part, CodeType):
            code = part.replace(co_filename=shown_path(part.co_filename))
            return self.dispatch_table[CodeType](code)
        if isinstance(part, FunctionType):
            scope = {key: part.__globals__.get(key) for key in ("__name__", "__package__")}
            self.globals_ref.setdefault(id(part.__globals__), scope)
        return super().reducer_override(part)

    def _can_copy(self, key: str, attribute: Any) -> bool:
        trial = Copier(lambda part: "_" if callable(part) or torch.is_tensor(part) else None)
        try:
            trial.pickled(attribute, key)
        except Unwritable:
            self.left_out.append(key)
            return False
        return True


def is_attribute(method: Any) -> bool:
    """Whether its owner gives this method under its own name."""
    return getattr(method.__self__, getattr(method, "__name__", ""), None) == method
