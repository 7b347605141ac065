"""From the traces of two commands to one result."""

from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import cycle, islice
from statistics import median

import numpy as np

from conformance import policy
from conformance.compare.blame import (
    EVERY_PARAMETER,
    ParameterGaps,
    Parting,
    first_module,
    first_parameter,
    named,
    parameter_gaps,
    without_harmless,
)
from conformance.compare.gaps import LEAST_ROUNDOFF, MARGIN, EventGap, Gap, Runs
from conformance.compare.matching import renamed, renamings, with_whole_tensors
from conformance.compare.obstacles import different_starts, other_routes, unrepeatable, unseen_cause
from conformance.compare.traces import Passage, Trace
from conformance.results import (
    COMPARISON,
    MODULES,
    PARAMETERS,
    STEPS,
    THE_STEP,
    CurvePoint,
    Finding,
    Result,
    in_words,
)

_MOST_POINTS = 300  # of one curve


def compare_traces(
    baseline: list[Trace], candidate: list[Trace], perturb: Callable[[float], list[Trace]]
) -> Result:
    """Return the result. `perturb` runs the baseline again, with errors of this roundoff."""
    narrowest = max([*baseline, *candidate], key=lambda trace: trace.roundoff)
    roundoff = max(narrowest.roundoff, LEAST_ROUNDOFF)
    baseline, candidate = with_whole_tensors(baseline), with_whole_tensors(candidate)
    ours, theirs = renamings(baseline[0], candidate[0])
    baseline = [renamed(trace, ours) for trace in baseline]
    candidate = [renamed(trace, theirs) for trace in candidate]
    sees_modules = not (baseline[0].is_compiled or candidate[0].is_compiled)
    result = Result(
        THE_STEP, candidate[0].device, narrowest.dtype, "inconclusive", source=COMPARISON
    )
    result.unreached += _only_in_one(baseline[0], candidate[0], sees_modules)
    result.unreached += ["the modules inside compiled regions"] * (not sees_modules)
    if obstacle := different_starts(baseline, candidate, roundoff):
        return replace(result, notes=[obstacle])

    def perturbed(multiple: float) -> list[Trace]:
        return [renamed(trace, ours) for trace in with_whole_tensors(perturb(multiple * roundoff))]

    # Each rank is held against the same one, or against the only one.
    triples = zip(cycle(baseline), cycle(candidate), cycle(perturbed(1)))
    ranks = [Runs(*each, roundoff) for each in islice(triples, max(len(baseline), len(candidate)))]
    if obstacle := unrepeatable(baseline[0], ranks[0].perturbed):
        return replace(result, notes=[obstacle])
    judged = _judged(ranks, deepcopy(result))
    # If the candidate's rounding has flipped a choice, larger errors of one sign flip it too.
    for multiple in (-MARGIN, MARGIN):
        if judged.verdict == "fail" and judged.op != EVERY_PARAMETER:
            ranks = list(map(Runs.widened, ranks, cycle(perturbed(multiple))))
            judged = _judged(ranks, deepcopy(result))
    return judged


def _only_in_one(baseline: Trace, candidate: Trace, sees_modules: bool) -> Iterable[str]:
    def contents(trace: Trace) -> dict[str, Sequence[tuple[str, ...]]]:
        modules = [(event.key.module,) for event in trace.events if sees_modules]
        weights = [(name, str(each.shape)) for name, each in trace.initial.items()]
        trained = [(name,) for name, _ in trace.parameters]
        return {"calls": modules, "has": weights, "trains": trained}

    ours, theirs = contents(baseline), contents(candidate)
    for who, own, other in (("baseline", ours, theirs), ("candidate", theirs, ours)):
        for verb in own:
            shared = set(other[verb])
            if names := [named(entry[0]) for entry in own[verb] if entry not in shared]:
                yield f"what only the {who} {verb}: {in_words(names, most=12)}"


def _data(trace: Trace) -> list[tuple[int, ...]]:
    return [event.key.shape for event in trace.events if event.key.passage is Passage.DATA]


def _is_split_alike(runs: Runs) -> bool:
    ours, theirs = runs.baseline, runs.candidate
    # A run may be given a further mask, say, or be compiled with its model inside.
    extents = [{shape[:1] for shape in _data(trace)} for trace in (ours, theirs)]
    has_same_rows = not all(extents) or not extents[0].isdisjoint(extents[1])
    return (ours.ranks, ours.backwards) == (theirs.ranks, theirs.backwards) and has_same_rows


