"""What the controlling process tells every worker."""

import os
import shlex
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from conformance.results import Result
from conformance.runner.known import KnownFailure, read_known
from conformance.runner.settings import Settings
from conformance.trial import Trial


@dataclass(frozen=True)
class Replay:
    """The one case to run, in the `call`-th check of an operator within its test."""

    op: str
    case_id: str
    call: int = 1
    debug: bool = False


@dataclass(frozen=True)
class Plan:
    settings: Settings
    known: list[KnownFailure] = field(default_factory=list)
    catalogue: bool = False  # whether the catalogue's cells are among the tests
    dedicated: bool = False  # started by the command, so every test is there for its checks
    replay: Replay | None = None

    @classmethod
    def of(cls, settings: Settings, *, catalogue: bool, dedicated: bool) -> "Plan":
        known = read_known(settings.known_failures) if settings.known_failures else []
        return cls(settings, known, catalogue, dedicated)

    def amended(self, trial: Trial, source: str, shipped: Iterable[KnownFailure] = ()) -> Trial:
        """With the settings, and the known failures that are its own."""
        settings, entries = self.settings, [*self.known, *shipped]
        pins = [entry.pin for entry in entries if entry.matches(*trial.cell, source)]
        return replace(
            trial,
            profile=(settings.profile or "default")
            if trial.profile == "default"
            else trial.profile,
            seed=trial.seed + settings.seed,
            memory_budget=settings.memory_budget or trial.memory_budget,
            time_budget=min(filter(None, [settings.time_budget, trial.time_budget]), default=None),
            huge_offsets=trial.huge_offsets or settings.huge_offsets,
            modes=settings.modes if trial.modes is None else trial.modes,
            pins=tuple(dict.fromkeys([*trial.pins, *pins])),
        )


def source_name(test: str, call: int) -> str:
    """Tells apart a test's repeated checks of one operator, on one device, in one dtype."""
    return test if call == 1 else f"{test} (call {call})"


def calling_test(source: str) -> str:
    return source.rpartition(" (call ")[0] if source.endswith(")") else source


def relative(word: str) -> str:
    """A command-line word without this machine's absolute paths."""
    option, equals, value = word.partition("=") if word.startswith("--") else ("", "", word)
    path, colons, names = value.partition("::")
    if not os.path.isabs(path):
        return word
    return option + equals + path_from(os.curdir, path) + colons + names


def path_from(start: Path | str, path: Path | str) -> str:
    with suppress(ValueError):  # on Windows, no relative path leads to another drive
        path = os.path.relpath(path, start)
    return str(path).replace(os.sep, "/")


def mode_words(settings: Settings) -> list[str]:
    return [settings.modes] if isinstance(settings.modes, str) else [*(settings.modes or ())]


def replay_command(result: Result, case_id: str, test: str, call: int, settings: Settings) -> str:
    words = ["gradconform", "replay", result.op, "--device", result.device, "--dtype", result.dtype]
    if test:
        words += ["--test", test] + ["--call", str(call)] * (call > 1)
    else:
        words += [f"--catalogue={name}" for name in settings.catalogues]
    words += [f"--mode={each}" for each in mode_words(settings)]
    if settings.memory_budget:
        words.append(f"--memory-budget={settings.memory_budget}")
    return shlex.join([*words, f"--case={case_id}"])
