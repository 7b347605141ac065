"""Add the failures of a run to the file of known failures."""

import argparse
from pathlib import Path

from conformance.errors import UsageError
from conformance.known_failures import KnownFailure, add_known, read_known
from conformance.settings import load_settings
from conformance.storage import RESULTS_FILE, load_run, results_path
from pytest_gradconform import KNOWN_FAILURES_FILE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("results", nargs="?", type=Path, metavar="RESULTS", help="default: the last run's")
    add("--file", dest="gradconform_known_failures", metavar="FILE", help="the TOML file to extend")
    add("--reason", metavar="TEXT", help="why they are accepted; default: each finding's message")
    add("--op", action="append", metavar="NAME", help="only this operator's failures (repeatable)")


def run(arguments: argparse.Namespace) -> int:
    settings = load_settings(arguments)
    file = settings.known_failures or settings.project_file.with_name(KNOWN_FAILURES_FILE)
    last_run = settings.out_or_default / RESULTS_FILE
    source = results_path(arguments.results) if arguments.results else last_run
    results = load_run(source).results
    for op in arguments.op or ():
        if not any(result.op == op for result in results):
            raise UsageError(f"{source}: holds no result for {op!r}")
    if arguments.reason is not None and not arguments.reason.strip():
        raise UsageError("--reason is empty")
    listed = read_known(file) if file.exists() else []
    added: list[KnownFailure] = []
    status = 0
    for result in results:
        if arguments.op and result.op not in arguments.op:
            continue
        for finding in result.findings:
            entry = KnownFailure.of(result, finding, arguments.reason or finding.message)
            subject = result.op, result.device, result.dtype, result.source
            pins = [other.pin for other in listed + added if other.matches(*subject)]
            failures = [(pin.check, pin.target, pin.case_id) for pin in pins]
            if not finding.case_id:
                print(f"not added: {entry} has no case to pin")
                status = 1
            elif (finding.check, finding.target, finding.case_id) not in failures:
                added.append(entry)
    if added:
        add_known(file, added)
    for entry in added:
        print(f"added: {entry}")
    print(f"{file}: {len(added)} added, {len(listed)} already listed")
    return status
