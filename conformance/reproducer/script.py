"""The text of a script as it grows."""

import builtins
import inspect
import keyword
import re
import textwrap
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any

from conformance.reproducer import helpers

WIDTH = 100
INDENT = "    "
_HELPER_IMPORTS = [name for name, value in vars(helpers).items() if inspect.ismodule(value)]
_OWN_NAMES = {"reproduce", "recorded", "replay", "find_operator", "assembled", "promoted", "Any"}
_LIBRARIES = {"conformance", "functools", "importlib", "numpy", "pathlib", "random", "sys"}
# `input` may be shadowed, as torch's own signatures do.
_RESERVED = {*vars(helpers), *vars(builtins), *_OWN_NAMES, *_LIBRARIES} - {"input"}


class Unwritable(Exception):
    """No source text rebuilds a value or a case. The message says which."""


def comment(text: str) -> list[str]:
    """Return the lines of a comment. No character of the text can end it early."""
    words = " ".join(text.split())
    printable = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in words)
    return [f"# {line}" for line in textwrap.wrap(printable, WIDTH - len("# "))]


def is_name(text: object) -> bool:
    """Return whether the text can name a variable, and Python would not respell it."""
    return (
        isinstance(text, str)
        and text.isidentifier()
        and not keyword.iskeyword(text)
        and unicodedata.is_normalized("NFKC", text)
    )


def shown_path(path: Path | str) -> str:
    """Return a path that is relative where it can be, so that a script works in any checkout."""
    here, path = Path.cwd().resolve(), Path(path).resolve()
    return (path.relative_to(here) if path.is_relative_to(here) else path).as_posix()


class Script:
    """A script in four parts: imports, the function `reproduce`, helpers and definitions.

    `reproduce` holds the steps, which make the failing call, and comes first for the reader's
    sake. The definitions are the global variables that it reads. The last line calls it.
    """

    def __init__(self, has_tensor_file: bool = False) -> None:
        self.tensors: list[Any] | None = [] if has_tensor_file else None  # loaded as `recorded`
        self.imports: list[str] = []  # lines that may need the search path
        self.aliases: dict[tuple[int, str], str] = {}  # by the id of a module's globals, and member
        self.search_path: list[str] = []
        self.definitions: list[str] = []
        self.repeats = 1  # how often `reproduce` is called
        self.allowed: float | None = None  # the error that it allows, if it tests one entry
        self._libraries = {"torch"}
        self._has_relative_path = False
        self._helpers: dict[str, str] = {}
        self._steps: list[str] = []
        self._taken = set(_RESERVED)

    def fresh(self, hint: str) -> str:
        """Return a name like the hint that nothing else in the script has."""
        stem = hint if is_name(hint) else re.sub(r"\W+", "_", hint, flags=re.ASCII).strip("_")
        stem = stem if is_name(stem) else f"value_{stem}".rstrip("_")
        name, number = stem, 1
        while name in self._taken:
            number += 1
            name = f"{stem}_{number}"
        self._taken.add(name)
        return name

    def library(self, name: str) -> str:
        """Import an installed module, and return its name."""
        self._libraries.add(name)
        self._taken.add(name.partition(".")[0])
        return name

    def path(self, path: Path | str) -> str:
        text = shown_path(path)
        self._has_relative_path |= not Path(text).is_absolute()
        return text

    def helper(self, function: Callable[..., Any]) -> str:
        """Copy the source of a function or class into the script, and return its name."""
        if function.__name__ not in self._helpers:
            source = self._helpers[function.__name__] = inspect.getsource(function).strip()
            if re.search(r"\bAny\b", source) and "from typing import Any" not in self.imports:
                self.imports.append("from typing import Any")
            for name in _HELPER_IMPORTS:
                if re.search(rf"\b{name}\.\w", source):
                    self.library(name)
        return function.__name__

    def define(self, hint: str, expression: str) -> str:
        """Add a global variable, and return its name."""
        name = self.fresh(hint)
        self.definitions.append(f"{name} = {expression}")
        return name

    def step(self, *statements: str) -> None:
        self._steps += statements

    def assign(self, hint: str, expression: str) -> str:
        """Add a local variable to `reproduce`, and return its name."""
        name = self.fresh(hint)
        self.step(f"{name} = {expression}")
        return name

    def text(self, header: list[str]) -> str:
        if self._has_relative_path:
            header = [*header, "#", "# Run it from the directory in which the check was run."]
        imports = list(self.imports)
        if directories := list(dict.fromkeys(self.search_path)):
            imports.insert(0, f"{self.library('sys')}.path[:0] = {directories!r}")
        libraries = sorted(self._libraries, key=lambda name: (name.startswith("torch"), name))
        top = "\n".join([*header, *(f"import {name}" for name in libraries), "", *imports])
        steps = textwrap.indent("\n".join(self._steps) or "pass", INDENT)
        call = "reproduce()"
        if self.repeats > 1:
            call = f"for _ in range({self.repeats}):  # the fault comes and goes\n{INDENT}{call}"
        bottom = "\n".join([*self.definitions, call])
        blocks = [top.rstrip(), f"def reproduce():\n{steps}", *self._helpers.values(), bottom]
        return "\n\n\n".join(blocks) + "\n"
