"""The named choices from which a domain builds one call.

Every choice has a plain value, and a recipe lists only the choices that depart from it. Running a
domain therefore also reveals its axes, which the search varies alone and then a few at a time.
"""

import copy
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache, partial
from typing import TypeVar, overload

import torch

Value = TypeVar("Value")
Label = int | str

# Kernels work in blocks of these sizes, so extents are tried on each side of them.
BLOCKS = (32, 64, 128, 1024, 4096, 65536)
EXTENTS = (0, 1, 2, 3, 7, 13, *(block + side for block in BLOCKS for side in (-1, 0, 1)))
EXAMPLE: dict[str, Label] = {"call": "the example"}
TRAINING = "self.training"  # among a call's arguments, the mode of its modules
# `DOMAIN` is an assumption whose values are whole domains, which are explored in turn.
DOMAIN, BORROWED = "domain", "borrowed"
# These are unequal, so that an operator which mixes up two axes is caught.
_PLAIN_EXTENTS = (3, 4, 5, 2)
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


class OutsideDomain(Exception):
    """These choices do not make a valid call."""


class Kind(StrEnum):
    """What a choice changes. The values are the keys of a stored result's `coverage`."""

    EXTENT = "extent"
    RANK = "rank"
    BROADCAST = "broadcast"
    OPTION = "option"
    LAYOUT = "layout"
    VALUES = "values"
    COTANGENT = "cotangent"
    COTANGENT_LAYOUT = "cotangent layout"
    SUBSET = "subset"
    ALIASING = "aliasing"
    MODE = "mode"
    CONFIG = "config"
    ASSUMPTION = "assumption"  # never varied: the search sets it once, to fit the kernel


ASSUMPTION = Kind.ASSUMPTION


class Guess(StrEnum):
    """How a call may differ from the example in a way that its author never had in mind."""

    RANK = "other ranks"
    BROADCAST = "broadcasts"
    EMPTY_BATCH = "empty batches"
    EMPTY_ROWS = "rows of no entries"
    APART = "unequal extents where the example's are equal"
    INVENTED = "optional tensors that the example leaves out"


@dataclass(frozen=True)
class Axis:
    """One named choice, with its plain value and the others."""

    name: str
    kind: str  # a `Kind`, or a domain's own word
    plain: Label
    others: tuple[Label, ...]
    step: int = 1  # of an extent: what it must be a multiple of


