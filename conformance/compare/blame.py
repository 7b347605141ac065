"""Finding the first place at which two runs part, and saying what is at fault there."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from conformance.compare.gaps import EventGap, Gap, Runs, slope_of, update_gap
from conformance.compare.traces import Passage

OUTSIDE = "the loss"  # the code around the outermost modules
EVERY_PARAMETER = "every parameter"
_GROSS = 0.25  # a relative error that no later module could hide
_LEAST_OF_MASKS = 0.1  # the relative error that other dropout masks cause
_ABSORBED = 0.5  # of an allowance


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


def without_harmless(
    gaps: list[EventGap], has_same_gradients: bool
) -> tuple[list[EventGap], list[str]]:
    """Return the gaps that matter, and the modules that differ to no effect.

    Another implementation may pass a tensor in another form, or leave its padding unwritten. Such a
    difference is gross, and yet the module around it, or else every gradient, comes out right.
    """
    results: dict[Any, list[float]] = {}
    for each in gaps:
        key = each.baseline.key
        if key.passage.is_result:
            results.setdefault((key[:2], key.passage.is_backward), []).append(each.gap.share)

    def is_harmless(each: EventGap) -> bool:
        key, callers = each.baseline.key, each.baseline.callers
        if each.gap.share <= 1 or each.gap.error < _GROSS:
            return False
        around = callers if key.passage.is_result else (*callers, key[:2])
        shares = [results.get((call, key.passage.is_backward)) for call in around]
        return has_same_gradients or any(max(some) <= _ABSORBED for some in shares if some)

    kept, harmless = [], []
    for each in gaps:
        if is_harmless(each):
            harmless.append(each.baseline.key.module)
        else:
            kept.append(each)
    return kept, harmless


def first_module(gaps: list[EventGap], roundoff: float) -> Parting | None:
    """Return the module whose error is the first to pass its allowance, or leads to that."""
    for position, each in enumerate(gaps):
        if each.gap.share > 1:
            origin = _steepest_rise([one.gap for one in gaps[: position + 1]], roundoff)
            shown = f"{_tensor(each)} {_amount(each.gap)}" if origin < position else ""
            return _module_parting(gaps[origin], shown)
    return None


def _steepest_rise(gaps: list[Gap], roundoff: float) -> int:
    """Return the position of the error that those before it explain least.

    An allowance covers the rounding of all that comes before, so a fault may stay within it at
    first, and pass it only in a later module that is right.
    """
    rises, level = [], 0.0
    for gap in gaps:
        explained = level * gap.allowed if level else 0  # an allowance may be infinite
        rises.append(gap.error / max(explained, roundoff))
        level = max(level, gap.share)
    return rises.index(max(rises))


def _tensor(found: EventGap, is_named: bool = False) -> str:
    key = found.baseline.key
    tensor = f"its {key.passage}" if is_named else f"the {key.passage} of {named(key.module)}"
    return f"{tensor}, in call {key.call + 1}," if key.call else tensor


def _module_parting(found: EventGap, later_excess: str) -> Parting:
    event, other, passage = found.baseline, found.candidate, found.baseline.key.passage
    what, when = f"{_tensor(found, passage.is_result)} {_amount(found.gap)}", (found.position, 1)
    if passage is Passage.DATA:
        return Parting("", "", f"The runs are given different data: {what}.", when)
    place = event.key.module if passage.is_result else [(OUTSIDE, 0), *event.callers][-1][0]
    subject = "the code outside the modules" if place == OUTSIDE else named(place)
    if event.has_drawn or other.has_drawn:
        rest = f"{what}. Switch off its dropout in both runs."
        if event.random_state != other.random_state:
            return Parting(
                "", "", f"The runs draw different random masks in {subject}: {rest}", when
            )
        if found.gap.error >= _LEAST_OF_MASKS:
            either = f"Either the forward of {subject} is wrong, or it makes other masks"
            return Parting("", "", f"{either} from the same random numbers: {rest}", when)
    stage = "backward" if passage.is_backward else "forward"
    message = f"The {stage} of {subject} is at fault. All before it agrees, but {what}."
    if later_excess:
        message = (
            f"The {stage} of {subject} is most likely at fault, since the error rises most there: "
            f"{what}. Further on, {later_excess}."
        )
    if place == OUTSIDE and passage.is_backward:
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
            runs.gradient_gap(*(step.unclipped for step in steps)),
            runs.gradient_gap(*(step.received for step in steps)),
            update_gap(*steps),
            (steps[0], steps[1], steps[2]),
        )
        for key, *steps in runs.steps()
    ]


def first_parameter(
    runs: Runs, gaps: list[ParameterGaps], events: list[EventGap]
) -> Parting | None:
    """Return the first gradient or update that differs, or the module that has led to that."""
    for (after, step), grouped in groupby(gaps, lambda each: (each.after, each.step)):
        together, before = list(grouped), [each for each in events if each.position < after]
        if first := next((each for each in together if each.unclipped.share > 1), None):
            origin = _steepest_rise([*(one.gap for one in before), first.unclipped], runs.roundoff)
            if origin < len(before):
                excess = f"the gradient of `{first.name}` {_amount(first.unclipped)}"
                return _module_parting(before[origin], excess)
        for check, place, message in _partings(runs, together, before):
            return Parting(check, place, f"In step {step + 1}, {message}", (after, 0, step))
    return None


def _partings(
    runs: Runs, gaps: list[ParameterGaps], events: list[EventGap]
) -> Iterator[tuple[str, str, str]]:
    for field in ("unclipped", "received"):
        wrong = [each for each in gaps if getattr(each, field).share > 1]
        if not wrong:
            continue
        first, count = wrong[0], f"{len(wrong)} of the {len(gaps)} gradients differ"
        factor = _common_factor(runs, wrong, field)
        each_by = f", each by a factor of {factor:.3g}" if factor else ""
        has_addends = first.records[0].produced is not None
        is_everywhere = factor and all(_fits(runs, each, field, factor) for each in gaps)
        what = f"the gradient of `{first.name}` {_amount(getattr(first, field))}"
        if getattr(first.records[1], field) is None:
            what = f"`{first.name}` gets no gradient"
        if field == "received":
            yield (
                "gradient",
                first.name,
                f"the gradients agree until they are clipped. Then {count}{each_by}: {what}.",
            )
        elif is_everywhere:
            message = (
                f"every gradient is {factor:.3g} times the baseline's. Look at how the loss is "
                "scaled, and at how it is averaged over micro-batches and ranks."
            )
            yield "gradient", EVERY_PARAMETER, message
        elif events and has_addends and _fits(runs, first, "produced", events[-1].scale):
            message = (
                f"the backward agrees, but {what}. In all, {count}{each_by}. That happens in the "
                "accumulation or the reduction."
            )
            yield "gradient", first.name, message
        else:
            owner = first.name.rpartition(".")[0]
            has_modules = has_addends and any(each.baseline.key.module == owner for each in events)
            has_modules &= first.records[1].unclipped is not None
            blamed = (
                f"the backward of {named(owner)}, or another use of its parameter, is at fault: "
            )
            rest = f"In all, {count}{each_by}, and the backward reaches this one first."
            message = f"{blamed if has_modules else ''}{what}. {rest}"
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
    yield from _outside_the_optimizers(runs, gaps)


def _outside_the_optimizers(
    runs: Runs, gaps: list[ParameterGaps]
) -> Iterator[tuple[str, str, str]]:
    """Yield a parameter that only one run trains, or that one changes between its steps."""
    ours, theirs = runs.baseline, runs.candidate
    for who, own, other in (("baseline", ours, theirs), ("candidate", theirs, ours)):
        if other.held <= other.initial.keys():  # or its optimizer may hold copies of them
            for (name, _), step in own.parameters.items():
                is_left_out = name in other.initial and name not in other.held
                if is_left_out and runs.has_one_shape(name) and np.any(step.received):
                    yield "optimizer", name, f"only the {who} trains `{name}`."
    for each in gaps:
        gap = runs.gap_between_steps(each.name, each.step)
        if gap.share > 1:
            message = f"`{each.name}` is changed after the optimizer's update, and {_amount(gap)}."
            yield "optimizer", each.name, message


def _common_factor(runs: Runs, gaps: list[ParameterGaps], field: str) -> float:
    """Return the one factor by which these gradients differ, or 0 if there is none."""
    pairs = ((getattr(each.records[1], field), getattr(each.records[0], field)) for each in gaps)
    factor = float(np.median([slope_of(*pair) for pair in pairs]))
    return factor if factor and all(_fits(runs, each, field, factor) for each in gaps) else 0


def _fits(runs: Runs, gaps: ParameterGaps, field: str, factor: float) -> bool:
    ours, theirs, moved = (getattr(step, field) for step in gaps.records)
    return runs.gradient_gap(ours, None if theirs is None else theirs / factor, moved).share <= 1
