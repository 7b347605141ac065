"""Source text for any value that a call holds: the kernel itself, its options and its modules."""

import dataclasses
import enum
import functools
import weakref
from collections.abc import Callable, Mapping
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from conformance.reproducer import helpers
from conformance.reproducer.copies import class_source, function_source, references
from conformance.reproducer.imports import Importer
from conformance.reproducer.literals import number, tensor_source
from conformance.reproducer.objects import custom_operator, instance, module_instance
from conformance.reproducer.script import Script, Unwritable, is_name
from conformance.trees import leaves

_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


class Code(str):
    """Source text that stands for a value."""


class Values:
    def __init__(self, script: Script) -> None:
        self.script, self.importer = script, Importer(script)
        self._known: dict[int, tuple[Any, str]] = {}  # the value is held, to keep its id its own
        self._operators: set[tuple[str, str]] = set()

    def remember(self, value: Any, text: str) -> str:
        self._known[id(value)] = value, text
        return text

    def source(self, value: Any, hint: str = "") -> str:
        """An expression. What cannot be rebuilt gets one marked line, for the reader to fill in."""
        if id(value) in self._known:
            return self._known[id(value)][1]
        try:
            return self.strictly(value, hint)
        except Unwritable as error:
            call = f"{self.script.helper(helpers.fill_in)}({str(error)!r})  # <-- FILL IN"
            return self.remember(value, self.script.define(hint or "value", call))

    def bind(self, name: str, value: Any, avoided: set[str]) -> str:
        """A global variable with this value, under this name if it is free."""
        text = self.source(value, name)
        while is_name(text) and text in avoided:
            text = self.script.define(name, text)
        if is_name(text):
            return text
        name = self.script.define(name, text)
        # Two closures may each hold their own counter, though both are at 0.
        return name if self._plain(value) else self.remember(value, name)

    def call(self, function: str, args: Any, kwargs: Mapping[str, Any]) -> str:
        words = [self.source(each) for each in args]
        words += [f"{key}={self.source(v, key)}" for key, v in kwargs.items() if is_name(key)]
        if odd := {key: value for key, value in kwargs.items() if not is_name(key)}:
            words.append(f"**{self.source(odd)}")
        return f"{function}({', '.join(words)})"

    def operator(self, namespace: str, name: str) -> str:
        if (namespace, name) not in self._operators:
            self._operators.add((namespace, name))
            if not self.importer.register(namespace, name):
                definition = torch._library.custom_ops.OPDEFS.get(f"{namespace}::{name}")
                what = Unwritable(f"the import that registers torch.ops.{namespace}.{name}")
                self.source(definition or what, name)
        return f"torch.ops.{namespace}.{name}"

    def strictly(self, value: Any, hint: str) -> str:
        if isinstance(value, Unwritable):
            raise value
        if id(value) in self._known:
            return self._known[id(value)][1]
        text = self._plain(value) or self._container(value, hint)
        return text or self.remember(value, self._object(value, hint))

    def _plain(self, value: Any) -> str:
        if isinstance(value, Code):
            return str(value)
        if type(value) in (float, complex):
            return number(value)
        if value is None or value is ... or type(value) in (bool, int, str, bytes, range):
            return repr(value)
        if isinstance(value, _TORCH_CONSTANTS):
            return str(value)
        if isinstance(value, torch.device):
            return f"torch.device({str(value)!r})"
        return repr(value) if isinstance(value, torch.Size) else ""

    def _container(self, value: Any, hint: str) -> str:
        kind = type(value)
        if kind is dict:
            pairs = [f"{self.source(k)}: {self.source(v, str(k))}" for k, v in value.items()]
            return f"{{{', '.join(pairs)}}}"
        if kind is slice:
            return self.call("slice", (value.start, value.stop, value.step), {})
        if kind in (list, tuple, set, frozenset):
            items = ", ".join(self.source(each, hint) for each in value)
            if kind is tuple:
                return f"({items}{',' * (len(value) == 1)})"
            return f"[{items}]" if kind is list else f"{kind.__name__}([{items}])"
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return self.call(self.source(kind), value, {})
        # Tensors of the call exist only in its steps, so what holds one is built there.
        if any(isinstance(leaf, Code) for _, leaf in leaves(value)):
            if not dataclasses.is_dataclass(value):
                return self.call(self.source(kind), [list(value)], {})
            fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
            return self.call(self.script.helper(helpers.record), [kind], fields)
        return ""

    def _object(self, value: Any, hint: str) -> str:
        script = self.script
        if isinstance(value, torch.Tensor):
            text = tensor_source(script, value)
            if isinstance(value, torch.nn.Parameter):
                text = f"torch.nn.Parameter({text}, {value.requires_grad})"
            return script.define(hint or "tensor", text)
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            array = f"{tensor_source(script, torch.from_numpy(np.array(value)))}.numpy()"
            return array if isinstance(value, np.ndarray) else f"{array}[()]"
        if isinstance(value, torch.Generator):
            device, seed = str(value.device), value.initial_seed()
            state, fresh = value.get_state(), torch.Generator(device).manual_seed(seed).get_state()
            if torch.equal(state, fresh):
                return f"torch.Generator({device!r}).manual_seed({seed})"
            return f"torch.Generator({device!r}).set_state({tensor_source(script, state)})"
        if isinstance(value, ModuleType):
            if found := self.importer.module(value, hint):
                return found
            raise Unwritable(f"the module {value.__name__}")
        if isinstance(value, torch.nn.Module):
            return module_instance(self, value, hint)
        if isinstance(value, enum.Enum) or type(type(value)).__name__ == "pybind11_type":
            if is_name(name := getattr(value, "name", None)):
                return f"{self.source(type(value))}.{name}"
        if isinstance(value, weakref.ref):
            return self.call(f"{script.library('weakref')}.ref", [value()], {})
        if callable(value):
            return self._callable(value, hint)
        return instance(self, value, hint)

    def _callable(self, value: Callable[..., Any], hint: str) -> str:
        if isinstance(value, functools.partial):
            partial = f"{self.script.library('functools')}.partial"
            return self.call(partial, [value.func, *value.args], value.keywords)
        if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            namespace, name, *overload = str(value).split(".")
            return ".".join([self.operator(namespace, name), *overload])
        owner: Any = getattr(value, "__self__", None)
        name = getattr(value, "__name__", "")
        is_bound = owner is not None and not isinstance(owner, ModuleType)
        if is_bound and getattr(owner, name, None) == value:
            return f"{self.source(owner)}.{name}"
        if not _holds_tensors(value) and (found := self.importer.find(value)):
            return found
        if original := getattr(value, "_torchdynamo_orig_callable", None):
            return f"torch.compile({self.source(original, hint)})"
        if isinstance(value, torch.library.CustomOpDef):
            return custom_operator(self, value)
        if isinstance(value, type):
            return self._class(value)
        if not isinstance(value, FunctionType):
            return instance(self, value, hint)
        name = self.remember(
            value, self.script.fresh(name if is_name(name) else hint or "function")
        )
        self.script.definitions.append(function_source(self, value, name))
        return name

    def _class(self, kind: Any) -> str:
        if issubclass(kind, tuple) and hasattr(kind, "_fields"):
            maker, members = f"{self.script.library('collections')}.namedtuple", kind._fields
        elif issubclass(kind, enum.Enum):
            maker = f"{self.script.library('enum')}.{'Int' * issubclass(kind, int)}Enum"
            members = {each.name: each.value for each in kind}
        elif dataclasses.is_dataclass(kind):
            maker = f"{self.script.library('dataclasses')}.make_dataclass"
            members = [each.name for each in dataclasses.fields(kind)]
        else:
            name = self.remember(kind, self.script.fresh(kind.__name__))
            self.script.definitions.append(class_source(self, kind, name))
            return name
        title = getattr(kind, "__name__", "")
        return self.script.define(title, self.call(maker, [title, members], {}))


def _holds_tensors(value: Any) -> bool:
    """Imported, such a function would see other random values than the check did."""
    return isinstance(value, FunctionType) and any(
        isinstance(each, torch.Tensor | torch.nn.Module) for each in references(value).values()
    )
