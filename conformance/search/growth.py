"""Growing one extent at a time, and stopping before the next step would cost too much."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import combinations, product
from operator import attrgetter

from torch.nn.attention import SDPBackend, sdpa_kernel

from conformance.boundary import Raised
from conformance.declaration.draw import Label
from conformance.execution.dispatch import Interceptor
from conformance.execution.observation import observe
from conformance.generator.axes import EVERY_COTANGENT, values_axis
from conformance.generator.floats import SAME_SIGNED
from conformance.generator.recipe import Choices
from conformance.judging.case_result import Reason
from conformance.judging.evaluation import Evaluation
from conformance.search.case_runner import CaseRunner
from conformance.search.extents import Extents
from conformance.search.failure_log import FailureLog
from conformance.search.proposal import Proposal, Stream

# What calling one primitive costs in element operations: in the kernel, and in a rounding sample.
_KERNEL_CALL, _MODEL_CALL = 500, 2500
_SLOWEST_RUN = 1.0  # seconds; the backstop for a kernel whose work cannot be counted
_TIMER_NOISE = 0.01
_LARGEST, _WORK = attrgetter("largest"), attrgetter("work")
_SHORT = 4  # the other extents, while one grows
_FIRST_STEP = 12  # so that a steep cost shows before the long ones
_LONGEST_LEAP = 16
# A wrong index into a grid may show only if its two sides have equally many blocks, or only if not.
_PAIRED_LENGTHS = ((129, 131), (259, 130))
_MOST_PAIRS = 6
# The work that one such case may take, in the profile's limits.
_PAIRED_WORK, _NAMED_WORK = 4, 256
_LONGEST_MIXED = 2**15  # a longer axis is tried once, with terms of one sign


@dataclass
class Step:
    extent: int
    work: float
    largest: float
    seconds: float


def _measure(runner: CaseRunner, extent: int, found: Evaluation) -> Step:
    costs = [found.poison.cost]
    is_fused = any("scaled_dot_product" in each for each in found.poison.primitives)
    if found.is_compared and found.problem.is_own and not is_fused:
        costs.append(found.poison.cost)  # the model is the kernel, which has just been counted
    elif found.is_compared:
        meter = Interceptor()
        # The rounding samples run attention unfused, where it is quadratic.
        with suppress(Raised), sdpa_kernel(SDPBackend.MATH), meter.active():
            found.problem.model.answer(*found.problem.point)
        costs.append(meter.cost)
    prices = zip(costs, (_KERNEL_CALL, _MODEL_CALL), strict=False)
    work = max(cost.calls * price + cost.elements for cost, price in prices)
    seconds = found.seen.seconds
    if seconds > _TIMER_NOISE / 2:  # the first call at a new size may have been compiling
        again = observe(runner.context.kernel(found.case), found.case)
        seconds = seconds if again.raised else min(seconds, again.seconds)
    return Step(extent, work, max(cost.largest for cost in costs), seconds)


@dataclass
class Growth:
    """How far one extent got, and what its steps cost while the others were short."""

    reached: int = 0
    steps: list[Step] = field(default_factory=list)

    def predicted(self, cost: Callable[[Step], float], extent: int) -> float:
        """Return the cost at an extent, by the growth between the two nearest steps."""
        if len(self.steps) < 2:
            return 1.0
        shorter = sum(each.extent < extent for each in self.steps)
        before, last = self.steps[: max(shorter + 1, 2)][-2:]
        ratio = max(cost(last), 1e-9) / max(cost(before), 1e-9)
        power = math.log(ratio, last.extent / before.extent)
        return cost(last) * (extent / last.extent) ** min(max(power, 0), 4)


def is_affordable(runner: CaseRunner, growths: Mapping[str, Growth], choices: Choices) -> bool:
    """Return whether extents that are each within reach are so together."""
    return _together(_LARGEST, growths, choices) <= _most_elements(runner)


def _together(
    cost: Callable[[Step], float], growths: Mapping[str, Growth], choices: Choices
) -> float:
    """Return the cost of a case, if each of its extents multiplies it as it does alone."""
    extents = [(growths[k], int(v)) for k, v in choices.items() if k in growths and int(v) > _SHORT]
    alone = [growth.predicted(cost, extent) for growth, extent in extents]
    short = [growth.predicted(cost, _SHORT) for growth, _ in extents]
    return min(short, default=0) * math.prod(
        a / (b or 1) for a, b in zip(alone, short, strict=True)
    )


def long_pairs(
    runner: CaseRunner, extents: Extents, growths: Mapping[str, Growth], current: Choices
) -> Stream[None]:
    """Yield cases in which two extents each pass a block, as a tiled kernel's grid needs."""
    names = [name for name in extents.free if growths[name].steps and growths[name].reached > 128]
    pairs = list(combinations(reversed(names), 2))[:_MOST_PAIRS]
    is_left_out = False
    for lengths, pair in product(_PAIRED_LENGTHS, pairs):
        long: dict[str, Label] = {}
        for name, length in zip(pair, lengths, strict=True):
            long |= extents.resized(name, length)
        is_cheap = _together(_WORK, growths, long) <= _PAIRED_WORK * runner.profile.work
        if is_cheap and is_affordable(runner, growths, long):
            yield Proposal({**capped(extents, current), **long})
        else:
            is_left_out |= lengths == _PAIRED_LENGTHS[0]
    if is_left_out:
        runner.log.unreached.append("some pairs of long axes, for their cost; `deep` has more room")


