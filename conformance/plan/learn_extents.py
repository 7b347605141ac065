"""Finding by experiment which extents a kernel lets change, and which of them are linked."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import combinations, cycle, islice

import torch

from conformance.boundary import Raised
from conformance.checks.evaluation import CheckOptions, Evaluation
from conformance.declaration.draw import Axis, Label
from conformance.dtypes import widen
from conformance.execution.function import Function, Tensors, floating, same_values
from conformance.execution.raw_access import CheckedAttention
from conformance.facts import Fact
from conformance.generator.axes import CONSTANT, FIXED, link_axis, role_axis
from conformance.generator.call import CallSpec
from conformance.generator.case import Case
from conformance.generator.recipe import Choices, Recipe
from conformance.plan.case_runner import CaseRunner, is_unguarded
from conformance.plan.extents import ExtentRule, Extents

_STEPS = (1, 2, 4, 8, 16, 32, 64, 128)
_SMALL = 16  # a longer extent is shortened for the plain case
_SMALL_EXTENTS = (5, 7, 3)  # taken in turn, so that no two extents are equal by chance
_MOST_GROUPS = 16  # that are tried, for one extent of the example
_MOST_PAIRS = 6
_GROWN_ONE = 7  # unlikely to match another extent by chance


class Probes:
    """Runs the cases that find out what the kernel takes. What it does in them still counts."""

    def __init__(self, runner: CaseRunner, example: Evaluation | None) -> None:
        self.runner = runner
        self.unrecorded: list[Evaluation] = []  # those that were refused or wrong
        wrong = example.keys if example else set()
        self._settled = frozenset(target for check, target in wrong if check == "gradient")

    def run(self, recipe: Recipe, limit: float | None = None) -> Evaluation | None:
        if self.runner.clock.is_over() or (case := self.runner.build(recipe, limit)) is None:
            return None
        is_full = not self.runner.is_interpreted
        options = CheckOptions(state=is_full, differences=is_full, settled=self._settled)
        evaluation = self.runner.run(case, options)
        if not evaluation.is_clean:
            self.unrecorded.append(evaluation)
        return evaluation

    def accepted(self, recipe: Recipe, limit: float | None = None) -> Evaluation | None:
        """Return the evaluation of a case, or None if it was refused or cannot be built."""
        evaluation = self.run(recipe, limit)
        return evaluation if evaluation and not evaluation.refusal else None


def learn_rules(probes: Probes, extents: Extents, plain: Recipe, example: Evaluation) -> Recipe:
    """Give each extent its rule or freeze it, and return the plain case made shorter."""
    runner = probes.runner
    longest_first = sorted(extents.axes.values(), key=lambda axis: -int(axis.plain))
    held = _held_by_parameters(example.case.call, extents)
    tied = _tied_to_held_tensors(runner, extents, example) - held
    for axis, small in zip(longest_first, cycle(_SMALL_EXTENTS), strict=False):
        extents.frozen.add(axis.name)
        if axis.name in tied:
            runner.log.allows(Fact.NOT_MADE | Fact.RAW, f"other lengths of {axis.name}")
            continue
        if axis.name in held and not _is_free_of_parameters(probes, extents, plain, axis):
            continue
        for rule, extent in _rules_to_test(extents, axis, small):
            recipe = plain.choosing(extents.resized(axis.name, extent, rule))
            if evaluation := probes.accepted(recipe, 2 * runner.element_limit):
                extents.frozen.remove(axis.name)
                extents.rules[axis.name] = rule
                is_shortened = int(axis.plain) > _SMALL and runner.profile.shrinks_example
                if is_shortened and evaluation.keys <= example.keys:
                    plain = recipe
                break
    return plain


def _rules_to_test(extents: Extents, axis: Axis, small: int) -> Iterator[tuple[ExtentRule, int]]:
    """Yield each rule that the extent might follow, with an extent that puts it to the test."""
    own = int(axis.plain)
    for rule in _possible_rules(extents, axis):
        steps = small if rule.step == 1 else 3 if rule.step < 8 else 1
        extent = steps * rule.step if own > _SMALL else own + rule.step
        yield rule, 2 * extent if extent == own else extent
    if axis.step < own <= _SMALL:
        yield ExtentRule(axis.step), own - axis.step  # the example's may be the largest


def _possible_rules(extents: Extents, axis: Axis) -> list[ExtentRule]:
    """Return the rules that the example obeys, the least restrictive first."""
    own = int(axis.plain)
    rules = [ExtentRule(step * axis.step) for step in _STEPS if own % (step * axis.step) == 0]
    related = [
        other
        for other in extents.axes.values()
        if other is not axis and min(own, int(other.plain)) > 1
        if own % int(other.plain) == 0 or int(other.plain) % own == 0
    ]
    for partners in dict.fromkeys([*combinations(related, 1), tuple(related)]):
        if partners:
            least = own // math.gcd(own, *(int(partner.plain) for partner in partners))
            rules += [ExtentRule(least * step, partners) for step in (1, 2, 8)]
    return rules


def _held_by_parameters(example: CallSpec, extents: Extents) -> set[str]:
    """Return the inferred extents that equal one of a parameter's, apart from a batch."""
    opaque = example.operator.discovered.opaque.values()
    shapes = [slot.shape for slot in example.slots.values() if slot.role == "parameter"]
    shapes += [tuple(tensor.shape) for tensor in opaque if not tensor.is_nested]
    return extents.axes.keys() & _inner_axes_like(example, shapes)


