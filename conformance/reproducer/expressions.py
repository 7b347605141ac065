"""Source text for any value that a call holds: the kernel itself, its options and its modules."""

import enum
import functools
import inspect
import io
import pickle
import pkgutil
import sys
import textwrap
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle
import torch

import conformance
from conformance.errors import one_line
from conformance.execution.child import pickled
from conformance.frameworks.adapter import Adapter, adapter_of
from conformance.frameworks.ranks.placements import is_placement
from conformance.inference.callables import names_read
from conformance.inference.source import functions_of
from conformance.reproducer import helpers
from conformance.reproducer.imports import (
    import_from,
    import_object,
    import_operator,
    is_installed,
    scope_of,
)
from conformance.reproducer.literals import number, packed, tensor_source
from conformance.reproducer.script import (
    INDENT,
    WIDTH,
    Script,
    Unwritable,
    comment,
    is_name,
    shown_path,
)

_STOCK_NAMESPACES = ("aten", "prims", "quantized")
_LONGEST_CALL = WIDTH - 20  # characters on one line, with room for an assignment


class Expression(str):
    """Source text that stands in for a value, and is written as it is."""


class ExpressionWriter:
    """A writer of expressions that rebuild values. It adds what they need to its script."""

    def __init__(self, script: Script) -> None:
        self.script = script
        self._known: dict[int, tuple[Any, str]] = {}  # by id; holding the value keeps that unique
        self._registered: set[str] = set()  # the `torch.library` operators that the script has
        self._restored: set[tuple[int, str]] = set()  # globals, by the id of their scope

    def source(self, value: Any, hint: str = "") -> str:
        """Return an expression for a value. `hint` suggests a name for its variable.

        The value is spelt out, or else imported, or else pickled. If none of that works, the
        script gets a marked line for the reader to fill in.
        """
        try:
            return self._written(value, hint)
        except Unwritable as error:
            return self.remember(value, self._fill_in(str(error), hint))

    def _written(self, value: Any, hint: str) -> str:
        expression = _literal(value) or self._shared(value, hint) or self._composed(value, hint)
        return expression or self.remember(value, self._packed_copy(value, hint))

    def call(self, function: str, args: Iterable[Any], kwargs: Mapping[str, Any]) -> str:
        """Return an expression that calls `function`, itself an expression, with these values."""
        arguments = [self.source(value) for value in args]
        arguments += [f"{key}={self.source(kwargs[key], key)}" for key in kwargs if is_name(key)]
        if oddly_named := {key: value for key, value in kwargs.items() if not is_name(key)}:
            arguments.append(f"**{self.source(oddly_named)}")
        one_line = f"{function}({', '.join(arguments)})"
        if len(one_line) <= _LONGEST_CALL:
            return one_line
        lines = "".join(f"{argument},\n" for argument in arguments)
        return f"{function}(\n{textwrap.indent(lines, INDENT)})"

    def remember(self, value: Any, expression: str) -> str:
        """Use this expression wherever the very same object appears, and return it."""
        self._known[id(value)] = value, expression
        return expression

    def _fill_in(self, description: str, hint: str) -> str:
        call = f"{self.script.helper(helpers.fill_in)}({description!r})  # <-- FILL IN"
        return self.script.define(hint or "value", call)

    def _composed(self, value: Any, hint: str) -> str | None:
        """Return an expression that builds a container, a partial or a method from its parts."""
        kind = type(value)
        if kind is dict:
            pairs = [f"{self.source(key)}: {self.source(value[key], str(key))}" for key in value]
            return f"{{{', '.join(pairs)}}}"
        if kind in (list, tuple):
            items = ", ".join(self.source(item, hint) for item in value)
            if kind is list:
                return f"[{items}]"
            return f"({items},)" if len(value) == 1 else f"({items})"
        if kind is functools.partial:
            partial = f"{self.script.library('functools')}.partial"
            return self.call(partial, [value.func, *value.args], value.keywords)
        if (inspect.ismethod(value) or inspect.isbuiltin(value)) and is_attribute(value):
            return f"{self.source(value.__self__)}.{value.__name__}"
        return None

    def _shared(self, value: Any, hint: str = "") -> str | None:
        """Return the one expression that the whole script, and each packed copy, uses for this."""
        if id(value) in self._known:
            return self._known[id(value)][1]
        expression = self._rebuilt(value, hint)
        return expression and self.remember(value, expression)

    def _rebuilt(self, value: Any, hint: str) -> str | None:
        """Return an expression for an object that the script imports, or makes through torch."""
        if isinstance(value, torch.Tensor):
            return self.script.define(hint or "tensor", self._held_tensor(value))
        if adapter := adapter_of(value):
            return self._adapted(adapter, hint)
        if is_placement(value):
            kind = f"{self.script.library('torch.distributed.tensor')}.{type(value).__name__}"
            options = [getattr(value, key) for key in ("dim", "reduce_op") if hasattr(value, key)]
            return self.call(kind, options, {})
        if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            self._register(*str(value).split(".")[:2])
            return f"torch.ops.{value}"
        if isinstance(value, torch.nn.Module):
            return self._compiled(getattr(value, "_orig_mod", None), hint)
        if isinstance(value, enum.Enum) or type(type(value)).__name__ == "pybind11_type":
            member = getattr(value, "name", None)
            enumeration = self._shared(type(value)) if is_name(member) else None
            return enumeration and f"{enumeration}.{member}"
        if not callable(value) and not isinstance(value, ModuleType):
            return None
        if imported := import_object(self.script, value):
            self.remember(value, imported)
            for function in functions_of(value):
                self._restore_globals(function)
            return imported
        if isinstance(value, torch.library.CustomOpDef):
            return self._custom_operator(value)
        return self._compiled(getattr(value, "_torchdynamo_orig_callable", None), hint)

    def _held_tensor(self, tensor: torch.Tensor) -> str:
        """Return an expression for a tensor that is no input, with the strides that it has."""
        text = tensor_source(self.script, tensor)
        if not tensor.is_contiguous() and 0 not in tensor.stride():
            options = {"dtype": tensor.dtype, "device": tensor.device}
            empty = self.call("torch.empty_strided", [tensor.shape, tensor.stride()], options)
            text = f"{empty}.copy_({text})"
        if isinstance(tensor, torch.nn.Parameter):
            return f"torch.nn.Parameter({text}, {tensor.requires_grad})"
        return text

    def _adapted(self, adapter: Adapter, hint: str) -> str:
        """Define a kernel outside autograd by the call that made it, such as `from_pair`."""
        make, args, kwargs = adapter.construction()
        module = "conformance" if make.__name__ in conformance.__all__ else make.__module__
        call = self.call(f"{self.script.library(module)}.{make.__name__}", args, kwargs)
        if isinstance(adapter, AbstractContextManager):
            call += ".__enter__()"
        return self.script.define(hint or "adapted", call)

    def _compiled(self, original: Any, hint: str) -> str | None:
        """Define what `torch.compile` makes of the original, if there is one."""
        if original is None:
            return None
        return self.script.define(hint or "compiled", f"torch.compile({self.source(original)})")

    def _restore_globals(self, function: FunctionType) -> None:
        """Set the global tensors and modules that a function reads, which an import draws anew."""
        scope = function.__globals__
        for name in () if is_installed(scope) else names_read(function.__code__):
            value, key = scope.get(name), (id(scope), name)
            if isinstance(value, torch.Tensor | torch.nn.Module) and key not in self._restored:
                self._restored.add(key)
                with suppress(Unwritable):  # then the import's value has to do
                    expression = self._written(value, name)
                    if module := import_from(self.script, scope):
                        self.script.definitions.append(f"{module}.{name} = {expression}")

    def _register(self, namespace: str, name: str) -> None:
        """Have the script register a `torch.library` operator."""
        full_name = f"{namespace}::{name}"
        if namespace in _STOCK_NAMESPACES or full_name in self._registered:
            return
        self._registered.add(full_name)
        if definition := torch._library.custom_ops.OPDEFS.get(full_name):
            self.source(definition)
        elif not import_operator(self.script, namespace, name):
            self._fill_in(f"the code that registers torch.ops.{namespace}.{name}", name)

    def _custom_operator(self, definition: Any) -> str:
        """Define anew a `custom_op` that cannot be imported. A copy would not be registered."""
        parameters = definition._opoverload._schema.arguments
        written = [parameter.name for parameter in parameters if parameter.is_write]
        options = {"mutates_args": written, "schema": definition._schema}
        arguments = [definition._qualname, definition._init_fn]
        call = self.call("torch.library.custom_op", arguments, options)
        variable = self.remember(definition, self.script.define(f"{definition._name}_op", call))
        if definition._backward_fn:
            setup = {"setup_context": definition._setup_context_fn}
            line = self.call(f"{variable}.register_autograd", [definition._backward_fn], setup)
            self.script.definitions.append(line)
        if definition._abstract_fn:
            line = self.call(f"{variable}.register_fake", [definition._abstract_fn], {})
            self.script.definitions.append(line)
        return variable

    def _packed_copy(self, value: Any, hint: str) -> str:
        """Define a value by its pickle, and return the variable."""
        name = getattr(value, "__qualname__", None)
        description = str(name or f"an object of type {type(value).__qualname__}")
        packer = Packer(self._reference)
        text = packed(packer.pack(value, description), description)
        note = f"A copy of {description}, packed by cloudpickle."
        if name:
            note += " To see a repair of it, put an import in its place."
        note += "".join(f" The attribute {key!r} is left out." for key in packer.left_out)
        self.script.definitions += comment(note)
        call = f"{self.script.helper(helpers.unpickled)}({', '.join([text, *packer.references])})"
        hint = hint or str(name or type(value).__name__.lower()).rpartition(".")[2]
        return self.script.define(hint, call)

    def _reference(self, part: Any) -> str | None:
        """Return the script's expression for a part of a packed copy, or None to pickle it."""
        if isinstance(part, Expression | torch.Tensor):
            return self.source(part)
        if isinstance(part, CodeType) and "ops" in part.co_names:  # as in `torch.ops.mine.square`
            for namespace in sorted({*part.co_names} & {*torch.ops}):
                for name in sorted({*part.co_names} & {*getattr(torch.ops, namespace)}):
                    self._register(namespace, name)
        if isinstance(part, type | ModuleType) or inspect.isroutine(part):
            is_local = "<" in getattr(part, "__qualname__", "") or hasattr(part, "__wrapped__")
            if not is_local and is_installed(scope_of(part)):
                return None  # pickle imports it unaided
        return self._shared(part)


def _literal(value: Any) -> str | None:
    """Return the text of a value that needs nothing but torch."""
    if isinstance(value, Expression | torch.dtype | torch.layout | torch.memory_format):
        return str(value)
    if type(value) in (float, complex):
        return number(value)
    if value is None or value is ... or type(value) in (bool, int, str, bytes, range, torch.Size):
        return repr(value)
    return f"torch.device({str(value)!r})" if isinstance(value, torch.device) else None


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
