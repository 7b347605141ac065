"""Run one recorded case again. Each finding of a run comes with its whole command."""

import argparse
from dataclasses import replace
from pathlib import Path

import pytest

from conformance import policy
from conformance.cli import INTERRUPTED
from conformance.cli.run import DEFAULT_TIMEOUT
from conformance.errors import UsageError
from conformance.runner.launch import launch
from conformance.runner.plan import Plan, Replay
from conformance.runner.recorder import Recorder
from conformance.runner.settings import load_settings
from pytest_gradconform import OPTIONS


class _KernelOutput:
    """What a kernel prints is often the reason for replaying it."""

    def __init__(self) -> None:
        self.text = ""

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call":
            self.text = report.capstdout + report.capstderr


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("op", metavar="OP", help="the operator's name in the results")
    add("--case", required=True, metavar="ID", help="the finding's case id")
    add("--device", default="cpu", help="default: cpu")
    add("--dtype", default="float32", help="default: float32")
    add("--test", metavar="NODE", help="the test that made the check, unless OP is in a catalogue")
    add("--call", type=int, default=1, metavar="N", help="which of the test's checks of OP")
    add("--pdb", action="store_true", help="stop in the debugger, just before the kernel runs")
    for name in ("catalogue", "mode", "memory-budget", "timeout"):
        add(f"--{name}", **OPTIONS[name])


def run(arguments: argparse.Namespace) -> int:
    arguments.gradconform_devices = arguments.device
    arguments.gradconform_dtypes = arguments.dtype
    arguments.gradconform_operators = arguments.op
    settings = load_settings(arguments, Path.cwd(), Path.cwd())
    timeout = DEFAULT_TIMEOUT if settings.timeout is None else settings.timeout
    settings = replace(settings, out=None, timeout=0 if arguments.pdb else timeout)
    replay = Replay(arguments.op, arguments.case, arguments.call, arguments.pdb)
    plan = Plan(settings, catalogue=not arguments.test, dedicated=True, replay=replay)
    recorder, output = Recorder(plan, ""), _KernelOutput()
    paths = [arguments.test] if arguments.test else []
    launch(recorder, paths, jobs=0 if arguments.pdb else 1, plugins=[output])
    print(output.text, end="")
    if recorder.interrupted:
        return INTERRUPTED
    results = recorder.run.results
    for result in results:
        print(result)
    if not results:
        if arguments.pdb and any("DebuggerQuit" in text for text in recorder.errors.values()):
            return 1  # the user quit the debugger
        for text in recorder.errors.values():
            print(text)
        cell = f"{arguments.op!r} on {arguments.device} in {arguments.dtype}"
        call = f" {arguments.call} times" if arguments.call != 1 else ""
        raise UsageError(f"{arguments.test or 'the catalogue'} did not check {cell}{call}")
    return 0 if policy.succeeds([result.verdict for result in results], strict=True) else 1
