"""`checkpoint`: the same answer when the forward is run again for the backward."""

from conformance.checks.case_result import CaseResult, Passed
from conformance.checks.evaluation import Evaluation
from conformance.checks.in_modes import compare_with_plain, is_due
from conformance.execution.wrapping import Wrapping, checkpointed


def run(evaluation: Evaluation) -> CaseResult:
    if not is_due(evaluation, "checkpoint"):
        return Passed()
    seen, slots = evaluation.seen, evaluation.case.call.slots
    if seen.freed or any(slots[name].role == "argument" for name in seen.written_in_forward):
        evaluation.unreached.append("`checkpoint` where the forward overwrites its input")
        return Passed()
    result: CaseResult = Passed()
    for is_reentrant in (False, True) if seen.tracked else (False,):
        wrapping = Wrapping(checkpointed, (is_reentrant,), uses_backward=is_reentrant)
        circumstance = f"under a checkpoint with use_reentrant={is_reentrant}"
        if not isinstance(result := compare_with_plain(evaluation, wrapping, circumstance), Passed):
            break
    return result
