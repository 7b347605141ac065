"""Run a training script up to its first backward, and check the kernels that it called.

The script needs no edit. Options go before its name; all that follows it is the script's own.
"""

import argparse
import os
import runpy
import sys
import traceback
from contextlib import AbstractContextManager, suppress
from itertools import count
from pathlib import Path

from conformance.audit.combining import in_report_order
from conformance.cli import INTERRUPTED
from conformance.errors import UsageError, one_line
from conformance.reports import require_writable, write_reports
from conformance.reports.summary import (
    audit_failures_text,
    audit_progress_line,
    summarise,
    summary_text,
)
from conformance.results import Run
from conformance.runner.launch import termination_as_interrupt
from conformance.runner.provenance import (
    accelerator,
    command_line,
    describe_run,
    hardware,
    option_words,
)
from conformance.runner.stale import fixed_entries
from conformance.settings import load_settings
from pytest_gradconform import OPTIONS

_OPTIONS = "out profile seed time-budget memory-budget known-failures mode emulate-cuda".split()


class _StopScript(BaseException):
    """The signal that ends the script. A training loop might catch an `Exception` and retry."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--steps", type=int, default=1, metavar="N", help="how many backwards to record")
    for name in _OPTIONS:
        add(f"--{name}", **OPTIONS[name])
    add("--isolate", action="store_true", help="check every kernel in a child process")
    add("script", type=Path, metavar="SCRIPT")
    add("arguments", nargs=argparse.REMAINDER, metavar="ARGS")


def run(arguments: argparse.Namespace) -> int:
    settings = load_settings(arguments)
    out = settings.out_or_default
    if arguments.steps < 1:
        raise UsageError(f"--steps must be at least 1, not {arguments.steps}")
    if not arguments.script.is_file():
        raise UsageError(f"{arguments.script}: no such file")
    require_writable(out)
    # These import torch, which `--help` should not.
    from conformance.audit.examination import Examination
    from conformance.audit.step_recorder import StepRecorder
    from conformance.execution.launches.emulation import emulate_cuda

    if settings.emulate_cuda:
        emulate_cuda()
    recorder, steps = StepRecorder(settings.memory_budget), count(1)
    # This raises now for a mistake in the project's files.
    examination = Examination(recorder, settings, isolate=arguments.isolate or None)

    def stop_after_last_step() -> None:
        if next(steps) >= arguments.steps:
            raise _StopScript

    report, is_interrupted = Run(describe_run(settings, _command(arguments)), []), False
    with termination_as_interrupt():
        if script_error := _run_script(arguments, recorder.active(stop_after_last_step)):
            report.complete, report.warnings = False, [script_error]
        if os.environ.get("RANK", "0") != "0":  # under torchrun, only the first rank reports
            return 1 if script_error else 0
        try:
            for result in examination.results():
                print(audit_progress_line(result), flush=True)
                report.results.append(result)
            report.results = in_report_order(report.results)
        except KeyboardInterrupt:
            report.complete, is_interrupted = False, True
    report.warnings += fixed_entries(report.results)
    accelerators = (accelerator(result.device) for result in report.results)
    report.environment["hardware"] = hardware(accelerators)
    write_reports(report, out)
    print(f"{audit_failures_text(report.results)}\n{summary_text(report, out)}")
    if is_interrupted:
        return INTERRUPTED
    return 0 if summarise(report).success else 1


def _run_script(arguments: argparse.Namespace, recording: AbstractContextManager[None]) -> str:
    """Run the script while recording. Return a sentence on its error, or "" if it had none."""
    script, here, streams = arguments.script.absolute(), Path.cwd(), (sys.stdout, sys.stderr)
    sys.argv = [str(script), *arguments.arguments]
    sys.path.insert(0, str(script.parent))
    try:
        with suppress(_StopScript), recording:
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
    options = {"--steps": arguments.steps if arguments.steps > 1 else None}
    for name in _OPTIONS:
        if name != "out":
            options[f"--{name}"] = getattr(arguments, OPTIONS[name]["dest"])
    return command_line("audit", *option_words(options), arguments.script, *arguments.arguments)
