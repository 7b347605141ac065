"""Which cases a search tries, and in which order. Those that find most faults come first."""

from collections.abc import Callable, Sequence
from functools import partial

from conformance.boundary import Stage
from conformance.checks.evaluation import Evaluation
from conformance.declaration.draw import Kind
from conformance.execution.launches.launch_log import keeping_specialisations
from conformance.generator import axes
from conformance.generator.layouts import FAR, find_layout
from conformance.generator.recipe import Choices, draw_choices
from conformance.plan.beyond_example import (
    try_around_bounds,
    try_other_signs,
    try_under_autocast,
    unmarked_inputs,
)
from conformance.plan.budget import FEWEST_CASES, CostBudget, TryCase
from conformance.plan.extents import SearchSpace
from conformance.plan.fixed_pass import FixedPass, combine_options
from conformance.plan.growth import Growth, LongCases
from conformance.plan.launch_pass import LaunchPass
from conformance.plan.mode_pass import chosen_modes, try_in_mode
from conformance.plan.reach import named_bounds
from conformance.profiles import DEFAULT_MEMORY_BUDGET

_RANDOM_ELEMENTS = 2**14
_FEWEST_OPTION_CASES = 8
_FEWEST_STEPS = 4  # of an extent's growth, which then passes a block of 32
_PAST_BLOCKS = (33, 129)
_COMMONEST = 3  # the first variations, which are layouts; the last is an expanded cotangent
_FEWEST_FOR_LAUNCHES = 32  # cases of sizes, and of configs
_KEPT_FOR_OPTIONS = 3  # specialisations
_MOST_BRANCHES = 6
_BEFORE_GROWTH = 24  # variations; most faults that these miss need a long axis


