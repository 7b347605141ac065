"""The catalogue as tests: one for each operator, device and dtype."""

from __future__ import annotations

from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from conformance import policy
from conformance import trial as trials
from conformance.catalogue import GROUP, OPTIONAL_GROUP, find_operator, load_operators
from conformance.devices import parse_device
from conformance.dtypes import dtype_name
from conformance.errors import UsageError
from conformance.results import Result
from conformance.runner.known import KnownFailure, read_known
from conformance.runner.settings import Settings
from conformance.search.run import run_trial

if TYPE_CHECKING:
    import torch

    from conformance.declaration.operator import Operator

DEVICES = ("cpu", "cuda")


@dataclass(frozen=True)
class Cell:
    operator: Operator
    device: str
    dtype: torch.dtype

    @property
    def name(self) -> str:
        return f"{self.operator.name}-{self.device}-{dtype_name(self.dtype)}"

    def check(self, profile: str = "default") -> Result:
        trial = trials.Trial(self.operator, self.device, self.dtype, profile)
        return trials.supervisor([trial])[0] if trials.supervisor else run_trial(trial)


def installed_operators(settings: Settings) -> dict[str, Operator]:
    try:
        return load_operators(settings.catalogues)
    except UsageError as error:
        raise (settings.blame("catalogues", error) if settings.catalogues else error) from None


def selected_cells(settings: Settings) -> list[Cell]:
    named = [find_operator(name, settings.catalogues) for name in settings.operators]
    return [
        Cell(operator, device, dtype)
        for operator in named or installed_operators(settings).values()
        for device in dict.fromkeys(map(parse_device, settings.devices or DEVICES))
        for dtype in operator.dtypes
        if settings.selects("", dtype_name(dtype))
    ]


def shipped_known_failures(settings: Settings) -> list[KnownFailure]:
    """Those that the catalogues' modules name as `KNOWN_FAILURES`."""
    points = list(entry_points(group=GROUP))
    if settings.catalogues:
        points += entry_points(group=OPTIONAL_GROUP)
        points = [point for point in points if point.name in settings.catalogues]
    files = [getattr(import_module(point.module), "KNOWN_FAILURES", None) for point in points]
    return [entry for file in dict.fromkeys(files) if file for entry in read_known(Path(file))]


class CellItem(pytest.Item):
    """It hangs from the session and no file, so that `-k` sees only the cell's own name."""

    def __init__(self, *, cell: Cell, **node: Any) -> None:
        super().__init__(**node)
        self.cell = cell

    def runtest(self) -> None:
        result = self.cell.check()
        if result.verdict in policy.BLOCKING:
            pytest.fail(str(result), pytrace=False)
        if result.verdict not in policy.SUCCESSFUL:
            pytest.skip(
                f"no {result.device} device" if result.verdict == "skipped" else result.verdict
            )

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name
