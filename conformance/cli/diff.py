"""List the new failures, fixes, vanished results and slowdowns between two runs.

Exits with 1 on a new failure, and when NEW cannot vouch that there is none: it is incomplete, or
checked nothing.
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from textwrap import indent

from conformance.errors import UsageError
from conformance.lambdas import anonymous
from conformance.reports.changes import DEFAULT_SLOWDOWN, compare_runs
from conformance.reports.summary import plural, summarise
from conformance.results import Run
from conformance.storage import load_run, results_path

_ALWAYS_DIFFER = ("started", "command")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("old", type=Path, metavar="OLD", help="a results.json, or its folder")
    parser.add_argument("new", type=Path, metavar="NEW", help="the same, from the later run")
    parser.add_argument(
        "--slowdown",
        type=float,
        default=DEFAULT_SLOWDOWN,
        metavar="FACTOR",
        help="the smallest slowdown to list, before noise is added (default: %(default)s)",
    )
    parser.add_argument(
        "--strict",
        action="store_true",
        help="also exit with 1 when a result vanished, weakened or slowed down",
    )


def run(arguments: Namespace) -> int:
    if not arguments.slowdown >= 1:
        raise UsageError(f"--slowdown is a factor of at least 1, not {arguments.slowdown}")
    old, new = (load_run(results_path(path)) for path in (arguments.old, arguments.new))
    _name_lambdas(old, new)
    changes = compare_runs(old, new, arguments.slowdown)
    sections = {
        "New failures": changes.new_failures,
        "Fixes": changes.fixes,
        "Vanished": changes.vanished,
        "Weakened": changes.weakened,
        "Slowdowns": changes.slowdowns,
        "Other changes": changes.others,
        "Environment": _environment_changes(old, new),
    }
    for title, lines in sections.items():
        if lines:
            print(f"{title} ({len(lines)})", *(indent(line, "  ") for line in lines), "", sep="\n")
    doubt = _doubt(old, new)
    if doubt:
        print(f"warning: {arguments.new} {doubt}, so it may hide a failure")
    print(
        f"{plural(len(changes.new_failures), 'new failure')}, {changes.still_failing} still "
        f"failing, {len(changes.fixes)} fixed, {len(changes.vanished)} vanished, "
        f"{len(changes.weakened)} weakened, {changes.added} added, "
        f"{plural(len(changes.slowdowns), 'slowdown')}"
    )
    lesser = changes.vanished or changes.weakened or changes.slowdowns
    return 1 if changes.new_failures or doubt or (arguments.strict and lesser) else 0


def _name_lambdas(old: Run, new: Run) -> None:
    """An older run has one name for them all, and tells them apart by their source."""
    names = {(anonymous(e.op), e.device, e.dtype, e.source): e.op for e in new.results}
    for each in old.results:
        each.op = names.get((each.op, each.device, each.dtype, each.source), each.op)


def _environment_changes(old: Run, new: Run) -> list[str]:
    return [
        f"{key}: {old.environment[key]} -> {value}"
        for key, value in new.environment.items()
        if key not in _ALWAYS_DIFFER and old.environment.get(key, value) != value
    ]


def _doubt(old: Run, new: Run) -> str:
    if not new.complete:
        return "is incomplete"
    only_benchmarks = not summarise(old).checked and any(result.timings for result in new.results)
    return "" if summarise(new).checked or only_benchmarks else "checked nothing"
