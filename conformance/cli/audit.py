"""Run a training script up to its first backward, and check the kernels that it called.

The script needs no edit. Options go before its name; all that follows it is the script's own.
"""

import argparse
import os
import runpy
import shlex
import sys
import traceback
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from conformance.cli import INTERRUPTED
from conformance.cli.run import DEFAULT_OUT
from conformance.errors import UsageError, one_line
from conformance.profiles import DEFAULT_MEMORY_BUDGET
from conformance.reports import write_reports
from conformance.reports.summary import summarise
from conformance.results import Run
from conformance.runner.activation import require_writable
from conformance.runner.audits import completed, failures_in_words, progress_line
from conformance.runner.environment import describe_machine
from conformance.runner.launch import termination_as_interrupt
from conformance.runner.plan import Plan, relative
from conformance.runner.settings import load_settings
from conformance.runner.stale import fixed_entries
from conformance.runner.summary import closing_words
from pytest_gradconform import OPTIONS

if TYPE_CHECKING:
    from conformance.audit.recorder import Recorder

_OPTIONS = ("out", "profile", "seed", "time-budget", "memory-budget", "known-failures", "mode")


class _Recorded(BaseException):
    """Ends the script. It is no `Exception`, which a training loop might retry after."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--steps", type=int, default=1, metavar="N", help="how many backwards to record")
    for name in _OPTIONS:
        add(f"--{name}", **OPTIONS[name])
    add("--isolate", action="store_true", help="check every kernel in a child process")
    add("script", type=Path, metavar="SCRIPT")
    add("arguments", nargs=argparse.REMAINDER, metavar="ARGS")


def run(arguments: argparse.Namespace) -> int:
    settings = load_settings(arguments, Path.cwd(), Path.cwd())
    out = settings.out or DEFAULT_OUT
    if arguments.steps < 1:
        raise UsageError(f"--steps must be at least 1, not {arguments.steps}")
    if not arguments.script.is_file():
        raise UsageError(f"{arguments.script}: no such file")
    require_writable(out)
    plan = Plan.of(settings, catalogue=False, dedicated=True)
    # Importing torch takes seconds, which `--help` should not.
    from conformance.audit.examination import Examination
    from conformance.audit.recorder import Recorder
    from conformance.audit.recording import declarations_of, run_here

    declarations = declarations_of(settings, {})
    recorder = Recorder(None, settings.memory_budget or DEFAULT_MEMORY_BUDGET, keeps_roots=True)
    audit, is_interrupted = Run(describe_machine(), []), False
    with termination_as_interrupt():
        if trouble := _record(arguments, recorder):
            audit.complete, audit.warnings = False, [trouble]
        if os.environ.get("RANK", "0") != "0":  # under torchrun, one rank speaks for all
            return int(bool(trouble))
        options = {"isolate": arguments.isolate or None}
        try:
            for each in Examination(
                recorder, partial(run_here, plan), declarations, options
            ).results():
                print(progress_line(each), flush=True)
                audit.results.append(each)
        except KeyboardInterrupt:
            audit.complete, is_interrupted = False, True
    audit = replace(audit, results=audit.results if is_interrupted else completed(audit.results))
    audit.warnings += fixed_entries(audit.results)
    audit.environment = describe_machine(each.device for each in audit.results) | {
        "started": audit.environment["started"],
        "profile": settings.profile or "default",
        "seed": str(settings.seed),
        "command": _command(arguments),
    }
    write_reports(audit, out)
    print(f"{failures_in_words(audit.results)}\n{closing_words(audit, out)}")
    return INTERRUPTED if is_interrupted else 0 if summarise(audit).success else 1


def _record(arguments: argparse.Namespace, recorder: "Recorder") -> str:
    """What went wrong, if the script ended in an error."""
    steps, script, here = count(1), arguments.script.absolute(), Path.cwd()

    def on_step() -> None:
        if next(steps) >= arguments.steps:
            raise _Recorded

    recorder.on_step, streams = on_step, (sys.stdout, sys.stderr)
    sys.argv = [str(script), *arguments.arguments]
    sys.path.insert(0, str(script.parent))
    try:
        with suppress(_Recorded), recorder.active():
            runpy.run_path(str(script), run_name="__main__")
    except SystemExit as stop:
        return f"The script exited with {stop.code!r}." if stop.code else ""
    except Exception as error:
        traceback.print_exc()
        return f"The script raised {one_line(error)}"
    finally:
        os.chdir(here)
        sys.stdout, sys.stderr = streams
    return ""


def _command(arguments: argparse.Namespace) -> str:
    words = ["gradconform", "audit", *[f"--steps={arguments.steps}"] * (arguments.steps > 1)]
    for name in _OPTIONS[1:]:
        if (value := getattr(arguments, OPTIONS[name]["dest"])) is not None:
            words += [f"--{name}={each}" for each in (value if name == "mode" else [value])]
    return shlex.join(map(relative, [*words, str(arguments.script), *arguments.arguments]))