def past_the_profile(
    runner: CaseRunner, extents: Extents, growths: Mapping[str, Growth], current: Choices, size: int
) -> Stream[bool]:
    """Yield cases with one extent at a size that the source names, and return whether any fits.

    The other extents are as short as they can be, so that this is also the number of elements.
    """
    fits = False
    for name in extents.free:
        growth = growths[name]
        if size <= growth.reached or len(growth.steps) < 2:
            continue
        is_small = growth.predicted(_LARGEST, size) / _SHORT <= runner.trial.memory_budget / 64
        is_cheap = growth.predicted(_WORK, size) <= _NAMED_WORK * runner.profile.work
        for cap in (
            (1, _SHORT)
            if is_small and is_cheap and not _is_slow(growth, size, 8 * _SLOWEST_RUN)
            else ()
        ):
            choices = {**capped(extents, current, cap), **extents.resized(name, size)}
            if found := (yield Proposal(choices, math.inf)):
                fits = True
                if not found.refusal:
                    break
    return fits


def _most_elements(runner: CaseRunner) -> float:
    """In one intermediate."""
    return min(4 * runner.profile.elements, runner.trial.memory_budget / 64)


def _obstacle(runner: CaseRunner, growth: Growth, extent: int) -> str:
    """Why the next step is not taken."""
    if len(growth.steps) < 2:
        return ""
    largest, profile = growth.predicted(_LARGEST, extent), f"the profile `{runner.trial.profile}`"
    if largest > 4 * runner.profile.elements:
        return f"is over the size limit of {profile}"
    if largest > _most_elements(runner):
        return "needs more than the memory budget"
    if growth.predicted(_WORK, extent) > runner.profile.work:
        return f"is over the work limit of {profile}"
    return "needs too much time" if _is_slow(growth, extent, _SLOWEST_RUN) else ""


def _is_slow(growth: Growth, extent: int, seconds: float) -> bool:
    last = growth.steps[-1]
    linear = last.seconds * extent / last.extent
    faster = growth.predicted(attrgetter("seconds"), extent) if last.seconds > _TIMER_NOISE else 0.0
    return last.seconds > _TIMER_NOISE / 2 and max(linear, faster) > seconds


def grow(
    runner: CaseRunner, failures: FailureLog, extents: Extents, name: str, current: Choices
) -> Stream[Growth]:
    growth, long_extents = Growth(), runner.profile.long_extents
    steps, is_measured = growth.steps, long_extents[-1] > 1000
    signed: Choices = {}  # the rounding errors of a long sum add up only if its terms have one sign
    for wanted in (*[_FIRST_STEP] * is_measured, *long_extents):
        choices = extents.resized(name, wanted)
        extent = int(choices[name])
        if obstacle := _obstacle(runner, growth, extent):
            grown = f"{name} grew to {growth.reached}"
            runner.log.note(f"{grown}; the next size {obstacle}.")
            break
        if extent > _LONGEST_LEAP * max(growth.reached, 129):
            break  # the sizes between were refused, so its cost cannot be foreseen
        if extent > _LONGEST_MIXED:
            choices = {**choices, **signed}
        found = None
        for cap in (_SHORT, 2, 1) if runner.profile.shrinks_example else (math.inf, _SHORT):
            narrowed = {**capped(extents, current, cap), **choices}
            if found := (yield Proposal(narrowed)):
                break
        if found and found.refusal and narrowed != choices:
            found = yield Proposal(narrowed := dict(choices))
        if found is None or found.refusal:
            continue
        if failures.is_triggered_in(found) or found.unjudged is Reason.COSTLY:
            break  # a longer axis would only find the same again, at more cost
        growth.reached = extent
        if not steps or extent > 1.5 * steps[-1].extent:
            if is_measured and wanted != long_extents[-1]:
                steps.append(_measure(runner, extent, found))
            names = (*found.case.differentiable, EVERY_COTANGENT)
            signed = {axis: SAME_SIGNED for axis in map(values_axis, names) if axis not in current}
            if extent > 1000 and failures.is_triggered_in((yield Proposal({**narrowed, **signed}))):
                break
    return growth


def capped(extents: Extents, current: Choices, cap: float = _SHORT) -> dict[str, int | str]:
    choices: dict[str, int | str] = {}
    for name, axis in extents.axes.items():
        if name not in extents.frozen and int(current.get(name, axis.plain)) > cap:
            choices |= extents.resized(name, int(cap))
    return choices
