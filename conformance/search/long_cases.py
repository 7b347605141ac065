"""The sizes that growing one extent at a time does not reach: pairs, and those in the source."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations, product

from conformance.declaration.draw import Label
from conformance.execution.lines import Lines
from conformance.generator.recipe import Choices
from conformance.search.case_runner import CaseRunner
from conformance.search.extents import Extents
from conformance.search.growth import (
    LARGEST,
    SHORT,
    WORK,
    Growth,
    capped,
    cost_together,
    is_affordable,
)
from conformance.search.proposal import Proposal, Stream
from conformance.search.reach import named_blocks, named_sizes

_BLOCK = 128
# A wrong index into a grid may show only if its two sides have equally many blocks, or only if not.
_PAIRED_LENGTHS = ((_BLOCK + 1, _BLOCK + 3), (2 * _BLOCK + 3, _BLOCK + 2))
_MOST_PAIRS = 6
_MOST_BLOCKS = 2
# The work that one such case may take, as a multiple of the profile's limit.
_PAIRED_WORK, _NAMED_WORK = 4, 256
_NAMED_SECONDS = 8.0  # for one run of a kernel whose work cannot be counted
_BYTES = 64  # that judging takes for each element of the largest intermediate


@dataclass
class LongCases:
    runner: CaseRunner
    extents: Extents
    growths: Mapping[str, Growth]
    plain: Choices

    def pairs(self) -> Stream[None]:
        """Yield cases in which two extents each pass a block, as a tiled kernel's grid needs."""
        runner, growths = self.runner, self.growths
        names = [name for name, each in growths.items() if each.steps and each.reached > _BLOCK]
        pairs = list(combinations(reversed(names), 2))
        is_left_out = len(pairs) > _MOST_PAIRS
        for lengths, pair in product(_PAIRED_LENGTHS, pairs[:_MOST_PAIRS]):
            long: dict[str, Label] = {}
            for name, length in zip(pair, lengths, strict=True):
                long |= self.extents.resized(name, length)
            is_cheap = cost_together(WORK, growths, long) <= _PAIRED_WORK * runner.profile.work
            if is_cheap and is_affordable(runner, growths, long):
                yield Proposal({**capped(self.extents, self.plain), **long})
            else:
                is_left_out |= lengths == _PAIRED_LENGTHS[0]
        if is_left_out:
            runner.log.unreached.append("some pairs of long axes, for their number or their cost")

    def named(self, lines: Lines) -> Stream[None]:
        """Yield cases at the sizes that the kernel's source names."""
        sizes = named_sizes(lines)
        for size, (name, growth) in product(sizes, self.growths.items()):
            if size <= 2 * growth.reached:
                yield Proposal(self._with(name, size, SHORT))
        farthest = 2 * max((each.reached for each in self.growths.values()), default=math.inf)
        # Of a threshold and the size just past it, only the second is worth a large case.
        thresholds = [each for each in sizes if each + 1 not in sizes]
        for size in thresholds + named_blocks(lines)[:_MOST_BLOCKS]:
            has_run = yield from self._past_the_profile(size)
            if not has_run and size in thresholds and size > farthest:
                self.runner.log.unreached.append(f"a size of {size:,}, which the source suggests")

    def _past_the_profile(self, size: int) -> Stream[bool]:
        """Yield cases with one extent at a size beyond its growth, and return whether any ran.

        The other extents are 1 if they may be, so that this is also the number of elements.
        """
        has_run = False
        for name in (name for name, each in self.growths.items() if self._may_leap(each, size)):
            for cap in (1, SHORT):
                found = yield Proposal(self._with(name, size, cap), math.inf)
                has_run |= found is not None
                if found and not found.refusal:
                    break
        return has_run

    def _may_leap(self, growth: Growth, size: int) -> bool:
        profile, budget = self.runner.profile, self.runner.trial.memory_budget
        if not profile.passes_named_sizes or size <= growth.reached or len(growth.steps) < 2:
            return False
        return (
            growth.predicted(LARGEST, size) / SHORT <= budget / _BYTES
            and growth.predicted(WORK, size) <= _NAMED_WORK * profile.work
            and not growth.takes_longer(size, _NAMED_SECONDS)
        )

    def _with(self, name: str, size: int, cap: int) -> Choices:
        """Return the choices that give one extent this size, and keep the others to `cap`."""
        return {**capped(self.extents, self.plain, cap), **self.extents.resized(name, size)}
