"""Run two training commands that should compute the same step, and name where they part.

Quote each command. With only one, the baseline is that command uncompiled and without
checkpointing.
"""

import argparse
import os
import shlex
from dataclasses import replace

from conformance.compare.commands import ComparedCommands
from conformance.compare.processes import parse_command
from conformance.compare.startup import TraceOptions
from conformance.reports import require_writable, write_reports
from conformance.reports.summary import reports_line, summarise
from conformance.results import Run
from conformance.runner.launch import termination_as_interrupt
from conformance.runner.provenance import (
    command_line,
    describe_run,
    hardware,
    option_words,
    relative,
)
from conformance.settings import load_settings
from pytest_gradconform import OPTIONS

_TIMEOUT = 900.0  # seconds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", **OPTIONS["out"])
    add("--seed", **OPTIONS["seed"]).help = "the seed of a script that sets none"
    help_text = f"seconds in which a run must make its steps (default: {_TIMEOUT:g}); 0: no limit"
    add("--timeout", **OPTIONS["timeout"]).help = help_text
    add("--emulate-cuda", **OPTIONS["emulate-cuda"])
    add("baseline", metavar="BASELINE", help='as in "python train.py"')
    add("candidate", metavar="CANDIDATE", nargs="?")


def run(arguments: argparse.Namespace) -> int:
    settings = load_settings(arguments)
    out, commands = settings.out_or_default, [arguments.baseline, arguments.candidate]
    commands = [command for command in commands if command is not None]
    for command in commands:
        parse_command(command)
    require_writable(out)
    # The project's own timeout is for one case of a check.
    timeout = settings.timeout_or_default if "timeout" in settings.options else _TIMEOUT
    tracing = TraceOptions("", os.getpid(), settings.seed, settings.emulate_cuda)
    comparison = ComparedCommands(commands, tracing, timeout)
    options = {"--seed": settings.seed or None, "--emulate-cuda": settings.emulate_cuda}
    shown = (shlex.join(map(relative, shlex.split(command))) for command in commands)
    environment = describe_run(settings, command_line("compare", *option_words(options), *shown))
    with termination_as_interrupt():
        result = comparison.result()
    environment["hardware"] = hardware([comparison.hardware])
    del environment["profile"]
    report = Run(environment, [replace(result, seed=settings.seed)])
    write_reports(report, out)
    print(f"\n{result}\n\n{reports_line(out)}")
    return 0 if summarise(report).success else 1
