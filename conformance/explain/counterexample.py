"""A failure together with the case that shows it."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, field

from conformance.checks.case_result import Failure, FailureKey
from conformance.checks.evaluation import Evaluation
from conformance.declaration.draw import Label
from conformance.generator.recipe import Recipe


@dataclass(frozen=True)
class Counterexample:
    """A failing case, and what shrinking and experiments have learnt about it."""

    evaluation: Evaluation
    failure: Failure
    trigger: dict[str, Label] = field(default_factory=dict)  # what shrinking could not take away
    original: "Counterexample | None" = None  # before shrinking
    # What experiments have confirmed of the trigger: clauses after "when", and whole sentences.
    conditions: Sequence[str] = ()
    remarks: Sequence[str] = ()
    named_extents: Set[str] = frozenset()  # those that the conditions speak of
    others: Sequence[Evaluation] = ()  # with other values; a pattern must hold there too
    control: Recipe | None = None  # a case without the trigger, which is right

    @classmethod
    def find(cls, evaluation: Evaluation | None, key: FailureKey) -> "Counterexample | None":
        """Return the case's failure of this check and target, if it has one."""
        if evaluation is None:
            return None
        matching = (failure for failure in evaluation.failures if failure.key == key)
        return next((cls(evaluation, failure) for failure in matching), None)
