"""Source text for any value that a call holds: the kernel itself, its options and its modules."""

import dataclasses
import enum
import functools
import inspect
from collections.abc import Mapping
from contextlib import AbstractContextManager
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

import conformance
from conformance.frameworks.adapter import Adapter, adapter_of
from conformance.frameworks.ranks.placements import is_placement
from conformance.reproducer import helpers
from conformance.reproducer.copies import Copier, is_attribute
from conformance.reproducer.imports import Importer, is_installed, scope_of
from conformance.reproducer.literals import number, packed, tensor_source
from conformance.reproducer.script import Script, Unwritable, comment, is_name
from conformance.trees import leaves

_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


class Code(str):
    """Source text that stands for a value."""


class Values:
    def __init__(self, script: Script) -> None:
        self.script, self._importer = script, Importer(script)
        self._known: dict[int, tuple[Any, str]] = {}  # the value is held, to keep its id its own
        self._registered: set[str] = set()

    def remember(self, value: Any, text: str) -> str:
        self._known[id(value)] = value, text
        return text

    def source(self, value: Any, hint: str = "") -> str:
        """An expression. What cannot be carried gets one marked line, for the reader to fill in."""
        if text := self._plain(value):
            return text
        try:
            text = self._named(value, hint) or self._composed(value, hint)
            return text or self.remember(value, self._copy(value, hint))
        except Unwritable as error:
            return self.remember(value, self._fill_in(str(error), hint))

    def call(self, function: str, args: Any, kwargs: Mapping[str, Any]) -> str:
        words = [self.source(each) for each in args]
        words += [f"{key}={self.source(v, key)}" for key, v in kwargs.items() if is_name(key)]
        if odd := {key: value for key, value in kwargs.items() if not is_name(key)}:
            words.append(f"**{self.source(odd)}")
        return f"{function}({', '.join(words)})"

    def _fill_in(self, what: str, hint: str) -> str:
        call = f"{self.script.helper(helpers.fill_in)}({what!r})  # <-- FILL IN"
        return self.script.define(hint or "value", call)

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

    def _composed(self, value: Any, hint: str) -> str:
        kind = type(value)
        if kind is dict:
            pairs = [f"{self.source(k)}: {self.source(v, str(k))}" for k, v in value.items()]
            return f"{{{', '.join(pairs)}}}"
        if kind is functools.partial:
            partial = f"{self.script.library('functools')}.partial"
            return self.call(partial, [value.func, *value.args], value.keywords)
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            array = f"{tensor_source(self.script, torch.from_numpy(np.array(value)))}.numpy()"
            return array if isinstance(value, np.ndarray) else f"{array}[()]"
        if (inspect.ismethod(value) or inspect.isbuiltin(value)) and is_attribute(value):
            return f"{self.source(value.__self__)}.{value.__name__}"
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

    def _named(self, value: Any, hint: str = "") -> str | None:
        """What has one expression for the whole script, which copies refer to as well."""
        if id(value) not in self._known and (text := self._made(value, hint)):
            self.remember(value, text)
        return self._known[id(value)][1] if id(value) in self._known else None

    def _made(self, value: Any, hint: str) -> str | None:
        script = self.script
        if isinstance(value, torch.Tensor):
            text = tensor_source(script, value)
            if isinstance(value, torch.nn.Parameter):
                text = f"torch.nn.Parameter({text}, {value.requires_grad})"
            return script.define(hint or "tensor", text)
        if adapter := adapter_of(value):
            return self._adapted(adapter, hint)
        if is_placement(value):
            return self._placement(value)
        if isinstance(value, torch.Generator):
            device, seed = str(value.device), value.initial_seed()
            state, fresh = value.get_state(), torch.Generator(device).manual_seed(seed).get_state()
            if torch.equal(state, fresh):
                return f"torch.Generator({device!r}).manual_seed({seed})"
            return f"torch.Generator({device!r}).set_state({tensor_source(script, state)})"
        if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            self._register(*str(value).split(".")[:2])
            return f"torch.ops.{value}"
        if isinstance(value, torch.nn.Module):
            original = getattr(value, "_orig_mod", None)
            return None if original is None else self._compiled(original, hint)
        if isinstance(value, enum.Enum) or type(type(value)).__name__ == "pybind11_type":
            name = getattr(value, "name", None)
            kind = self._named(type(value)) if is_name(name) else None
            return kind and f"{kind}.{name}"
        if not callable(value) and not isinstance(value, ModuleType):
            return None
        if found := self._importer.find(value):
            self._restore_globals(value, self.remember(value, found))
            return found
        if isinstance(value, torch.library.CustomOpDef):
            return self._custom_operator(value)
        original = getattr(value, "_torchdynamo_orig_callable", None)
        return None if original is None else self._compiled(original, hint)

    def _adapted(self, adapter: Adapter, hint: str) -> str:
        make, args, kwargs = adapter.construction()
        home = "conformance" if make.__name__ in conformance.__all__ else make.__module__
        text = self.call(f"{self.script.library(home)}.{make.__name__}", args, kwargs)
        opening = ".__enter__()" * isinstance(adapter, AbstractContextManager)
        return self.script.define(hint or "adapted", text + opening)

    def _placement(self, placement: Any) -> str:
        home = self.script.library("torch.distributed.tensor")
        options = [
            getattr(placement, key) for key in ("dim", "reduce_op") if hasattr(placement, key)
        ]
        return self.call(f"{home}.{type(placement).__name__}", options, {})

    def _compiled(self, original: Any, hint: str) -> str:
        return self.script.define(hint or "compiled", f"torch.compile({self.source(original)})")

    def _restore_globals(self, function: Any, text: str) -> None:
        """A fresh import would draw other random tensors than the check saw."""
        if isinstance(function, FunctionType) and not is_installed(function.__globals__):
            for name in _names(function.__code__):
                value = function.__globals__.get(name)
                if isinstance(value, torch.Tensor | torch.nn.Module):
                    line = f"{text}.__globals__[{name!r}] = {self.source(value, name)}"
                    self.script.definitions.append(line)

    def _register(self, namespace: str, name: str) -> None:
        full_name = f"{namespace}::{name}"
        if namespace in ("aten", "prims", "quantized") or full_name in self._registered:
            return
        self._registered.add(full_name)
        if definition := torch._library.custom_ops.OPDEFS.get(full_name):
            self.source(definition)
        elif not self._importer.register(namespace, name):
            self._fill_in(f"the import that registers torch.ops.{namespace}.{name}", name)

    def _custom_operator(self, definition: Any) -> str:
        """One that was made inside a function. A copy of it would not be registered."""
        written = [each.name for each in definition._opoverload._schema.arguments if each.is_write]
        options = {"mutates_args": written, "schema": definition._schema}
        arguments = [definition._qualname, definition._init_fn]
        text = self.call("torch.library.custom_op", arguments, options)
        name = self.remember(definition, self.script.define(f"{definition._name}_op", text))
        if definition._backward_fn:
            setup = {"setup_context": definition._setup_context_fn}
            line = self.call(f"{name}.register_autograd", [definition._backward_fn], setup)
            self.script.definitions.append(line)
        return name

    def _copy(self, value: Any, hint: str) -> str:
        name = getattr(value, "__qualname__", None)
        what = str(name or f"an object of type {type(value).__qualname__}")
        copier = Copier(self._part)
        arguments = ", ".join([packed(copier.pickled(value, what), what), *copier.variables])
        note = f"A copy of {what}, packed by cloudpickle."
        note += "".join(f" The attribute {key!r} is left out." for key in copier.left_out)
        self.script.definitions += comment(note)
        hint = hint or str(name or type(value).__name__.lower()).rpartition(".")[2]
        return self.script.define(hint, f"{self.script.helper(helpers.unpickled)}({arguments})")

    def _part(self, part: Any) -> str | None:
        """The script's own expression for something inside a copy."""
        if isinstance(part, CodeType) and "ops" in part.co_names:  # as in `torch.ops.mine.square`
            for namespace in sorted({*part.co_names} & {*torch.ops}):
                for name in sorted({*part.co_names} & {*getattr(torch.ops, namespace)}):
                    self._register(namespace, name)
        if isinstance(part, type | ModuleType) or inspect.isroutine(part):
            is_made = "<" in getattr(part, "__qualname__", "") or hasattr(part, "__wrapped__")
            if not is_made and is_installed(scope_of(part)):
                return None  # pickle imports it unaided
        return self.source(part) if isinstance(part, torch.Tensor) else self._named(part)


def _names(code: CodeType) -> list[str]:
    inner = [name for each in code.co_consts if isinstance(each, CodeType) for name in _names(each)]
    return list(dict.fromkeys([*code.co_names, *inner]))
