"""Pickling what a script can neither spell out nor import, such as closures and objects."""

import io
import pickle
import pkgutil
import sys
import weakref
from collections.abc import Callable
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle
import torch

from conformance.errors import one_line
from conformance.execution.pickling import pickled
from conformance.reproducer.script import Unwritable, shown_path


class Packer(cloudpickle.Pickler):
    """A pickler that refers to those parts of a value for which the script has an expression.

    `expression_for` returns that expression, or None for a part that is to be copied.
    """

    def __init__(self, expression_for: Callable[[Any], str | None]) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file)
        self._expression_for = expression_for
        self.references: list[str] = []  # the expressions, which `helpers.unpickled` takes
        self.left_out: list[str] = []  # the attributes of modules that cannot be pickled

    def pack(self, value: Any, description: str) -> bytes:
        try:
            self.dump(value)
        except Exception as error:  # pickling runs the user's code
            reason = f"{description}, which cannot be pickled ({one_line(error)})"
            raise Unwritable(reason) from None
        return self._file.getvalue()

    def persistent_id(self, part: Any) -> int | None:
        if not (expression := self._expression_for(part)):
            return None
        if expression not in self.references:
            self.references.append(expression)
        return self.references.index(expression)

    def reducer_override(self, part: Any) -> Any:
        if isinstance(part, MethodType) and is_attribute(part):
            return getattr, (part.__self__, part.__name__)  # cloudpickle would copy its code
        if isinstance(part, ModuleType) and type(part) is not ModuleType:  # such as `torch.ops`
            return pkgutil.resolve_name, (part.__name__,)
        if isinstance(part, weakref.ref):
            return weakref.ref, (part(),)
        if (triton := sys.modules.get("triton")) and isinstance(part, triton.JITFunction):
            return pickle.loads, (pickled(part),)  # that copies its source too
        if isinstance(part, torch.nn.Module) and not isinstance(part, torch.jit.ScriptModule):
            # Its own way of pickling would give up on a lock, or on a parametrization.
            state = {name: value for name, value in vars(part).items() if self._keeps(name, value)}
            return object.__new__, (type(part),), state, None, None, torch.nn.Module.__setstate__
        # Code and its globals may each bring an absolute path.
        if isinstance(part, CodeType):
            code = part.replace(co_filename=shown_path(part.co_filename))
            return self.dispatch_table[CodeType](code)
        if isinstance(part, FunctionType):
            scope = {name: part.__globals__.get(name) for name in ("__name__", "__package__")}
            self.globals_ref.setdefault(id(part.__globals__), scope)
        return super().reducer_override(part)

    def _keeps(self, name: str, attribute: Any) -> bool:
        """Return whether a module's attribute can be pickled, and note its name if not."""
        shallow = Packer(lambda part: "_" if callable(part) or torch.is_tensor(part) else None)
        try:
            shallow.pack(attribute, name)
        except Unwritable:
            self.left_out.append(name)
            return False
        return True


def is_attribute(method: Any) -> bool:
    """Return whether a bound method is what its owner has under the method's name."""
    return getattr(method.__self__, getattr(method, "__name__", ""), None) == method
