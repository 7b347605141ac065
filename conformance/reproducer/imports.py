"""Reaching the user's functions, classes and operators by name."""

import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from conformance.reproducer import helpers
from conformance.reproducer.homes import Home, is_installed, openings, shown_path
from conformance.reproducer.script import Script, is_name

# Where torch's functions are public, though they are defined elsewhere.
_PUBLIC = ("torch", "torch.nn", "torch.nn.functional", "torch.autograd", "torch.Tensor")
_PUBLIC += ("torch.special", "torch.linalg", "torch.fft")  # type: ignore[assignment]


class Importer:
    def __init__(self, script: Script) -> None:
        self.script = script
        # For each file that is loaded: its variable, its line, and the statements that it needs.
        self._loaded: dict[Path, tuple[str, int, list[str]]] = {}

    def find(self, value: Any) -> str | None:
        """An expression for this very object, if some module has it under a name."""
        origin = _origin(value)
        for path in _PUBLIC if origin.partition(".")[0] in ("torch", "") else ():
            name = str(getattr(value, "__name__", "")).removeprefix(f"{path.split('.')[-1]}_")
            if is_name(name) and getattr(eval(path, {"torch": torch}), name, None) is value:
                return f"{path}.{name}"
        module = sys.modules.get(origin) or _module_of_globals(value)
        if module is None:
            return None
        own_name = str(getattr(_innermost(value), "__qualname__", ""))
        holder: Any = module
        for word in own_name.split("."):
            holder = getattr(holder, word, None)
        names = (
            [own_name] if holder is value else [k for k, v in vars(module).items() if v is value]
        )
        if not names:
            return None
        first, dot, rest = names[0].partition(".")
        found = first if origin == "builtins" else self._member(module, first)
        return found and f"{found}{dot}{rest}"

    def module(self, module: ModuleType, hint: str = "") -> str | None:
        home = Home.of(module)
        if home is None or home.file:
            return None
        if home.root is None and (not hint or hint == home.name):
            return self.script.library(home.name)
        self._reach(home)
        name = self.script.fresh(hint or home.name.rpartition(".")[2])
        self.script.imports.append(f"import {home.name}{f' as {name}' * (name != home.name)}")
        return name

    def register(self, namespace: str, operator: str) -> bool:
        """Have the script run whatever defines `torch.ops.<namespace>.<operator>`."""
        if namespace in ("aten", "prims", "quantized"):
            return True
        for module in list(sys.modules.values()):
            if _registers(module, namespace, operator) and self._run(module):
                return True
        libraries = sorted(torch.ops.loaded_libraries)
        for path in libraries:
            self.script.imports.append(f"torch.ops.load_library({self._path(Path(path))!r})")
        package = sys.modules.get(namespace)
        return bool(package and self.module(package)) or bool(libraries)

    def _run(self, module: ModuleType) -> bool:
        home = Home.of(module)
        return bool(home and (self._load(home, None) if home.file else self.module(module)))

    def _member(self, module: ModuleType, name: str) -> str | None:
        home = Home.of(module)
        if home is None:
            return None
        if home.file:
            loaded = self._load(home, name)
            return loaded and f"{loaded}.{name}"
        self._reach(home)
        alias = self.script.fresh(name)
        self.script.imports.append(
            f"from {home.name} import {name}{f' as {alias}' * (alias != name)}"
        )
        return alias

    def _path(self, path: Path) -> str:
        text = shown_path(path)
        self.script.needs_directory |= not Path(text).is_absolute()
        return text

    def _reach(self, home: Home) -> None:
        if home.root and (path := self._path(home.root)) not in self.script.paths:
            self.script.paths.append(path)

    def _load(self, home: Home, name: str | None) -> str | None:
        assert home.file
        needed = openings(home.file, name)
        if needed is None:
            return None
        self._reach(home)
        definitions = self.script.definitions
        if home.file not in self._loaded:
            self._loaded[home.file] = self.script.fresh(home.file.stem), len(definitions), []
            definitions.append("")
        variable, line, starts = self._loaded[home.file]
        starts += [each for each in needed if each not in starts]
        arguments = ", ".join(map(repr, [self._path(home.file), home.name, *starts]))
        definitions[line] = f"{variable} = {self.script.helper(helpers.load)}({arguments})"
        return variable


def _innermost(value: Any) -> Any:
    """The user's function inside a `torch.library.custom_op` or a Triton kernel."""
    inner = getattr(value, "_init_fn", None) or getattr(value, "fn", None)
    return _innermost(inner) if callable(inner) and not isinstance(value, type) else value


def _origin(value: Any) -> str:
    origin = getattr(_innermost(value), "__module__", None)
    return origin if isinstance(origin, str) else ""


def _module_of_globals(value: Any) -> ModuleType | None:
    """A stand-in for a module that was run from its path, and never put in `sys.modules`."""
    members = vars(value).values() if isinstance(value, type) else [value]
    for member in members:
        scope = getattr(getattr(member, "__func__", member), "__globals__", {})
        if "__file__" in scope and scope.get("__name__") == _origin(value):
            module = ModuleType(scope["__name__"])
            vars(module).update(scope)
            return module
    return None


def _registers(module: Any, namespace: str, operator: str) -> bool:
    if not isinstance(module, ModuleType) or module.__name__.startswith("torch."):
        return False
    members = list(vars(module).values())
    for member in members:
        kind = type(member)
        if kind is torch.library.CustomOpDef and _origin(member) == module.__name__:
            if member._qualname == f"{namespace}::{operator}":
                return True
        if kind is torch.library.Library and member.ns == namespace:
            return True
    file = vars(module).get("__file__") or ""
    if not file.endswith(".py") or not any(each is torch for each in members):
        return False
    if is_installed(module) or not Path(file).is_file():
        return False
    source = Path(file).read_bytes()
    return b"library.define(" in source and f"{namespace}::{operator}".encode() in source
