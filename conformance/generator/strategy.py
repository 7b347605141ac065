"""The random pass: Hypothesis combines a few axes at a time."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import hypothesis
from hypothesis import strategies

from conformance.declaration.draw import Axis, Label
from conformance.generator.recipe import Choices

Item = TypeVar("Item")
_DIGIT = strategies.sampled_from(range(64))


def _pick(draw: strategies.DrawFn, items: Sequence[Item]) -> Item:
    # Hypothesis mixes constants from imported modules into draws from wide ranges, which would
    # make the cases depend on those modules. It leaves short lists alone.
    if len(items) <= 64:
        return items[draw(strategies.sampled_from(range(len(items))))]
    return items[(draw(_DIGIT) + 64 * draw(_DIGIT)) % len(items)]


@strategies.composite
def choices_from(draw: strategies.DrawFn, axes: Sequence[Axis]) -> dict[str, Label]:
    """Two to four departures from the plain case. Each kind of axis is as likely as any other."""
    kinds = sorted({axis.kind for axis in axes})
    choices = {}
    for _ in range(_pick(draw, (2, 3, 4))):
        kind = _pick(draw, kinds)
        axis = _pick(draw, [axis for axis in axes if axis.kind == kind])
        choices[axis.name] = _pick(draw, axis.others)
    return choices


def draw_choices(axes: Sequence[Axis], count: int, seed: int) -> list[Choices]:
    """No kernel runs under Hypothesis, so a failure that comes and goes is never its error."""
    if not axes or not count:
        return []
    if hypothesis.currently_in_test_context():
        # The caller is inside a `@given` test, whose context Hypothesis keeps per thread.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(draw_choices, axes, count, seed).result()
    drawn: list[Choices] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count + 1,
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        derandomize=False,
        backend="hypothesis",
        verbosity=hypothesis.Verbosity.quiet,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(choices_from(axes))
    def collect(choices: Choices) -> None:
        drawn.append(choices)

    collect()
    return drawn[1:]  # the first is always the simplest, which the fixed pass has covered
