"""The command's progress bar."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import pytest
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from conformance.runner.controller import Controller


class Bar:
    """A bar in a terminal, and a line for each tenth of the work in a log."""

    def __init__(self, progress: Progress, label: str) -> None:
        self._progress, self._label = progress, label
        self._task = progress.add_task(label, total=None)
        self._tenths = 0

    def show(self, done: int, total: int, failed: int = 0) -> None:
        failures = f", {failed} failed" if failed else ""
        description = self._label + failures
        self._progress.update(self._task, completed=done, total=total, description=description)
        console = self._progress.console
        if not console.is_terminal and 10 * done // total > self._tenths:
            self._tenths = 10 * done // total
            console.out(f"{self._label} {done}/{total}{failures}", highlight=False)


@contextmanager
def progress_bar(label: str) -> Iterator[Bar]:
    console = Console(file=sys.stdout)
    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    progress = Progress(
        *columns,
        console=console,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
        refresh_per_second=2,
    )
    with progress if console.is_terminal else nullcontext():
        yield Bar(progress, label)


class CheckProgress:
    """The plugin that moves a bar as pytest finishes tests."""

    def __init__(self, controller: Controller, bar: Bar) -> None:
        self._controller, self._bar = controller, bar

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logfinish(self) -> None:
        controller = self._controller
        selected = controller.selected or set()
        failed = selected.intersection(controller.failures)
        self._bar.show(len(controller.finished), len(selected), len(failed))
