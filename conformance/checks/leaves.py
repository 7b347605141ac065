"""`gradient`: a backward that writes an argument's `.grad` must not return that gradient too.

Arguments are usually not leaves, and there such a write reaches nothing. On a leaf it counts.
"""

from contextlib import suppress
from dataclasses import replace

from conformance.boundary import Raised
from conformance.checks.case_result import CaseResult, Failure, Passed, Symptom, result_of, subject
from conformance.checks.evaluation import Evaluation
from conformance.execution.observation import rerun

_CAUSE = "The backward both writes its `.grad` and returns the gradient, so it is counted twice."


def run(evaluation: Evaluation) -> CaseResult:
    context, case = evaluation.context, evaluation.case
    written = evaluation.seen.written_gradients.intersection(evaluation.names)
    names = [name for name in written if case.call.slots[name].role == "argument"]
    is_due = evaluation.options.state and evaluation.can_repeat and evaluation.is_sound
    if context.style.leaves or not (names and is_due):
        return Passed()
    on_leaves = replace(context, style=replace(context.style, leaves=True))
    failures = []
    with suppress(Raised):  # a kernel that works in place refuses leaves
        answer = rerun(on_leaves.kernel(case), case)
        for each in evaluation.problem.assess_gradients(answer, sorted(names)).wrong:
            claim = f"{subject((each.part, each.name))} is wrong if that is a leaf"
            failures.append(
                Failure("gradient", each.name, claim, Symptom.VALUE, _CAUSE, mismatch=each)
            )
    return result_of(failures)
