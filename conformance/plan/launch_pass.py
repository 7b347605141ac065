"""The cases that a Triton kernel's launches suggest: around its blocks, and under its configs."""

from collections.abc import Iterator

from conformance.checks.evaluation import Evaluation
from conformance.execution.launches.launch_log import Geometry
from conformance.generator.axes import config_choice
from conformance.generator.recipe import Choices
from conformance.plan.budget import TryCase
from conformance.plan.extents import SearchSpace

_SEVERAL = 19  # more than a least block of 16, and than the multiprocessors that are emulated
_USUAL_BLOCK, _LARGEST_BLOCK = 64, 4096
_TAIL = 3
_FEWEST_PROGRAMS = 3


class LaunchPass:
    """Lengthens each extent as far as the launches show to matter, and tries each config."""

    def __init__(self, space: SearchSpace, plain: Evaluation) -> None:
        self._runner, self._extents, self._plain = space.runner, space.extents, plain
        self.reached: dict[str, int] = {}  # by each extent that is looped over or blocked

    def grow(self, try_case: TryCase, name: str) -> Iterator[Evaluation]:
        """Yield the evaluations of one extent at each length that is worth a case."""
        # The other extents stay as they are, since a new length may be a new specialisation.
        first = try_case(self._extents.resized(name, _SEVERAL))
        if first is None or first.refusal:
            return
        yield first
        if self._sets_the_grid(name, first):
            return
        self.reached[name] = self._length(name, first)
        for length in self._lengths(first):
            evaluation = try_case(self._extents.resized(name, length))
            if evaluation and not evaluation.refusal:
                self.reached[name] = self._length(name, evaluation)
                yield evaluation

    def _length(self, name: str, evaluation: Evaluation) -> int:
        return int(evaluation.case.call.draw.taken[name])

    def _sets_the_grid(self, name: str, longer: Evaluation) -> bool:
        """Return whether each launch has programs in proportion to the extent, as for heads."""
        was, now = self._length(name, self._plain), self._length(name, longer)
        before, after = self._plain.seen.triton.launches, longer.seen.triton.launches
        if was == now or len(before) != len(after) or max(was, now) < _FEWEST_PROGRAMS:
            return False
        pairs = zip(before, after, strict=True)
        return all(first.programs * now == second.programs * was for first, second in pairs)

    def _lengths(self, longer: Evaluation) -> list[int]:
        """Return one block less one, and two blocks and a tail, for the blocks that stay fixed."""
        before, after = (
            _blocks(self._plain.seen.triton.launches),
            _blocks(longer.seen.triton.launches),
        )
        fixed = [size for _, _, size in before & after if size <= _LARGEST_BLOCK]
        # A block that follows the extent, as `next_power_of_2` does, may be capped further on.
        block = max([*fixed, _USUAL_BLOCK])
        return [block - 1, 2 * block + _TAIL]

    def two_long(self) -> Choices:
        """Return the choices in which the last two blocked extents each pass a block."""
        names = [name for name in self.reached if self.reached[name] > _USUAL_BLOCK][-2:]
        lengths = (2 * _USUAL_BLOCK + _TAIL, _USUAL_BLOCK + _TAIL)
        return self._extents.all_resized(dict(zip(names, lengths, strict=False)))

    def try_configs(self, try_case: TryCase) -> None:
        """Try each further config on one case, with several blocks if the kernel takes that."""
        for position in range(1, self._runner.config_count):
            evaluation = try_case({**self.two_long(), **config_choice(position)})
            if evaluation is None or evaluation.refusal:
                try_case(config_choice(position))


def _blocks(launches: list[Geometry]) -> set[tuple[str, str, int]]:
    return {
        (launch.kernel, name, size)
        for launch in launches
        for name, size in launch.constants.items()
    }
