"""Merge results files from shards, devices and machines into one report.

Exits with 0 if the merged run conforms, and with 1 if it has a failed or inconclusive result,
lacks a shard or a required device, was interrupted or checked nothing.
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from conformance import policy
from conformance.reports import require_writable, write_reports
from conformance.reports.merge import merge_runs
from conformance.reports.summary import summarise
from conformance.settings import require_possible_device
from conformance.storage import RESULTS_FILE, load_run, results_path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="+", type=Path, metavar="FILE", help="a results.json, or its folder"
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("reports/merged"),
        metavar="DIR",
        help="where the three report files go (default: %(default)s)",
    )
    parser.add_argument(
        "--strict", action="store_true", help="also fail on an unsupported result or a warning"
    )
    parser.add_argument(
        "--require-device",
        dest="required",
        action="append",
        default=[],
        metavar="DEVICE",
        help="fail unless something was judged on this device, such as cuda (repeatable)",
    )


def run(arguments: Namespace) -> int:
    for device in arguments.required:
        require_possible_device(device)
    require_writable(arguments.out)
    paths = {path.resolve(): path for path in map(results_path, arguments.files)}
    merged = merge_runs({str(path): load_run(path) for path in paths.values()}, arguments.required)
    summary = summarise(merged)
    write_reports(merged, arguments.out)
    print(summary.headline, summary.scope, sep="\n")
    for alert in summary.alerts:
        print(f"warning: {alert}")
    print(f"Wrote {RESULTS_FILE}, report.md and report.html to {arguments.out}")
    passes_strictly = policy.succeeds(summary.counts, strict=True) and not summary.alerts
    return 0 if summary.success and (passes_strictly or not arguments.strict) else 1
