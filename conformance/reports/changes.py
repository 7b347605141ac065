"""What changed between two runs."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from conformance.policy import FAILING, UNJUDGED
from conformance.reports.matrix import Cell, by_cell
from conformance.reports.timings import duration, pair_up, seconds_of
from conformance.results import Finding, Result, Run

DEFAULT_SLOWDOWN = 1.5
_SPREADS = 3  # a slowdown must also exceed this many times the timings' own spread
_SHORTEST_SLOWDOWN = 50e-6  # seconds; less is within what the interpreter varies by


@dataclass
class Changes:
    """Lines of text, each about one result."""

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
    for cell, before, after in _match(old, new):
        if before and after:
            changes.slowdowns += [f"{cell}: {text}" for text in _slowdowns(before, after, slowdown)]
        _compare_verdicts(cell, _unless_skipped(before), _unless_skipped(after), changes)
    return changes


def _unless_skipped(result: Result | None) -> Result | None:
    return result if result and result.verdict != "skipped" else None


def _match(old: Run, new: Run) -> Iterator[tuple[Cell, Result | None, Result | None]]:
    before, after = by_cell(old.results), by_cell(new.results)
    namesakes: dict[Cell, list[Cell]] = defaultdict(list)
    for cell in before:
        namesakes[cell._replace(machine="")].append(cell)
    matched = set()
    for cell, result in after.items():
        # A machine's label changes with its versions, so a lone namesake is the same result.
        others = [each for each in namesakes[cell._replace(machine="")] if each not in after]
        twin = others[0] if cell not in before and len(others) == 1 else cell
        matched.add(twin)
        yield cell, before.get(twin), result
    yield from ((cell, result, None) for cell, result in before.items() if cell not in matched)


def _compare_verdicts(cell: Cell, old: Result | None, new: Result | None, changes: Changes) -> None:
    if new is None:
        changes.vanished += [f"{cell}: was {old.verdict}"] if old else []
        return
    line = f"{cell}: {old.verdict if old else 'not checked'} -> {new.verdict}"
    if new.verdict in FAILING:
        seen = old.findings if old else []
        fresh = [each for each in new.findings if not any(_is_same_fault(e, each) for e in seen)]
        if fresh or not old or old.verdict not in FAILING:
            details = [f"\n  {each.check}: {each.message}" for each in fresh]
            details += [f"\n  {each.replay}" for each in fresh[:1] if each.replay]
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


def _is_same_fault(old: Finding, new: Finding) -> bool:
    """Return whether the old finding accounts for the new one: nothing else triggers that.

    Only what each condition speaks of is compared, since its numbers vary with the seed.
    """
    was, now = ({each.partition(" is ")[0] for each in one.trigger} for one in (old, new))
    return (old.check, old.target) == (new.check, new.target) and was <= now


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
            machine = max(1, torch_now / torch_was) if torch_was and torch_now else 1
            if now / was / machine > factor + noise:
                yield (
                    f"{phase} at {after.elements:,} elements, "
                    f"{duration(was)} -> {duration(now)} ({now / was:.1f}×)"
                )
