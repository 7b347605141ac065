"""Growing one extent at a time, and stopping before the next step would cost too much."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from torch.nn.attention import SDPBackend, sdpa_kernel

from conformance.checks.record import Examination
from conformance.execution.dispatch import Interceptor
from conformance.execution.observation import KernelRaised
from conformance.generator.axes import EVERY_COTANGENT, values_axis
from conformance.generator.floats import SAME_SIGNED
from conformance.generator.recipe import Choices
from conformance.search.bench import Bench
from conformance.search.extents import Extents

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


def _measure(bench: Bench, extent: int, found: Examination) -> Step:
    costs = [found.kernel_cost]
    if problem := found.problem:
        meter = Interceptor()
        # The rounding samples run attention unfused, where it is quadratic.
        with suppress(Exception), sdpa_kernel(SDPBackend.MATH), meter.active():
            problem.model.answer(problem.inputs, problem.cotangents, problem.wrt)
        costs.append(meter.cost)
    prices = zip(costs, (_KERNEL_CALL, _MODEL_CALL), strict=False)
    work = max(cost.calls * price + cost.elements for cost, price in prices)
    seconds = found.seen.seconds if found.seen else 0.0
    if seconds > _TIMER_NOISE / 2:
        with suppress(KernelRaised):  # the first call at a new size may have been compiling
            seconds = min(seconds, bench.rig.observe(found.case).seconds)
    return Step(extent, work, max(cost.largest for cost in costs), seconds)


def _obstacle(bench: Bench, steps: list[Step], extent: int) -> str:
    """What the next step would exhaust, by extending the growth of the last two."""
    if len(steps) < 2:
        return ""
    before, last = steps[-2:]

    def predicted(earlier: float, later: float) -> float:
        power = math.log(max(later, 1e-9) / max(earlier, 1e-9), last.extent / before.extent)
        return later * (extent / last.extent) ** min(max(power, 0), 4)

    if predicted(before.largest, last.largest) > min(
        4 * bench.profile.elements, bench.trial.memory_budget / 64
    ):
        return "memory"
    if predicted(before.work, last.work) > bench.profile.work:
        return "work"
    linear = last.seconds * extent / last.extent
    faster = predicted(before.seconds, last.seconds) if last.seconds > _TIMER_NOISE else 0.0
    return "time" if last.seconds > _TIMER_NOISE / 2 and max(linear, faster) > _SLOWEST_RUN else ""


def grow(
    bench: Bench,
    extents: Extents,
    name: str,
    try_choices: Callable[[Choices], Examination | None],
    current: Choices,
) -> int:
    """Returns the longest extent that was tried."""
    steps: list[Step] = []
    reached = 0
    signed: Choices = {}  # the rounding errors of a long sum add up only if its terms have one sign
    for wanted in bench.profile.long_extents:
        choices = extents.resized(name, wanted)
        extent = int(choices[name])
        if obstacle := _obstacle(bench, steps, extent):
            bench.rig.note(f"{name} grew to {reached}; the next size needs too much {obstacle}.")
            break
        if extent > _LONGEST_MIXED:
            choices = {**choices, **signed}
        found = None
        for cap in (4, 2, 1) if bench.profile.shrinks_example else (math.inf, 4):
            narrowed = {**_capped(extents, current, cap), **choices}
            if found := try_choices(narrowed):
                break
        if found and found.refusal and narrowed != choices:
            found = try_choices(narrowed := dict(choices))
        if found is None or found.refusal:
            continue
        if _finds_more(bench, found):
            break
        reached = extent
        if not steps or extent > 1.5 * steps[-1].extent:
            if wanted != bench.profile.long_extents[-1] > 1000:
                steps.append(_measure(bench, extent, found))
            names = (*found.case.differentiable, EVERY_COTANGENT)
            signed = {axis: SAME_SIGNED for axis in map(values_axis, names) if axis not in current}
            if extent > 1000 and _finds_more(bench, try_choices({**narrowed, **signed})):
                break
    return reached


def _finds_more(bench: Bench, found: Examination | None) -> bool:
    """Then a longer axis would only find the same again, at more cost."""
    return found is not None and bool(found.keys & bench.reported - bench.plain_defects)


def _capped(extents: Extents, current: Choices, cap: float) -> dict[str, int | str]:
    choices: dict[str, int | str] = {}
    for name, axis in extents.axes.items():
        if name not in extents.frozen and int(current.get(name, axis.plain)) > cap:
            choices |= extents.resized(name, int(cap))
    return choices
