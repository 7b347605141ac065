"""Reaching the user's functions, classes and operators by name, so that a script sees a repair."""

import sys
import sysconfig
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from conformance.catalogue import GROUP, OPTIONAL_GROUP
from conformance.reproducer.script import Script, is_name

Scope = dict[str, Any]  # a module's globals: one that was run from its path leaves nothing else

# Where torch's functions are public, though they are defined elsewhere.
_PUBLIC = (torch, torch.nn, torch.nn.functional, torch.special, torch.linalg, torch.fft)


def import_object(script: Script, value: Any) -> str | None:
    """Return an expression for this very object, if the script can import it from some module."""
    if isinstance(value, ModuleType):
        return import_from(script, vars(value))
    own_name = str(getattr(value, "__name__", ""))
    if getattr(torch.Tensor, own_name, None) is value:
        return f"torch.Tensor.{own_name}"
    for module in _PUBLIC:
        name = own_name.removeprefix(f"{module.__name__.split('.')[-1]}_")  # as in `linalg_inv`
        if vars(module).get(name) is value:
            return f"{module.__name__}.{name}"
    scope = scope_of(value)
    global_name, *attributes = str(getattr(value, "__qualname__", own_name)).split(".")
    member = scope.get(global_name)
    for name in attributes:
        member = getattr(member, name, None)
    if member is not value:
        global_name, attributes = next((name for name in scope if scope[name] is value), ""), []
    imported = global_name and import_from(script, scope, global_name)
    return ".".join([imported, *attributes]) if imported else None


def import_operator(script: Script, namespace: str, operator: str) -> bool:
    """Have the script load what defines a `torch.library` operator, and return whether it can."""
    for module in list(sys.modules.values()):
        if type(module) is ModuleType and _registers(vars(module), namespace, operator):
            if import_from(script, vars(module)):
                return True
    for path in sorted(torch.ops.loaded_libraries):
        script.imports.append(f"torch.ops.load_library({script.path(path)!r})")
    package = sys.modules.get(namespace)
    return bool((package and import_object(script, package)) or torch.ops.loaded_libraries)


def import_from(script: Script, scope: Scope, member: str = "") -> str | None:
    """Import a module or one of its members, and return an expression for it.

    Return None for a script or a notebook, since importing that would run all of it again.
    """
    name = scope["__name__"]
    if not is_installed(scope):
        file = Path(scope.get("__file__") or "").resolve()
        if name == "__main__" or not file.is_file():
            return None
        directory, name = _import_location(scope, file)
        script.search_path.append(script.path(directory))
    elif not member:
        return script.library(name)
    elif name == "builtins":
        return member
    if (id(scope), member) in script.aliases:
        return script.aliases[id(scope), member]
    wanted = member or name
    alias = script.aliases[id(scope), member] = script.fresh(wanted.rpartition(".")[2])
    if all(map(is_name, name.split("."))):
        line = f"from {name} import {member}" if member else f"import {name}"
        script.imports.append(line if alias == wanted else f"{line} as {alias}")
    else:
        module = f"{script.library('importlib')}.import_module({name!r})"
        script.imports.append(f"{alias} = {module}.{member}".rstrip("."))
    return alias


def scope_of(value: Any) -> Scope:
    """Return the globals of the module that defines a value."""
    if isinstance(value, ModuleType):
        return vars(value)
    # A `torch.library.custom_op` and a Triton kernel hold the user's function.
    inner = getattr(value, "_init_fn", None) or getattr(value, "fn", None)
    if callable(inner) and not isinstance(value, type):
        return scope_of(inner)
    module_name = str(getattr(value, "__module__", ""))
    members = vars(value).values() if isinstance(value, type) else [value]
    for member in members:
        scope = getattr(getattr(member, "__func__", member), "__globals__", {})
        if scope.get("__name__") == module_name:
            return scope
    return getattr(sys.modules.get(module_name), "__dict__", {})


def is_installed(scope: Scope) -> bool:
    """Return whether a module can be imported with no change to the search path."""
    name, file = scope.get("__name__", ""), scope.get("__file__")
    if not file:
        return name in sys.builtin_module_names or "." in name
    # These may be editable installs, which lie outside site-packages.
    ours = {module.partition(".")[0] for module in ("conformance", *catalogue_modules().values())}
    is_ours = name.partition(".")[0] in ours
    return name != "__main__" and (is_ours or _is_in_site_packages(file))


@cache
def _is_in_site_packages(file: str) -> bool:
    """Return whether a file lies among the installed packages or in the standard library."""
    roots = [path for path in sys.path if path.endswith("-packages")]
    roots.append(sysconfig.get_path("stdlib"))
    return any(Path(file).resolve().is_relative_to(Path(root).resolve()) for root in roots)


@cache
def catalogue_modules() -> dict[str, str]:
    """Return the module of each installed catalogue, by the catalogue's name."""
    points = [*entry_points(group=GROUP), *entry_points(group=OPTIONAL_GROUP)]
    return {point.name: point.module for point in points}


def _import_location(scope: Scope, file: Path) -> tuple[Path, str]:
    """Return the directory to import a file from, and the name to import it by."""
    parts = [*file.parent.parts, file.name.partition(".")[0]]
    parts = parts[:-1] if parts[-1] == "__init__" else parts
    names = str(getattr(scope.get("__spec__"), "name", scope["__name__"])).split(".")
    if parts[-len(names) :] != names or not all(map(is_name, names)):
        names = parts[-1:]
    return Path(*parts[: -len(names)]), ".".join(names)


def _registers(scope: Scope, namespace: str, operator: str) -> bool:
    """Return whether importing a module seems to define an operator."""
    libraries = [value for value in scope.values() if type(value) is torch.library.Library]
    if any(library.ns == namespace for library in libraries):
        return True
    file = Path(scope.get("__file__") or "")
    source = file.read_bytes() if not is_installed(scope) and file.is_file() else b""
    return b"library.define(" in source and f"{namespace}::{operator}".encode() in source