class Plan:
    """The parts of a search. Each gets a share of the cost budget, and a least number of cases."""

    def __init__(
        self,
        space: SearchSpace,
        try_case: TryCase,
        is_triggered: Callable[[Evaluation | None], bool],  # whether a reported failure shows again
        accepted: Sequence[Evaluation],  # the example and the plain case, if the kernel took them
    ) -> None:
        runner = self._runner = space.runner
        self._space, self._try, self._is_triggered = space, try_case, is_triggered
        self._has_example = runner.trial.operator.example is not None
        self._plain = accepted[-1] if accepted and self._has_example else None
        self._accepted = accepted
        self._fixed = FixedPass(
            space, list(accepted[0].case.cotangents) if accepted else ["output"]
        )
        self._long = LongCases(space)
        self._budget = CostBudget(runner.profile, runner.log, self._plain)
        self._fixed_cases, self._why_no_more = self._budget.fixed_cases(
            max(len(space.slots), 1), runner.element_limit
        )
        self._fixed_left = self._fixed_cases
        self._try_fixed = self._budget.limit(self._try_noting_branches, 2, FEWEST_CASES, "cases")
        self._branches: list[Choices] = []  # the choices that ran new lines of the kernel

    def run(self) -> None:
        context, limit = self._runner.context, self._budget.limit
        for mode in chosen_modes(context):
            self._try({axes.MODE: mode})
        if self._plain and self._plain.seen.triton.launches:
            self._try_for_launches(self._plain)
        if self._has_example:
            self._try_essentials()
            try_other_signs(limit(self._try_noting_branches, 1 / 4, 3, "cases"), self._fixed)
            self._try_options()
        self._try_variations(self._fixed.variations[:_BEFORE_GROWTH])
        self._try_long_extents()
        self._try_variations(self._fixed.variations[_BEFORE_GROWTH:])
        if not self._fixed_left and self._fixed_cases < self._runner.profile.fixed_cases:
            unreached = (
                f"the variations after the first {self._fixed_cases}, as {self._why_no_more}"
            )
            self._runner.log.unreached.append(unreached)
        if self._plain:
            self._try_beyond_example(self._plain)
        for mode in chosen_modes(context):
            try_in_mode(self._try, mode, self._space, self._fixed, self._fixed_cases)
        if context.lines:
            self._long.try_named(self._try_noting_branches, context.lines)
            self._try_branches_again()
        if self._runner.trial.huge_offsets:
            self._try_huge_offsets()
        self._try_random()

    def _try_noting_branches(
        self, choices: Choices, limit: float | None = None, has_example_size: bool = False
    ) -> Evaluation | None:
        evaluation = self._try(choices, limit, has_example_size)
        if evaluation and evaluation.opens_lines and evaluation.is_clean:
            self._branches.append(choices)
        return evaluation

    def _try_for_launches(self, plain: Evaluation) -> None:
        """Try the cases that are most worth a Triton kernel's few specialisations."""
        launches = LaunchPass(self._space, self._accepted[0], plain)
        self._try_variations(self._fixed.variations[:_COMMONEST][::-1])
        limit = partial(
            self._budget.limit, self._try, least=_FEWEST_FOR_LAUNCHES, is_for_launches=True
        )
        with keeping_specialisations(min(len(self._fixed.options), _KEPT_FOR_OPTIONS)):
            try_case = limit(3, what="sizes")
            launches.try_past_blocks(try_case)
            launches.try_pairs(try_case)
            launches.try_short_of_blocks(try_case)
        launches.try_configs(limit(2, what="configs"))

    def _try_essentials(self) -> None:
        """Try what an example most often hides, whatever it costs."""
        every_input = axes.values_axis(axes.EVERY_INPUT)
        if every_input in self._fixed.axes:
            # A weight that begins as ones then has both signs.
            self._try_noting_branches({every_input: "large"})
        if subsets := self._fixed.axes.get(axes.SUBSET):
            for label in subsets.others[:2]:
                self._try_noting_branches({axes.SUBSET: label})

    def _try_options(self) -> None:
        profile, extents = self._runner.profile, self._space.extents
        most = profile.option_cases * self._fixed_cases // profile.fixed_cases
        # A small option, such as `eps`, matters only beside small values.
        small: Choices = {axes.values_axis(axes.EVERY_INPUT): "small"}
        beside = [*extents.awkward(self._space.plain.choices), *extents.uneven_groups(), small]
        try_case = self._budget.limit(
            self._try_noting_branches, 1 / 2, _FEWEST_OPTION_CASES, "options"
        )
        left = combine_options(
            try_case, self._fixed.options, beside, max(most, _FEWEST_OPTION_CASES)
        )
        if left:
            unreached = f"{left} cases that combine options; `deep` has more room"
            self._runner.log.unreached.append(unreached)

    def _try_variations(self, variations: Sequence[Choices]) -> None:
        """Try these variations of the fixed pass, for as long as it has cases left."""
        for choices in variations:
            if not self._fixed_left:
                return
            if self._fixed.is_redundant(choices) or not (evaluation := self._try_fixed(choices)):
                continue
            self._fixed_left -= 1
            self._fixed.learn_from(choices, evaluation)
            if evaluation.refusal and evaluation.refusal.stage is Stage.BACKWARD:
                # A backward that mixes up two axes raises, until they are equally long.
                self._try_fixed({**self._space.extents.equalised(), **choices})

    def _try_beyond_example(self, plain: Evaluation) -> None:
        fixed, extents, context = self._fixed, self._space.extents, self._runner.context
        limited = partial(self._budget.limit, self._try, 1 / 4, 2, "cases")
        if marked := unmarked_inputs(self._space, plain):
            variations = [
                *extents.awkward(self._space.plain.choices),
                *({axis.name: axis.others[0]} for axis in fixed.of_kind(Kind.OPTION)),
                *(extents.resized(name, size) for size in _PAST_BLOCKS for name in extents.free),
            ][: self._fixed_cases // 4]
            try_case = limited()
            for choices in [{}, *variations, *fixed.variations[: self._fixed_cases // 8]]:
                try_case({**choices, **marked})
        try_under_autocast(limited(), fixed, context)
        if context.lines:
            try_around_bounds(limited(), fixed, plain, named_bounds(plain, context.lines))

    def _try_long_extents(self) -> None:
        free = [] if self._plain and self._runner.is_interpreted else self._space.extents.free
        for name in free:
            try_case = self._budget.limit(self._try, 1 / 2 / len(free), _FEWEST_STEPS, "sizes")
            self._long.grow(try_case, name, self._is_triggered)
        self._long.try_pairs(self._budget.limit(self._try, 1 / 2, 1, "sizes"))

    def _try_branches_again(self) -> None:
        """Give the code that only some choices reach the first variations of the fixed pass too."""
        try_case = self._budget.limit(self._try, 1 / 4, 0, "cases")
        variations = self._fixed.variations[: self._fixed_cases // 16]
        long = [
            self._space.extents.resized(name, size)
            for name, growth in self._long.growths.items()
            for size in _PAST_BLOCKS
            if growth.reached >= size
        ]
        for position, branch in enumerate(self._branches[:_MOST_BRANCHES]):
            further = [*long, *self._branches[:position]][: len(variations)]
            for other in variations + further:
                try_case({**other, **branch}, _RANDOM_ELEMENTS)

    def _try_huge_offsets(self) -> None:
        """Try offsets past 2**31, in one input at a time."""
        budget = self._runner.trial.memory_budget
        for name, slot in self._space.slots.items():
            size = find_layout(FAR, slot.shape, slot.dtype).storage_size(slot.shape)
            if budget == DEFAULT_MEMORY_BUDGET or size * slot.dtype.itemsize <= budget:
                self._try({axes.layout_axis(name): FAR})
            else:
                self._runner.log.note("Offsets past 2**31 need more than the memory budget.")

    def _try_random(self) -> None:
        try_case = self._budget.limit(self._try, 1 / 4, 0, "cases")
        profile, known = self._runner.profile, self._fixed.axes
        for drawn in draw_choices(
            list(known.values()), profile.random_cases, self._space.plain.seed
        ):
            choices, longest = {}, max(profile.long_extents)
            for name, label in drawn.items():
                if known[name].kind != Kind.EXTENT:
                    choices[name] = label
                    continue
                reached = self._long.growths.get(name, Growth()).reached
                extent = min(int(label), longest, max(reached, 33))
                choices |= self._space.extents.resized(name, extent)
                longest = min(longest, 129 if extent < 32 else 33)  # one long axis at a time
            if self._long.is_affordable(choices):
                try_case(choices, max(_RANDOM_ELEMENTS, profile.elements // 16))
