"""Reading and writing results.json. Importing this does not import torch."""

import inspect
import json
import math
import os
from dataclasses import is_dataclass
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Any, Literal, get_args, get_origin

from conformance.errors import UsageError
from conformance.results import Run

RESULTS_FILE = "results.json"
FORMAT_VERSION = 1
STORED_DIGITS = 5  # of a measurement; more would be noise, and these files get committed
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")  # strict JSON can hold these only as strings
_KINDS = {str: "text", int: "a whole number", bool: "true or false"}

StrPath = str | os.PathLike[str]


def save_run(run: Run, path: StrPath) -> None:
    """Write one result a line, so that a version control diff shows which ones changed."""
    plain = {"format_version": FORMAT_VERSION} | _encode(run)
    results = ",\n".join(map(_compact, plain.pop("results")))
    header = "".join(f'"{key}":{_compact(value)},\n' for key, value in plain.items())
    write_atomically(path, f'{{{header}"results":[\n{results}\n]}}\n')


def results_path(path: Path) -> Path:
    """Return the results file, given that file or the folder that a run wrote it to."""
    return path / RESULTS_FILE if path.is_dir() else path


def load_run(path: StrPath) -> Run:
    try:
        plain = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise UsageError(f"{path}: cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path}: truncated, or not JSON: {error}") from None
    version = plain.get("format_version") if isinstance(plain, dict) else None
    if type(version) is not int or version < 1:
        raise UsageError(f"{path}: not a gradconform results file: no valid format_version")
    if version > FORMAT_VERSION:
        raise UsageError(
            f"{path}: format version {version} is newer than {FORMAT_VERSION}, "
            "the latest that this gradconform reads; upgrade gradconform"
        )
    try:
        return _decode(Run, plain, "")
    except UsageError as error:
        raise UsageError(f"{path}: not a gradconform results file: {error}") from None


def write_atomically(path: StrPath, text: str) -> None:
    """Write a file so that it holds all of its old text or all of the new, even after a crash."""
    path = Path(path)
    draft = path.parent / f".{path.name}.{os.getpid()}.tmp"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = draft.open("w", encoding="utf-8", errors="backslashreplace", newline="\n")
        try:
            with file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"{path}: cannot be written: {error.strerror}") from None


def _compact(plain: Any) -> str:
    return json.dumps(plain, allow_nan=False, ensure_ascii=False, separators=(",", ":"))


def _rounded(number: float) -> float:
    rounded = float(f"{number:.{STORED_DIGITS}g}")
    return rounded if math.isfinite(rounded) else number


@cache
def _schema(kind: type) -> list[tuple[str, Any, bool]]:
    """Return the name and type of each stored field, and whether it is required."""
    return [
        (name, field.annotation, field.default is field.empty)
        for name, field in inspect.signature(kind, eval_str=True).parameters.items()
        if field.annotation is not bytes
    ]


def _encode(value: Any) -> Any:
    """Return a value as JSON data. Empty fields that have a default are left out."""
    if isinstance(value, float):
        return _rounded(value) if math.isfinite(value) else json.dumps(value)
    if isinstance(value, list | tuple):
        return [_encode(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _encode(item) for key, item in value.items()}
    if is_dataclass(value):
        kind: type = type(value)
        return {
            name: _encode(item)
            for name, _, required in _schema(kind)
            if (item := getattr(value, name)) not in (None, "", [], {}) or required
        }
    return value


def _decode(kind: Any, value: Any, where: str) -> Any:
    """Return a `kind` built from JSON data. `where` names the data's place, for an error."""

    def expect(holds: bool, wanted: str) -> None:
        if not holds:
            raise UsageError(f"{where} should be {wanted}, not {value!r:.40}")

    if kind in _KINDS:
        expect(type(value) is kind, _KINDS[kind])
        return value
    if kind is float:
        expect(type(value) in (int, float) or value in _NOT_FINITE, "a number")
        return float(str(value))  # through text, a huge integer becomes infinity and no error
    origin, inner = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return None if value is None else _decode(inner[0], value, where)
    if origin is Literal:
        expect(value in inner, f"one of {', '.join(inner)}")
        return value
    if origin is list:
        expect(isinstance(value, list), "a list")
        return [_decode(inner[0], item, f"{where}[{index}]") for index, item in enumerate(value)]
    expect(isinstance(value, dict), "an object")
    if origin is dict:
        return {key: _decode(inner[1], item, f"{where}[{key!r}]") for key, item in value.items()}
    given = {}
    for name, hint, required in _schema(kind):  # unknown fields are later additions, and ignored
        place = f"{where}.{name}" if where else name
        if name in value:
            given[name] = _decode(hint, value[name], place)
        elif required:
            raise UsageError(f"{place} is missing")
    return kind(**given)
