"""What changed between two runs."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from conformance.policy import FAILING, UNJUDGED
from conformance.reports.matrix import ResultKey, by_key
from conformance.reports.timing_tables import duration, pair_up, seconds_of
from conformance.results import Finding, Result, Run

DEFAULT_SLOWDOWN = 1.5
_SPREADS = 3  # a slowdown must also exceed this many times the timings' own spread
_SHORTEST_SLOWDOWN = 50e-6  # seconds; less is within what the interpreter varies by


@dataclass
class Changes:
    """The differences between two runs, as lines of text that are each about one result."""

    new_failures: list[str] = field(default_factory=list)
    fixes: list[str] = field(default_factory=list)
    vanished: list[str] = field(default_factory=list)
    weakened: list[str] = field(default_factory=list)
    slowdowns: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)
    added: int = 0
    still_failing: int = 0


def compare_runs(old: Run, new: Run, slowdown: float = DEFAULT_SLOWDOWN) -> Changes:
    changes = Changes()
    for key, before, after in _match(old, new):
        if before and after:
            changes.slowdowns += [f"{key}: {text}" for text in _slowdowns(before, after, slowdown)]
        _compare_verdicts(key, before, after, changes)
    return changes


def _match(old: Run, new: Run) -> Iterator[tuple[ResultKey, Result | None, Result | None]]:
    """Yield each result's key, with that result in the old run and in the new, or None."""
    before, after = by_key(old.results), by_key(new.results)
    on_any_machine: dict[ResultKey, list[ResultKey]] = defaultdict(list)
    for key in before:
        on_any_machine[key._replace(machine="")].append(key)
    matched = set()
    for key, result in after.items():
        # A machine's label changes with its versions, so a lone result on another is the same one.
        others = [other for other in on_any_machine[key._replace(machine="")] if other not in after]
        old_key = others[0] if key not in before and len(others) == 1 else key
        matched.add(old_key)
        yield key, before.get(old_key), result
    yield from ((key, result, None) for key, result in before.items() if key not in matched)


def _compare_verdicts(
    key: ResultKey, old: Result | None, new: Result | None, changes: Changes
) -> None:
    """Add one result to the right entry of `changes`."""
    if old and old.verdict == "skipped":
        old = None
    if new is None or new.verdict == "skipped":
        if old:
            changes.vanished.append(f"{key}: was {old.verdict}")
        return
    line = f"{key}: {old.verdict if old else 'not checked'} -> {new.verdict}"
    if new.verdict in FAILING:
        fresh = [finding for finding in new.findings if not (old and _had_fault(old, finding))]
        if fresh or not old or old.verdict not in FAILING:
            details = [f"\n  {finding.check}: {finding.message}" for finding in fresh]
            if fresh and fresh[0].replay:
                details.append(f"\n  {fresh[0].replay}")
            changes.new_failures.append(line + "".join(details))
        else:
            changes.still_failing += 1
    elif old is None:
        changes.added += 1
    elif waived := [check for check in new.allow if check not in old.allow]:
        changes.weakened.append(f"{line}, now waiving {', '.join(waived)}")
    elif old.verdict == new.verdict:
        return
    elif new.verdict == "pass" and old.verdict in FAILING | {"known"}:
        changes.fixes.append(line)
    elif new.verdict in UNJUDGED:
        changes.weakened.append(line)
    else:
        changes.others.append(line)


def _had_fault(old: Result, new: Finding) -> bool:
    """Return whether an old finding accounts for the new one, whose trigger includes its own."""
    return any(
        (finding.check, finding.target) == (new.check, new.target)
        and _trigger_subjects(finding) <= _trigger_subjects(new)
        for finding in old.findings
    )


def _trigger_subjects(finding: Finding) -> set[str]:
    """Return what each condition speaks of, without its numbers, which vary with the seed."""
    return {condition.partition(" is ")[0] for condition in finding.trigger}


def _slowdowns(old: Result, new: Result, factor: float) -> Iterator[str]:
    earlier = {pair.elements: pair for pair in pair_up(old.timings)}
    for after in pair_up(new.timings):
        if (before := earlier.get(after.elements)) is None:
            continue
        timings = (before.kernel, after.kernel, before.torch, after.torch)
        noise = _SPREADS * sum(timing.spread for timing in timings if timing)
        for phase in ("forward", "backward"):
            was, now, torch_was, torch_now = (seconds_of(timing, phase) for timing in timings)
            if not was or not now or now - was < _SHORTEST_SLOWDOWN:
                continue
            # Where stock torch slowed as well, the machine is to blame for that much.
            machine_factor = max(1, torch_now / torch_was) if torch_was and torch_now else 1
            if now / was / machine_factor > factor + noise:
                yield (
                    f"{phase} at {after.elements:,} elements, "
                    f"{duration(was)} -> {duration(now)} ({now / was:.1f}×)"
                )
