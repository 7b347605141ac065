"""A project's settings: `[tool.gradconform]` in pyproject.toml, overridden by options."""

import os
import re
import tomllib
from argparse import Namespace
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from conformance.errors import UsageError
from conformance.modes import Modes, parse_modes
from conformance.profiles import PROFILES
from conformance.results import covers
from conformance.trial import Trial
from pytest_gradconform import KNOWN_FAILURES_FILE, project_root

# The names in conformance.dtypes, which cannot be imported without torch.
DTYPES = ("float64", "float32", "float16", "bfloat16", "complex128", "complex64")
_DEVICES = ("cpu", "cuda", "mps", "xpu", "xla", "hpu", "mtia", "npu", "mlu", "musa")
_DEFAULT_TIMEOUT, _LONGEST_TIMEOUT = 300.0, 10**6  # seconds
_SMALLEST_MEMORY_BUDGET = 2**20
_BYTES_PER_UNIT = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024), ("", 1024))
}


@dataclass(frozen=True)
class Settings:
    """The settings of a run. None and () stand for "not given"."""

    out: Path | None = None
    profile: str | None = None
    seed: int = 0
    has_seed: bool = False  # it was given, by an option or in the project's file
    devices: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()
    catalogues: tuple[str, ...] = ()
    operators: tuple[str, ...] = ()
    modes: Modes = None
    shard: tuple[int, int] | None = None
    timeout: float | None = None
    time_budget: float | None = None
    memory_budget: int | None = None
    huge_offsets: bool = False
    known_failures: Path | None = None
    strict: bool = False
    emulate_cuda: bool = False
    verbose: bool = False
    jobs: int | None = None
    timings: bool = True
    declarations: tuple[tuple[str, str], ...] = ()  # for an audit: a kernel's name, and the text
    options: frozenset[str] = frozenset()  # the names of those given on the command line
    project_file: Path = Path("pyproject.toml")

    # The `gradconform` command has defaults for these two, and plain pytest has none.
    @property
    def out_or_default(self) -> Path:
        return self.out or Path("reports")

    @property
    def timeout_or_default(self) -> float:
        return _DEFAULT_TIMEOUT if self.timeout is None else self.timeout

    def selects(self, device: str = "", dtype: str = "") -> bool:
        """Return whether a check is wanted. An empty `device` or `dtype` stands for any."""
        if device and self.devices and not any(covers(name, device) for name in self.devices):
            return False
        return not dtype or not self.dtypes or dtype in self.dtypes

    def applied_to(self, trial: Trial) -> Trial:
        """Return the trial under these settings. A profile or modes of its own are kept."""
        time_budgets = filter(None, [self.time_budget, trial.time_budget])
        return replace(
            trial,
            profile=self.profile if self.profile and trial.profile == "default" else trial.profile,
            seed=trial.seed + self.seed,
            memory_budget=self.memory_budget or trial.memory_budget,
            time_budget=min(time_budgets, default=None),
            huge_offsets=trial.huge_offsets or self.huge_offsets,
            modes=self.modes if trial.modes is None else trial.modes,
        )

    def error_in(self, name: str, error: UsageError) -> UsageError:
        """Return an error about a setting, which names the project's file if it came from there."""
        return error if name in self.options else _in_file(self.project_file, name, error)


def load_settings(options: Namespace, start: Path | None = None) -> Settings:
    """Return the settings of the project around `start`, with `gradconform_*` options on top."""
    root = Path(os.path.relpath(project_root(start or Path.cwd())))
    project_file = root / "pyproject.toml"
    stored = _project_settings(project_file) if project_file.is_file() else {}
    if (root / KNOWN_FAILURES_FILE).is_file():
        stored.setdefault("known_failures", root / KNOWN_FAILURES_FILE)
    given = {
        name: parse(_number_or_text(value) if name in _NUMERIC else value)
        for name, parse in _PARSERS.items()
        if (value := getattr(options, f"gradconform_{name}", None)) is not None
    }
    values = stored | given
    return Settings(
        **values, has_seed="seed" in values, options=frozenset(given), project_file=project_file
    )


def _project_settings(path: Path) -> dict[str, Any]:
    tools = parse_toml(read_toml_text(path), path).get("tool")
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


