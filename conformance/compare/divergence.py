"""Finding the first place at which two runs differ, and saying what is at fault there."""

from collections import defaultdict
from itertools import groupby
from typing import NamedTuple

import numpy as np

from conformance.audit.sketch_arrays import slope
from conformance.compare.gaps import EventGap, Gap, GradientStage, ParameterGaps, Runs
from conformance.compare.traces import Call, Role

OUTSIDE = "the loss"  # the code around the outermost modules
EVERY_PARAMETER = "every parameter"
_GROSS = 0.25  # a relative error that no later module could hide
_LEAST_OF_MASKS = 0.1  # the relative error that other dropout masks cause
_ABSORBED = 0.5  # of an allowance

_Fault = tuple[str, str, str]  # the first three fields of a `Divergence`


class Divergence(NamedTuple):
    """The first difference. Without a check it is no fault, and makes the runs incomparable."""

    check: str
    place: str
    message: str
    when: tuple[int, ...]  # the number of events before it, and what orders those with as many


def named(module: str) -> str:
    return f"`{module}`" if module else "the model"


def _amount(gap: Gap) -> str:
    if gap.error == np.inf:
        return "is not finite"
    return f"differs by {gap.error:.2g}, where rounding explains {gap.allowed:.2g}"


def without_harmless(
    events: list[EventGap], has_same_gradients: bool
) -> tuple[list[EventGap], list[str]]:
    """Return the events that matter, and the modules that differ to no effect.

    Another implementation may pass a tensor in another form, or leave its padding unwritten. Such a
    difference is gross, and yet the module around it, or else every gradient, comes out right.
    """
    worst_results: dict[tuple[Call, bool], float] = defaultdict(float)  # by call and direction
    for event in events:
        if event.key.role.is_result:
            where = event.key.call, event.key.role.is_backward
            worst_results[where] = max(worst_results[where], event.gap.share)

    def is_harmless(event: EventGap) -> bool:
        role, callers = event.key.role, event.baseline.callers
        if event.gap.share <= 1 or event.gap.error < _GROSS:
            return False
        around = callers if role.is_result else (*callers, event.key.call)
        shares = (worst_results.get((call, role.is_backward), np.inf) for call in around)
        return has_same_gradients or any(share <= _ABSORBED for share in shares)

    kept = [event for event in events if not is_harmless(event)]
    return kept, [event.key.module for event in events if is_harmless(event)]


def first_module(events: list[EventGap], roundoff: float) -> Divergence | None:
    """Return the module whose error is the first to pass its allowance, or leads to that."""
    for position, event in enumerate(events):
        if event.gap.share > 1:
            origin = _steepest_rise([earlier.gap for earlier in events[: position + 1]], roundoff)
            excess = f"{_tensor(event)} {_amount(event.gap)}" if origin < position else ""
            return _at_module(events[origin], excess)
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


def _tensor(event: EventGap, is_module_named: bool = False) -> str:
    key = event.key
    tensor = f"its {key.role}" if is_module_named else f"the {key.role} of {named(key.module)}"
    return f"{tensor}, in call {key.number + 1}," if key.number else tensor


def _at_module(event: EventGap, later_excess: str) -> Divergence:
    """Return a divergence at this event. `later_excess` says where an allowance is passed."""
    baseline, candidate, role = event.baseline, event.candidate, event.key.role
    what, when = f"{_tensor(event, role.is_result)} {_amount(event.gap)}", (event.position, 1)
    if role is Role.DATA:
        return Divergence("", "", f"The runs are given different data: {what}.", when)
    caller = baseline.callers[-1][0] if baseline.callers else OUTSIDE
    place = event.key.module if role.is_result else caller
    subject = "the code outside the modules" if place == OUTSIDE else named(place)
    if baseline.has_drawn or candidate.has_drawn:
        rest = f"{what}. Switch off its dropout in both runs."
        if baseline.random_state != candidate.random_state:
            message = f"The runs draw different random masks in {subject}: {rest}"
            return Divergence("", "", message, when)
        if event.gap.error >= _LEAST_OF_MASKS:
            either = f"Either the forward of {subject} is wrong, or it makes other masks"
            return Divergence("", "", f"{either} from the same random numbers: {rest}", when)
    stage = "backward" if role.is_backward else "forward"
    message = f"The {stage} of {subject} is at fault. All before it agrees, but {what}."
    if later_excess:
        message = (
            f"The {stage} of {subject} is most likely at fault, since the error rises most there: "
            f"{what}. Further on, {later_excess}."
        )
    if place == OUTSIDE and role.is_backward:
        message += " The runs have another loss, or other targets."
    return Divergence("gradient" if role.is_backward else "forward", place, message, when)


