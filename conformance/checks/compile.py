"""`compile`: the same answer from inductor, with dynamic shapes."""

from conformance.execution.compiling import compiling_apart
from conformance.execution.wrapping import Wrapping, compiled
from conformance.judging.case_result import CaseResult, Passed
from conformance.judging.evaluation import Evaluation
from conformance.judging.modes import compare_with_plain, is_due, wrapped


def run(evaluation: Evaluation) -> CaseResult:
    if not is_due(evaluation, "compile"):
        return Passed()
    context, wrapping = evaluation.context, Wrapping(compiled)
    with compiling_apart():
        if not context.compiled:
            context.compiled.append(compiled(context.operator.implementation))
        function = wrapped(evaluation, wrapping, context.compiled[0])
        return compare_with_plain(evaluation, wrapping, "under `torch.compile`", function=function)
