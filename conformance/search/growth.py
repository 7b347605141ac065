"""Growing one extent at a time, and stopping before the next step would cost too much."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from operator import attrgetter

from torch.nn.attention import SDPBackend, sdpa_kernel

from conformance.boundary import Raised
from conformance.checks.case_result import Reason
from conformance.checks.evaluation import Evaluation
from conformance.execution.dispatch import Interceptor
from conformance.execution.observation import observe
from conformance.generator.axes import EVERY_COTANGENT, values_axis
from conformance.generator.floats import SAME_SIGNED
from conformance.generator.recipe import Choices
from conformance.search.case_runner import CaseRunner
from conformance.search.extents import Extents
from conformance.search.failure_log import FailureLog
from conformance.search.proposal import Proposal, Stream

# What calling one primitive costs in element operations: in the kernel, and in a rounding sample.
_KERNEL_CALL, _MODEL_CALL = 500, 2500
_SLOWEST_RUN = 1.0  # seconds; the backstop for a kernel whose work cannot be counted
_TIMER_NOISE = 0.01
LARGEST, WORK = attrgetter("largest"), attrgetter("work")
SHORT = 4  # the other extents, while one grows
_FIRST_STEP = 12  # so that a steep cost shows before the long ones
_LONGEST_LEAP = 16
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

    def takes_longer(self, extent: int, seconds: float) -> bool:
        """Return whether one run at this extent would take more than so many seconds."""
        last = self.steps[-1]
        linear = last.seconds * extent / last.extent
        is_timed = last.seconds > _TIMER_NOISE
        faster = self.predicted(attrgetter("seconds"), extent) if is_timed else 0.0
        return last.seconds > _TIMER_NOISE / 2 and max(linear, faster) > seconds


def is_affordable(runner: CaseRunner, growths: Mapping[str, Growth], choices: Choices) -> bool:
    """Return whether extents that are each within reach are so together."""
    return cost_together(LARGEST, growths, choices) <= _most_elements(runner)


def cost_together(
    cost: Callable[[Step], float], growths: Mapping[str, Growth], choices: Choices
) -> float:
    """Return the cost of a case, if each of its extents multiplies it as it does alone."""
    extents = [(growths[k], int(v)) for k, v in choices.items() if k in growths and int(v) > SHORT]
    alone = [growth.predicted(cost, extent) for growth, extent in extents]
    short = [growth.predicted(cost, SHORT) for growth, _ in extents]
    factor = math.prod(a / (b or 1) for a, b in zip(alone, short, strict=True))
    return min(short, default=0) * factor


def _most_elements(runner: CaseRunner) -> float:
    """In one intermediate."""
    return min(4 * runner.profile.elements, runner.trial.memory_budget / 64)


def _obstacle(runner: CaseRunner, growth: Growth, extent: int) -> str:
    """Why the next step is not taken."""
    if len(growth.steps) < 2:
        return ""
    largest, profile = growth.predicted(LARGEST, extent), f"the profile `{runner.trial.profile}`"
    if largest > 4 * runner.profile.elements:
        return f"is over the size limit of {profile}"
    if largest > _most_elements(runner):
        return "needs more than the memory budget"
    if growth.predicted(WORK, extent) > runner.profile.work:
        return f"is over the work limit of {profile}"
    return "needs too much time" if growth.takes_longer(extent, _SLOWEST_RUN) else ""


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
        for cap in (SHORT, 2, 1) if runner.profile.shrinks_example else (math.inf, SHORT):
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


def capped(extents: Extents, current: Choices, cap: float = SHORT) -> dict[str, int | str]:
    choices: dict[str, int | str] = {}
    for name, axis in extents.axes.items():
        if name not in extents.frozen and int(current.get(name, axis.plain)) > cap:
            choices |= extents.resized(name, int(cap))
    return choices
