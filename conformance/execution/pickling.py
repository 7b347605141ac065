"""Sending a kernel to a new interpreter, wherever it was defined."""

import inspect
import io
import linecache
import marshal
import sys
from contextlib import ExitStack
from importlib.machinery import PathFinder
from pickle import PicklingError
from typing import Any

import cloudpickle

from conformance.errors import one_line


def pickled(value: Any) -> bytes:
    """Return the bytes of a value, or raise `PicklingError`, whatever stood in the way."""
    file = io.BytesIO()
    with ExitStack() as undo:
        try:
            _Pickler(file, undo).dump(value)
        except Exception as error:  # pickling runs the user's code
            raise PicklingError(one_line(error)) from error
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):
    """A pickler that copies any module that was loaded by its path, as pytest may load a test."""

    def __init__(self, file: io.BytesIO, undo: ExitStack) -> None:
        super().__init__(file)
        self._undo = undo

    def reducer_override(self, value: Any) -> Any:
        if inspect.iscode(value):  # cloudpickle may drop the name of its file
            return marshal.loads, (marshal.dumps(value),)
        triton = sys.modules.get("triton")
        if triton and isinstance(value, triton.JITFunction):
            return _jit_recipe(triton, value)
        if inspect.isfunction(value) or inspect.isclass(value):
            name = value.__module__ or ""
            module, package = sys.modules.get(name), name.partition(".")[0]
            is_copied = name in cloudpickle.list_registry_pickle_by_value()
            if getattr(module, "__file__", None) and not is_copied and not _can_import(package):
                cloudpickle.register_pickle_by_value(module)
                self._undo.callback(cloudpickle.unregister_pickle_by_value, module)
        return super().reducer_override(value)


def _can_import(package: str) -> bool:
    """Return whether a new interpreter would find this package by its name."""
    if package == "__main__":
        return True  # cloudpickle copies what a script defines anyway
    # pytest's own finder would answer for any test file.
    finders: list[Any] = [finder for finder in sys.meta_path if isinstance(finder, type)]
    return any(finder.find_spec(package, None) for finder in (PathFinder, *finders))


def _jit_recipe(triton: Any, kernel: Any) -> tuple[Any, ...]:
    """Return how to make a Triton kernel anew, since it holds a lock and compiled code."""
    function = kernel.fn
    if function.__module__ != "__main__" and _can_import(function.__module__.partition(".")[0]):
        module = sys.modules[function.__module__]
        if getattr(module, function.__name__, None) is kernel:
            return getattr, (module, function.__name__)
    names = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
    options = {name: getattr(kernel, name) for name in names}
    lines = linecache.getlines(function.__code__.co_filename)
    return _jit, (triton.JITFunction, function, lines, options)


def _jit(kind: Any, function: Any, lines: list[str], options: dict[str, Any]) -> Any:
    """Return a new Triton kernel. It is compiled from `lines`, since a notebook has no file."""
    file = function.__code__.co_filename
    linecache.cache[file] = sum(map(len, lines)), None, lines, file
    return kind(function, **options)
