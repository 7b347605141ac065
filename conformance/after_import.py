"""Calling a function as soon as the user's code imports a package, and not importing it first."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, package: str, function: Callable[[], None]) -> None:
        self._package, self._function, self._is_searching = package, function, False

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != self._package or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_call(module: ModuleType) -> None:
                load(module)
                # Otherwise a thread of the function's would wait for this import to end.
                spec._initializing = False  # type: ignore[attr-defined]
                self._function()

            spec.loader.exec_module = load_and_call  # type: ignore[method-assign]
        return spec


def after_import(package: str, function: Callable[[], None]) -> None:
    """Call a function now if a package has been imported, and otherwise as soon as it is."""
    if sys.modules.get(package):
        function()
    else:
        sys.meta_path.insert(0, _AfterImport(package, function))
