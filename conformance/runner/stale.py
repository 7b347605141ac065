"""Known failures that are no longer true."""

from dataclasses import dataclass
from pathlib import Path

from conformance.results import AUDIT, Result
from conformance.runner.journal import Inventory
from conformance.runner.known import KnownFailure
from conformance.runner.plan import Plan, calling_test


@dataclass(frozen=True)
class Scope:
    """What a run saw. An entry is not stale just because `-k` or a shard left its test out."""

    inventory: Inventory
    passed: set[str]  # the tests that ran to their end
    root: Path
    whole_files: bool  # whether every test of each collected file is in the inventory


def fixed_entries(results: list[Result]) -> list[str]:
    return [
        f"Known failure {KnownFailure.of(result, finding, '')} now passes; remove its entry."
        for result in results
        for finding in result.fixed
    ]


def stale_entries(plan: Plan, results: list[Result], scope: Scope) -> list[str]:
    warnings = fixed_entries(results)
    for entry in plan.known:
        matched = any(entry.matches(r.op, r.device, r.dtype, r.source) for r in results)
        selected = plan.settings.selects(entry.device, entry.dtype) and entry.is_of_this_torch
        if not matched and selected and _should_have_matched(entry, results, scope):
            warnings.append(f"Known failure {entry} matches nothing; mend or remove its entry.")
    return warnings


def _should_have_matched(entry: KnownFailure, results: list[Result], scope: Scope) -> bool:
    tests, catalogue = scope.inventory.tests, scope.inventory.catalogue
    if entry.test == AUDIT:
        return False  # another script or suite may call that kernel
    if entry.test:
        test = calling_test(entry.test)
        file = test.partition("::")[0]
        collected = scope.whole_files and any(other.startswith(f"{file}::") for other in tests)
        vanished = not (scope.root / file).exists() or (collected and test not in tests | {file})
        return bool(tests and vanished) or test in scope.passed
    if catalogue:
        return entry.op not in catalogue or entry.dtype not in ("", *catalogue[entry.op])
    # Without a test the entry may be a catalogue operator's, of which this run says nothing.
    ran_everything = bool(tests) and scope.whole_files and scope.passed == tests
    return ran_everything and not _in_catalogue(entry.op)


def _in_catalogue(op: str) -> bool:
    from conformance.catalogue import load_operators

    return op in load_operators()
