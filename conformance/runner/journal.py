"""The scratch folder in which workers leave their results, and what they are about to run."""

import hashlib
import os
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from conformance.results import Finding, Result

T = TypeVar("T")


@dataclass
class Inventory:
    """What a worker collected, before any selection."""

    tests: set[str] = field(default_factory=set)
    catalogue: dict[str, list[str]] = field(default_factory=dict)  # the dtypes of each operator


@dataclass
class Running:
    """The test that a worker is running, and the result to record if it dies now."""

    result: Result
    test: str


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
        # By test: whether it has killed a worker, and whether it is not to run again.
        self.crashed = _DiskTable[bool](folder, "crashed")
        self.abandoned = _DiskTable[bool](folder, "abandoned")
        # By `journal_key`. If cases have lost a result's device, a new worker goes on after them.
        self.results = _DiskTable[Result](folder, "result")
        self.device_losses = _DiskTable[list[Finding]](folder, "device_losses")

    def record(self, result: Result) -> None:
        self.results.put(result, *journal_key(result))

    def traceback_file(self, worker: str) -> Path:
        """Return the file to which a worker writes as it dies."""
        return self.folder / f"traceback-{worker}"


def journal_key(result: Result) -> tuple[str, str, str, str]:
    return result.op, result.source, result.device, result.dtype
