"""Learning how a kernel lets its extents change: freely, in steps, together, or not at all."""

import math
from dataclasses import dataclass

from conformance.declaration.draw import Axis, Kind
from conformance.facts import Fact
from conformance.generator.recipe import Choices, Recipe
from conformance.judging.case_result import Failure
from conformance.judging.evaluation import Evaluation
from conformance.oracles.mismatch import Part
from conformance.search.case_runner import CaseRunner

_STEPS = (1, 2, 4, 8, 16, 32, 64, 128)
_SMALL = 16
_SMALL_EXTENTS = (5, 7, 3)


@dataclass(frozen=True)
class Rule:
    step: int = 1
    partners: tuple[Axis, ...] = ()  # they keep their ratio to this extent


class Extents:
    def __init__(self, axes: list[Axis]) -> None:
        self.axes = {axis.name: axis for axis in axes if axis.kind == Kind.EXTENT and axis.others}
        self.rules = {name: Rule(axis.step) for name, axis in self.axes.items()}
        self.frozen: set[str] = set()

    @property
    def free(self) -> list[str]:
        return [name for name in self.axes if name not in self.frozen]

    def resized(self, name: str, extent: int, rule: Rule | None = None) -> Choices:
        """The choices that give this extent, or the next one that the kernel takes."""
        rule = rule or self.rules.get(name, Rule())
        extent = math.ceil(extent / rule.step) * rule.step
        partners = {
            each.name: extent * int(each.plain) // int(self.axes[name].plain)
            for each in rule.partners
        }
        return {name: extent, **partners}

    def equalised(self) -> Choices:
        """Every extent that may change, at one length."""
        length = max([4, *(self.rules[name].step for name in self.free)])
        return {k: v for name in self.free for k, v in self.resized(name, length).items()}

    def learn(self, runner: CaseRunner, base: Recipe, example: Evaluation) -> Recipe:
        """Probe each extent. Returns the base with its large extents made small, for speed."""
        largest_first = sorted(self.axes.values(), key=lambda axis: -int(axis.plain))
        for position, axis in enumerate(largest_first):
            shrinks = int(axis.plain) > _SMALL and runner.profile.shrinks_example
            self.frozen.add(axis.name)
            for rule in self._candidates(axis):
                small = (
                    _SMALL_EXTENTS[position % 3] if rule.step == 1 else 3 if rule.step < 8 else 1
                )
                extent = (
                    small * rule.step if int(axis.plain) > _SMALL else int(axis.plain) + rule.step
                )
                if extent == axis.plain:
                    extent *= 2
                recipe = base.choosing(self.resized(axis.name, extent, rule))
                found = runner.attempt(recipe, limit=2 * runner.element_limit)
                if (
                    found is None
                    or found.refusal
                    or self._needs_even(runner, base, axis, rule, found)
                ):
                    continue
                self.frozen.remove(axis.name)
                self.rules[axis.name] = rule
                if shrinks and found.keys <= example.keys:
                    base = recipe
                break
        return base

    def _candidates(self, axis: Axis) -> list[Rule]:
        plain = int(axis.plain)
        rules = [Rule(step * axis.step) for step in _STEPS if plain % (step * axis.step) == 0]
        related = [
            other
            for other in self.axes.values()
            if other is not axis and min(plain, int(other.plain)) > 1
            if plain % int(other.plain) == 0 or int(other.plain) % plain == 0
        ]
        for partners in dict.fromkeys([*((each,) for each in related), tuple(related)]):
            least = plain // math.gcd(plain, *(int(each.plain) for each in partners))
            if partners:
                rules += [Rule(least * step, partners) for step in (1, 2, 8)]
        return rules

    def _needs_even(
        self, runner: CaseRunner, base: Recipe, axis: Axis, rule: Rule, found: Evaluation
    ) -> bool:
        """Whether the kernel pairs up the entries of an axis that is even in the example.

        Then every odd extent is wrong throughout, and every even one right. A dropped tail looks
        different: some even extents have one too, or only the last entry is wrong.
        """
        if rule.step % 2 == 0 or int(axis.plain) % 2 or not found.failures:
            return False

        def at(extent: int) -> Evaluation | None:
            return runner.attempt(base.choosing(self.resized(axis.name, extent, rule)))

        if not all((even := at(extent)) and even.is_clean for extent in (6, 10)):
            return False
        is_beyond_tail = False
        for extent in (7, 9, 11):
            odd = at(extent)
            mismatches = [each.mismatch for each in odd.failures if each.mismatch] if odd else []
            if not mismatches:
                return False
            for each in mismatches:
                wrong = (
                    [each.index] if each.shares is None else (each.shares > 1).nonzero().tolist()
                )
                is_beyond_tail |= any(extent - 1 not in index for index in wrong)
                # With no reference, nothing says that an odd extent has a right output at all.
                is_beyond_tail |= each.part is Part.OUTPUT and not runner.context.has_reference
        failure = Failure("forward", axis.name, "It is wrong", facts=Fact.ODD_EXTENTS)
        return is_beyond_tail and runner.excuses(failure)
