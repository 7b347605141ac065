"""Known failures that are no longer true."""

from dataclasses import dataclass
from pathlib import Path

from conformance.known_failures import KnownFailure
from conformance.results import AUDIT, Result, covers
from conformance.runner.journal import Inventory, RunConfig, calling_test


@dataclass(frozen=True)
class Scope:
    """What a run saw. An entry is not stale just because `-k` or a shard left its test out."""

    inventory: Inventory
    passed: set[str]  # the tests that ran to their end
    root: Path
    whole_files: bool  # whether every test of each collected file is in the inventory


def fixed_entries(results: list[Result]) -> list[str]:
    """Return a warning for each known failure that now passes."""
    return [
        f"Known failure {KnownFailure.of(result, finding, '')} now passes; remove its entry."
        for result in results
        for finding in result.fixed
    ]


def stale_entries(run_config: RunConfig, results: list[Result], scope: Scope) -> list[str]:
    """Return a warning for each known failure that now passes, or matches nothing."""
    warnings = fixed_entries(results)
    subjects = [(result.op, result.device, result.dtype, result.source) for result in results]
    devices = {"cpu", *(result.device for result in results if result.verdict != "skipped")}
    for entry in run_config.known:
        # Tests often choose their device, or their parameters, by what the machine has.
        if entry.device and not any(covers(entry.device, device) for device in devices):
            continue
        is_matched = any(entry.matches(*subject) for subject in subjects)
        is_selected = run_config.settings.selects(entry.device, entry.dtype)
        if not is_matched and is_selected and _should_have_matched(entry, scope):
            warnings.append(f"Known failure {entry} matches nothing; mend or remove its entry.")
    return warnings


def _should_have_matched(entry: KnownFailure, scope: Scope) -> bool:
    """Return whether the run would have made the entry's check, if that still existed."""
    tests, catalogue = scope.inventory.tests, scope.inventory.catalogue
    if entry.test == AUDIT or not entry.applies_to_this_torch:
        return False  # another script or suite, or another installation, may need it
    if entry.test:
        test = calling_test(entry.test)
        file = test.partition("::")[0]
        is_file_collected = any(other.startswith(f"{file}::") for other in tests)
        is_test_gone = scope.whole_files and is_file_collected and test not in tests | {file}
        is_file_gone = not (scope.root / file).exists()
        return test in scope.passed or (bool(tests) and (is_test_gone or is_file_gone))
    if catalogue:
        return entry.op not in catalogue or entry.dtype not in ("", *catalogue[entry.op])
    # Without a test the entry may be a catalogue operator's, of which this run says nothing.
    ran_everything = bool(tests) and scope.whole_files and scope.passed == tests
    if not ran_everything:
        return False
    from conformance.catalogue import load_operators

    return entry.op not in load_operators()
