"""The cases that a Triton kernel's launches suggest: around its blocks, and under its configs."""

from collections.abc import Iterator
from itertools import combinations, islice

from conformance.checks.evaluation import Evaluation
from conformance.generator.axes import config_choice
from conformance.generator.recipe import Choices
from conformance.plan.budget import TryCase
from conformance.plan.extents import SearchSpace

_SEVERAL = 19  # more than a least block of 16, and than the multiprocessors that are emulated
_LEAST_BLOCK, _USUAL_BLOCK, _LARGEST_BLOCK = 16, 64, 4096
_TAIL = 3
_FEWEST_PROGRAMS = 3
_LONGER = 6  # times the plain case's steps, which a case may take whatever the profile says
_MOST_PAIRS = 2


class LaunchPass:
    """Lengthens each extent as far as the launches show to matter, and tries each config."""

    def __init__(self, space: SearchSpace, plain: Evaluation) -> None:
        self._runner, self._extents, self._plain = space.runner, space.extents, plain
        steps = plain.seen.triton.steps
        self._most_steps = max(self._runner.profile.interpreter_steps, _LONGER * steps)
        # For each extent that is looped over or blocked: its longest case, and its block.
        self._longest: dict[str, Evaluation] = {}
        self._blocks: dict[str, int] = {}
        self._several_blocks: Choices = {}  # a case past a block that the kernel has taken

    def grow(self, try_case: TryCase, name: str) -> Iterator[Evaluation]:
        """Yield the evaluations of one extent at each length that is worth a case."""
        # The other extents stay as they are, since a new length may be a new specialisation.
        longest = try_case(self._extents.resized(name, _SEVERAL))
        if longest is None or longest.refusal:
            return
        yield longest
        if self._sets_the_grid(name, longest):
            return
        wanted = block = self._block_beside(longest)
        while self._steps_at(name, longest, 2 * block + _TAIL) > self._most_steps:
            if (block := block // 2) < _LEAST_BLOCK:
                break
        if block < wanted:
            why = f"{name} past {max(2 * block + _TAIL, _SEVERAL)}, as the interpreter is slow"
            self._runner.log.unreached.append(f"{why}; `deep` has more room")
        for length in (block - 1, 2 * block + _TAIL) if block >= _LEAST_BLOCK else ():
            evaluation = try_case(self._extents.resized(name, length))
            if evaluation and not evaluation.refusal and length > _SEVERAL:
                self._longest[name], self._blocks[name] = evaluation, block
                self._several_blocks = self._extents.resized(name, length)
                yield evaluation

    def _sets_the_grid(self, name: str, longer: Evaluation) -> bool:
        """Return whether each launch has programs in proportion to the extent, as for heads."""
        was, now = _length(name, self._plain), _length(name, longer)
        before, after = self._plain.seen.triton.launches, longer.seen.triton.launches
        if was == now or len(before) != len(after) or max(was, now) < _FEWEST_PROGRAMS:
            return False
        pairs = zip(before, after, strict=True)
        return all(first.programs * now == second.programs * was for first, second in pairs)

    def _block_beside(self, longer: Evaluation) -> int:
        """Return the largest block that stays the same when an extent changes."""
        fixed = _blocks_of(self._plain) & _blocks_of(longer)
        # A block that follows the extent, as `next_power_of_2` does, may be capped further on.
        return max([_USUAL_BLOCK, *(size for *_, size in fixed if size <= _LARGEST_BLOCK)])

    def _steps_at(self, name: str, longer: Evaluation, length: int) -> float:
        """Return the interpreter's steps at a length, if they go on growing as they have."""
        was, now = _length(name, self._plain), _length(name, longer)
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


def _length(name: str, evaluation: Evaluation) -> int:
    return int(evaluation.case.call.draw.taken[name])


def _blocks_of(evaluation: Evaluation) -> set[tuple[str, str, int]]:
    return {
        (launch.kernel, name, size)
        for launch in evaluation.seen.triton.launches
        for name, size in launch.constants.items()
    }
