"""Long extents: each grows alone until it would cost too much, and then some grow together."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import combinations, product
from typing import Literal, NamedTuple

from torch.nn.attention import SDPBackend, sdpa_kernel

from conformance.boundary import Raised
from conformance.checks.case_result import Reason
from conformance.checks.evaluation import Evaluation
from conformance.execution.dispatch import Cost, Interceptor
from conformance.execution.lines import Lines
from conformance.execution.observation import observe
from conformance.generator.axes import EVERY_COTANGENT, values_axis
from conformance.generator.floats import SAME_SIGNED
from conformance.generator.recipe import Choices
from conformance.plan.budget import TryCase
from conformance.plan.extents import SHORT, SearchSpace
from conformance.plan.reach import named_blocks, named_sizes

# What calling one primitive costs in element operations: in the kernel, and in a rounding sample.
_KERNEL_CALL, _MODEL_CALL = 500, 2500
_TIMER_NOISE = 0.01  # seconds
_STEEPEST = 4  # the highest power of an extent with which a cost is taken to grow
_BYTES = 64  # that judging takes for each element of the largest intermediate
# Seconds for one run of a kernel whose work cannot be counted: in growth, and at a named size.
_SLOWEST_RUN, _SLOWEST_NAMED_RUN = 1.0, 8.0
# The work that a case may take, as a multiple of the profile's limit.
_PAIRED_WORK, _NAMED_WORK = 4, 256

_BLOCK = 128
_FIRST_STEP = 12  # so that a steep cost shows before the long ones
_LONGEST_LEAP = 16  # times the extent reached so far
_LONG = 1000  # past this, an extent is also tried with terms of one sign
_LONGEST_MIXED = 2**15  # and past this, only with those, and beside the shortest others
# A wrong index into a grid may show only if its two sides have equally many blocks, or only if not.
_PAIRED_LENGTHS = ((_BLOCK + 1, _BLOCK + 3), (2 * _BLOCK + 3, _BLOCK + 2))
_MOST_PAIRS, _MOST_BLOCKS = 6, 2

Measure = Literal["work", "largest", "seconds"]


class SizeCost(NamedTuple):
    """What one run cost at one extent."""

    extent: int
    work: float  # element operations
    largest: float  # elements in one intermediate
    seconds: float


@dataclass
class Growth:
    """How far one extent got, and what its steps cost while the others were short."""

    reached: int = 0
    steps: list[SizeCost] = field(default_factory=list)

    def predicted(self, measure: Measure, extent: int) -> float:
        """Return the cost at an extent, by the growth between the two nearest steps."""
        if len(self.steps) < 2:
            return 1.0
        shorter = len([step for step in self.steps if step.extent < extent])
        before, last = self.steps[: max(shorter + 1, 2)][-2:]
        was, now = getattr(before, measure), getattr(last, measure)
        power = math.log(max(now, 1e-9) / max(was, 1e-9), last.extent / before.extent)
        return now * (extent / last.extent) ** min(max(power, 0), _STEEPEST)

    def takes_longer(self, extent: int, seconds: float) -> bool:
        """Return whether one run at this extent would take more than so many seconds."""
        last = self.steps[-1]
        linear = last.seconds * extent / last.extent
        steeper = self.predicted("seconds", extent) if last.seconds > _TIMER_NOISE else 0.0
        return last.seconds > _TIMER_NOISE / 2 and max(linear, steeper) > seconds


class LongCases:
    """Tries long extents, and foresees from the shorter ones which it cannot afford."""

    def __init__(self, space: SearchSpace) -> None:
        self._runner, self._extents, self._plain = space.runner, space.extents, space.plain.choices
        self._profile = space.runner.profile
        self.growths: dict[str, Growth] = {}

    def grow(
        self, try_case: TryCase, name: str, is_triggered: Callable[[Evaluation | None], bool]
    ) -> None:
        """Try one extent at each length of the profile, until a failure of size shows."""
        growth = self.growths[name] = Growth()
        lengths = self._profile.long_extents
        is_measured = lengths[-1] > _LONG
        signed: Choices = {}  # the rounding errors of a long sum add up if its terms have one sign
        for wanted in (_FIRST_STEP, *lengths) if is_measured else lengths:
            choices = self._extents.resized(name, wanted)
            extent = int(choices[name])
            if obstacle := self._obstacle(growth, extent):
                self._runner.log.note(f"{name} grew to {growth.reached}; the next size {obstacle}.")
                return
            if extent > _LONGEST_LEAP * max(growth.reached, _BLOCK + 1):
                return  # the sizes between were refused, so its cost cannot be foreseen
            caps = (SHORT, 2, 1) if self._profile.shrinks_example else (math.inf, SHORT)
            if extent > _LONGEST_MIXED:
                choices = {**choices, **signed}
                caps = (2, 1) if self._profile.shrinks_example else caps
            choices, evaluation = self._try_beside_short(try_case, choices, caps)
            if evaluation is None or evaluation.refusal:
                continue
            if is_triggered(evaluation) or evaluation.unjudged is Reason.COSTLY:
                return  # a longer axis would only find the same again, at more cost
            growth.reached = extent
            if growth.steps and extent <= 1.5 * growth.steps[-1].extent:
                continue  # too close to the last step to say anything new of the cost
            if is_measured and wanted != lengths[-1]:
                growth.steps.append(_measured(evaluation, extent))
            patterns = map(values_axis, (*evaluation.case.differentiable, EVERY_COTANGENT))
            signed = {axis: SAME_SIGNED for axis in patterns if axis not in self._plain}
            if extent > _LONG and is_triggered(try_case({**choices, **signed})):
                return

    def _try_beside_short(
        self, try_case: TryCase, choices: Choices, caps: Sequence[float]
    ) -> tuple[Choices, Evaluation | None]:
        """Try these choices with the other extents short, or as they are if that is refused."""
        for cap in caps:
            narrowed = {**self._extents.capped(self._plain, cap), **choices}
            if evaluation := try_case(narrowed):
                break
        if evaluation and evaluation.refusal and narrowed != choices:
            return choices, try_case(choices)
        return narrowed, evaluation

    def _obstacle(self, growth: Growth, extent: int) -> str:
        """Return why the next step is not taken, if it is not."""
        if len(growth.steps) < 2:
            return ""
        largest = growth.predicted("largest", extent)
        profile = f"the profile `{self._runner.trial.profile}`"
        if largest > 4 * self._profile.elements:
            return f"is over the size limit of {profile}"
        if largest > self._elements_in_memory:
            return "needs more than the memory budget"
        if growth.predicted("work", extent) > self._profile.work:
            return f"is over the work limit of {profile}"
        return "needs too much time" if growth.takes_longer(extent, _SLOWEST_RUN) else ""

    @property
    def _elements_in_memory(self) -> float:
        return self._runner.trial.memory_budget / _BYTES

    def is_affordable(self, choices: Choices) -> bool:
        """Return whether extents that are each within reach are so together."""
        most = min(4 * self._profile.elements, self._elements_in_memory)
        return self._cost_together("largest", choices) <= most

    def _cost_together(self, measure: Measure, choices: Choices) -> float:
        """Return the cost of a case, if each of its extents multiplies it as it does alone."""
        factor, costs_when_short = 1.0, []
        for name, label in choices.items():
            if name in self.growths and int(label) > SHORT:
                when_short = self.growths[name].predicted(measure, SHORT)
                factor *= self.growths[name].predicted(measure, int(label)) / (when_short or 1)
                costs_when_short.append(when_short)
        return min(costs_when_short, default=0) * factor

    def try_pairs(self, try_case: TryCase) -> None:
        """Try cases in which two extents each pass a block, as a tiled kernel's grid needs."""
        growths = self.growths.items()
        names = [name for name, growth in growths if growth.steps and growth.reached > _BLOCK]
        pairs = list(combinations(reversed(names), 2))
        is_left_out = len(pairs) > _MOST_PAIRS
        for lengths, pair in product(_PAIRED_LENGTHS, pairs[:_MOST_PAIRS]):
            long = self._extents.all_resized(dict(zip(pair, lengths, strict=True)))
            is_cheap = self._cost_together("work", long) <= _PAIRED_WORK * self._profile.work
            if is_cheap and self.is_affordable(long):
                try_case({**self._extents.capped(self._plain), **long})
            elif lengths == _PAIRED_LENGTHS[0]:
                is_left_out = True
        if is_left_out:
            unreached = "some pairs of long axes, for their number or their cost"
            self._runner.log.unreached.append(unreached)

    def try_named(self, try_case: TryCase, lines: Lines) -> None:
        """Try the sizes that the kernel's source names."""
        sizes = named_sizes(lines)
        for size, (name, growth) in product(sizes, self.growths.items()):
            if size <= 2 * growth.reached:
                try_case(self._one_long(name, size, SHORT))
        farthest = 2 * max((growth.reached for growth in self.growths.values()), default=math.inf)
        # Of a threshold and the size just past it, only the second is worth a large case.
        thresholds = [size for size in sizes if size + 1 not in sizes]
        for size in thresholds + named_blocks(lines)[:_MOST_BLOCKS]:
            has_run = self._try_past_the_profile(try_case, size)
            if not has_run and size in thresholds and size > farthest:
                self._runner.log.unreached.append(f"a size of {size:,}, which the source suggests")

    def _try_past_the_profile(self, try_case: TryCase, size: int) -> bool:
        """Try each extent at a size beyond its growth, and return whether any case ran.

        The other extents are 1 if they may be, so that this is also the number of elements.
        """
        has_run = False
        for name, growth in self.growths.items():
            if not self._may_leap(growth, size):
                continue
            for cap in (1, SHORT):
                if evaluation := try_case(self._one_long(name, size, cap), math.inf):
                    has_run = True
                    if not evaluation.refusal:
                        break
        return has_run

    def _may_leap(self, growth: Growth, size: int) -> bool:
        if not self._profile.passes_named_sizes or size <= growth.reached or len(growth.steps) < 2:
            return False
        return (
            growth.predicted("largest", size) / SHORT <= self._elements_in_memory
            and growth.predicted("work", size) <= _NAMED_WORK * self._profile.work
            and not growth.takes_longer(size, _SLOWEST_NAMED_RUN)
        )

    def _one_long(self, name: str, size: int, cap: int) -> Choices:
        """Return the choices that give one extent this size, and keep the others to `cap`."""
        return {**self._extents.capped(self._plain, cap), **self._extents.resized(name, size)}


def _measured(evaluation: Evaluation, extent: int) -> SizeCost:
    """Return the cost of a case, in the kernel or in the model that its rounding is sampled on."""
    of_kernel, of_model = evaluation.poison.cost, Cost()
    is_fused = any("scaled_dot_product" in name for name in evaluation.poison.primitives)
    if evaluation.is_compared and evaluation.problem.is_own and not is_fused:
        of_model = of_kernel
    elif evaluation.is_compared:
        meter = Interceptor()
        # The rounding samples run attention unfused, where it is quadratic.
        with suppress(Raised), sdpa_kernel(SDPBackend.MATH), meter.active():
            evaluation.problem.model.answer(*evaluation.problem.point)
        of_model = meter.cost
    work = max(
        of_kernel.calls * _KERNEL_CALL + of_kernel.elements,
        of_model.calls * _MODEL_CALL + of_model.elements,
    )
    seconds = evaluation.seen.seconds
    if seconds > _TIMER_NOISE / 2:  # the first call at a new size may have been compiling
        again = observe(evaluation.context.kernel(evaluation.case), evaluation.case)
        seconds = seconds if again.raised else min(seconds, again.seconds)
    return SizeCost(extent, work, max(of_kernel.largest, of_model.largest), seconds)
