"""A recipe, which is the seed and the few choices that rebuild a case, and random choices."""

import base64
import hashlib
import json
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from conformance.declaration.draw import Axis, Label
from conformance.errors import UsageError

Choices = Mapping[str, Label]
_ID_PREFIX = "r1-"


def derive_seed(*parts: object) -> int:
    """Return a seed that depends on nothing but its parts, in any process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest())


@dataclass(frozen=True)
class Recipe:
    """One case, as the choices in which it departs from the plain case."""

    seed: int  # of the tensors; it is kept while shrinking, so that the values stay put
    choices: Choices = field(default_factory=dict)  # only those that depart from the plain case

    @classmethod
    def seeded(cls, run_seed: int, choices: Choices) -> "Recipe":
        """Return the recipe of these choices, with a seed that follows from them and the run's."""
        return cls(derive_seed(run_seed, sorted(choices.items())), choices)

    @classmethod
    def from_id(cls, case_id: str) -> "Recipe":
        try:
            if not case_id.startswith(_ID_PREFIX):
                raise ValueError(case_id)
            text = base64.urlsafe_b64decode(case_id.removeprefix(_ID_PREFIX) + "==")
            seed, choices = json.loads(text)
            return cls(int(seed), dict(choices))
        except (ValueError, TypeError):
            raise UsageError(f"{case_id!r} is not a case id, or is cut short") from None

    @cached_property
    def id(self) -> str:
        """Return the case id, which `from_id` turns back into this recipe."""
        text = json.dumps([self.seed, self.choices], separators=(",", ":"), sort_keys=True)
        return _ID_PREFIX + base64.urlsafe_b64encode(text.encode()).decode().rstrip("=")

    def reseeded(self, number: int) -> "Recipe":
        """Return the same call with other values."""
        # The lowest three bits are left for the `state` check to vary.
        return Recipe(self.seed ^ (number << 3), self.choices)

    def choosing(self, choices: Choices) -> "Recipe":
        """Return the recipe with these choices added or replaced."""
        return Recipe(self.seed, {**self.choices, **choices})

    def without(self, *names: str) -> "Recipe":
        """Return the recipe with these choices back at their plain values."""
        kept = {name: label for name, label in self.choices.items() if name not in names}
        return Recipe(self.seed, kept)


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
