"""Source text for objects with state: modules, plain instances and local operators."""

from __future__ import annotations

import copyreg
from typing import TYPE_CHECKING, Any

import torch

from conformance.reproducer import helpers
from conformance.reproducer.script import Unwritable, is_name

if TYPE_CHECKING:
    from conformance.reproducer.values import Values

_OF_EVERY_MODULE = set(vars(torch.nn.Module()))


def _assignment(name: str, key: str, text: str) -> str:
    return f"{name}.{key} = {text}" if is_name(key) else f"setattr({name}, {key!r}, {text})"


def module_instance(values: Values, module: torch.nn.Module, hint: str) -> str:
    """Its attributes are set one by one, since nothing says what its constructor was given."""
    script = values.script
    if original := module._modules.get("_orig_mod"):
        return script.define(hint or "module", f"torch.compile({values.source(original)})")
    if isinstance(module, torch.jit.ScriptModule):
        raise Unwritable(f"the TorchScript module {module.original_name}")
    kind = values.source(type(module))
    name = script.define(hint or "module", f"{script.helper(helpers.blank)}({kind})")
    values.remember(module, name)
    # A child is bound to its parent only after it is whole, so lines are added as they are made.
    for key, parameter in module._parameters.items():
        text = values.source(parameter, key)
        script.definitions.append(f"{name}.register_parameter({key!r}, {text})")
    for key, buffer in module._buffers.items():
        script.definitions.append(f"{name}.register_buffer({key!r}, {values.source(buffer, key)})")
    for key, child in module._modules.items():
        text = values.source(child, key if is_name(key) else f"{name}_{key}")
        script.definitions.append(f"{name}.add_module({key!r}, {text})")
    for key, value in vars(module).items():
        if key not in _OF_EVERY_MODULE or (key == "training" and not value):
            try:
                script.definitions.append(_assignment(name, key, values.strictly(value, key)))
            except Unwritable:
                script.definitions.append(f"# Left out: the attribute {key!r} of {name}.")
    for kind in ("forward_pre", "forward", "backward_pre", "backward"):
        for handle, hook in getattr(module, f"_{kind}_hooks").items():
            method = f"{name}.register_{'full_' * kind.startswith('backward')}{kind}_hook"
            takes_keywords = handle in getattr(module, f"_{kind}_hooks_with_kwargs", ())
            options = {"with_kwargs": True} if takes_keywords else {}
            script.definitions.append(values.call(method, [hook], options))
    return name


def instance(values: Values, value: Any, hint: str) -> str:
    """By the recipe that `copy` and `pickle` follow."""
    script, kind = values.script, type(value)
    try:
        recipe: list[Any] = list(value.__reduce_ex__(2)) + [None] * 4
    except Exception:
        raise Unwritable(f"an object of type {kind.__qualname__}") from None
    maker, arguments, state, items, pairs = recipe[:5]
    if not callable(maker):
        raise Unwritable(f"an object of type {kind.__qualname__}")
    if maker is copyreg.__newobj__:  # type: ignore[attr-defined]
        text = values.call(f"{values.source(kind)}.__new__", arguments, {})
    else:
        text = values.call(values.source(maker), arguments, {})
    name = values.remember(value, script.define(hint or kind.__name__.lower(), text))
    steps = [("extend", list(items or ())), ("update", dict(pairs or ()))]
    if hasattr(value, "__setstate__"):
        steps.append(("__setstate__", state))
    else:
        for part in state if isinstance(state, tuple) else [state]:
            for key, member in (part or {}).items():
                text = f"object.__setattr__({name}, {key!r}, {values.source(member, key)})"
                script.definitions.append(text)
    for method, argument in steps:
        if argument:
            script.definitions.append(values.call(f"{name}.{method}", [argument], {}))
    return name


def custom_operator(values: Values, definition: Any) -> str:
    """A `torch.library.custom_op` that was made inside a function."""
    schema = definition._opoverload._schema
    written = [each.name for each in schema.arguments if each.is_write]
    options = {"mutates_args": written, "schema": definition._schema}
    maker = values.call("torch.library.custom_op", [definition._qualname], options)
    text = f"{maker}({values.source(definition._init_fn)})"
    name = values.remember(definition, values.script.define(f"{definition._name}_op", text))
    if definition._backward_fn:
        setup = {"setup_context": definition._setup_context_fn}
        line = values.call(f"{name}.register_autograd", [definition._backward_fn], setup)
        values.script.definitions.append(line)
    return name
