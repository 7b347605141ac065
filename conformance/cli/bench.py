"""Time kernels beside stock torch over growing sizes, and log it in results.json.

With no PATH, it times the catalogue's operators. With one, it times the kernel of each `check`
call in those tests, and checks nothing. Verdicts already in results.json are kept.
"""

import argparse
import json
import re
import shlex
from dataclasses import replace
from pathlib import Path

from tabulate import tabulate

from conformance.bench.log import log_timings
from conformance.bench.sampler import Sampler
from conformance.cli import INTERRUPTED
from conformance.cli.run import DEFAULT_OUT
from conformance.errors import UsageError
from conformance.reports import write_reports
from conformance.reports.matrix import by_cell
from conformance.reports.summary import plural
from conformance.reports.timings import pair_up, timing_table
from conformance.results import Result, Run
from conformance.runner.activation import require_writable
from conformance.runner.environment import describe_machine
from conformance.runner.launch import launch, termination_as_interrupt
from conformance.runner.plan import Plan, relative
from conformance.runner.recorder import Recorder
from conformance.runner.settings import Settings, load_settings
from conformance.storage import RESULTS_FILE, load_run, write_atomically
from pytest_gradconform import OPTIONS

DEFAULT_SIZES = (2**8, 2**12, 2**16, 2**20)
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
        help="elements in the largest tensor, as 4096 or 2^12 (repeatable; default: 2^8 to 2^20)",
    )
    add(
        "--seconds",
        type=float,
        default=DEFAULT_SECONDS,
        metavar="S",
        help="about how long to spend on each measurement (default: %(default)s)",
    )
    add("--benchmark-json", metavar="FILE", help="also write pytest-benchmark's own JSON")


def _size(text: str) -> int:
    match = re.fullmatch(r"(?:2(?:\^|\*\*)(\d\d?))|([1-9]\d{0,17})", text)
    if not match:
        raise argparse.ArgumentTypeError(f"expected a size such as 4096 or 2^12, not {text!r}")
    return 2 ** int(match[1]) if match[1] else int(match[2])


def run(arguments: argparse.Namespace) -> int:
    if not 0 <= arguments.seconds <= LONGEST_SECONDS:
        raise UsageError(f"--seconds is from 0 to {LONGEST_SECONDS}, not {arguments.seconds}")
    settings = load_settings(arguments, Path.cwd(), Path.cwd())
    out = settings.out or DEFAULT_OUT
    require_writable(out)
    _earlier_run(out)  # a file that cannot be added to is refused before the work
    catalogue = not arguments.paths or "catalogues" in settings.options
    if settings.operators and not catalogue:
        raise UsageError("--op selects catalogue operators; to select your own tests, use -k")
    words = ["-p", "benchmark"]  # the user's tests may ask for its fixture
    words += [f"-k={arguments.keyword}"] if arguments.keyword else []
    if arguments.benchmark_json:
        require_writable(Path(arguments.benchmark_json).parent)
        if Path(arguments.benchmark_json).is_dir():
            raise UsageError(f"{arguments.benchmark_json}: is a folder; name a file")

    # Imported before pytest starts, which would hold torch to one thread.
    from conformance.bench.plugin import Benchmark

    sampler = Sampler(describes_machine=bool(arguments.benchmark_json))
    bench = Benchmark(settings, arguments.sizes or DEFAULT_SIZES, arguments.seconds, sampler, _show)
    # The recorder only selects and runs the tests here, so it gets no folder to write to.
    plan = Plan(replace(settings, out=None, timeout=None), catalogue=catalogue, dedicated=True)
    command = _command(arguments, settings)
    recorder = Recorder(plan, command)
    with termination_as_interrupt():
        launch(recorder, arguments.paths, jobs=0, arguments=words, plugins=[bench])
    for test, text in recorder.errors.items():
        print(f"ERROR {test}\n{text.strip()}\n")
    timed = [result for result in bench.results if result.timings]
    if timed:
        _log(timed, command, out)
        if arguments.benchmark_json:
            write_atomically(arguments.benchmark_json, json.dumps(sampler.document, indent=4))
    print(f"Timed {plural(len(timed), 'kernel')}" + (f"; see {out / 'report.html'}" * bool(timed)))
    if recorder.interrupted:
        return INTERRUPTED
    return 0 if timed and recorder.run.complete else 1


def _earlier_run(out: Path) -> Run | None:
    return load_run(out / RESULTS_FILE) if (out / RESULTS_FILE).exists() else None


def _show(result: Result) -> None:
    print(*by_cell([result]))
    if result.timings:
        headers, rows = timing_table(pair_up(result.timings))
        print(tabulate(rows, headers, stralign="right", disable_numparse=True))
    print(*result.notes, "", sep="\n", flush=True)


def _log(timed: list[Result], command: str, out: Path) -> None:
    import torch

    machine = describe_machine({result.device for result in timed})
    setup = f"torch {machine['torch']}, {machine['hardware']}"
    threads = plural(torch.get_num_threads(), "thread")
    logged = _earlier_run(out) or Run(machine | {"command": command}, [])
    log_timings(logged, timed, f"`{command}`, with {setup}, {threads}")
    write_reports(logged, out)


def _command(arguments: argparse.Namespace, settings: Settings) -> str:
    given = [("-k", arguments.keyword)] if arguments.keyword else []
    given += [("--catalogue", name) for name in settings.catalogues]
    given += [("--op", name) for name in settings.operators]
    given += [("--device", name) for name in settings.devices]
    given += [("--dtype", name) for name in settings.dtypes]
    given += [("--size", str(size)) for size in arguments.sizes or ()]
    words = [*map(relative, arguments.paths), *(word for pair in given for word in pair)]
    return shlex.join(["gradconform", "bench", *words])
