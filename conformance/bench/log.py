"""Adding a benchmark's timings to a run, and leaving its verdicts alone."""

from conformance.reports.matrix import by_cell
from conformance.results import Result, Run

NOT_TIMED = "Not timed"
TIMED_BY = "Timed by"


def log_timings(run: Run, timed: list[Result], provenance: str) -> None:
    """`provenance` says how and where, since that may not be how and where `run` was checked."""
    recorded = by_cell(run.results)
    for cell, new in by_cell(timed).items():
        if not new.timings:
            continue
        if cell not in recorded:
            run.results.append(new)
        result = recorded.get(cell, new)
        kept = [note for note in result.notes if not note.startswith((TIMED_BY, NOT_TIMED))]
        result.notes = [*kept, f"{TIMED_BY} {provenance}.", *new.notes]
        result.timings = new.timings
