"""A run's settings: `[tool.gradconform]` in pyproject.toml, overridden by options."""

import os
import re
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from conformance.errors import UsageError
from conformance.modes import Modes, parse_modes
from conformance.profiles import PROFILES
from conformance.results import covers
from conformance.runner.toml_file import dtype_from, one_of, parse_toml, read_text
from pytest_gradconform import KNOWN_FAILURES_FILE, project_root

LONGEST_TIMEOUT = 10**6
_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024), ("", 1024))
}


@dataclass(frozen=True)
class Settings:
    """None and () stand for "not given"."""

    out: Path | None = None
    profile: str | None = None
    seed: int = 0
    devices: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()
    catalogues: tuple[str, ...] = ()
    operators: tuple[str, ...] = ()
    shard: tuple[int, int] | None = None
    timeout: float | None = None
    memory_budget: int | None = None
    huge_offsets: bool = False
    known_failures: Path | None = None
    strict: bool = False
    jobs: int | None = None
    timings: bool = True
    options: frozenset[str] = field(default_factory=frozenset)  # those given on the command line
    project_file: Path = Path("pyproject.toml")
    time_budget: float | None = None
    modes: Modes = None
    declarations: tuple[tuple[str, str], ...] = ()  # for an audit: a kernel's name, and the text

    def selects(self, device: str, dtype: str) -> bool:
        """Whether a check is wanted. An empty `device` or `dtype` stands for any."""
        on_device = not device or any(covers(wanted, device) for wanted in self.devices)
        in_dtype = not dtype or dtype in self.dtypes
        return (on_device or not self.devices) and (in_dtype or not self.dtypes)

    def blame(self, name: str, error: UsageError) -> UsageError:
        """An error in a setting that only torch could find, with the file that it came from."""
        return error if name in self.options else _in_file(self.project_file, name, error)


def load_settings(options: Namespace, start: Path, cwd: Path) -> Settings:
    """The settings of the project at or above `start`, with `gradconform_*` options on top."""
    root = Path(os.path.relpath(project_root(start), cwd))
    project_file = root / "pyproject.toml"
    values = _project_settings(project_file) if project_file.is_file() else {}
    if (root / KNOWN_FAILURES_FILE).is_file():
        values.setdefault("known_failures", root / KNOWN_FAILURES_FILE)
    given = {
        name: parse(_number(value) if name in _NUMERIC else value)
        for name, parse in _PARSERS.items()
        if (value := getattr(options, f"gradconform_{name}", None)) is not None
    }
    return Settings(**(values | given), options=frozenset(given), project_file=project_file)


def _project_settings(path: Path) -> dict[str, Any]:
    tools = parse_toml(read_text(path), path).get("tool")
    table = tools.get("gradconform", {}) if isinstance(tools, dict) else {}
    if not isinstance(table, dict):
        raise UsageError(f"{path}: tool.gradconform should be a table, not {table!r}")
    keys = [name.replace("_", "-") for name in _PARSERS if name not in _OPTIONS_ONLY]
    values = {}
    for key, value in table.items():
        try:
            name = one_of(key, keys, "setting").replace("-", "_")
            parsed = _PARSERS[name](value)
        except UsageError as error:
            raise _in_file(path, key, error) from None
        values[name] = path.parent / parsed if isinstance(parsed, Path) else parsed
    return values


def _in_file(path: Path, key: str, error: UsageError) -> UsageError:
    return UsageError(f"{path}: [tool.gradconform] {key}: {error}")


def _number(text: str) -> int | float | str:
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return text


def _expect(holds: object, wanted: str, value: Any) -> None:
    if not holds:
        raise UsageError(f"expected {wanted}, not {value!r}")


def _whole(what: str, least: int, most: int) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        wanted = f"{what} from {least} to {most}"
        _expect(type(value) is int and least <= value <= most, wanted, value)
        return value

    return parse


def _names(check: Callable[[str], str] = str) -> Callable[[Any], tuple[str, ...]]:
    def parse(value: Any) -> tuple[str, ...]:
        names = [value] if isinstance(value, str) else value
        is_list = isinstance(names, list) and all(isinstance(name, str) for name in names)
        _expect(is_list and names, "a name or a list of names", value)
        return tuple(dict.fromkeys(map(check, names)))

    return parse


def _texts(value: Any) -> tuple[tuple[str, str], ...]:
    is_table = isinstance(value, dict) and all(isinstance(each, str) for each in value.values())
    _expect(is_table, "a table of texts by kernel name, such as Round = 'surrogate=True'", value)
    return tuple(value.items())


def _switch(value: Any) -> bool:
    _expect(isinstance(value, bool), "true or false", value)
    return value


def _path(value: Any) -> Path:
    _expect(isinstance(value, str) and value and "\0" not in value, "a path", value)
    return Path(os.path.expanduser(value))


def _seconds(value: Any) -> float:
    valid = type(value) in (int, float) and 0 <= value <= LONGEST_TIMEOUT
    _expect(valid, f"a timeout from 0 to {LONGEST_TIMEOUT} seconds", value)
    return float(value)


def _budget(value: Any) -> float:
    valid = type(value) in (int, float) and 0 < value <= LONGEST_TIMEOUT
    _expect(valid, f"a time budget above 0 and up to {LONGEST_TIMEOUT} seconds", value)
    return float(value)


def _size(value: Any) -> int:
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?([a-z]*)", str(value).lower())
    size = int(float(match[1]) * _UNITS.get(match[2], 0)) if match else 0
    _expect(size >= 2**20, "a memory budget of at least 1MiB, such as 512MiB or 4GiB", value)
    return size


def _shard(value: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", value)
    index, count = (int(match[1]), int(match[2])) if match else (0, 0)
    _expect(1 <= index <= count, "a shard I/N with I from 1 to N, such as 2/4", value)
    return index, count


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "out": _path,
    "profile": lambda name: one_of(name, PROFILES, "profile"),
    "seed": _whole("a seed", 0, 2**63 - 1),
    "devices": _names(),
    "dtypes": _names(dtype_from),
    "catalogues": _names(),
    "operators": _names(),
    "shard": _shard,
    "timeout": _seconds,
    "time_budget": _budget,
    "memory_budget": _size,
    "huge_offsets": _switch,
    "known_failures": _path,
    "strict": _switch,
    "jobs": _whole("a number of jobs", 1, 1024),
    "timings": _switch,
    "declarations": _texts,
    "modes": lambda value: parse_modes(_names()(value)),
}
_NUMERIC = ("seed", "timeout", "time_budget", "jobs")
_OPTIONS_ONLY = ("shard", "operators")
