"""Whether a generated case is too costly to judge, as where a solver does not converge."""

from contextlib import suppress

from conformance.boundary import Raised
from conformance.execution.dispatch import Interceptor
from conformance.execution.observation import rerun
from conformance.facts import Fact
from conformance.judging.case_result import CaseResult, Passed, Reason, Unjudged
from conformance.judging.evaluation import Evaluation

_FASTEST_PRIMITIVE = 1e-6  # seconds; the clock only says when a count is worth taking
_LARGEST = 2**14  # elements; a larger case is slow for its size, which growth has allowed for


def run(evaluation: Evaluation) -> CaseResult:
    case, limit = evaluation.case, evaluation.context.most_primitives
    is_slow = evaluation.seen.seconds > limit * _FASTEST_PRIMITIVE and evaluation.size <= _LARGEST
    if not is_slow or Fact.EXAMPLE in evaluation.facts:
        return Passed()
    meter = Interceptor()
    meter.patience = limit
    with suppress(Raised):
        rerun(evaluation.context.kernel(case), case, mode=meter)
    if not meter.is_exhausted:
        return Passed()
    evaluation.unreached.append(
        f"the cases in which one call runs over {limit:,.0f} primitives; `deep` has more room"
    )
    return Unjudged(Reason.COSTLY, is_final=True)
