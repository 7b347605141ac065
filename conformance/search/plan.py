"""The cases of one domain as a stream, most telling first, so that any beginning is of use."""

from conformance.boundary import Stage
from conformance.declaration.draw import Axis, Kind
from conformance.generator import axes
from conformance.generator.layouts import FAR, find_layout
from conformance.generator.recipe import Choices, Recipe
from conformance.generator.strategy import draw_choices
from conformance.profiles import DEFAULT_MEMORY_BUDGET
from conformance.search.case_runner import CaseRunner
from conformance.search.extents import Extents
from conformance.search.failure_log import FailureLog
from conformance.search.fixed_pass import FixedPass
from conformance.search.growth import Growth, grow, is_affordable
from conformance.search.proposal import Proposal, Stream

_RANDOM_ELEMENTS = 2**14
_FEWEST_CASES = 16


def plan(
    runner: CaseRunner,
    failures: FailureLog,
    extents: Extents,
    base: Recipe,
    outputs: list[str],
    primitives: int,  # in one forward and backward of the plain case
) -> Stream[None]:
    fixed, profile = FixedPass(runner, extents, base, outputs), runner.profile
    count, why = _affordable_cases(runner, primitives)
    if (yield from _fixed(extents, fixed, count)) and count < profile.fixed_cases:
        runner.log.unreached.append(f"the variations after the first {count}, as {why}")
    growths = {}
    for name in extents.free:
        growths[name] = yield from grow(runner, failures, extents, name, base.choices)
    if runner.trial.huge_offsets:
        yield from _far_apart(runner, base)
    yield from _random(runner, extents, fixed.axes, growths, base.seed)


def _affordable_cases(runner: CaseRunner, primitives: int) -> tuple[int, str]:
    """Extents that cannot shrink, such as a module's, make every case costly. So does a loop."""
    profile, by_size = runner.profile, runner.profile.fixed_cases
    if runner.element_limit > profile.elements:
        by_size = 64 * profile.elements // runner.element_limit
    count, why = min(
        (by_size, "the inputs cannot be made small"),
        (profile.primitives // max(primitives, 1), f"one call runs {primitives:,} primitives"),
    )
    return min(max(count, _FEWEST_CASES), profile.fixed_cases), why


def _fixed(extents: Extents, fixed: FixedPass, left: int) -> Stream[bool]:
    """Returns whether it was cut short."""
    refused = list[Choices]()
    for choices in fixed.choices():
        if any(each.items() <= choices.items() for each in refused):
            continue
        evaluation = yield Proposal(choices)
        if evaluation is None:
            continue
        if evaluation.refusal and evaluation.refusal.stage is Stage.BACKWARD:
            # A backward that mixes up two axes raises, until they are equally long.
            yield Proposal({**extents.equalised(), **choices})
        if evaluation.refusal and fixed.is_structural(choices):
            refused.append(choices)
        if not (left := left - 1):
            return True
    return False


def _far_apart(runner: CaseRunner, base: Recipe) -> Stream[None]:
    """Offsets past 2**31, in one input at a time."""
    call, budget = runner.specify(base), runner.trial.memory_budget
    for name, slot in call.slots.items() if call else ():
        size = find_layout(FAR, slot.shape, slot.dtype).storage_size(slot.shape)
        if budget == DEFAULT_MEMORY_BUDGET or size * slot.dtype.itemsize <= budget:
            yield Proposal({axes.layout_axis(name): FAR})
        else:
            runner.log.note("Offsets past 2**31 need more than the memory budget.")


def _random(
    runner: CaseRunner,
    extents: Extents,
    known: dict[str, Axis],
    growths: dict[str, Growth],
    seed: int,
) -> Stream[None]:
    profile = runner.profile
    for drawn in draw_choices(list(known.values()), profile.random_cases, seed):
        choices, longest = {}, max(profile.long_extents)
        for name, label in drawn.items():
            if known[name].kind != Kind.EXTENT:
                choices[name] = label
                continue
            extent = min(int(label), longest, max(growths.get(name, Growth()).reached, 33))
            choices |= extents.resized(name, extent)
            longest = min(longest, 129 if extent < 32 else 33)  # one long axis at a time
        if is_affordable(runner, growths, choices):
            yield Proposal(choices, max(_RANDOM_ELEMENTS, profile.elements // 16))
