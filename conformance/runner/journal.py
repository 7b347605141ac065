"""What the processes of a run share: its configuration, and a scratch folder for results."""

import hashlib
import os
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from conformance.known_failures import KnownFailure
from conformance.results import Result
from conformance.settings import Settings

T = TypeVar("T")
CATALOGUE_NODE = "catalogue::"  # begins the node id of each test that checks a catalogue operator


@dataclass(frozen=True)
class Replay:
    """The one case to run, in the `call`-th check of an operator within its test."""

    op: str
    case_id: str
    call: int = 1
    debug: bool = False
    example: str | None = None  # the digest of the example that the run had


@dataclass(frozen=True)
class RunConfig:
    """What the controller and each worker need to know of a run."""

    settings: Settings
    known: list[KnownFailure] = field(default_factory=list)
    has_catalogue: bool = False  # the catalogue's operators are among the tests
    is_command: bool = True  # `gradconform` started pytest, so every test is there for its checks
    replay: Replay | None = None


def source_name(test: str, call: int | str) -> str:
    """Return a `Result.source`, which tells apart a test's repeated checks of one operator."""
    return test if call == 1 else f"{test} (call {call})"


def calling_test(source: str) -> str:
    """Return the test in a `Result.source`."""
    return source.rpartition(" (call ")[0] if source.endswith(")") else source


@dataclass
class Inventory:
    """What a worker collected, before any selection."""

    tests: set[str] = field(default_factory=set)
    catalogue: dict[str, list[str]] = field(default_factory=dict)  # the dtypes of each operator


@dataclass(frozen=True)
class Running:
    """The test that a worker is running, and the result to record if it dies now.

    The finding that stands for that death has no message, until its cause is known.
    """

    result: Result
    test: str
    goes_on: bool = False  # a new worker is to search on, without the cases of those findings

    def ended_by(self, cause: str) -> Result:
        """Return the result, with the cause of the death in it."""
        for finding in (*self.result.findings, *self.result.known):
            finding.message = finding.message or cause
        return self.result


@dataclass
class _DiskTable(Generic[T]):
    """Values that every process sees, with a file for each key. A single value needs no key."""

    folder: Path
    name: str

    def put(self, value: T, *key: str) -> None:
        draft = self.folder / f"draft-{os.getpid()}"
        draft.write_bytes(pickle.dumps(value))
        draft.replace(self._path(key))

    def overwrite(self, value: T, *key: str) -> None:
        """Write a value in place, which is quicker, for a key that nobody reads meanwhile."""
        path = self._path(key)
        with path.open("r+b" if path.exists() else "wb") as file:
            file.write(pickle.dumps(value))  # a pickle ignores what follows its end

    def get(self, *key: str) -> T | None:
        path = self._path(key)
        return pickle.loads(path.read_bytes()) if path.exists() else None

    def values(self) -> list[T]:
        paths = sorted(self.folder.glob(f"{self.name}-*"))
        return [pickle.loads(path.read_bytes()) for path in paths]

    def _path(self, key: tuple[str, ...]) -> Path:
        return self.folder / f"{self.name}-{hashlib.sha256(ascii(key).encode()).hexdigest()}"


class Journal:
    """The tables of one run. Only its own processes can write to them, so pickles are safe."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.inventory = _DiskTable[Inventory](folder, "inventory")
        self.usage_error = _DiskTable[str](folder, "usage_error")
        self.accelerators = _DiskTable[str](folder, "accelerator")  # by device
        self.running = _DiskTable[Running | None](folder, "running")  # by worker
        self.results = _DiskTable[Result](folder, "result")  # by `journal_key`
        # By test: where it has last killed a worker, and whether it is not to run again.
        self.deaths = _DiskTable[Running](folder, "death")
        self.abandoned = _DiskTable[bool](folder, "abandoned")

    def record(self, result: Result) -> None:
        self.results.put(result, *journal_key(result))

    def traceback_file(self, worker: str) -> Path:
        """Return the file to which a worker writes as it dies."""
        return self.folder / f"traceback-{worker}"


def journal_key(result: Result) -> tuple[str, str, str, str]:
    return result.op, result.source, result.device, result.dtype