def first_parameter(
    runs: Runs, parameters: list[ParameterGaps], events: list[EventGap]
) -> Divergence | None:
    """Return the first gradient or update that differs, or the module that has led to that."""
    for (after, number), grouped in groupby(parameters, lambda gaps: gaps.step.time):
        together, before = list(grouped), [event for event in events if event.position < after]
        if first := next((gaps for gaps in together if gaps.unclipped.share > 1), None):
            origin = _steepest_rise([*(one.gap for one in before), first.unclipped], runs.roundoff)
            if origin < len(before):
                excess = f"the gradient of `{first.step.name}` {_amount(first.unclipped)}"
                return _at_module(before[origin], excess)
        fault = (
            _in_gradients(runs, together, before, "unclipped")
            or _in_gradients(runs, together, before, "received")
            or _in_updates(together)
            or _trained_by_one_run(runs)
            or _between_steps(runs, together)
        )
        if fault:
            check, place, message = fault
            return Divergence(check, place, f"In step {number + 1}, {message}", (after, 0, number))
    return None


def _in_gradients(
    runs: Runs, parameters: list[ParameterGaps], events: list[EventGap], stage: GradientStage
) -> _Fault | None:
    wrong = [gaps for gaps in parameters if getattr(gaps, stage).share > 1]
    if not wrong:
        return None

    def is_multiple(gaps: ParameterGaps, stage: GradientStage, factor: float) -> bool:
        wanted, got, moved = gaps.step.gradients(stage)
        return runs.gradient_gap(wanted, None if got is None else got / factor, moved).share <= 1

    sketches = [gaps.step.gradients(stage) for gaps in wrong]
    factor = float(np.median([slope(got, wanted) for wanted, got, _ in sketches]))
    has_one_factor = bool(factor) and all(is_multiple(gaps, stage, factor) for gaps in wrong)
    how_many = f"{len(wrong)} of the {len(parameters)} gradients differ"
    how_many += f", each by a factor of {factor:.3g}" if has_one_factor else ""
    first, name = wrong[0], wrong[0].step.name
    has_gradient = getattr(first.step.candidate, stage) is not None
    what = f"the gradient of `{name}` {_amount(getattr(first, stage))}"
    what = what if has_gradient else f"`{name}` gets no gradient"

    if stage == "received":
        message = f"the gradients agree until they are clipped. Then {how_many}: {what}."
        return "gradient", name, message
    if has_one_factor and all(is_multiple(gaps, stage, factor) for gaps in parameters):
        message = (
            f"every gradient is {factor:.3g} times the baseline's. Look at how the loss is "
            "scaled, and at how it is averaged over micro-batches and ranks."
        )
        return "gradient", EVERY_PARAMETER, message
    has_backward = first.step.baseline.produced is not None
    if events and has_backward and is_multiple(first, "produced", events[-1].scale):
        message = (
            f"the backward agrees, but {what}. In all, {how_many}. That happens in the "
            "accumulation or the reduction."
        )
        return "gradient", name, message
    message = f"{what}. In all, {how_many}, and the backward reaches this one first."
    owner = name.rpartition(".")[0]
    if has_backward and has_gradient and any(event.key.module == owner for event in events):
        cause = f"the backward of {named(owner)}, or another use of its parameter, is at fault"
        return "gradient", owner, f"{cause}: {message}"
    return "gradient", name, message


def _in_updates(parameters: list[ParameterGaps]) -> _Fault | None:
    wrong = [gaps for gaps in parameters if gaps.update.share > 1]
    if not wrong:
        return None
    step = wrong[0].step
    factor = slope(step.candidate.update, step.baseline.update)
    how = f", and is {factor:.3g} times as long" if abs(factor - 1) > 0.01 else ""
    message = (
        f"the optimizer is at fault. The gradients agree, but {len(wrong)} of the "
        f"{len(parameters)} updates differ. That of `{step.name}` {_amount(wrong[0].update)}{how}."
    )
    return "optimizer", step.name, message


def _trained_by_one_run(runs: Runs) -> _Fault | None:
    baseline, candidate = runs.baseline, runs.candidate
    for who, own, other in (("baseline", baseline, candidate), ("candidate", candidate, baseline)):
        if other.held <= other.initial.keys():  # otherwise its optimizer may hold copies of them
            for (name, _), step in own.parameters.items():
                is_left_out = name in other.initial and name not in other.held
                if is_left_out and runs.has_one_shape(name) and np.any(step.received):
                    return "optimizer", name, f"only the {who} trains `{name}`."
    return None


def _between_steps(runs: Runs, parameters: list[ParameterGaps]) -> _Fault | None:
    for step in (gaps.step for gaps in parameters):
        gap = runs.gap_after(step)
        if gap.share > 1:
            message = f"`{step.name}` is changed after the optimizer's update, and {_amount(gap)}."
            return "optimizer", step.name, message
    return None
