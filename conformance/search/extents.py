"""Learning how a kernel lets its extents change: freely, in steps, together, or not at all."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import permutations

from conformance.checks.evaluation import Evaluation
from conformance.declaration.draw import Axis, Kind, Label
from conformance.generator.call import CallSpec
from conformance.generator.recipe import Choices, Recipe
from conformance.search.case_runner import CaseRunner
from conformance.search.guesses import has_safe_reference

_STEPS = (1, 2, 4, 8, 16, 32, 64, 128)
_SMALL = 16
_SMALL_EXTENTS = (5, 7, 3)


@dataclass(frozen=True)
class ExtentRule:
    step: int = 1
    partners: tuple[Axis, ...] = ()  # they keep their ratio to this extent


class Extents:
    def __init__(self, axes: list[Axis]) -> None:
        self.axes = {axis.name: axis for axis in axes if axis.kind == Kind.EXTENT and axis.others}
        self.rules = {name: ExtentRule(axis.step) for name, axis in self.axes.items()}
        self.frozen: set[str] = set()

    @property
    def free(self) -> list[str]:
        return [name for name in self.axes if name not in self.frozen]

    def resized(self, name: str, extent: int, rule: ExtentRule | None = None) -> Choices:
        """The choices that give this extent, or the next one that the kernel takes."""
        rule = rule or self.rules.get(name, ExtentRule())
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

    def awkward(self, base: Recipe) -> list[Choices]:
        """Every free extent at once: one step longer than in the plain case, and very short."""
        longer, short = dict[str, Label](), dict[str, Label]()
        for name in self.free:
            longer |= self.resized(name, int(base.choices.get(name, self.axes[name].plain)) + 1)
            short |= self.resized(name, 2)
        return [longer, short]

    def uneven_groups(self) -> Iterator[Choices]:
        """Where one extent may have to divide another: a ratio that is neither 1 nor the divisor.

        The kernel has refused some size of both. Their rules hold only beside the example's sizes.
        """
        axes = [self.axes[k] for k in self.free if self.rules[k] != ExtentRule(self.axes[k].step)]
        for divisor, multiple in permutations(axes, 2):
            if int(multiple.plain) % max(int(divisor.plain), 1) == 0:
                groups = math.lcm(2, divisor.step, multiple.step)
                yield {divisor.name: groups, multiple.name: groups * (groups + 1)}

    def learn(self, runner: CaseRunner, base: Recipe, example: Evaluation) -> Recipe:
        """Probe each extent. Returns the base with its large extents made small, for speed."""
        largest_first = sorted(self.axes.values(), key=lambda axis: -int(axis.plain))
        held = _held_by_parameters(example.case.call, self.axes)
        for position, axis in enumerate(largest_first):
            shrinks = int(axis.plain) > _SMALL and runner.profile.shrinks_example
            self.frozen.add(axis.name)
            if axis.name in held and not _is_free_of_parameters(runner, base, self, axis):
                continue
            for rule, extent in self._probes(axis, _SMALL_EXTENTS[position % 3]):
                recipe = base.choosing(self.resized(axis.name, extent, rule))
                found = runner.probe(recipe, limit=2 * runner.element_limit)
                if found is None or found.refusal:
                    continue
                self.frozen.remove(axis.name)
                self.rules[axis.name] = rule
                if shrinks and found.keys <= example.keys:
                    base = recipe
                break
        return base

    def _probes(self, axis: Axis, small: int) -> Iterator[tuple[ExtentRule, int]]:
        """Each rule that the extent might follow, with an extent that puts it to the test."""
        plain = int(axis.plain)
        for rule in self._candidates(axis):
            steps = small if rule.step == 1 else 3 if rule.step < 8 else 1
            extent = steps * rule.step if plain > _SMALL else plain + rule.step
            yield rule, 2 * extent if extent == plain else extent
        if axis.step < plain <= _SMALL:
            yield ExtentRule(axis.step), plain - axis.step  # the example's may be the largest

    def _candidates(self, axis: Axis) -> list[ExtentRule]:
        plain = int(axis.plain)
        rules = [ExtentRule(step * axis.step) for step in _STEPS if plain % (step * axis.step) == 0]
        related = [
            other
            for other in self.axes.values()
            if other is not axis and min(plain, int(other.plain)) > 1
            if plain % int(other.plain) == 0 or int(other.plain) % plain == 0
        ]
        for partners in dict.fromkeys([*((each,) for each in related), tuple(related)]):
            least = plain // math.gcd(plain, *(int(each.plain) for each in partners))
            if partners:
                rules += [ExtentRule(least * step, partners) for step in (1, 2, 8)]
        return rules


def _held_by_parameters(example: CallSpec, axes: Mapping[str, Axis]) -> set[str]:
    """Return the inferred extents that equal one of a parameter's, apart from a batch."""
    shapes = [slot.shape for slot in example.slots.values() if slot.role == "parameter"]
    shapes += [
        tuple(e.shape) for e in example.operator.discovered.opaque.values() if not e.is_nested
    ]
    lengths = {extent for shape in shapes for extent in shape if extent > 1}
    return {
        name
        for tensor, slot in example.slots.items()
        for position, extent in enumerate(slot.shape)
        if (name := f"{tensor}.shape[{position}]") in axes and extent in lengths
        if position or len(slot.shape) == 1
    }


def _is_free_of_parameters(runner: CaseRunner, base: Recipe, extents: Extents, axis: Axis) -> bool:
    """Return whether an extent equals a parameter's only by chance.

    Then torch's operators take it one step longer. A shorter one shows nothing, as it may be
    broadcast or cut to fit, and so does any answer from code that does not check its shapes.
    """
    operator = runner.context.operator
    if operator.discovered.is_raw and not has_safe_reference(operator):
        return False
    longer = base.choosing(extents.resized(axis.name, int(axis.plain) + 1))
    found = runner.probe(longer, limit=2 * runner.element_limit)
    return found is not None and not found.refusal
