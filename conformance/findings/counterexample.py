"""A failure together with the case that shows it."""

from dataclasses import dataclass, field

from conformance.declaration.draw import Label
from conformance.judging.case_result import Failure
from conformance.judging.evaluation import Evaluation


@dataclass(frozen=True)
class Counterexample:
    evaluation: Evaluation
    failure: Failure
    trigger: dict[str, Label] = field(default_factory=dict)  # what shrinking could not take away
    last_right: dict[str, int] = field(default_factory=dict)  # just below a triggering extent
    original: "Counterexample | None" = None  # before shrinking, where the error shows better

    @classmethod
    def find(cls, evaluation: Evaluation | None, key: tuple[str, str]) -> "Counterexample | None":
        """The case's failure of this check and target, if it has one."""
        if evaluation is None:
            return None
        return next((cls(evaluation, e) for e in evaluation.failures if e.key == key), None)
