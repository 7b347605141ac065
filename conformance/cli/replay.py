"""Run one recorded case again. Each finding of a run comes with its whole command."""

import argparse
from dataclasses import replace

import pytest

from conformance import policy
from conformance.cli import INTERRUPTED
from conformance.errors import UsageError
from conformance.runner.controller import Controller
from conformance.runner.journal import Replay, RunConfig
from conformance.runner.launch import launch
from conformance.settings import load_settings
from pytest_gradconform import OPTIONS


class _KernelOutput:
    """The plugin that keeps what a kernel prints, which is often the reason for a replay."""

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
    add("--example", metavar="HASH", help="of the run's example; a note says if it has changed")
    add("--pdb", action="store_true", help="stop in the debugger, just before the kernel runs")
    for name in (
        "seed",
        "catalogue",
        "mode",
        "memory-budget",
        "timeout",
        "emulate-cuda",
        "verbose",
    ):
        add(f"--{name}", **OPTIONS[name])


def run(arguments: argparse.Namespace) -> int:
    arguments.gradconform_devices = arguments.device
    arguments.gradconform_dtypes = arguments.dtype
    arguments.gradconform_operators = arguments.op
    settings = load_settings(arguments)
    settings = replace(
        settings, out=None, timeout=0 if arguments.pdb else settings.timeout_or_default
    )
    replay = Replay(arguments.op, arguments.case, arguments.call, arguments.pdb, arguments.example)
    run_config = RunConfig(settings, has_catalogue=not arguments.test, replay=replay)
    controller, output = Controller(run_config, ""), _KernelOutput()
    paths = [arguments.test] if arguments.test else []
    launch(controller, paths, jobs=0 if arguments.pdb else 1, plugins=[output])
    print(output.text, end="")
    if controller.interrupted:
        return INTERRUPTED
    results = controller.run.results
    for result in results:
        print(result.describe(settings.verbose))
    if not results:
        if arguments.pdb and any("DebuggerQuit" in text for text in controller.errors.values()):
            return 1  # the user quit the debugger
        for text in controller.errors.values():
            print(text)
        wanted = f"{arguments.op!r} on {arguments.device} in {arguments.dtype}"
        call = f" {arguments.call} times" if arguments.call != 1 else ""
        raise UsageError(f"{arguments.test or 'the catalogue'} did not check {wanted}{call}")
    return 0 if policy.succeeds([result.verdict for result in results], strict=True) else 1
