"""Import a kernel's module without the compiled extensions and trainers its package loads."""

import importlib
import importlib.util
import sys
from types import ModuleType


def bare_package(name: str) -> ModuleType:
    """Register the package `name` and its parents without running their `__init__`.

    A package that is already imported is left as it is.
    """
    if name not in sys.modules:
        parent_name, _, child = name.rpartition(".")
        parent = bare_package(parent_name) if parent_name else None
        spec = importlib.util.find_spec(name)
        if spec is None:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        if parent is not None:
            setattr(parent, child, sys.modules[name])
    return sys.modules[name]


def submodule(name: str) -> ModuleType:
    """Import the module `name`, skipping the `__init__` of every package above it."""
    bare_package(name.rpartition(".")[0])
    return importlib.import_module(name)
