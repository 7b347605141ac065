"""How a kernel lets its extents change: freely, in steps, together, or not at all."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import permutations

from conformance.declaration.draw import Axis, Kind, Label
from conformance.generator.call import Slot
from conformance.generator.case import Case
from conformance.generator.recipe import Choices, Recipe
from conformance.plan.case_runner import CaseRunner

SHORT = 4  # the other extents, while one grows


@dataclass(frozen=True)
class ExtentRule:
    step: int = 1
    partners: tuple[Axis, ...] = ()  # they keep their ratio to this extent


class Extents:
    """The extents of a domain, and the choices that resize them by the rules learnt so far."""

    def __init__(self, axes: Iterable[Axis]) -> None:
        self.axes = {axis.name: axis for axis in axes if axis.kind == Kind.EXTENT and axis.others}
        self.rules = {name: ExtentRule(axis.step) for name, axis in self.axes.items()}
        self.frozen: set[str] = set()

    @property
    def free(self) -> list[str]:
        return [name for name in self.axes if name not in self.frozen]

    def step(self, name: str) -> int:
        return self.rules.get(name, ExtentRule()).step

    def resized(self, name: str, extent: int, rule: ExtentRule | None = None) -> Choices:
        """Return the choices that give this extent, or the next one that the kernel takes."""
        rule = rule or self.rules.get(name, ExtentRule())
        extent = math.ceil(extent / rule.step) * rule.step
        partners = {
            partner.name: extent * int(partner.plain) // int(self.axes[name].plain)
            for partner in rule.partners
        }
        return {name: extent, **partners}

    def all_resized(self, sizes: Mapping[str, int]) -> Choices:
        """Return the choices that give several extents. A later one overrides a partner's."""
        choices: dict[str, Label] = {}
        for name, extent in sizes.items():
            choices |= self.resized(name, extent)
        return choices

    def capped(self, current: Choices, cap: float = SHORT) -> Choices:
        """Return the choices that shorten each free extent that is now longer than `cap`."""
        long = [name for name in self.free if self._now(name, current) > cap]
        return self.all_resized({name: int(cap) for name in long})

    def equalised(self) -> Choices:
        """Return the choices that give every free extent the same length."""
        length = max([SHORT, *map(self.step, self.free)])
        return self.all_resized(dict.fromkeys(self.free, length))

    def awkward(self, current: Choices) -> list[Choices]:
        """Return two cases: every free extent one step longer than it is now, and very short."""
        longer = {name: self._now(name, current) + 1 for name in self.free}
        return [self.all_resized(longer), self.all_resized(dict.fromkeys(self.free, 2))]

    def uneven_groups(self) -> Iterator[Choices]:
        """Yield, for extents of which one may have to divide the other, a ratio of another kind.

        That ratio is neither 1 nor the divisor. Only extents that the kernel has refused at some
        size are paired, and their rules are set aside, since those hold beside the example's sizes.
        """
        axes = [self.axes[name] for name in self.free]
        restricted = [axis for axis in axes if self.rules[axis.name] != ExtentRule(axis.step)]
        for divisor, multiple in permutations(restricted, 2):
            if int(multiple.plain) % max(int(divisor.plain), 1) == 0:
                groups = math.lcm(2, divisor.step, multiple.step)
                yield {divisor.name: groups, multiple.name: groups * (groups + 1)}

    def of_case(self, case: Case) -> dict[str, int]:
        """Return the extents of a case that may change, with those that another rank has added."""
        draw = case.call.draw
        return {
            name: int(draw.taken[name])
            for name, axis in draw.axes.items()
            if axis.kind == Kind.EXTENT and axis.others and name not in self.frozen
        }

    def _now(self, name: str, current: Choices) -> int:
        return int(current.get(name, self.axes[name].plain))


@dataclass(frozen=True)
class SearchSpace:
    """The cases of one domain: the plain case, from which all others depart, and its extents."""

    runner: CaseRunner
    extents: Extents
    plain: Recipe

    @property
    def slots(self) -> dict[str, Slot]:
        """Return the tensors of the plain case. There are none if it is no valid call."""
        call = self.runner.specify(self.plain)
        return call.slots if call else {}

    @property
    def at_example_size(self) -> Recipe:
        """Return the plain case with the example's extents, which it may have shortened."""
        return self.plain.without(*self.extents.axes)