def _tied_to_held_tensors(runner: CaseRunner, extents: Extents, example: Evaluation) -> set[str]:
    """Return the extents that a raw kernel's own constants may fix, where nothing checks that.

    Such an extent equals one of a constant's, or is a whole number of blocks for each value of an
    index table, as with a sparse pattern.
    """
    operator, call = runner.context.operator, example.case.call
    if not is_unguarded(operator) or operator.promised:
        return set()
    shapes = [slot.shape for slot in call.slots.values() if slot.role == "buffer"]
    shapes += [tuple(tensor.shape) for tensor in operator.discovered.captured]
    ranges = [index + 1 for index in example.context.traits.unchecked_indices if index > 0]
    indexed = {
        name
        for name, axis in extents.axes.items()
        if any(int(axis.plain) % count == 0 for count in ranges)
    }
    return indexed | _inner_axes_like(call, shapes)


def _inner_axes_like(example: CallSpec, shapes: list[tuple[int, ...]]) -> set[str]:
    """Return the axes that are as long as one in these shapes, apart from a batch."""
    lengths = {extent for shape in shapes for extent in shape if extent > 1}
    return {
        f"{tensor}.shape[{position}]"
        for tensor, slot in example.slots.items()
        for position, extent in enumerate(slot.shape)
        if extent in lengths and (position or len(slot.shape) == 1)
    }


def _is_free_of_parameters(probes: Probes, extents: Extents, plain: Recipe, axis: Axis) -> bool:
    """Return whether an extent equals a parameter's only by chance.

    Then torch's operators take it one step longer. A shorter one shows nothing, as it may be
    broadcast or cut to fit, and so does any answer from code that does not check its shapes.
    """
    if is_unguarded(probes.runner.context.operator):
        return False
    longer = plain.choosing(extents.resized(axis.name, int(axis.plain) + 1))
    return probes.accepted(longer, 2 * probes.runner.element_limit) is not None


def separate_extents(runner: CaseRunner, call: CallSpec) -> Choices:
    """Return the links that part the extents which are equal, or 1, only by chance."""
    followers: dict[str, list[str]] = defaultdict(list)  # by the extent that they equal
    for name, axis in call.draw.axes.items():
        if name.startswith(link_axis("")):
            followers[str(axis.plain)].append(name.removeprefix(link_axis("")))
    links: dict[str, Label] = {}
    for leader, names in followers.items():
        # Twice the length, since one extent may have to be a multiple of the other.
        longer = _GROWN_ONE if leader == FIXED else 2 * int(call.draw.taken[leader])
        for group in _groups(names)[:_MOST_GROUPS]:
            apart = {link_axis(name): group[0] for name in group}
            if not apart.keys().isdisjoint(links):
                continue
            recipe = call.recipe.choosing(links | apart)
            sides = [name for name in (group[0], leader) if name != FIXED]
            if any(_is_valid(runner, recipe.choosing({side: longer})) for side in sides):
                links |= apart
    return links


def constant_options(runner: CaseRunner, call: CallSpec) -> Choices:
    """Return the choices that hold still the options which equal an extent only by chance.

    A longer extent is then refused if the option follows it, and taken if it does not.
    """
    choices = {}
    for name, value in call.template.items():
        if type(value) is not int or role_axis(name) not in call.draw.axes:
            continue
        extents = [extent for extent, length in call.draw.extents.items() if length == value]
        longer = call.recipe.choosing(dict.fromkeys(extents, value + 1))
        held = longer.choosing({role_axis(name): CONSTANT})
        is_checked = not is_unguarded(runner.context.operator)
        if is_checked and not _is_valid(runner, longer) and _is_valid(runner, held):
            choices[role_axis(name)] = CONSTANT
            runner.log.unreached.append(f"other values of `{name}`")
        elif extents:
            runner.log.note(
                f"`{name}` equals an extent in the example, so it followed that extent."
            )
    return choices


def _groups(names: list[str]) -> list[tuple[str, ...]]:
    """Return the groups of extents that might change together, the smallest first."""
    aligned: dict[str, list[str]] = defaultdict(list)  # by their position in a shape
    for name in names:
        aligned[name.rpartition("[")[2]].append(name)
    pairs = islice(combinations(names, 2), _MOST_PAIRS)
    groups = [*combinations(names, 1), *pairs, *map(tuple, aligned.values()), tuple(names)]
    return list(dict.fromkeys(groups))


def _is_valid(runner: CaseRunner, recipe: Recipe) -> bool:
    """Return whether the reference takes this call, or with no reference the kernel's forward."""
    context, case = runner.context, runner.build(recipe, 8 * runner.element_limit)
    if case is None or runner.clock.is_over():
        return False
    with suppress(Raised, torch.OutOfMemoryError), CheckedAttention().active():
        if context.has_reference:
            context.reference(case).outputs(case.inputs)
            return True
        if runner.admit(case):
            return False
        outputs = context.kernel(case).outputs(case.inputs)
        if any(widen(output).isnan().any() for output in floating(outputs).values()):
            return False
        return not _is_cut_off(context.kernel(case), case, outputs)
    return False


def _is_cut_off(kernel: Function, case: Case, outputs: Tensors) -> bool:
    """Return whether the kernel ignores what the longer axes have gained.

    Then it has only cut them to fit, and they are linked all the same.
    """
    inputs = dict(case.inputs)
    for name, slot in case.call.slots.items():
        if slot.spec.example is None:
            continue
        for axis, (now, was) in enumerate(zip(slot.shape, slot.spec.example.shape, strict=False)):
            if now > was:
                repeating = torch.arange(now, device=inputs[name].device) % was
                inputs[name] = (
                    inputs[name].movedim(axis, 0)[repeating].movedim(0, axis).contiguous()
                )
    if all(same_values(inputs[name], tensor) for name, tensor in case.inputs.items()):
        return False
    others = kernel.outputs(inputs)
    return all(same_values(others.get(name), output) for name, output in outputs.items())
