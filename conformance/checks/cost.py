"""The check of whether a generated case is too costly to judge, for its values."""

from contextlib import suppress

from conformance.boundary import Raised
from conformance.checks.case_result import CaseResult, Passed, Reason, Unjudged
from conformance.checks.evaluation import Evaluation
from conformance.execution.dispatch import Cost, Exhausted, Interceptor
from conformance.execution.observation import rerun

_FASTEST_PRIMITIVE = 1e-6  # seconds; the clock only says when a count is worth taking
_ELEMENTS = 1000  # that take as long as calling a primitive does
_LARGEST = 2**14  # elements; a larger case is slow for its size, which growth has allowed for


class _Meter(Interceptor):
    """An interceptor that breaks a run off once it has cost more than `patience`."""

    @property
    def is_exhausted(self) -> bool:
        return counted(self.cost) > self.patience


def counted(cost: Cost) -> float:
    """Return a cost in primitives, of which a large one counts as several."""
    return max(cost.calls, cost.elements / _ELEMENTS)


def check_cost(evaluation: Evaluation) -> CaseResult:
    """End a slow case as unjudged if one call of it runs too many primitives.

    A solver may not converge on generated values, or a grid may grow with them.
    """
    case, limit = evaluation.case, evaluation.context.most_primitives
    is_slow = evaluation.seen.seconds > limit * _FASTEST_PRIMITIVE and evaluation.size <= _LARGEST
    if not is_slow or evaluation.is_example:
        return Passed()
    meter = _Meter()
    meter.patience = limit
    with suppress(Raised, Exhausted):
        rerun(evaluation.kernel(), case, mode=meter)
    if not meter.is_exhausted:
        return Passed()
    evaluation.unreached.append(
        f"the cases in which one call costs over {limit:,.0f} primitives; `deep` has more room"
    )
    return Unjudged(Reason.COSTLY, is_final=True)
