"""Reading the TOML that users write by hand."""

import tomllib
from collections.abc import Collection
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from conformance.errors import UsageError

# The names in conformance.dtypes, which cannot be imported without torch.
DTYPES = ("float64", "float32", "float16", "bfloat16", "complex128", "complex64")


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"{path}: cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise UsageError(f"{path}: is not UTF-8, as TOML must be: {error.reason}") from None


def parse_toml(text: str, path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path}: is not valid TOML: {error}") from None


def one_of(name: Any, choices: Collection[str], kind: str) -> str:
    """`name` if it is among `choices`; otherwise an error that helps to mend the typo."""
    if isinstance(name, str) and name in choices:
        return name
    close = get_close_matches(str(name), choices, n=1)
    hint = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(choices)}"
    raise UsageError(f"unknown {kind} {name!r}; {hint}")


def dtype_from(name: Any) -> str:
    return one_of(name.removeprefix("torch.") if isinstance(name, str) else name, DTYPES, "dtype")
