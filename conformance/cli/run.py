"""Check the installed catalogues, or record the checks that your own tests make."""

import argparse
import shlex
from dataclasses import replace
from pathlib import Path

from conformance import policy
from conformance.cli import INTERRUPTED
from conformance.errors import UsageError
from conformance.reports import write_reports
from conformance.runner.activation import require_writable
from conformance.runner.launch import launch, termination_as_interrupt
from conformance.runner.plan import Plan, mode_words, relative
from conformance.runner.progress import CheckProgress, progress_bar
from conformance.runner.recorder import Recorder
from conformance.runner.settings import Settings, load_settings
from conformance.runner.summary import closing_words
from conformance.runner.timings import time_results
from pytest_gradconform import OPTIONS

DEFAULT_OUT = Path("reports")
DEFAULT_TIMEOUT = 300.0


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
    settings = load_settings(arguments, Path.cwd(), Path.cwd())
    out = settings.out or DEFAULT_OUT
    timeout = DEFAULT_TIMEOUT if settings.timeout is None else settings.timeout
    settings = replace(settings, out=out, timeout=timeout)
    require_writable(out)
    catalogue = not arguments.paths or "catalogues" in settings.options
    if settings.operators and not catalogue:
        raise UsageError("--op selects catalogue operators; to select your own tests, use -k")
    plan = Plan.of(settings, catalogue=catalogue, dedicated=True)
    recorder = Recorder(plan, _command(arguments, settings, catalogue))
    words = [f"-k={arguments.keyword}"] if arguments.keyword else []
    if arguments.junit_xml:
        require_writable(Path(arguments.junit_xml).parent)
        words.append(f"--junit-xml={arguments.junit_xml}")
    with termination_as_interrupt():
        with progress_bar("checking") as bar:
            plugins = [CheckProgress(recorder, bar)]
            launch(recorder, arguments.paths, jobs=settings.jobs, arguments=words, plugins=plugins)
        _print_failures(recorder)
        if catalogue and settings.timings and not recorder.interrupted:
            _add_timings(recorder, out)
    print(f"\n{closing_words(recorder.run, out)}")
    if recorder.interrupted:
        return INTERRUPTED
    return 0 if recorder.succeeded else 1


def _print_failures(recorder: Recorder) -> None:
    for test, text in recorder.errors.items():
        print(f"\nERROR {test}\n{text.strip()}")
    for result in sorted(recorder.run.results, key=lambda each: each.may_be_deliberate):
        if result.verdict in policy.BLOCKING:
            print(f"\n{result}", flush=True)


def _add_timings(recorder: Recorder, out: Path) -> None:
    """The verdicts are on disk by now, so a kernel that dies at a larger size loses none."""
    try:
        with progress_bar("timing") as bar:
            time_results(recorder.run.results, recorder.plan.settings, bar.show)
    except KeyboardInterrupt:
        recorder.interrupted, recorder.run.complete = True, False
    write_reports(recorder.run, out)


def _command(arguments: argparse.Namespace, settings: Settings, catalogue: bool) -> str:
    """Repeats the run's checks, whichever of its settings came from the project's file."""
    words = ["gradconform", "run", *map(relative, arguments.paths)]
    given: dict[str, list[object]] = {
        "-k": [arguments.keyword],
        "--catalogue": [*settings.catalogues] if catalogue else [],
        "--op": [*settings.operators],
        "--device": [*settings.devices] if "devices" in settings.options else [],
        "--dtype": [*settings.dtypes],
        "--mode": [*mode_words(settings)],
        "--profile": [settings.profile or "default"],
        "--seed": [settings.seed],
        "--shard": [arguments.gradconform_shard],
        "--time-budget": [settings.time_budget],
        "--memory-budget": [settings.memory_budget],
        "--known-failures": [arguments.gradconform_known_failures],
    }
    for option, values in given.items():
        for value in values:
            words += [] if value is None else [option, relative(str(value))]
    words += ["--huge-offsets"] * settings.huge_offsets + ["--strict"] * settings.strict
    return shlex.join(words)
