"""Time kernels beside stock torch over growing sizes, and log it in results.json.

With no PATH, it times the catalogue's operators. With one, it times the kernel of each `check`
call in those tests, and checks nothing. Verdicts already in results.json are kept.
"""

import argparse
import re
from dataclasses import replace
from pathlib import Path

from conformance.cli import INTERRUPTED
from conformance.errors import UsageError
from conformance.reports import require_writable, write_reports
from conformance.results import Run, plural
from conformance.runner.controller import Controller
from conformance.runner.journal import RunConfig
from conformance.runner.launch import launch, termination_as_interrupt, wants_catalogue
from conformance.runner.provenance import command_line, option_words
from conformance.settings import Settings, load_settings
from conformance.storage import RESULTS_FILE, load_run, write_atomically
from pytest_gradconform import OPTIONS

DEFAULT_SECONDS, LONGEST_SECONDS = 0.1, 3600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="*", metavar="PATH", help="pytest files, folders or node ids")
    add("-k", dest="keyword", metavar="EXPR", help="select as pytest does")
    for name in ("op", "catalogue", "device", "dtype", "memory-budget", "out"):
        add(f"--{name}", **OPTIONS[name] | {"help": OPTIONS[name]["help"].replace("check", "time")})
    add(
        "--size",
        dest="sizes",
        type=_size,
        action="append",
        metavar="N",
        help="elements in the largest tensor, as 4096 or 2^12 (repeatable; default: 2^8 to 2^20, "
        "and on a device up to four times its cache)",
    )
    add(
        "--seconds",
        type=float,
        default=DEFAULT_SECONDS,
        metavar="S",
        help="about how long to spend on each measurement (default: %(default)s)",
    )
    add(
        "--benchmark-json", metavar="FILE", help="also save every round, as pytest-benchmark's JSON"
    )


def _size(text: str) -> int:
    match = re.fullmatch(r"(?:2(?:\^|\*\*)(\d\d?))|([1-9]\d{0,17})", text)
    if not match:
        raise argparse.ArgumentTypeError(f"expected a size such as 4096 or 2^12, not {text!r}")
    return 2 ** int(match[1]) if match[1] else int(match[2])


def run(arguments: argparse.Namespace) -> int:
    if not 0 <= arguments.seconds <= LONGEST_SECONDS:
        raise UsageError(f"--seconds is from 0 to {LONGEST_SECONDS}, not {arguments.seconds}")
    settings = load_settings(arguments)
    out = settings.out_or_default
    require_writable(out)
    _earlier_run(out)  # a file that cannot be added to is refused before the work
    has_catalogue = wants_catalogue(arguments.paths, settings)
    words = ["-p", "benchmark"]  # the user's tests may ask for its fixture
    words += [f"-k={arguments.keyword}"] if arguments.keyword else []
    if arguments.benchmark_json:
        require_writable(Path(arguments.benchmark_json).parent)
        if Path(arguments.benchmark_json).is_dir():
            raise UsageError(f"{arguments.benchmark_json}: is a folder; name a file")

    # Imported before pytest starts, which would hold torch to one thread.
    from conformance.bench.benchmark import Benchmark, with_timings

    benchmark = Benchmark(settings, arguments.sizes or (), arguments.seconds)
    # The controller only selects and runs the tests here, so it gets no folder to write to.
    run_config = RunConfig(replace(settings, out=None, timeout=None), has_catalogue=has_catalogue)
    command = _command(arguments, settings)
    controller = Controller(run_config, command)
    with termination_as_interrupt():
        launch(controller, arguments.paths, jobs=0, arguments=words, plugins=[benchmark])
    for test, text in controller.errors.items():
        print(f"ERROR {test}\n{text.strip()}\n")
    timed = [result for result in benchmark.results if result.timings]
    closing_line = f"Timed {plural(len(timed), 'kernel')}"
    if timed:
        write_reports(with_timings(_earlier_run(out), timed, command), out)
        closing_line += f"; see {out / 'report.html'}"
        if arguments.benchmark_json:
            write_atomically(arguments.benchmark_json, benchmark.rounds_as_json())
    print(closing_line)
    if controller.interrupted:
        return INTERRUPTED
    return 0 if timed and controller.run.complete else 1


def _earlier_run(out: Path) -> Run | None:
    return load_run(out / RESULTS_FILE) if (out / RESULTS_FILE).exists() else None


def _command(arguments: argparse.Namespace, settings: Settings) -> str:
    options = {
        "-k": arguments.keyword,
        "--catalogue": settings.catalogues,
        "--op": settings.operators,
        "--device": settings.devices,
        "--dtype": settings.dtypes,
        "--size": arguments.sizes,
    }
    return command_line("bench", *arguments.paths, *option_words(options))
