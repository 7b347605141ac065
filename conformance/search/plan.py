"""The cases of one domain as a stream, most telling first, so that any beginning is of use."""

from collections.abc import Sequence

from conformance.boundary import Stage
from conformance.checks.evaluation import Evaluation
from conformance.declaration.draw import Axis, Kind
from conformance.generator import axes
from conformance.generator.layouts import FAR, find_layout
from conformance.generator.random_pass import draw_choices
from conformance.generator.recipe import Choices, Recipe
from conformance.profiles import DEFAULT_MEMORY_BUDGET
from conformance.search.beyond_example import (
    around_bounds,
    other_signs,
    under_autocast,
    unmarked_inputs,
)
from conformance.search.case_runner import CaseRunner
from conformance.search.combinations import combine
from conformance.search.extents import Extents
from conformance.search.failure_log import FailureLog
from conformance.search.fixed_pass import FixedPass
from conformance.search.growth import (
    Growth,
    grow,
    is_affordable,
)
from conformance.search.long_cases import LongCases
from conformance.search.mode_pass import first_cases, mode_cases
from conformance.search.proposal import Proposal, Returned, Stream
from conformance.search.rations import Rations
from conformance.search.reach import named_bounds

_RANDOM_ELEMENTS = 2**14
_FEWEST_CASES, _FEWEST_OPTION_CASES = 16, 8
_FEWEST_STEPS = 4  # of an extent's growth, which then passes a block of 32
_MOST_OPENERS = 6
_PER_TENSOR = 48  # primitives that it takes to draw an input and to judge its gradient


