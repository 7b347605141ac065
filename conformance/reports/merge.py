"""Joining the runs of several shards, devices and machines into one."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

from conformance.policy import FAILING, SUCCESSFUL
from conformance.reports.matrix import Cell, by_cell
from conformance.results import Result, Run, covers

Environment = dict[str, str]

_STOPPED = "stopped early"  # marks a part that was interrupted
_REQUIRED = "required devices"  # kept in a merged run, since a later merge may bring them
# These differ between the shards of one run, so they say nothing about the machine.
_INCIDENTAL = frozenset({"command", "started", "shard", "devices", _STOPPED})


@dataclass
class _Entry:
    result: Result
    file: str
    setups: list[Environment]  # one of these made the result; several if its file is a merge


def merge_runs(runs: Mapping[str, Run], required: Sequence[str] = ()) -> Run:
    """Merge runs, given by file name. Every distinct result is kept, and kept once.

    The merged run is incomplete unless something was judged on each `required` device.
    """
    first, *others = runs.values()
    if not others and not required and (first.parts or "shard" not in first.environment):
        return first
    parts: list[Environment] = []
    warnings: list[str] = []
    rivals: dict[Cell, list[_Entry]] = defaultdict(list)
    for file, run in runs.items():
        own = run.parts or [run.environment]
        earlier_gaps = _gaps(run.parts) + _unmet(_required_by(run), run.results)
        if not run.complete and not earlier_gaps:
            own = [part | {_STOPPED: file} for part in own]
        parts += [part for part in own if part not in parts]
        # Another file may fill those gaps now.
        warnings += [warning for warning in run.warnings if warning not in earlier_gaps]
        setups = [{k: v for k, v in part.items() if k not in _INCIDENTAL} for part in own]
        for cell, result in by_cell(run.results).items():
            _admit(_Entry(replace(result), file, setups), rivals[cell._replace(machine="")])
    for device in {cell.device for cell, entries in rivals.items() if len(entries) > 1}:
        _name_machines([entries for cell, entries in rivals.items() if cell.device == device])
    results = [entry.result for entries in rivals.values() for entry in entries]
    required = sorted({*required}.union(*map(_required_by, runs.values())))
    gaps = _gaps(parts) + _unmet(required, results)
    return Run(
        environment=_common(parts) | ({_REQUIRED: ", ".join(required)} if required else {}),
        results=results,
        complete=not gaps,
        warnings=list(dict.fromkeys(gaps + warnings)),
        parts=parts,
    )


def _admit(new: _Entry, entries: list[_Entry]) -> None:
    """Add `new` to the entries for its cell, unless one of them already says as much."""
    for at, old in enumerate(entries):
        if old.file != new.file and (_says_nothing_new(new, old) or _says_nothing_new(old, new)):
            kept, dropped = (old, new) if _says_nothing_new(new, old) else (new, old)
            if _thoroughness(dropped.result) > _thoroughness(kept.result):
                notes = list(dict.fromkeys(kept.result.notes + dropped.result.notes))
                kept.result = replace(kept.result, timings=dropped.result.timings, notes=notes)
            entries[at] = kept
            return
    entries.append(new)


def _thoroughness(result: Result) -> tuple[bool, int]:
    """A benchmark's timings, which measure memory too, outrank those of the pass after a run."""
    return any(timing.peak_bytes is not None for timing in result.timings), len(result.timings)


def _says_nothing_new(entry: _Entry, other: _Entry) -> bool:
    ours, theirs = entry.result, other.result
    if ours.verdict == "skipped":
        # A benchmark has no profile or seed, and joins any run on the same machine.
        pairs = product(entry.setups, other.setups)
        return not ours.timings or any(own.items() <= setup.items() for own, setup in pairs)
    if not any(setup in other.setups for setup in entry.setups):
        return False
    merged = len(entry.setups) > 1 or len(other.setups) > 1
    return _outcome(ours) == _outcome(theirs) and (not merged or ours.seconds == theirs.seconds)


def _outcome(result: Result) -> object:
    findings = [(each.check, each.target, each.case_id) for each in result.findings]
    return result.verdict, result.profile, result.seed, result.cases_digest, result.allow, findings


def _name_machines(rivals: list[list[_Entry]]) -> None:
    """Label one device's results by the first fact that tells rivals apart, or else by file."""
    everyone = [entry for entries in rivals for entry in entries]
    keys = dict.fromkeys(key for entry in everyone for setup in entry.setups for key in setup)

    def by_fact(entry: _Entry, key: str) -> str:
        value = _common(entry.setups).get(key, "unknown")
        return entry.result.machine or (value if key == "hardware" else f"{key} {value}")

    def separates(key: str) -> bool:
        return all(len({by_fact(e, key) for e in entries}) == len(entries) for entries in rivals)

    key = next(filter(separates, sorted(keys, key=lambda key: key != "hardware")), None)
    for entry in everyone:
        by_file = ", ".join(filter(None, [entry.result.machine, entry.file]))
        entry.result.machine = by_file if key is None else by_fact(entry, key)


def _common(environments: list[Environment]) -> Environment:
    first, *others = environments
    return {key: value for key, value in first.items() if all(o.get(key) == value for o in others)}


def _gaps(parts: list[Environment]) -> list[str]:
    """Why these parts do not make a whole run."""
    present: dict[tuple[int, str], set[int]] = defaultdict(set)
    for part in parts:
        if shard := re.fullmatch(r"(\d{1,5})/(\d{1,5})", part.get("shard", "")):
            present[int(shard[2]), _whole_run(part)].add(int(shard[1]))
    gaps = []
    for (total, whole), found in present.items():
        if missing := [f"{at}/{total}" for at in range(1, total + 1) if at not in found]:
            gaps.append(f"No results from shard {', '.join(missing)} of {whole}.")
    return gaps + [f"The run in {p[_STOPPED]} did not finish." for p in parts if _STOPPED in p]


def _required_by(run: Run) -> list[str]:
    return run.environment.get(_REQUIRED, "").replace(",", " ").split()


def _unmet(required: Sequence[str], results: list[Result]) -> list[str]:
    judged = {r.device for r in results if r.judged and r.verdict in SUCCESSFUL}
    judged |= {r.device for r in results if r.verdict in FAILING}
    gaps = []
    for wanted in required:
        if not any(covers(wanted, device) for device in judged):
            verdicts = sorted({r.verdict for r in results if covers(wanted, r.device)})
            cause = f"its results are {' or '.join(verdicts)}" if verdicts else "it has no results"
            gaps.append(f"Nothing was judged on the required device {wanted}: {cause}.")
    return gaps


def _whole_run(part: Environment) -> str:
    """Names the run that a shard belongs to, so that one run's shard cannot stand for another's."""
    command = part.get("command", "")
    if command.startswith("gradconform run"):
        return re.sub(r" --shard \S+", "", command)
    # A pytest command line is as typed, and may name each shard's own output files.
    return f"the run with profile {part.get('profile')} and seed {part.get('seed')}"
