"""The scratch folder in which workers leave what they found, and what they are about to run."""

import hashlib
import os
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from conformance.results import Finding, Result


@dataclass
class Inventory:
    """What a worker collected, before any selection."""

    tests: set[str] = field(default_factory=set)
    catalogue: dict[str, list[str]] = field(default_factory=dict)  # the dtypes of each operator


@dataclass
class Running:
    """The result to record if the worker dies now."""

    result: Result
    test: str


class Journal:
    """Only this run's own processes can write to the folder, so pickles are safe in it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def record(self, result: Result) -> None:
        self._write(_result_name(*_key(result)), result)

    def recorded(self, op: str, device: str, dtype: str, source: str) -> Result | None:
        return self._read(_result_name(op, device, dtype, source))

    def results(self) -> list[Result]:
        """In an order that does not depend on which worker was faster."""
        return sorted(self._read_all("result-*"), key=lambda r: (r.op, r.source, r.device, r.dtype))

    def note_running(self, worker: str, running: Running | None) -> None:
        """Written in place, since a rename for every case would wait on the disk.

        Nobody reads it while it is being written, and a pickle ignores what follows its end.
        """
        path = self.folder / f"running-{worker}"
        with path.open("r+b" if path.exists() else "wb") as file:
            file.write(pickle.dumps(running))

    def running(self, worker: str) -> Running | None:
        return self._read(f"running-{worker}")

    def note_crashed(self, test: str) -> None:
        self._write(f"crashed-{_digest(test)}", True)

    def has_crashed(self, test: str) -> bool:
        return bool(self._read(f"crashed-{_digest(test)}"))

    def note_losses(self, result: Result, findings: list[Finding]) -> None:
        """The cases that have lost this result's device, if a new worker is to go on after them."""
        self._write(f"losses-{_digest(*_key(result))}", findings)

    def losses(self, result: Result) -> list[Finding]:
        return self._read(f"losses-{_digest(*_key(result))}") or []

    def note_abandoned(self, test: str) -> None:
        self._write(f"abandoned-{_digest(test)}", True)

    def is_abandoned(self, test: str) -> bool:
        return bool(self._read(f"abandoned-{_digest(test)}"))

    def last_words(self, worker: str) -> Path:
        """Where a dying worker writes its traceback."""
        return self.folder / f"traceback-{worker}"

    def note_inventory(self, inventory: Inventory) -> None:
        self._write("inventory", inventory)

    def inventory(self) -> Inventory:
        return self._read("inventory") or Inventory()

    def note_usage_error(self, message: str) -> None:
        self._write("usage-error", message)

    def usage_error(self) -> str | None:
        return self._read("usage-error")

    def note_accelerator(self, name: str) -> None:
        self._write(f"accelerator-{_digest(name)}", name)

    def accelerators(self) -> list[str]:
        return self._read_all("accelerator-*")

    def _write(self, name: str, value: object) -> None:
        draft = self.folder / f"draft-{os.getpid()}"
        draft.write_bytes(pickle.dumps(value))
        draft.replace(self.folder / name)

    def _read(self, name: str) -> Any:
        path = self.folder / name
        return pickle.loads(path.read_bytes()) if path.exists() else None

    def _read_all(self, pattern: str) -> list[Any]:
        return [self._read(path.name) for path in sorted(self.folder.glob(pattern))]


def _digest(*key: str) -> str:
    return hashlib.sha256(ascii(key).encode()).hexdigest()[:32]


def _key(result: Result) -> tuple[str, ...]:
    return result.op, result.device, result.dtype, result.source


def _result_name(*key: str) -> str:
    return f"result-{_digest(*key)}"
