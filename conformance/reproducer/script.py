"""The text of a script as it grows: its names, imports, helpers, definitions and steps."""

import builtins
import inspect
import keyword
import re
import textwrap
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from conformance.reproducer import helpers

WIDTH = 100
_HELPER_IMPORTS = [name for name, each in vars(helpers).items() if inspect.ismodule(each)]
_RESERVED = {*vars(helpers), *vars(builtins), *keyword.kwlist, "random", "numpy", "recorded"}


class Unwritable(Exception):
    """A value that no source text rebuilds."""


def comment(text: str) -> list[str]:
    words = " ".join(text.split())
    printable = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in words)
    return [f"# {line}" for line in textwrap.wrap(printable, WIDTH - 2)]


def is_name(text: object) -> bool:
    return (
        isinstance(text, str)
        and text.isidentifier()
        and not keyword.iskeyword(text)
        and unicodedata.is_normalized("NFKC", text)
    )


def shown_path(path: Path | str) -> str:
    """Relative where it can be, so that a script works in any checkout."""
    here, path = Path.cwd().resolve(), Path(path).resolve()
    return (path.relative_to(here) if path.is_relative_to(here) else path).as_posix()


class Script:
    def __init__(self, has_tensor_file: bool = False) -> None:
        self.tensors: list[Any] | None = [] if has_tensor_file else None  # loaded as `recorded`
        self._paths: list[str] = []  # directories to import from
        self._needs_directory = False  # some path is relative
        self.libraries: list[str] = ["torch"]
        self.imports: list[str] = []  # of the user's code, which may need those directories
        self.definitions: list[str] = []
        self._helpers: dict[str, str] = {}
        self._steps: list[str] = []
        self._taken = set(_RESERVED)
        self._indent = ""

    def fresh(self, hint: str) -> str:
        """A name that nothing else in the script has."""
        stem = hint if is_name(hint) else re.sub(r"\W+", "_", hint, flags=re.ASCII).strip("_")
        stem = stem if is_name(stem) else f"value_{stem}".rstrip("_")
        # Shadowing `input` is what torch's own signatures do.
        if stem == "input" and "input " not in self._taken:
            self._taken.add("input ")
            return stem
        name, number = stem, 1
        while name in self._taken:
            number += 1
            name = f"{stem}_{number}"
        self._taken.add(name)
        return name

    def library(self, name: str) -> str:
        if name not in self.libraries:
            self.libraries.append(name)
            self._taken.add(name.partition(".")[0])
        return name

    def path(self, path: Path | str) -> str:
        text = shown_path(path)
        self._needs_directory |= not Path(text).is_absolute()
        return text

    def search(self, directory: Path) -> None:
        if (text := self.path(directory)) not in self._paths:
            self._paths.append(text)

    def helper(self, function: Callable[..., Any]) -> str:
        if function.__name__ not in self._helpers:
            source = self._helpers[function.__name__] = inspect.getsource(function).strip()
            if re.search(r"\bAny\b", source) and "from typing import Any" not in self.imports:
                self.imports.append("from typing import Any")
            for name in _HELPER_IMPORTS:
                if re.search(rf"\b{name}\.\w", source):
                    self.library(name)
        return function.__name__

    def define(self, hint: str, value: str) -> str:
        name = self.fresh(hint)
        self.definitions.append(f"{name} = {value}")
        return name

    def step(self, *lines: str) -> None:
        self._steps += [textwrap.indent(line, self._indent) for line in lines]

    def assign(self, hint: str, value: str) -> str:
        name = self.fresh(hint)
        self.step(f"{name} = {value}")
        return name

    def require(self, condition: str, message: str, shown: str = "") -> None:
        """`shown` is source for more text, which follows the message."""
        text = f"{message + ': '!r}\n    {shown}" if shown else repr(message)
        line = f"assert {condition}, {text}"
        is_short = len(self._indent + line) <= WIDTH and not shown
        self.step(line if is_short else f"assert {condition}, (\n    {text}\n)")

    @contextmanager
    def block(self, opening: str) -> Iterator[None]:
        self.step(opening)
        self._indent += "    "
        yield
        self._indent = self._indent[:-4]

    def text(self, header: list[str]) -> str:
        if self._needs_directory:
            header = [*header, "#", "# Run it from the directory in which the check was run."]
        paths = [f"{self.library('sys')}.path[:0] = {self._paths!r}"] if self._paths else []
        libraries = sorted(self.libraries, key=lambda name: (name.startswith("torch"), name))
        lines = [*header, *(f"import {name}" for name in libraries)]
        lines += ["", *paths, *self.imports] if paths or self.imports else []
        lines.append("")
        for block in [*self._helpers.values(), *self.definitions]:
            is_spaced = block.startswith(("def ", "async ", "class "))
            lines.append(f"\n\n{block}\n\n" if is_spaced else block)
        source = "\n".join([*lines, "", *self._steps])
        return re.sub(r"\n{4,}", "\n\n\n", source).rstrip() + "\n"