def read_toml_text(path: Path) -> str:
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
    """Return `name` if it is among `choices`. Otherwise raise an error that suggests one."""
    if isinstance(name, str) and name in choices:
        return name
    close = get_close_matches(str(name), choices, n=1)
    hint = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(choices)}"
    raise UsageError(f"unknown {kind} {name!r}; {hint}")


def valid_dtype_name(name: str) -> str:
    return one_of(name.removeprefix("torch."), DTYPES, "dtype")


def require_possible_device(device: str) -> None:
    """Raise unless some machine could have this device. This machine need not."""
    kind, colon, index = device.partition(":")
    if colon and not index.isdecimal():
        raise UsageError(f'device should be as "cuda" or "cuda:1", not {device!r}')
    if kind not in _DEVICES:
        from conformance.devices import parse_device  # torch takes seconds to import

        try:
            parse_device(kind)
        except UsageError:
            one_of(kind, _DEVICES, "device")


def _number_or_text(text: str) -> int | float | str:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return text


def _checked(value: Any, is_valid: object, wanted: str) -> Any:
    """Return the value if it is valid. Otherwise raise an error that says what is wanted."""
    if not is_valid:
        raise UsageError(f"expected {wanted}, not {value!r}")
    return value


def _whole_number(value: Any, what: str, least: int, most: int) -> int:
    is_valid = type(value) is int and least <= value <= most
    return _checked(value, is_valid, f"{what} from {least} to {most}")


def _names(value: Any, parse: Callable[[str], str] = str) -> tuple[str, ...]:
    names = [value] if isinstance(value, str) else value
    is_list = isinstance(names, list) and all(isinstance(name, str) for name in names)
    _checked(value, is_list and names, "a name or a list of names")
    return tuple(dict.fromkeys(map(parse, names)))


def _declarations(value: Any) -> tuple[tuple[str, str], ...]:
    is_table = isinstance(value, dict) and all(isinstance(text, str) for text in value.values())
    _checked(value, is_table, "a table of texts by kernel name, such as Round = 'surrogate=True'")
    return tuple(value.items())


def _boolean(value: Any) -> bool:
    return _checked(value, isinstance(value, bool), "true or false")


def _path(value: Any) -> Path:
    _checked(value, isinstance(value, str) and value and "\0" not in value, "a path")
    return Path(os.path.expanduser(value))


def _timeout(value: Any) -> float:
    is_valid = type(value) in (int, float) and 0 <= value <= _LONGEST_TIMEOUT
    return float(_checked(value, is_valid, f"a timeout from 0 to {_LONGEST_TIMEOUT} seconds"))


def _time_budget(value: Any) -> float:
    is_valid = type(value) in (int, float) and 0 < value <= _LONGEST_TIMEOUT
    wanted = f"a time budget above 0 and up to {_LONGEST_TIMEOUT} seconds"
    return float(_checked(value, is_valid, wanted))


def _memory_budget(value: Any) -> int:
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?([a-z]*)", str(value).lower())
    size = int(float(match[1]) * _BYTES_PER_UNIT.get(match[2], 0)) if match else 0
    wanted = "a memory budget of at least 1MiB, such as 512MiB or 4GiB"
    _checked(value, size >= _SMALLEST_MEMORY_BUDGET, wanted)
    return size


def _shard(value: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", value)
    index, count = (int(match[1]), int(match[2])) if match else (0, 0)
    _checked(value, 1 <= index <= count, "a shard I/N with I from 1 to N, such as 2/4")
    return index, count


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "out": _path,
    "profile": lambda value: one_of(value, PROFILES, "profile"),
    "seed": lambda value: _whole_number(value, "a seed", 0, 2**63 - 1),
    "devices": _names,
    "dtypes": lambda value: _names(value, valid_dtype_name),
    "catalogues": _names,
    "operators": _names,
    "shard": _shard,
    "timeout": _timeout,
    "time_budget": _time_budget,
    "memory_budget": _memory_budget,
    "huge_offsets": _boolean,
    "known_failures": _path,
    "strict": _boolean,
    "emulate_cuda": _boolean,
    "verbose": _boolean,
    "jobs": lambda value: _whole_number(value, "a number of jobs", 1, 1024),
    "timings": _boolean,
    "declarations": _declarations,
    "modes": lambda value: parse_modes(_names(value)),
}
_NUMERIC = ("seed", "timeout", "time_budget", "jobs")
_OPTIONS_ONLY = ("shard", "operators")