def _judged(ranks: list[Runs], result: Result) -> Result:
    is_split_alike = all(map(_is_split_alike, ranks))
    events = [runs.event_gaps() if is_split_alike else [] for runs in ranks]
    parameters = [parameter_gaps(runs) for runs in ranks]
    has_same_gradients = all(each.unclipped.share <= 1 for gaps in parameters for each in gaps)
    partings: list[Parting | None] = []
    harmless: list[str] = []
    for runs, of_modules, of_parameters in zip(ranks, events, parameters, strict=True):
        gaps, passed_over = without_harmless(of_modules, has_same_gradients)
        parting = first_module(gaps, runs.roundoff)
        before = [each for each in of_parameters if not parting or each.after <= parting.when[0]]
        partings.append(first_parameter(runs, before, gaps) or parting)
        harmless += passed_over
    first = min(filter(None, partings), key=lambda parting: parting.when, default=None)
    _add_evidence(result, events[0], parameters[0])
    if not is_split_alike:
        result.notes.append("The batch is split differently, so only parameters were compared.")
    if any(runs.baseline.is_cut or runs.candidate.is_cut for runs in ranks):
        result.unreached.append("the later calls of modules, as there are too many to keep")
    if result.counts[STEPS] == 1:
        result.unreached.append("a second step, as a run has ended before it")
    if harmless and not first:
        modules = in_words(map(named, harmless))
        result.remarks.append(f"Some tensors of {modules} differ, but no gradient does.")
    is_coarse = (result.resolution or 0) > policy.COARSEST_RESOLUTION
    # After a step that rounding moves so far, the runs no longer have the same weights.
    first_step = max((each.after for each in parameters[0] if each.step == 0), default=0), 0, 0
    if first is None or (is_coarse and first.when > first_step):
        if not is_coarse:
            return replace(result, verdict="pass")
        is_half = ranks[0].roundoff > LEAST_ROUNDOFF
        advice = "Compare the runs in float32." if is_half else "Is something in it unseeded?"
        result.notes.append(
            f"Rounding alone moves the baseline's gradients so far that an error of "
            f"{result.resolution:.0%} would not be seen. {advice}"
        )
        return result
    if not first.check:
        why = first.message
    else:
        why = other_routes(ranks, first) if events[0] else unseen_cause(ranks, first)
    if why:
        result.notes.insert(0, why)
        return result
    finding = Finding(first.check, first.message, first.place)
    # A bare index would read as a count.
    title = f"module {first.place}" if first.place.isdigit() else first.place or "the model"
    return replace(result, op=title, verdict="fail", findings=[finding])


def _add_evidence(result: Result, events: list[EventGap], parameters: list[ParameterGaps]) -> None:
    """Add the counts, the resolution and the curves, which end with the first step."""
    modules = {each.baseline.key.module for each in events}
    result.counts = {MODULES: len(modules)} if modules else {}
    result.counts |= {
        PARAMETERS: len({each.name for each in parameters}),
        STEPS: len({each.step for each in parameters}),
    }
    result.tried = result.judged = len(events) + 2 * len(parameters)
    firsts = [each for each in parameters if each.step == 0]
    result.resolution = median(each.unclipped.allowed for each in firsts) if firsts else np.inf
    end = max((each.after for each in firsts), default=0)

    def of_modules(passage: Passage) -> list[tuple[str, Gap]]:
        due = (each for each in events if each.position < end)
        return [
            (each.baseline.key.module, each.gap)
            for each in due
            if each.baseline.key.passage is passage
        ]

    curves = {
        "forward": of_modules(Passage.OUTPUT),
        "backward": of_modules(Passage.INPUT_COTANGENT),
        "gradients": [(each.name, each.unclipped) for each in firsts],
    }
    result.curves = {title: _thinned(points) for title, points in curves.items() if points}


def _thinned(points: list[tuple[str, Gap]]) -> list[CurvePoint]:
    """Return the worst of each run of neighbouring points, so that few are left."""
    width = -(-len(points) // _MOST_POINTS)
    runs = (points[start : start + width] for start in range(0, len(points), width))
    worst = (max(run, key=lambda point: point[1].share) for run in runs)
    return [CurvePoint(name or "the model", *gap) for name, gap in worst]
