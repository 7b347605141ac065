"""Reaching the user's functions, classes and operators by name, so that a script sees a repair."""

import importlib.metadata
import re
import sys
import sysconfig
import traceback
from functools import cache
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import torch

from conformance.reproducer import helpers
from conformance.reproducer.script import Script, is_name

Scope = dict[str, Any]  # a module's globals: one that was run from its path leaves nothing else

# Where torch's functions are public, though they are defined elsewhere.
_PUBLIC = (torch, torch.nn, torch.nn.functional, torch.special, torch.linalg, torch.fft)
_IMPORTS_A_CHECKER = re.compile(rb"^\s*(import|from) .*\b(conformance|pytest)\b", re.MULTILINE)


class Importer:
    def __init__(self, script: Script) -> None:
        self.script = script
        self._loaded: dict[tuple[Path, str], str] = {}

    def find(self, value: Any) -> str | None:
        """An expression for this very object, if some module has it under a name."""
        if isinstance(value, ModuleType):
            return self._reach(vars(value))
        own = str(getattr(value, "__name__", ""))
        if getattr(torch.Tensor, own, None) is value:
            return f"torch.Tensor.{own}"
        for module in _PUBLIC:
            name = own.removeprefix(f"{module.__name__.split('.')[-1]}_")
            if vars(module).get(name) is value:
                return f"{module.__name__}.{name}"
        scope = scope_of(value)
        first, *inner = str(getattr(value, "__qualname__", own)).split(".")
        member = scope.get(first)
        for name in inner:
            member = getattr(member, name, None)
        if member is not value:
            first, inner = next((k for k, v in scope.items() if v is value), ""), []
        found = first and self._reach(scope, first)
        return ".".join([found, *inner]) if found else None

    def register(self, namespace: str, operator: str) -> bool:
        """Have the script run the file or the library that defines an operator."""
        scopes = [vars(each) for each in list(sys.modules.values()) if type(each) is ModuleType]
        if any(_registers(each, namespace, operator) and self._reach(each) for each in scopes):
            return True
        for path in sorted(torch.ops.loaded_libraries):
            self.script.imports.append(f"torch.ops.load_library({self.script.path(path)!r})")
        package = sys.modules.get(namespace)
        return bool((package and self.find(package)) or torch.ops.loaded_libraries)

    def _reach(self, scope: Scope, member: str = "") -> str | None:
        """An expression for a module, or for one of its members."""
        script, name = self.script, scope["__name__"]
        if not is_installed(scope):
            file = Path(scope.get("__file__") or "").resolve()
            if not file.is_file():
                return None
            is_script, (root, name) = name == "__main__", _address(scope, file)
            is_importable = not is_script and all(map(is_name, name.split(".")))
            script.search(root)
            if file.suffix == ".py":
                if not is_importable or _IMPORTS_A_CHECKER.search(file.read_bytes()):
                    return self._load(file, name, member, _checking(scope) if is_script else None)
        if name == "builtins" and member:
            return member
        if not member and is_installed(scope):
            return script.library(name)
        word = member or name
        alias = script.fresh(word.rpartition(".")[2])
        line = f"from {name} import {member}" if member else f"import {name}"
        script.imports.append(line if alias == word else f"{line} as {alias}")
        return alias

    def _load(self, file: Path, name: str, member: str, checks: list[str] | None) -> str | None:
        script = self.script
        if member and member not in helpers.without_checks(file, checks)[1]:
            return None
        only = member if checks is not None and script.tensors is not None else ""  # in an audit
        if (file, only) not in self._loaded:
            script.helper(helpers.without_checks)
            arguments = f"{script.path(file)!r}, {name!r}, checks={checks}"
            arguments += f", only={only!r}" if only else ""
            call = f"{script.helper(helpers.load)}({arguments.removesuffix(', checks=None')})"
            self._loaded[file, only] = script.define(file.stem, call)
        return f"{self._loaded[file, only]}.{member}".rstrip(".")


def scope_of(value: Any) -> Scope:
    """The globals of the module that defines a value."""
    if isinstance(value, ModuleType):
        return vars(value)
    # A `torch.library.custom_op` and a Triton kernel hold the user's function.
    inner = getattr(value, "_init_fn", None) or getattr(value, "fn", None)
    if callable(inner) and not isinstance(value, type):
        return scope_of(inner)
    origin = str(getattr(value, "__module__", ""))
    for member in vars(value).values() if isinstance(value, type) else [value]:
        scope = getattr(getattr(member, "__func__", member), "__globals__", {})
        if scope.get("__name__") == origin:
            return scope
    return getattr(sys.modules.get(origin), "__dict__", {})


def is_installed(scope: Scope) -> bool:
    name, file = scope.get("__name__", ""), scope.get("__file__")
    if not file:
        return name in sys.builtin_module_names or "." in name
    is_listed = name.partition(".")[0] in _catalogues()
    return name != "__main__" and (is_listed or _is_in_site(file))


@cache
def _is_in_site(file: str) -> bool:
    roots = [
        sysconfig.get_path("stdlib"),
        *(each for each in sys.path if each.endswith("-packages")),
    ]
    return any(Path(file).resolve().is_relative_to(Path(each).resolve()) for each in roots)


@cache
def _catalogues() -> set[str]:
    """They are installed, if only in editable form, and import declarations but run no check."""
    groups = ("gradconform.catalogues", "gradconform.optional_catalogues")
    points = [each for group in groups for each in importlib.metadata.entry_points(group=group)]
    return {each.module.partition(".")[0] for each in points}


def _address(scope: Scope, file: Path) -> tuple[Path, str]:
    """The directory to import a file from, and the name to import it by."""
    parts = [*file.parent.parts, file.name.partition(".")[0]]
    parts = parts[:-1] if parts[-1] == "__init__" else parts
    words = str(getattr(scope.get("__spec__"), "name", scope["__name__"])).split(".")
    if parts[-len(words) :] != words or not all(map(is_name, words)):
        words = parts[-1:]
    return Path(*parts[: -len(words)]), ".".join(words)


def _checking(scope: Scope) -> list[str]:
    """A script's names for the functions and modules through which it is running this check."""
    frames = [frame for frame, _ in traceback.walk_stack(None) if frame.f_globals is not scope]
    running = {id(each) for frame in frames for each in (frame.f_code, frame.f_globals)}
    functions = {k: v.__code__ for k, v in scope.items() if type(v) is FunctionType}
    modules = {k: vars(v) for k, v in scope.items() if type(v) is ModuleType}
    return [name for name, each in (functions | modules).items() if id(each) in running]


def _registers(scope: Scope, namespace: str, operator: str) -> bool:
    if any(type(each) is torch.library.Library and each.ns == namespace for each in scope.values()):
        return True
    file = Path(scope.get("__file__") or "")
    source = file.read_bytes() if not is_installed(scope) and file.is_file() else b""
    return b"library.define(" in source and f"{namespace}::{operator}".encode() in source
