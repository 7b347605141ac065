"""Check the installed catalogues, or record the checks that your own tests make."""

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from conformance import policy
from conformance.cli import INTERRUPTED
from conformance.known_failures import known_failures_of
from conformance.reports import require_writable, write_reports
from conformance.reports.summary import results_text, summary_text
from conformance.runner.controller import Controller
from conformance.runner.journal import RunConfig
from conformance.runner.launch import launch, termination_as_interrupt, wants_catalogue
from conformance.runner.provenance import command_line, option_words
from conformance.settings import Settings, load_settings
from pytest_gradconform import OPTIONS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="*", metavar="PATH", help="pytest files, folders or node ids")
    add("-k", dest="keyword", metavar="EXPR", help='select as pytest does: "conv and not half"')
    for name, option in OPTIONS.items():
        add(f"--{name}", **option)
    add("--jobs", "-j", dest="gradconform_jobs", metavar="N", help="default: the cores, up to 8")
    add(
        "--no-timings",
        dest="gradconform_timings",
        action="store_false",
        default=None,
        help="do not time the catalogue's operators",
    )
    add("--junit-xml", metavar="FILE", help="also write pytest's JUnit XML report")


def run(arguments: argparse.Namespace) -> int:
    settings = load_settings(arguments)
    out = settings.out_or_default
    settings = replace(settings, out=out, timeout=settings.timeout_or_default)
    require_writable(out)
    has_catalogue = wants_catalogue(arguments.paths, settings)
    run_config = RunConfig(settings, known_failures_of(settings), has_catalogue)
    controller = Controller(run_config, _command(arguments, settings, has_catalogue))
    words = [f"-k={arguments.keyword}"] if arguments.keyword else []
    if arguments.junit_xml:
        require_writable(Path(arguments.junit_xml).parent)
        words.append(f"--junit-xml={arguments.junit_xml}")
    with termination_as_interrupt():
        with _progress_bar("checking") as show:
            plugins = [_CheckProgress(controller, show)]
            launch(
                controller, arguments.paths, jobs=settings.jobs, arguments=words, plugins=plugins
            )
        _print_results(controller, settings.verbose)
        if has_catalogue and settings.timings and not controller.interrupted:
            _add_timings(controller, settings)
    print(f"\n{summary_text(controller.run, out)}")
    if controller.interrupted:
        return INTERRUPTED
    return 0 if controller.succeeded else 1


@contextmanager
def _progress_bar(label: str) -> Iterator[Callable[..., None]]:
    """Yield a function that moves a bar in a terminal, or prints each tenth of the work."""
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
    task, tenths = progress.add_task(label, total=None), 0

    def show(done: int, total: int, failed: int = 0) -> None:
        nonlocal tenths
        failures = f", {failed} failed" if failed else ""
        progress.update(task, completed=done, total=total, description=label + failures)
        if not console.is_terminal and 10 * done // total > tenths:
            tenths = 10 * done // total
            console.out(f"{label} {done}/{total}{failures}", highlight=False)

    with progress if console.is_terminal else nullcontext():
        yield show


class _CheckProgress:
    """The plugin that moves a bar as pytest finishes tests."""

    def __init__(self, controller: Controller, show: Callable[[int, int, int], None]) -> None:
        self._controller, self._show = controller, show

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logfinish(self) -> None:
        selected = self._controller.selected or set()
        failed = selected.intersection(self._controller.failures)
        self._show(len(self._controller.finished), len(selected), len(failed))


def _print_results(controller: Controller, verbose: bool) -> None:
    for test, text in controller.errors.items():
        print(f"\nERROR {test}\n{text.strip()}")
    verdicts = set(policy.WORST_FIRST) - {"skipped"} if verbose else policy.BLOCKING
    shown = [result for result in controller.run.results if result.verdict in verdicts]
    print(results_text(shown, verbose), end="", flush=True)


def _add_timings(controller: Controller, settings: Settings) -> None:
    """Time the catalogue operators that passed, and write the reports again.

    The verdicts are on disk by now, so a kernel that dies at a larger size loses none.
    """
    results = controller.run.results
    passed = [result for result in results if result.verdict == "pass" and not result.source]
    if not passed:
        return
    try:
        from conformance.bench.benchmark import time_results  # it imports torch

        with _progress_bar("timing") as show:
            time_results(passed, settings, show)
    except KeyboardInterrupt:
        controller.interrupted, controller.run.complete = True, False
    write_reports(controller.run, settings.out_or_default)


def _command(arguments: argparse.Namespace, settings: Settings, has_catalogue: bool) -> str:
    """Return a command that repeats the run, with the settings that came from the project."""
    options = {
        "-k": arguments.keyword,
        "--catalogue": settings.catalogues if has_catalogue else None,
        "--op": settings.operators,
        "--device": settings.devices if "devices" in settings.options else None,
        "--dtype": settings.dtypes,
        "--mode": settings.modes,
        "--profile": settings.profile or "default",
        "--seed": settings.seed,
        "--shard": arguments.gradconform_shard,
        "--time-budget": settings.time_budget,
        "--memory-budget": settings.memory_budget,
        "--known-failures": arguments.gradconform_known_failures,
        "--huge-offsets": settings.huge_offsets,
        "--strict": settings.strict,
        "--emulate-cuda": settings.emulate_cuda,
    }
    return command_line("run", *arguments.paths, *option_words(options))
