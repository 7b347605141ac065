"""A failure together with the case that shows it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from conformance.checks.case_result import Failure, FailureKey
from conformance.checks.evaluation import Evaluation
from conformance.declaration.draw import Label
from conformance.generator.case import Case
from conformance.generator.recipe import Choices, Recipe


class Removal(NamedTuple):
    """The change to a recipe that takes one choice away."""

    drops: list[str]
    sets: Choices


@dataclass
class ShrinkingNotes:
    """What shrinking has seen. Each note is from one seed, so experiments must confirm it."""

    unshortened: Recipe  # the failing case before its extents were shortened
    removals: dict[str, Removal] = field(default_factory=dict)  # that took the failure away too
    right_when_shorter: set[str] = field(default_factory=set)  # extents


class Condition(NamedTuple):
    """What a message says of one part of a trigger, once experiments have confirmed it."""

    clause: str = ""  # that follows "when"
    axes: Sequence[str] = ()  # the extents that it speaks of
    remark: str = ""  # a whole sentence


@dataclass(frozen=True)
class Counterexample:
    """A failing case, and what shrinking and experiments have learnt about it."""

    evaluation: Evaluation
    failure: Failure
    trigger: dict[str, Label] = field(default_factory=dict)  # what shrinking could not take away
    before_shrinking: "Counterexample | None" = None
    notes: ShrinkingNotes | None = None  # none if no shrinking was tried
    conditions: Sequence[Condition] = ()
    others: Sequence[Evaluation] = ()  # with other values; a pattern must hold there too
    control: Recipe | None = None  # a case without the trigger, which is right

    @property
    def case(self) -> Case:
        return self.evaluation.case

    @property
    def original(self) -> "Counterexample":
        """Return the counterexample as the search found it."""
        return self.before_shrinking or self

    @property
    def clauses(self) -> list[str]:
        return [condition.clause for condition in self.conditions if condition.clause]

    @classmethod
    def find(cls, evaluation: Evaluation | None, key: FailureKey) -> "Counterexample | None":
        """Return the case's failure of this check and target, if it has one."""
        if evaluation is None:
            return None
        matching = (failure for failure in evaluation.failures if failure.key == key)
        return next((cls(evaluation, failure) for failure in matching), None)
