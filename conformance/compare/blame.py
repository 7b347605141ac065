"""Finding the first place at which two runs part, and saying what is at fault there."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from conformance.compare.differences import EventGap, Gap, Runs, slope_of, update_gap
from conformance.compare.traces import Passage

OUTSIDE = "the loss"  # the code around the outermost modules
_GROSS = 0.25  # a relative error that no later module could hide
_SUSPECT = 0.5  # of an allowance


class Parting(NamedTuple):
    """The first difference. Without a check, it only makes the runs incomparable."""

    check: str
    place: str
    message: str
    when: tuple[float, ...]  # the order among others


def named(module: str) -> str:
    return f"`{module}`" if module else "the model"


def _amount(gap: Gap) -> str:
    if gap.error == np.inf:
        return "is not finite"
    return f"differs by {gap.error:.2g}, where rounding explains {gap.allowed:.2g}"


def first_module(
    gaps: list[EventGap], has_same_gradients: bool
) -> tuple[Parting | None, list[str]]:
    """Return the first module that differs, and those before it that differ to no effect.

    Another implementation may pass a tensor in another form, or leave its padding unwritten. Such a
    difference is gross, and yet the module around it, or else every gradient, comes out right.
    """
    results: dict[Any, list[float]] = {}
    for each in gaps:
        key = each.baseline.key
        if key.passage in (Passage.OUTPUT, Passage.INPUT_COTANGENT):
            results.setdefault((key[:2], key.passage.is_backward), []).append(each.gap.share)
    harmless = []
    for position, each in enumerate(gaps):
        if each.gap.share <= 1:
            continue
        key, callers = each.baseline.key, each.baseline.callers
        around = (
            callers
            if key.passage in (Passage.OUTPUT, Passage.INPUT_COTANGENT)
            else (*callers, key[:2])
        )
        shares = [results.get((call, key.passage.is_backward)) for call in around]
        is_absorbed = has_same_gradients or any(max(some) <= _SUSPECT for some in shares if some)
        if each.gap.error >= _GROSS and is_absorbed:
            harmless.append(key.module)
        else:
            return _module_parting(_origin(gaps, position)), harmless
    return None, harmless


def _origin(gaps: list[EventGap], position: int) -> EventGap:
    """Return the event at which an error began, which may have been just within its allowance."""
    found = gaps[position]
    for earlier in reversed(gaps[:position]):
        key, other = found.baseline.key, earlier.baseline.key
        feeds = key[:2] == other[:2] and (other.passage, key.passage) in (
            (Passage.INPUT, Passage.OUTPUT),
            (Passage.OUTPUT_COTANGENT, Passage.INPUT_COTANGENT),
        )
        is_same_tensor = np.array_equal(earlier.baseline.sketch, found.baseline.sketch)
        is_raised = earlier.gap.share > _SUSPECT and earlier.gap.error < _GROSS
        if is_raised and (feeds or is_same_tensor):
            found = earlier
    return found


def _module_parting(found: EventGap) -> Parting:
    event, other, amount = found.baseline, found.candidate, _amount(found.gap)
    module, passage, when = event.key.module, event.key.passage, (found.position, 1)
    what = f"the {passage} of {named(module)}" + f", in its call {event.key.call + 1}," * bool(
        event.key.call
    )
    if passage is Passage.DATA:
        return Parting("", "", f"The runs are given different data: {what} {amount}.", when)
    is_own = passage in (Passage.OUTPUT, Passage.INPUT_COTANGENT)
    place = module if is_own else event.callers[-1][0] if event.callers else OUTSIDE
    subject = named(place) if is_own or event.callers else "the code outside the modules"
    has_same_draws = event.random_state == other.random_state and found.gap.error < 0.1
    if (event.has_drawn or other.has_drawn) and not has_same_draws:
        message = (
            f"The runs draw different random masks in {subject}: {what} {amount}. "
            "Switch off its dropout in both."
        )
        return Parting("", "", message, when)
    stage = "backward" if passage.is_backward else "forward"
    message = f"The {stage} of {subject} is at fault. All before it agrees, but {what} {amount}."
    if not (is_own or event.callers) and passage.is_backward:
        message += " The runs have another loss, or other targets."
    return Parting("gradient" if passage.is_backward else "forward", place, message, when)


class ParameterGaps(NamedTuple):
    name: str
    step: int
    after: int
    unclipped: Gap
    received: Gap
    update: Gap
    records: tuple[Any, Any, Any]


def parameter_gaps(runs: Runs) -> list[ParameterGaps]:
    return [
        ParameterGaps(
            *key,
            steps[0].after,
            runs.gap(*(step.unclipped for step in steps)),
            runs.gap(*(step.received for step in steps)),
            update_gap(*steps),
            (steps[0], steps[1], steps[2]),
        )
        for key, *steps in runs.steps()
    ]


def first_parameter(runs: Runs, gaps: list[ParameterGaps], is_split_alike: bool) -> Parting | None:
    """Return the first gradient or update that differs."""
    for (after, step), grouped in groupby(gaps, lambda each: (each.after, each.step)):
        together = list(grouped)
        for check, place, message in _partings(runs, together, is_split_alike):
            return Parting(check, place, f"In step {step + 1}, {message}", (after, 0, step))
    return None


def _partings(
    runs: Runs, gaps: list[ParameterGaps], is_split_alike: bool
) -> Iterator[tuple[str, str, str]]:
    for field in ("unclipped", "received"):
        wrong = [each for each in gaps if getattr(each, field).share > 1]
        if not wrong:
            continue
        first, count = wrong[0], f"{len(wrong)} of the {len(gaps)} gradients differ"
        factor = _common_factor(runs, wrong, field)
        is_everywhere = factor and all(_fits(runs, each, field, factor) for each in gaps)
        what = f"the gradient of `{first.name}` {_amount(getattr(first, field))}"
        if field == "received":
            how = f", by a factor of {factor:.3g}" if factor else ""
            yield (
                "gradient",
                first.name,
                f"the gradients agree until they are clipped. Then {count}{how}: {what}.",
            )
        elif is_everywhere:
            message = (
                f"every gradient is {factor:.3g} times the baseline's. Look at how the loss is "
                "scaled, and at how it is averaged over micro-batches and ranks."
            )
            yield "gradient", "every parameter", message
        elif is_split_alike and _was_produced_alike(runs, first):
            message = (
                f"the backward agrees, but {what}. It changes in the accumulation or the reduction."
            )
            yield "gradient", first.name, message
        else:
            owner = first.name.rpartition(".")[0]
            has_modules = is_split_alike and any(
                e.key.module == owner for e in runs.candidate.events
            )
            blamed = f"the backward of {named(owner)} is at fault: " if has_modules else ""
            how = f", each by a factor of {factor:.3g}" if factor else ""
            message = (
                f"{blamed}{what}. In all, {count}{how}, and the backward reaches this one first."
            )
            yield "gradient", owner if has_modules else first.name, message
    if wrong := [each for each in gaps if each.update.share > 1]:
        ours, theirs, _ = wrong[0].records
        factor = slope_of(theirs.update, ours.update)
        how = f", and is {factor:.3g} times as long" if abs(factor - 1) > 0.01 else ""
        message = (
            f"the optimizer is at fault. The gradients agree, but {len(wrong)} of the {len(gaps)} "
            f"updates differ. That of `{wrong[0].name}` {_amount(wrong[0].update)}{how}."
        )
        yield "optimizer", wrong[0].name, message


def _common_factor(runs: Runs, gaps: list[ParameterGaps], field: str) -> float:
    """Return the one factor by which these gradients differ, or 0 if there is none."""
    pairs = ((getattr(each.records[1], field), getattr(each.records[0], field)) for each in gaps)
    factor = float(np.median([slope_of(*pair) for pair in pairs]))
    return factor if factor and all(_fits(runs, each, field, factor) for each in gaps) else 0


def _fits(runs: Runs, gaps: ParameterGaps, field: str, factor: float) -> bool:
    ours, theirs, moved = (getattr(step, field) for step in gaps.records)
    return runs.gap(ours, None if theirs is None else theirs / factor, moved).share <= 1


def _was_produced_alike(runs: Runs, gaps: ParameterGaps) -> bool:
    return gaps.records[0].produced is not None and _fits(runs, gaps, "produced", runs.scale)
