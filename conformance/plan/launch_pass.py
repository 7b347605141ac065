"""The cases that a Triton kernel's launches suggest: around its blocks, and under its configs."""

from collections.abc import Iterator
from itertools import combinations, islice

from conformance.checks.evaluation import Evaluation
from conformance.generator.axes import config_choice
from conformance.generator.recipe import Choices
from conformance.plan.budget import TryCase
from conformance.plan.extents import SearchSpace

_SEVERAL = 11  # more than the multiprocessors that are emulated
_LEAST_BLOCK, _USUAL_BLOCK, _LARGEST_BLOCK = 16, 64, 4096
_LARGEST_SURE_BLOCK = 128  # a case past one block up to this size is tried, however slow
_TAIL = 3
_LONGER = 6  # times the plain case's steps, which a case may take whatever the profile says
_MOST_PAIRS = 2


class LaunchPass:
    """Lengthens each extent as far as the launches show to matter, and tries each config.

    Each new length may be a new specialisation, so the cases that find most faults come first.
    """

    def __init__(self, space: SearchSpace, example: Evaluation, plain: Evaluation) -> None:
        self._runner, self._extents = space.runner, space.extents
        self._example, self._plain = example, plain
        steps = plain.seen.triton.steps
        self._most_steps = max(self._runner.profile.interpreter_steps, _LONGER * steps)
        # For each extent that is looped over or blocked: its longest case, and its block.
        self._longest: dict[str, Evaluation] = {}
        self._blocks: dict[str, int] = {}
        self._several_blocks: Choices = {}  # a case past a block that the kernel has taken

    def try_past_blocks(self, try_case: TryCase) -> None:
        """Try each extent that is looped over or blocked with whole blocks and a tail."""
        # A sequence or a width is longer in an example than its batch and its heads.
        names = sorted(self._extents.free, key=lambda name: self._length(name, self._example))
        for name in reversed(names):
            longer = self._somewhat_longer(try_case, name)
            if longer is None or all(self._has_program_for_each(name, longer)):
                continue
            block = self._block_beside(longer)
            for length in self._lengths_past(name, longer, block):
                choices = self._extents.resized(name, length)
                if (evaluation := try_case(choices)) and not evaluation.refusal:
                    self._longest[name], self._blocks[name] = evaluation, min(block, length - _TAIL)
                    self._several_blocks = choices
                    break
            if self._blocks.get(name, 0) < block:
                why = f"{name} past a block of {block}, which is refused or slow"
                self._runner.log.unreached.append(f"{why}; `deep` has more room")

    def _somewhat_longer(self, try_case: TryCase, name: str) -> Evaluation | None:
        """Return a case in which the extent is longer than in the plain one."""
        if self._length(name, self._example) > max(self._length(name, self._plain), _SEVERAL):
            return self._example
        longer = try_case(
            self._extents.resized(name, max(_SEVERAL, self._length(name, self._plain) + 1))
        )
        return None if longer is None or longer.refusal else longer

    def _lengths_past(self, name: str, longer: Evaluation, block: int) -> Iterator[int]:
        """Yield the lengths to try until one is taken, from two blocks and a tail downwards."""
        # Where some launch has a program for each row, a long case is slow and seldom needed.
        is_by_rows = any(self._has_program_for_each(name, longer))
        sure, whole = 0 if is_by_rows else min(block, _LARGEST_SURE_BLOCK), 2 * block
        while whole >= _LEAST_BLOCK:
            if whole <= sure or self._steps_at(name, longer, whole + _TAIL) <= self._most_steps:
                yield whole + _TAIL
            whole //= 2

    def try_short_of_blocks(self, try_case: TryCase) -> None:
        """Try each of those extents one short of a block."""
        for name, block in self._blocks.items():
            try_case(self._extents.resized(name, block - 1))

    def _has_program_for_each(self, name: str, longer: Evaluation) -> list[bool]:
        """Return, for each launch, whether its programs grow as the extent does, as for heads."""
        was, now = self._length(name, self._plain), self._length(name, longer)
        before, after = self._plain.seen.triton.launches, longer.seen.triton.launches
        if was == now or len(before) != len(after):
            return [False]
        pairs = zip(before, after, strict=True)
        return [first.programs * now == second.programs * was for first, second in pairs]

    def _block_beside(self, longer: Evaluation) -> int:
        """Return the largest block that stays the same when an extent changes."""
        fixed = _blocks_of(self._plain) & _blocks_of(longer)
        # A block that follows the extent, as `next_power_of_2` does, may be capped further on.
        return max([_USUAL_BLOCK, *(size for *_, size in fixed if size <= _LARGEST_BLOCK)])

    def _steps_at(self, name: str, longer: Evaluation, length: int) -> float:
        """Return the interpreter's steps at a length, if they go on growing as they have."""
        was, now = self._length(name, self._plain), self._length(name, longer)
        before, after = self._plain.seen.triton.steps, longer.seen.triton.steps
        return before + (after - before) * (length - was) / (now - was or 1)

    def try_pairs(self, try_case: TryCase) -> None:
        """Try cases in which two extents each pass a block, as a tiled kernel's grid needs."""
        plain_steps = max(self._plain.seen.triton.steps, 1)
        affordable = []
        for pair in combinations(self._blocks, 2):
            for blocks in ((2, 1), (1, 1)):
                lengths = {
                    name: count * min(self._blocks[name], 2 * _USUAL_BLOCK) + _TAIL
                    for name, count in zip(pair, blocks, strict=True)
                }
                first, second = (
                    self._steps_at(name, self._longest[name], lengths[name]) for name in pair
                )
                if first * second / plain_steps <= self._most_steps:
                    affordable.append(self._extents.all_resized(lengths))
                    break
        for choices in islice(affordable, _MOST_PAIRS):
            if (evaluation := try_case(choices)) and not evaluation.refusal:
                self._several_blocks = choices

    def try_configs(self, try_case: TryCase) -> None:
        """Try each further config on one case, with several blocks if the kernel takes that."""
        for position in range(1, self._runner.config_count):
            evaluation = try_case({**self._several_blocks, **config_choice(position)})
            if evaluation is None or evaluation.refusal:
                try_case(config_choice(position))

    def _length(self, name: str, evaluation: Evaluation) -> int:
        """Return an extent's length in a case. The example has drawn none, and has its own."""
        return int(evaluation.case.call.draw.taken.get(name, self._extents.axes[name].plain))


def _blocks_of(evaluation: Evaluation) -> set[tuple[str, str, int]]:
    return {
        (launch.kernel, name, size)
        for launch in evaluation.seen.triton.launches
        for name, size in launch.constants.items()
    }
