"""The TOML file of known failures."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import Version

from conformance.errors import UsageError
from conformance.results import CHECKS, Finding, Result, anonymous, covers
from conformance.settings import (
    Settings,
    one_of,
    parse_toml,
    read_toml_text,
    require_possible_device,
    valid_dtype_name,
)
from conformance.storage import write_atomically
from conformance.trial import Pin, Trial

_REQUIRED = ("op", "check", "case", "reason")


@dataclass(frozen=True, kw_only=True)
class KnownFailure:
    """One `[[known]]` entry. An empty device, dtype, test or torch stands for any."""

    op: str
    device: str = ""
    dtype: str = ""
    test: str = ""
    torch: str = ""  # the versions that have the fault, as pip takes them
    check: str
    target: str = ""
    targets: str = ""  # all that fail the check in this case, if three or more do
    case: str
    control: str = ""  # a case without the fault's trigger, which was right
    reason: str

    @classmethod
    def of(cls, result: Result, finding: Finding, reason: str) -> "KnownFailure":
        return cls(
            op=result.op,
            device=result.device,
            dtype=result.dtype,
            test=result.source,
            check=finding.check,
            target=finding.target,
            targets=", ".join(finding.all_targets),
            case=finding.case_id,
            control=finding.control_id,
            reason=reason,
        )

    @property
    def pin(self) -> Pin:
        all_targets = tuple(self.targets.split(", ")) if self.targets else ()
        return Pin(self.check, self.target, self.case, self.reason, self.control, all_targets)

    @property
    def applies_to_this_torch(self) -> bool:
        return not self.torch or _torch_release() in SpecifierSet(self.torch)

    def matches(self, op: str, device: str, dtype: str, source: str = "") -> bool:
        return (
            is_stored_name(self.op, op)
            and (not self.device or covers(self.device, device))
            and self.dtype in ("", dtype)
            and self.test in ("", source)
            and self.applies_to_this_torch
        )

    def __str__(self) -> str:
        words = " ".join(filter(None, (self.op, self.device, self.dtype, self.check)))
        return f"{words} in {self.test}" if self.test else words


def is_stored_name(stored: str, op: str) -> bool:
    """Return whether a name in a stored file or command means `op`. Old ones say `<lambda>`."""
    return stored in (op, anonymous(op))


@cache
def _torch_release() -> str:
    """Return the release of torch. A nightly or a vendor's build counts as the one it names."""
    return Version(version("torch")).base_version


def read_known(path: Path) -> list[KnownFailure]:
    return _parse(read_toml_text(path), path)


def known_failures_of(settings: Settings) -> list[KnownFailure]:
    return read_known(settings.known_failures) if settings.known_failures else []


def with_known_failures(trial: Trial, entries: Iterable[KnownFailure], source: str) -> Trial:
    """Return the trial with a pin for each entry that matches it."""
    pins = [entry.pin for entry in entries if entry.matches(*trial.cell, source)]
    return replace(trial, pins=tuple(dict.fromkeys([*trial.pins, *pins])))


def add_known(path: Path, entries: list[KnownFailure]) -> None:
    """Append entries to the file, so that its comments stay as their author wrote them."""
    old = read_toml_text(path).rstrip() if path.exists() else ""
    text = "\n\n".join(filter(None, [old, *map(_as_toml, entries)])) + "\n"
    _parse(text, path)  # raises if the old entries are an inline array, which cannot be extended
    write_atomically(path.resolve(), text)


def _parse(text: str, path: Path) -> list[KnownFailure]:
    document = parse_toml(text, path)
    tables = document.pop("known", [])
    if document:
        raise UsageError(f"{path}: unknown key {next(iter(document))!r}; entries are [[known]]")
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise UsageError(f"{path}: each entry must start with [[known]], in double brackets")
    entries = []
    for number, table in enumerate(tables, start=1):
        try:
            entries.append(_entry(table))
        except UsageError as error:
            raise UsageError(f"{path}: entry {number}: {error}") from None
    return entries


def _entry(table: dict[str, Any]) -> KnownFailure:
    for key, value in table.items():
        one_of(key, KnownFailure.__dataclass_fields__, "key")
        if not isinstance(value, str):
            raise UsageError(f"{key} should be text in quotes, not {value!r}")
    for key in _REQUIRED:
        if not table.get(key, "").strip():
            raise UsageError(f"{key} is missing or empty")
    one_of(table["check"], (*CHECKS, "crash"), "check")
    if table.get("device"):
        require_possible_device(table["device"])
    if table.get("dtype"):
        table["dtype"] = valid_dtype_name(table["dtype"])
    try:
        SpecifierSet(table.get("torch", ""))
    except InvalidSpecifier:
        raise UsageError(f'torch should be as ">=2.12,<2.14", not {table["torch"]!r}') from None
    return KnownFailure(**table)


def _as_toml(entry: KnownFailure) -> str:
    # A JSON string is a TOML string, except that TOML also wants DEL escaped.
    lines = [
        f"{key} = {json.dumps(value, ensure_ascii=False)}".replace("\x7f", r"\u007f")
        for key, value in asdict(entry).items()
        if value
    ]
    return "\n".join(["[[known]]", *lines])
