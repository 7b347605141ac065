"""From the traces of two commands to one result."""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import cycle, islice
from statistics import median

import numpy as np

from conformance import policy
from conformance.compare import obstacles
from conformance.compare.divergence import (
    EVERY_PARAMETER,
    Divergence,
    first_module,
    first_parameter,
    named,
    without_harmless,
)
from conformance.compare.gaps import LEAST_ROUNDOFF, MARGIN, EventGap, Gap, ParameterGaps, Runs
from conformance.compare.matching import renamed, renamings, with_whole_tensors
from conformance.compare.traces import Role, Trace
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


@np.errstate(all="ignore")  # a sketch may be infinite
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
    result = Result(
        THE_STEP, candidate[0].device, narrowest.dtype, "inconclusive", source=COMPARISON
    )
    result.unreached += _unreached(baseline[0], candidate[0])
    if obstacle := obstacles.different_starts(baseline, candidate, roundoff):
        return replace(result, notes=[obstacle])

    def perturbed(multiple: float) -> list[Trace]:
        return [renamed(trace, ours) for trace in with_whole_tensors(perturb(multiple * roundoff))]

    # Each rank is held against the same one, or against the only one.
    triples = zip(cycle(baseline), cycle(candidate), cycle(perturbed(1)))
    ranks = [Runs(*each, roundoff) for each in islice(triples, max(len(baseline), len(candidate)))]
    if obstacle := obstacles.unrepeatable(baseline[0], ranks[0].perturbed):
        return replace(result, notes=[obstacle])
    judged = _judged(ranks, deepcopy(result))
    # If the candidate's rounding has flipped a choice, larger errors of one sign flip it too.
    for multiple in (-MARGIN, MARGIN):
        if judged.verdict == "fail" and judged.op != EVERY_PARAMETER:
            ranks = list(map(Runs.widened, ranks, cycle(perturbed(multiple))))
            judged = _judged(ranks, deepcopy(result))
    return judged


def _unreached(baseline: Trace, candidate: Trace) -> Iterator[str]:
    """Yield the modules and parameters that only one run has, or that neither shows."""
    is_compiled = baseline.is_compiled or candidate.is_compiled

    def contents(trace: Trace) -> dict[str, Sequence[tuple[str, ...]]]:
        modules = [(event.key.module,) for event in trace.events if not is_compiled]
        weights = [(name, str(each.shape)) for name, each in trace.initial.items()]
        trained = [(name,) for name, _ in trace.parameters]
        return {"calls": modules, "has": weights, "trains": trained}

    ours, theirs = contents(baseline), contents(candidate)
    for who, own, other in (("baseline", ours, theirs), ("candidate", theirs, ours)):
        for verb in own:
            shared = set(other[verb])
            if names := [named(entry[0]) for entry in own[verb] if entry not in shared]:
                yield f"what only the {who} {verb}: {in_words(names, most=12)}"
    compared = {name for trace in (baseline, candidate) for name, _ in trace.parameters}
    if names := sorted((baseline.held | candidate.held) - compared):
        yield f"{in_words(map(named, names))}, whose values are complex or cannot be read"
    if is_compiled:
        yield "the modules inside compiled regions"


def _is_split_alike(runs: Runs) -> bool:
    """Return whether the runs divide a batch into the same micro-batches and ranks."""
    ours, theirs = runs.baseline, runs.candidate
    # A run may be given a further mask, say, or be compiled with its model inside.
    extents = [
        {event.key.shape[:1] for event in trace.events if event.key.role is Role.DATA}
        for trace in (ours, theirs)
    ]
    has_same_rows = not all(extents) or not extents[0].isdisjoint(extents[1])
    return (ours.ranks, ours.backwards) == (theirs.ranks, theirs.backwards) and has_same_rows


