"""Joining the runs of several shards, devices and machines into one."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

from conformance.policy import FAILING, SUCCESSFUL
from conformance.reports.matrix import ResultKey, by_key
from conformance.results import Result, Run, covers

Environment = dict[str, str]

_STOPPED = "stopped early"  # marks a part that was interrupted
_REQUIRED = "required devices"  # kept in a merged run, since a later merge may bring them
# These differ between the shards of one run, so they say nothing about the machine.
_INCIDENTAL = frozenset({"command", "started", "shard", "devices", _STOPPED})


@dataclass
class _Candidate:
    """A result from one of the files, which may or may not repeat one from another."""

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
    candidates: dict[ResultKey, list[_Candidate]] = defaultdict(list)
    for file, run in runs.items():
        own_parts = run.parts or [run.environment]
        earlier_gaps = _gaps(run.parts) + _unmet(_required_by(run), run.results)
        if not run.complete and not earlier_gaps:
            own_parts = [part | {_STOPPED: file} for part in own_parts]
        parts += [part for part in own_parts if part not in parts]
        # Another file may fill those gaps now.
        warnings += [warning for warning in run.warnings if warning not in earlier_gaps]
        setups = [
            {name: value for name, value in part.items() if name not in _INCIDENTAL}
            for part in own_parts
        ]
        for key, result in by_key(run.results).items():
            _admit(_Candidate(replace(result), file, setups), candidates[key._replace(machine="")])
    for device in {key.device for key, group in candidates.items() if len(group) > 1}:
        _name_machines([group for key, group in candidates.items() if key.device == device])
    results = [candidate.result for group in candidates.values() for candidate in group]
    required = sorted({*required}.union(*map(_required_by, runs.values())))
    gaps = _gaps(parts) + _unmet(required, results)
    return Run(
        environment=_common(parts) | ({_REQUIRED: ", ".join(required)} if required else {}),
        results=results,
        complete=not gaps,
        warnings=list(dict.fromkeys(gaps + warnings)),
        parts=parts,
    )


def _admit(new: _Candidate, group: list[_Candidate]) -> None:
    """Add `new` to the candidates with its key, unless one of them already says as much."""
    for index, old in enumerate(group):
        if old.file != new.file and (_says_nothing_new(new, old) or _says_nothing_new(old, new)):
            kept, dropped = (old, new) if _says_nothing_new(new, old) else (new, old)
            if _timing_rank(dropped.result) > _timing_rank(kept.result):
                notes = list(dict.fromkeys(kept.result.notes + dropped.result.notes))
                kept.result = replace(kept.result, timings=dropped.result.timings, notes=notes)
            group[index] = kept
            return
    group.append(new)


def _timing_rank(result: Result) -> tuple[bool, int]:
    """Return a rank by which a benchmark's timings, with memory, beat those taken after a run."""
    return any(timing.peak_bytes is not None for timing in result.timings), len(result.timings)


def _says_nothing_new(candidate: _Candidate, other: _Candidate) -> bool:
    """Return whether the candidate is skipped, or has the other's outcome on the same setup."""
    ours, theirs = candidate.result, other.result
    if ours.verdict == "skipped":
        # A benchmark has no profile or seed, and joins any run on the same machine.
        pairs = product(candidate.setups, other.setups)
        return not ours.timings or any(own.items() <= setup.items() for own, setup in pairs)
    if not any(setup in other.setups for setup in candidate.setups):
        return False
    # A merged file does not say which setup made a result, so only a copy of it is the same.
    is_merged = len(candidate.setups) > 1 or len(other.setups) > 1
    return _outcome(ours) == _outcome(theirs) and (not is_merged or ours.seconds == theirs.seconds)


def _outcome(result: Result) -> object:
    findings = [(finding.check, finding.target, finding.case_id) for finding in result.findings]
    return result.verdict, result.profile, result.seed, result.cases_digest, result.allow, findings


def _name_machines(groups: list[list[_Candidate]]) -> None:
    """Label one device's results by the first fact that differs within each group, or by file."""
    candidates = [candidate for group in groups for candidate in group]
    setups = [setup for candidate in candidates for setup in candidate.setups]
    facts = dict.fromkeys(fact for setup in setups for fact in setup)

    def label(candidate: _Candidate, fact: str) -> str:
        value = _common(candidate.setups).get(fact, "unknown")
        return candidate.result.machine or (value if fact == "hardware" else f"{fact} {value}")

    def separates(fact: str) -> bool:
        return all(len({label(member, fact) for member in group}) == len(group) for group in groups)

    fact = next(filter(separates, sorted(facts, key=lambda fact: fact != "hardware")), None)
    for candidate in candidates:
        by_file = ", ".join(filter(None, [candidate.result.machine, candidate.file]))
        candidate.result.machine = by_file if fact is None else label(candidate, fact)


def _common(environments: list[Environment]) -> Environment:
    """Return the facts on which all the environments agree."""
    return {
        name: value
        for name, value in environments[0].items()
        if all(other.get(name) == value for other in environments)
    }


def _gaps(parts: list[Environment]) -> list[str]:
    """Return the reasons why these parts do not make a whole run."""
    present: dict[tuple[int, str], set[int]] = defaultdict(set)
    for part in parts:
        if shard := re.fullmatch(r"(\d{1,5})/(\d{1,5})", part.get("shard", "")):
            present[int(shard[2]), _whole_run(part)].add(int(shard[1]))
    gaps = []
    for (total, whole), shards in present.items():
        if missing := [f"{index}/{total}" for index in range(1, total + 1) if index not in shards]:
            gaps.append(f"No results from shard {', '.join(missing)} of {whole}.")
    stopped = [part[_STOPPED] for part in parts if _STOPPED in part]
    return gaps + [f"The run in {file} did not finish." for file in stopped]


def _required_by(run: Run) -> list[str]:
    return run.environment.get(_REQUIRED, "").replace(",", " ").split()


def _unmet(required: Sequence[str], results: list[Result]) -> list[str]:
    """Return a sentence for each required device on which nothing was judged."""
    gaps = []
    for wanted in required:
        on_device = [result for result in results if covers(wanted, result.device)]
        verdicts = sorted({result.verdict for result in on_device})
        has_success = any(result.judged and result.verdict in SUCCESSFUL for result in on_device)
        if not has_success and FAILING.isdisjoint(verdicts):
            cause = f"its results are {' or '.join(verdicts)}" if verdicts else "it has no results"
            gaps.append(f"Nothing was judged on the required device {wanted}: {cause}.")
    return gaps


def _whole_run(part: Environment) -> str:
    """Return a name for the run of a shard, so that it cannot stand for another run's shard."""
    command = part.get("command", "")
    if command.startswith("gradconform run"):
        return re.sub(r" --shard \S+", "", command)
    # A pytest command line is as typed, and may name each shard's own output files.
    place = f" on {part['devices']}" if "devices" in part else ""
    return f"the run{place} with profile {part.get('profile')} and seed {part.get('seed')}"
