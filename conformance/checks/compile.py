"""`compile`: the same answer from inductor, with dynamic shapes."""

from conformance.checks.case_result import CaseResult, Passed
from conformance.checks.evaluation import Evaluation
from conformance.checks.in_modes import compare_with_plain, is_due, wrapped
from conformance.execution.wrapping import Wrapping, compiled, compiling_apart


def run(evaluation: Evaluation) -> CaseResult:
    if not is_due(evaluation, "compile"):
        return Passed()
    context, wrapping = evaluation.context, Wrapping(compiled)
    with compiling_apart():
        if context.memo.compiled_kernel is None:
            context.memo.compiled_kernel = compiled(context.operator.implementation)
        function = wrapped(evaluation, wrapping, context.memo.compiled_kernel)
        return compare_with_plain(evaluation, wrapping, "under `torch.compile`", function=function)