def _judged(ranks: list[Runs], result: Result) -> Result:
    """Return the result, which is inconclusive so far, with its evidence and its verdict."""
    is_split_alike = all(map(_is_split_alike, ranks))
    events = [runs.event_gaps() if is_split_alike else [] for runs in ranks]
    parameters = [runs.parameter_gaps() for runs in ranks]
    first, harmless = _first_divergence(ranks, events, parameters)
    first_step = [gaps for gaps in parameters[0] if gaps.step.number == 0]
    end = max((gaps.step.baseline.after for gaps in first_step), default=0)
    _add_counts(result, events[0], parameters[0])
    result.curves = _curves([event for event in events[0] if event.position < end], first_step)
    resolution = median([gaps.unclipped.allowed for gaps in first_step] or [np.inf])
    result.resolution = resolution
    if not is_split_alike:
        result.notes.append("The batch is split differently, so only parameters were compared.")
    if any(runs.baseline.is_cut or runs.candidate.is_cut for runs in ranks):
        result.unreached.append("the later calls of modules, as there are too many to keep")
    if result.counts[STEPS] == 1:
        result.unreached.append("a second step, as a run has ended before it")
    if harmless and not first:
        modules = in_words(map(named, harmless))
        result.remarks.append(f"Some tensors of {modules} differ, but no gradient does.")
    if why := _why_inconclusive(ranks, first, resolution, end, has_modules=bool(events[0])):
        return replace(result, notes=[why, *result.notes])
    if first is None:
        return replace(result, verdict="pass")
    finding = Finding(first.check, first.message, first.place)
    # A bare index would read as a count.
    title = f"module {first.place}" if first.place.isdigit() else first.place or "the model"
    return replace(result, op=title, verdict="fail", findings=[finding])


def _why_inconclusive(
    ranks: list[Runs], first: Divergence | None, resolution: float, end: int, has_modules: bool
) -> str:
    """Return why there is neither a pass nor a fault. `end` counts the first step's events."""
    if why := obstacles.not_finite(ranks, first):
        return why
    # After a step that rounding moves so far, the runs no longer have the same weights.
    if resolution > policy.COARSEST_RESOLUTION and (first is None or first.when > (end, 0, 0)):
        return obstacles.too_noisy(resolution, ranks[0].roundoff)
    if first is None:
        return ""
    if not first.check:
        return first.message
    return (obstacles.other_routes if has_modules else obstacles.unseen_cause)(ranks, first)


def _first_divergence(
    ranks: list[Runs], events: list[list[EventGap]], parameters: list[list[ParameterGaps]]
) -> tuple[Divergence | None, list[str]]:
    """Return the first difference on any rank, and the modules that differ to no effect."""
    has_same_gradients = all(gaps.unclipped.share <= 1 for own in parameters for gaps in own)
    found, harmless = [], []
    for runs, own_events, own_parameters in zip(ranks, events, parameters, strict=True):
        kept, passed_over = without_harmless(own_events, has_same_gradients)
        at_module = first_module(kept, runs.roundoff)
        end = at_module.when[0] if at_module else np.inf
        earlier = [gaps for gaps in own_parameters if gaps.step.baseline.after <= end]
        if divergence := first_parameter(runs, earlier, kept) or at_module:
            found.append(divergence)
        harmless += passed_over
    return min(found, key=lambda divergence: divergence.when, default=None), harmless


def _add_counts(result: Result, events: list[EventGap], parameters: list[ParameterGaps]) -> None:
    if events:
        result.counts[MODULES] = len({event.key.module for event in events})
    result.counts[PARAMETERS] = len({gaps.step.name for gaps in parameters})
    result.counts[STEPS] = len({gaps.step.number for gaps in parameters})
    result.tried = result.judged = len(events) + 2 * len(parameters)


def _curves(events: list[EventGap], parameters: list[ParameterGaps]) -> dict[str, list[CurvePoint]]:
    """Return the errors along the model, for the report's plots."""
    curves = {
        title: [(event.key.module, event.gap) for event in events if event.key.role is role]
        for title, role in (("forward", Role.OUTPUT), ("backward", Role.INPUT_COTANGENT))
    }
    curves["gradients"] = [(gaps.step.name, gaps.unclipped) for gaps in parameters]
    return {title: _thinned(points) for title, points in curves.items() if points}


def _thinned(points: list[tuple[str, Gap]]) -> list[CurvePoint]:
    """Return the worst of each run of neighbouring points, so that few are left."""
    width = -(-len(points) // _MOST_POINTS)
    runs = (points[start : start + width] for start in range(0, len(points), width))
    worst = (max(run, key=lambda point: point[1].share) for run in runs)
    return [CurvePoint(name or "the model", *gap) for name, gap in worst]
