"""Run a training script for two optimizer steps, and check their gradients and kernels.

The script needs no edit. Options go before its name; all that follows it is the script's own.
"""

import argparse
import os
import runpy
import signal
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

from conformance.audit.combining import in_report_order
from conformance.cli import INTERRUPTED, exit_status
from conformance.errors import UsageError, one_line
from conformance.process_trees import end_process, mark_descendants
from conformance.reports import require_writable, write_reports
from conformance.reports.summary import (
    audit_progress_line,
    results_text,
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
from conformance.settings import Settings, load_settings
from pytest_gradconform import OPTIONS

_OPTIONS = "profile seed time-budget memory-budget known-failures mode emulate-cuda".split()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--steps", type=int, metavar="N", help="stop after so many backwards instead")
    for name in ("out", *_OPTIONS, "verbose"):
        add(f"--{name}", **OPTIONS[name])
    add("--isolate", action="store_true", help="check every kernel in a child process")
    add("-m", dest="is_module", action="store_true", help="SCRIPT is a module, as for python -m")
    add("script", metavar="SCRIPT")
    add("arguments", nargs=argparse.REMAINDER, metavar="ARGS")


def run(arguments: argparse.Namespace) -> int:
    settings = load_settings(arguments)
    if arguments.steps is not None and arguments.steps < 1:
        raise UsageError(f"--steps must be at least 1, not {arguments.steps}")
    if arguments.is_module:
        sys.path.insert(0, os.getcwd())
        # Looking any deeper would import the package, before the recording has begun.
        package = arguments.script.partition(".")[0]
        if not (package.isidentifier() and find_spec(package)):
            raise UsageError(f"{arguments.script}: no such module")
    elif not Path(arguments.script).is_file():
        raise UsageError(f"{arguments.script}: no such file")
    require_writable(settings.out_or_default)
    _ScriptAudit(arguments, settings).run()


class _ScriptAudit:
    """One run of the command. It ends the process, from wherever the script has got to."""

    def __init__(self, arguments: argparse.Namespace, settings: Settings) -> None:
        # These import torch, which `--help` should not.
        from conformance.audit.examination import Examination
        from conformance.audit.step_recorder import StepRecorder
        from conformance.execution.launches.emulation import emulate_cuda

        if settings.emulate_cuda:
            emulate_cuda()
        self._arguments, self._out = arguments, settings.out_or_default
        self._verbose = settings.verbose
        self._recorder = StepRecorder(settings.memory_budget)
        # This raises now for a mistake in the project's files.
        self._examination = Examination(
            self._recorder, settings, is_command=True, isolate=arguments.isolate or None
        )
        self._report = Run(describe_run(settings, _command(arguments)), [])
        self._recording, self._pid = ExitStack(), os.getpid()
        with termination_as_interrupt():
            handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
        self._interrupts = [n for n in handlers if handlers[n] is signal.default_int_handler]

    def run(self) -> NoReturn:
        recorder, stack = self._recorder, self._recording
        mark_descendants()
        for number in self._interrupts:
            signal.signal(number, lambda *_: end_process(INTERRUPTED))
        stack.callback(os.chdir, Path.cwd())
        stack.callback(vars(sys).update, stdout=sys.stdout, stderr=sys.stderr)
        stack.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
        stack.enter_context(recorder.patches(self._stop_if_due))
        try:
            with recorder.step.operations:
                self._run_script()
            recorder.step.is_over = True
        except SystemExit as stop:
            recorder.step.is_over = not stop.code
            if stop.code:
                self._report.warnings.append(f"The script exited with {stop.code!r}.")
        except Exception as error:
            traceback.print_exc()
            self._report.warnings.append(f"The script raised {one_line(error)}")
        self._report.complete = not self._report.warnings
        self._finish()

    def _run_script(self) -> None:
        name = self._arguments.script
        sys.argv = [name, *self._arguments.arguments]
        if self._arguments.is_module:
            runpy.run_module(name, run_name="__main__", alter_sys=True)
        else:
            sys.path.insert(0, str(Path(name).absolute().parent))
            runpy.run_path(str(Path(name).absolute()), run_name="__main__")

    def _stop_if_due(self) -> None:
        backwards, wanted = self._recorder.backwards, self._arguments.steps
        log = self._recorder.step.log
        is_due = backwards >= wanted if wanted else log.has_seen_enough(backwards)
        if is_due and os.getpid() == self._pid:  # and not in a process that the script has forked
            self._finish()

    def _finish(self) -> NoReturn:
        status = 1
        try:
            self._remove_signal_handlers()
            status = exit_status(self._examine_and_report)
        except Exception:
            traceback.print_exc()
        finally:
            end_process(status)

    def _remove_signal_handlers(self) -> None:
        """Remove the script's handlers, which may save a checkpoint or raise when a worker ends."""
        if threading.current_thread() is threading.main_thread():
            for number in signal.valid_signals():
                if number in self._interrupts:
                    signal.signal(number, signal.default_int_handler)
                elif callable(signal.getsignal(number)):
                    signal.signal(number, signal.SIG_DFL)

    def _examine_and_report(self) -> int:
        report, step, is_interrupted = self._report, self._recorder.step, False
        self._recording.close()
        if step.rank:  # only the first rank reports
            if step.exchange:
                step.exchange.wait_for_all()
            return 0 if report.complete else 1
        devices = {step.device, *(key.device for key in self._recorder.kernels)}
        report.environment["hardware"] = hardware(map(accelerator, sorted(devices)))
        results = report.results

        def examine() -> None:
            for result in self._examination.results():
                print(audit_progress_line(result), flush=True)
                results.append(result)

        try:
            # The script's autocast, modes and hooks belong to this thread.
            ThreadPoolExecutor(1).submit(examine).result()
            report.results = in_report_order(results)
        except KeyboardInterrupt:
            report.complete, report.results, is_interrupted = False, list(results), True
        report.warnings += fixed_entries(report.results)
        write_reports(report, self._out)
        print(results_text(report.results, self._verbose))
        print(summary_text(report, self._out))
        if is_interrupted:
            return INTERRUPTED
        return 0 if summarise(report).success else 1


def _command(arguments: argparse.Namespace) -> str:
    options = {"--steps": arguments.steps}
    for name in _OPTIONS:
        options[f"--{name}"] = getattr(arguments, OPTIONS[name]["dest"])
    words = option_words(options | {"-m": arguments.is_module})
    return command_line("audit", *words, arguments.script, *arguments.arguments)
