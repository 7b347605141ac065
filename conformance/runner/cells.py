"""The catalogue as tests: one for each operator, device and dtype."""

from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import pytest
import torch

from conformance import policy
from conformance import trial as trial_module
from conformance.catalogue import GROUP, OPTIONAL_GROUP, find_operator, load_operators
from conformance.declaration.operator import Operator
from conformance.devices import parse_device
from conformance.dtypes import dtype_name
from conformance.errors import UsageError
from conformance.known_failures import KnownFailure, read_known
from conformance.results import Result
from conformance.search.trials import run_trial
from conformance.settings import Settings

_DEFAULT_DEVICES = ("cpu", "cuda")


@dataclass(frozen=True)
class CatalogueCell:
    """One operator of a catalogue, on one device, in one dtype."""

    operator: Operator
    device: str
    dtype: torch.dtype

    @property
    def name(self) -> str:
        return f"{self.operator.name}-{self.device}-{dtype_name(self.dtype)}"

    def check(self, profile: str = "default") -> Result:
        """Return the cell's result, which a run that is being recorded gets too."""
        trial = trial_module.Trial(self.operator, self.device, self.dtype, profile)
        supervisor = trial_module.supervisor
        return supervisor([trial])[0] if supervisor else run_trial(trial)


def installed_operators(settings: Settings) -> dict[str, Operator]:
    try:
        return load_operators(settings.catalogues)
    except UsageError as error:
        raise (settings.error_in("catalogues", error) if settings.catalogues else error) from None


def selected_cells(settings: Settings) -> list[CatalogueCell]:
    named = [find_operator(name, settings.catalogues) for name in settings.operators]
    return [
        CatalogueCell(operator, device, dtype)
        for operator in named or installed_operators(settings).values()
        for device in dict.fromkeys(map(parse_device, settings.devices or _DEFAULT_DEVICES))
        for dtype in operator.dtypes
        if settings.selects(dtype=dtype_name(dtype))
    ]


def shipped_known_failures(settings: Settings) -> list[KnownFailure]:
    """Return the entries of the files that the catalogues' modules name as `KNOWN_FAILURES`."""
    points = list(entry_points(group=GROUP))
    if settings.catalogues:
        points += entry_points(group=OPTIONAL_GROUP)
        points = [point for point in points if point.name in settings.catalogues]
    files = [getattr(import_module(point.module), "KNOWN_FAILURES", None) for point in points]
    return [entry for file in dict.fromkeys(files) if file for entry in read_known(Path(file))]


class CellItem(pytest.Item):
    """The test of one cell. Its parent is the session, so `-k` sees only the cell's own name."""

    def __init__(self, *, cell: CatalogueCell, **node: Any) -> None:
        super().__init__(**node)
        self.cell = cell

    def runtest(self) -> None:
        result = self.cell.check()
        if result.verdict in policy.BLOCKING:
            pytest.fail(str(result), pytrace=False)
        if result.verdict == "skipped":
            pytest.skip(f"no {result.device} device")
        if result.verdict not in policy.SUCCESSFUL:
            pytest.skip(result.verdict)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name
