"""Random combinations of a few choices."""

import random
from collections.abc import Sequence
from typing import TypeVar

from conformance.declaration.draw import Axis
from conformance.generator.recipe import Choices

Item = TypeVar("Item")


def draw_choices(axes: Sequence[Axis], count: int, seed: int) -> list[Choices]:
    """Return `count` sets of two to four departures from the plain case.

    Each kind of axis is as likely as any other, however many axes it has.
    """
    generator, kinds = random.Random(seed), sorted({axis.kind for axis in axes})

    def pick(items: Sequence[Item]) -> Item:
        # Python keeps the sequence of `random()`, and of no other method, across its versions.
        return items[int(generator.random() * len(items))]

    def departures() -> Choices:
        chosen = [pick(kinds) for _ in range(pick((2, 3, 4)))]
        picked = [pick([axis for axis in axes if axis.kind == kind]) for kind in chosen]
        return {axis.name: pick(axis.others) for axis in picked}

    return [departures() for _ in range(count if axes else 0)]
