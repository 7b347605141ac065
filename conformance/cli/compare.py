"""Run two training commands that should compute the same step, and name where they part.

Quote each command. With only one, the baseline is that command uncompiled and without
checkpointing.
"""

import argparse
import os
import sys
from dataclasses import replace

from conformance.compare.comparison_result import compare_traces
from conformance.compare.processes import CommandFailed, parse_command, traces_of
from conformance.compare.startup import Orders
from conformance.compare.traces import Trace
from conformance.errors import UsageError
from conformance.reports import require_writable, write_reports
from conformance.reports.summary import summarise, summary_text
from conformance.results import Run
from conformance.runner.launch import termination_as_interrupt
from conformance.runner.provenance import command_line, describe_run, hardware, option_words
from conformance.settings import load_settings
from pytest_gradconform import OPTIONS

_TIMEOUT = 900.0  # seconds
_UNALTERED = "The command is neither compiled nor checkpointed, so give a second one to compare."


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
    usual = Orders("", os.getpid(), settings.seed, settings.emulate_cuda)
    plain = usual._replace(is_plain=len(commands) == 1)

    def traced(title: str, command: str, orders: Orders) -> list[Trace]:
        print(f"running {title}", flush=True)
        try:
            return traces_of(command, orders, timeout)
        except CommandFailed as failure:
            print(f"The end of its output:\n{failure.output}", file=sys.stderr)
            raise UsageError(f"{title}: {failure}") from None

    def perturb(roundoff: float) -> list[Trace]:
        orders = plain._replace(perturbation=roundoff)
        return traced("the baseline with rounding errors", commands[0], orders)

    options = option_words({"--seed": settings.seed or None, "--emulate-cuda": usual.emulates_cuda})
    environment = describe_run(settings, command_line("compare", *options, *commands))
    with termination_as_interrupt():
        baseline = traced("the baseline", commands[0], plain)
        candidate = traced("the candidate", commands[-1], usual)
        result = compare_traces(baseline, candidate, perturb)
    if plain.is_plain and not baseline[0].is_altered and result.verdict == "pass":
        result = replace(result, verdict="inconclusive", notes=[_UNALTERED])
    if usual.emulates_cuda and result.device == "cpu":
        result.notes.append("CUDA was emulated on the CPU. Nothing ran on a GPU.")
    environment["hardware"] = hardware([candidate[0].hardware])
    del environment["profile"]
    report = Run(environment, [replace(result, seed=settings.seed)])
    write_reports(report, out)
    print(f"\n{result}\n\n{summary_text(report, out)}")
    return 0 if summarise(report).success else 1
