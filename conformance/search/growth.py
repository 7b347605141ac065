"""Growing one extent at a time, and stopping before the next step would cost too much."""

import math
from contextlib import suppress
from dataclasses import dataclass

from torch.nn.attention import SDPBackend, sdpa_kernel

from conformance.boundary import Raised
from conformance.execution.dispatch import Interceptor
from conformance.execution.observation import observe
from conformance.generator.axes import EVERY_COTANGENT, values_axis
from conformance.generator.floats import SAME_SIGNED
from conformance.generator.recipe import Choices
from conformance.judging.evaluation import Evaluation
from conformance.search.case_runner import CaseRunner
from conformance.search.extents import Extents
from conformance.search.failure_log import FailureLog
from conformance.search.proposal import Proposal, Stream

# What calling one primitive costs in element operations: in the kernel, and in a rounding sample.
_KERNEL_CALL, _MODEL_CALL = 500, 2500
_SLOWEST_RUN = 2.0  # seconds; the backstop for a kernel whose work cannot be counted
_TIMER_NOISE = 0.05
_LONGEST_MIXED = 2**15  # a longer axis is tried once, with terms of one sign


@dataclass
class Step:
    extent: int
    work: float
    largest: float
    seconds: float


def _measure(runner: CaseRunner, extent: int, found: Evaluation) -> Step:
    costs = [found.poison.cost]
    if found.is_compared:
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


def _obstacle(runner: CaseRunner, steps: list[Step], extent: int) -> str:
    """What the next step would exhaust, by extending the growth of the last two."""
    if len(steps) < 2:
        return ""
    before, last = steps[-2:]

    def predicted(earlier: float, later: float) -> float:
        power = math.log(max(later, 1e-9) / max(earlier, 1e-9), last.extent / before.extent)
        return later * (extent / last.extent) ** min(max(power, 0), 4)

    if predicted(before.largest, last.largest) > min(
        4 * runner.profile.elements, runner.trial.memory_budget / 64
    ):
        return "memory"
    if predicted(before.work, last.work) > runner.profile.work:
        return "work"
    linear = last.seconds * extent / last.extent
    faster = predicted(before.seconds, last.seconds) if last.seconds > _TIMER_NOISE else 0.0
    return "time" if last.seconds > _TIMER_NOISE / 2 and max(linear, faster) > _SLOWEST_RUN else ""


def grow(
    runner: CaseRunner, failures: FailureLog, extents: Extents, name: str, current: Choices
) -> Stream[int]:
    """Returns the longest extent that was tried."""
    steps: list[Step] = []
    reached = 0
    signed: Choices = {}  # the rounding errors of a long sum add up only if its terms have one sign
    for wanted in runner.profile.long_extents:
        choices = extents.resized(name, wanted)
        extent = int(choices[name])
        if obstacle := _obstacle(runner, steps, extent):
            runner.log.note(f"{name} grew to {reached}; the next size needs too much {obstacle}.")
            break
        if extent > _LONGEST_MIXED:
            choices = {**choices, **signed}
        found = None
        for cap in (4, 2, 1) if runner.profile.shrinks_example else (math.inf, 4):
            narrowed = {**_capped(extents, current, cap), **choices}
            if found := (yield Proposal(narrowed)):
                break
        if found and found.refusal and narrowed != choices:
            found = yield Proposal(narrowed := dict(choices))
        if found is None or found.refusal:
            continue
        if failures.is_triggered_in(found):
            break  # a longer axis would only find the same again, at more cost
        reached = extent
        if not steps or extent > 1.5 * steps[-1].extent:
            if wanted != runner.profile.long_extents[-1] > 1000:
                steps.append(_measure(runner, extent, found))
            names = (*found.case.differentiable, EVERY_COTANGENT)
            signed = {axis: SAME_SIGNED for axis in map(values_axis, names) if axis not in current}
            if extent > 1000 and failures.is_triggered_in((yield Proposal({**narrowed, **signed}))):
                break
    return reached


def _capped(extents: Extents, current: Choices, cap: float) -> dict[str, int | str]:
    choices: dict[str, int | str] = {}
    for name, axis in extents.axes.items():
        if name not in extents.frozen and int(current.get(name, axis.plain)) > cap:
            choices |= extents.resized(name, int(cap))
    return choices