def plan(
    runner: CaseRunner,
    failures: FailureLog,
    extents: Extents,
    base: Recipe,
    ran: Sequence[Evaluation],  # the example and the plain case, if the kernel took them
) -> Stream[None]:
    has_example = bool(runner.trial.operator.example)
    outputs = list(ran[0].case.cotangents) if ran else ["output"]
    primitives = ran[-1].poison.cost.calls if ran and has_example else 0
    fixed, profile, lines = (
        FixedPass(runner, extents, base, outputs),
        runner.profile,
        runner.context.lines,
    )
    rations = Rations(runner, primitives)
    count, why = _affordable_cases(runner, base, primitives, rations.weight)
    openers: list[Choices] = []
    yield from first_cases(runner)
    if has_example:
        yield from _noting_openers(_essential(fixed), openers)
        yield from _noting_openers(rations.limited(other_signs(fixed), 1 / 4, 3, "cases"), openers)
        options = [axis for axis in fixed.axes.values() if axis.kind == Kind.OPTION]
        budget = max(profile.option_cases * count // profile.fixed_cases, _FEWEST_OPTION_CASES)
        # A small option, such as `eps`, matters only beside small values.
        small: Choices = {axes.values_axis(axes.EVERY_INPUT): "small"}
        beside = [*extents.awkward(base), *extents.uneven_groups(), small]
        stream = combine(options, beside, budget)
        stream = rations.limited(stream, 1 / 2, _FEWEST_OPTION_CASES, "options")
        if left := (yield from _noting_openers(stream, openers)):
            runner.log.unreached.append(f"{left} cases that combine options; `deep` has more room")
    variations = fixed.choices()
    cases = rations.limited(_fixed(extents, fixed, variations, count), 2, _FEWEST_CASES, "cases")
    is_cut = yield from _noting_openers(cases, openers)
    if is_cut and count < profile.fixed_cases:
        runner.log.unreached.append(f"the variations after the first {count}, as {why}")
    if ran and has_example:
        yield from _beyond_example(runner, fixed, extents, base, ran[-1], rations, count)
    yield from mode_cases(runner, fixed, extents, base, count)
    growths = {}
    for name in extents.free:
        steps = grow(runner, failures, extents, name, base.choices)
        share = 1 / 2 / len(extents.free)
        growths[name] = yield from rations.limited(steps, share, _FEWEST_STEPS, "sizes")
    long_cases = LongCases(runner, extents, growths, base.choices)
    yield from rations.limited(long_cases.pairs(), 1 / 2, 1, "sizes")
    if lines:
        yield from _noting_openers(long_cases.named(lines), openers)
        again = _follow_ups(extents, growths, variations[: count // 16], openers)
        yield from rations.limited(again, 1 / 4, 0, "cases")
    if runner.trial.huge_offsets:
        yield from _far_apart(runner, base)
    drawn = _random(runner, extents, fixed.axes, growths, base.seed)
    yield from rations.limited(drawn, 1 / 4, 0, "cases")


def _essential(fixed: FixedPass) -> Stream[None]:
    """What an example most often hides, and even the shortest pass must try."""
    if (every_input := axes.values_axis(axes.EVERY_INPUT)) in fixed.axes:
        yield Proposal({every_input: "large"})  # a weight that begins as ones then has both signs
    for label in fixed.axes[axes.SUBSET].others[:2] if axes.SUBSET in fixed.axes else ():
        yield Proposal({axes.SUBSET: label})


def _beyond_example(
    runner: CaseRunner,
    fixed: FixedPass,
    extents: Extents,
    base: Recipe,
    plain: Evaluation,
    rations: Rations,
    count: int,  # of the fixed pass
) -> Stream[None]:
    options = [each for each in fixed.axes.values() if each.kind == Kind.OPTION]
    variations = [
        *extents.awkward(base),
        *({each.name: each.others[0]} for each in options),
        *(extents.resized(name, length) for length in (33, 129) for name in extents.free),
    ]
    variations = variations[: count // 4] + fixed.choices()[: count // 8]
    streams = [unmarked_inputs(runner, base, plain, variations), under_autocast(runner, fixed)]
    if lines := runner.context.lines:
        streams.append(around_bounds(fixed, plain, named_bounds(plain, lines)))
    for stream in streams:
        yield from rations.limited(stream, 1 / 4, 2, "cases")


def _affordable_cases(
    runner: CaseRunner, base: Recipe, primitives: int, weight: int
) -> tuple[int, str]:
    """Extents that cannot shrink, such as a module's, make every case costly. So does a loop."""
    profile, by_size = runner.profile, runner.profile.fixed_cases
    if runner.element_limit > profile.elements:
        by_size = 64 * profile.elements // runner.element_limit
    tensors = len(call.slots) if (call := runner.specify(base)) else 1
    count, why = min(
        (profile.primitives // (_PER_TENSOR * tensors), f"the call has {tensors} tensors"),
        (by_size, "the inputs cannot be made small"),
        (
            profile.primitives // max(weight * primitives, 1),
            f"one call runs {primitives:,} primitives",
        ),
    )
    return min(max(count, _FEWEST_CASES), profile.fixed_cases), why


def _fixed(
    extents: Extents, fixed: FixedPass, variations: list[Choices], left: int
) -> Stream[bool]:
    """Returns whether it was cut short."""
    refused = list[Choices]()
    for choices in variations:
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


def _noting_openers(stream: Stream[Returned], openers: list[Choices]) -> Stream[Returned]:
    """The same stream. The choices that ran new lines of the kernel are added to `openers`."""
    evaluation = None
    while True:
        try:
            proposal = stream.send(evaluation)
        except StopIteration as end:
            return end.value
        evaluation = yield proposal
        if evaluation and evaluation.opens_lines and evaluation.is_clean:
            openers.append(proposal.choices)


def _follow_ups(
    extents: Extents, growths: dict[str, Growth], variations: list[Choices], openers: list[Choices]
) -> Stream[None]:
    """Code that only some choices reach gets the most telling variations again."""
    openers = openers[:_MOST_OPENERS]
    long = [
        extents.resized(k, n) for k in extents.free for n in (33, 129) if growths[k].reached >= n
    ]
    for position, opener in enumerate(openers):
        for other in [*variations, *[*long, *openers[:position]][: len(variations)]]:
            yield Proposal({**other, **opener}, _RANDOM_ELEMENTS)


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