def _fit(low: int, high: int | None, multiple_of: int, extent: int) -> int:
    """Return the nearest extent that keeps to the limits, rounding up where there is room."""
    rounded = -(-max(extent, low) // multiple_of) * multiple_of
    return rounded if high is None else min(rounded, high // multiple_of * multiple_of)


@lru_cache(maxsize=1024)
def _extent_axis(name: str, plain: int, low: int, high: int | None, multiple_of: int) -> Axis:
    others = {_fit(low, high, multiple_of, extent) for extent in EXTENTS} - {plain}
    return Axis(name, Kind.EXTENT, plain, tuple(sorted(others)), multiple_of)


def _label(value: object, place: int) -> str:
    """Return what case ids call an option's value. No other process would know an address."""
    return value if isinstance(value, str) else _ADDRESS.sub(f" #{place}", repr(value))


class Draw:
    """The source of a domain function's choices. One name always gets the same answer."""

    def __init__(self, choices: Mapping[str, Label], dtype: torch.dtype, device: str) -> None:
        self.dtype = dtype
        self.device = device
        self.axes: dict[str, Axis] = {}  # the choices that the domain has asked for
        self.taken: dict[str, Label] = {}  # and the label that each got
        self.cotangent_extremes: tuple[str, ...] = ()
        self.wants_example = EXAMPLE.items() <= choices.items()
        self.guesses: set[Guess] = set()  # those of a domain that is inferred from an example
        # The options that it gives values of its own invention, each with the example's value.
        self.guessed_options: dict[str, object] = {}
        self._choices = choices

    @property
    def has_other_rank(self) -> bool:
        """Return whether the tensors line up in another way than the example's do."""
        return not self.guesses.isdisjoint((Guess.RANK, Guess.BROADCAST, Guess.INVENTED))

    def note_guess(self, guess: Guess, is_made: object = True) -> None:
        """Record that the call makes this guess, unless `is_made` is false."""
        if is_made:
            self.guesses.add(guess)

    @property
    def extents(self) -> dict[str, int]:
        """Return the length that each extent has been given so far."""
        return {
            name: int(label)
            for name, label in self.taken.items()
            if self.axes[name].kind == Kind.EXTENT
        }

    @overload
    def option(self, name: str, values: Mapping[str, Value], kind: str = ...) -> Value: ...

    @overload
    def option(self, name: str, values: Iterable[Value], kind: str = ...) -> Value: ...

    def option(
        self, name: str, values: Iterable[Value] | Mapping[str, Value], kind: str = Kind.OPTION
    ) -> Value:
        """Return one of `values`, of which the first is the plain one.

        Give a mapping from short labels where the values depend on other choices or print badly.
        """
        if isinstance(values, Mapping):
            labelled = dict(values)
        else:
            labelled = {_label(value, place): value for place, value in enumerate(values, 1)}
        self.require(bool(labelled))
        plain, *others = labelled
        self.axes.setdefault(name, Axis(name, kind, plain, tuple(others)))
        chosen = self._choices.get(name, plain)
        self.taken[name] = chosen if chosen in labelled else plain
        return labelled[self.taken[name]]

    def extent(
        self,
        name: str,
        plain: int | None = None,
        *,
        low: int = 0,
        high: int | None = None,
        multiple_of: int = 1,
    ) -> int:
        """Return the length of an axis, from `low` to `high` inclusive."""
        if name in self.taken:
            return int(self.taken[name])

        fit = partial(_fit, low, high, multiple_of)
        if plain is None:
            plain = _PLAIN_EXTENTS[len(self.extents) % len(_PLAIN_EXTENTS)]
        plain = fit(plain)
        self.require(plain >= low)
        self.axes[name] = _extent_axis(name, plain, low, high, multiple_of)
        self.taken[name] = extent = fit(int(self._choices.get(name, plain)))
        return extent

    def shape(
        self,
        name: str,
        *,
        min_rank: int = 0,
        max_rank: int = 4,
        plain_rank: int = 2,
        low: int = 0,
        high: int | None = None,
    ) -> tuple[int, ...]:
        """Return a shape of any rank in the range, with each extent drawn on its own."""
        plain_rank = min(max(plain_rank, min_rank), max_rank)
        ranks = [plain_rank, *range(min_rank, max_rank + 1)]
        rank = self.option(f"rank of {name}", ranks, kind=Kind.RANK)
        return tuple(
            self.extent(f"{name}.shape[{axis}]", low=low, high=high) for axis in range(rank)
        )

    def dim(self, name: str, rank: int) -> int:
        """Return an axis of a tensor of this rank, which may be negative. Rank 0 takes 0 and -1."""
        rank = max(rank, 1)
        return self.option(name, [rank - 1, *range(-rank, rank)])

    def broadcastable(self, name: str, shape: Sequence[int]) -> tuple[int, ...]:
        """Return a shape that broadcasts to `shape`. The plain one is `shape` itself."""
        full = tuple(shape)
        forms = {"whole": full}
        if full:
            forms |= {"a scalar": (), "one element": (1,), "without its first axis": full[1:]}
        for axis in range(len(full)):
            forms[f"broadcast along axis {axis}"] = (*full[:axis], 1, *full[axis + 1 :])
        return self.option(f"shape of {name}", forms, kind=Kind.BROADCAST)

    def holding(self, choices: Mapping[str, Label]) -> "Draw":
        """Return a view of this draw in which these choices are made already."""
        view = copy.copy(self)
        view._choices = {**self._choices, **choices}
        return view

    def extreme_cotangents(self, patterns: Sequence[str]) -> None:
        """Let the cotangents follow these patterns of `specs.EXTREMES` too."""
        self.cotangent_extremes = tuple(patterns)

    def require(self, condition: bool) -> None:
        """Discard this combination of choices unless the condition holds."""
        if not condition:
            raise OutsideDomain
