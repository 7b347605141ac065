"""The checks that call the kernel with inputs that autograd tracks in another way than usual."""

from contextlib import suppress

from conformance.boundary import Raised
from conformance.checks.case_result import CaseResult, Passed, Symptom, failure_of, result_of
from conformance.checks.evaluation import Evaluation
from conformance.declaration.draw import Guess
from conformance.execution.function import Function, require_outputs
from conformance.execution.observation import rerun
from conformance.facts import Fact
from conformance.generator.axes import values_axis
from conformance.oracles.mismatch import Mismatch

_TWICE = "The backward both writes its `.grad` and returns the gradient, so it is counted twice."
_RIGHT_IF_TRACKED = "When every input requires a gradient, it is right."


def check_leaves(evaluation: Evaluation) -> CaseResult:
    """Return a failure for each argument whose `.grad` the backward both writes and returns.

    Arguments are usually not leaves, and there such a write reaches nothing. On a leaf it counts.
    """
    context, case = evaluation.context, evaluation.case
    written = evaluation.seen.written_gradients.intersection(evaluation.names)
    names = sorted(name for name in written if case.call.slots[name].role == "argument")
    if context.style.leaves or not (names and _is_due(evaluation)):
        return Passed()
    failures = []
    with suppress(Raised):  # a kernel that works in place refuses leaves
        answer = rerun(context.with_style(leaves=True).kernel(case), case)
        for mismatch in evaluation.problem.assess_gradients(answer, names).wrong:
            predicate = "is wrong if that is a leaf"
            failures.append(failure_of("gradient", mismatch, predicate, Symptom.VALUE, _TWICE))
    return result_of(failures)


def check_without_gradients(evaluation: Evaluation) -> CaseResult:
    """Return a failure for each output that is wrong if no input requires a gradient."""
    context, case = evaluation.context, evaluation.case
    if not (context.style.needs_graph and _is_due(evaluation)):
        return Passed()
    if any(name.startswith(values_axis("")) for name in case.effective):
        return Passed()  # the two paths are two formulas, which may part at a zero or at a tie
    wrong = _wrong_outputs(evaluation, context.with_style(needs_graph=False).kernel(case))
    if wrong and context.operator.framework and _wrong_outputs(evaluation, context.reference(case)):
        return Passed()  # the reference makes the same distinction
    failures = []
    for mismatch in wrong:
        # A mask of our own making may hide a whole row, for which one path defines no value.
        is_undefined = Guess.INVENTED in case.call.guesses and not mismatch.is_finite
        state = "not finite" if is_undefined else "wrong"
        predicate = f"is {state} if no input requires a gradient"
        failure = failure_of("subset", mismatch, predicate, detail=_RIGHT_IF_TRACKED)
        failures.append(failure.having(Fact.of(NOT_FINITE=is_undefined)))
    return result_of(failures)


def _is_due(evaluation: Evaluation) -> bool:
    return evaluation.options.state and evaluation.can_repeat and evaluation.is_sound


def _wrong_outputs(evaluation: Evaluation, function: Function) -> list[Mismatch]:
    """Return the outputs of a forward with no graph that are not the oracle's."""
    with suppress(Raised):  # a forward may insist on a gradient
        outputs, problem = function.outputs(evaluation.case.inputs), evaluation.problem
        require_outputs(outputs, problem.truth.outputs)
        return problem.assess_outputs({name: outputs[name] for name in problem.truth.outputs}).wrong
    return []
