"""List the new failures, fixes, vanished results and slowdowns between two runs.

Exits with 1 on a new failure, and when NEW cannot show that there is none: it is incomplete, or
checked nothing.
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from textwrap import indent

from conformance.errors import UsageError
from conformance.reports.changes import DEFAULT_SLOWDOWN, compare_runs
from conformance.reports.summary import summarise
from conformance.results import Run, anonymous, plural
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
    gap = _why_unreliable(old, new)
    if gap:
        print(f"warning: {arguments.new} {gap}, so it may hide a failure")
    print(
        f"{plural(len(changes.new_failures), 'new failure')}, {changes.still_failing} still "
        f"failing, {len(changes.fixes)} fixed, {len(changes.vanished)} vanished, "
        f"{len(changes.weakened)} weakened, {changes.added} added, "
        f"{plural(len(changes.slowdowns), 'slowdown')}"
    )
    lesser_changes = changes.vanished or changes.weakened or changes.slowdowns
    return 1 if changes.new_failures or gap or (arguments.strict and lesser_changes) else 0


def _name_lambdas(old: Run, new: Run) -> None:
    """Give the results that an old file calls `<lambda>` the names that they have now."""
    names = {
        (anonymous(result.op), result.device, result.dtype, result.source): result.op
        for result in new.results
    }
    for result in old.results:
        result.op = names.get((result.op, result.device, result.dtype, result.source), result.op)


def _environment_changes(old: Run, new: Run) -> list[str]:
    return [
        f"{key}: {old.environment[key]} -> {value}"
        for key, value in new.environment.items()
        if key not in _ALWAYS_DIFFER and old.environment.get(key, value) != value
    ]


def _why_unreliable(old: Run, new: Run) -> str:
    """Return why the new run may hide a failure, or "" if it cannot."""
    if not new.complete:
        return "is incomplete"
    only_benchmarks = not summarise(old).checked and any(result.timings for result in new.results)
    return "" if summarise(new).checked or only_benchmarks else "checked nothing"
