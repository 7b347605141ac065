"""`vmap`: as one member of a batch, a call gives what it gives alone."""

from conformance.boundary import Raised
from conformance.checks.case_result import CaseResult, Passed
from conformance.checks.evaluation import Evaluation
from conformance.checks.in_modes import by_position, compare_with_plain, is_due
from conformance.checks.state import other_case
from conformance.execution.function import Answer
from conformance.execution.wrapping import Wrapping, in_a_batch, per_sample
from conformance.generator import axes
from conformance.trees import Tensors

_MEMBERS = 3


def run(evaluation: Evaluation) -> CaseResult:
    if not is_due(evaluation, "vmap"):
        return Passed()
    case, choices = evaluation.case, evaluation.case.recipe.choices
    arguments = axes.batchable(case.call)
    chosen = axes.subsets(arguments).get(str(choices.get(axes.BATCHED)), arguments)
    # Torch cannot write a batch into a tensor that has none.
    batched = [
        *chosen,
        *(each for each in evaluation.seen.written_in_forward if each in arguments),
    ]
    if not batched or (members := _other_members(evaluation, batched)) is None:
        return Passed()
    others = by_position(case, {name: [each[name] for each in members] for name in batched})
    axis = axes.BATCH_POSITIONS.get(str(choices.get(axes.BATCH_AXIS)), 0)
    if any(case.call.slots[name].spec.layouts is not None for name in batched):
        axis = 0  # on any other, each member would have strides that its domain rules out
    options = others, axis, case.recipe.seed % 2 * (_MEMBERS - 1)  # the first member, or the last
    if axes.MAPPED not in choices:
        return compare_with_plain(evaluation, Wrapping(in_a_batch, options), "under `vmap`")
    names = [name for name in evaluation.names if name in arguments]
    if evaluation.context.is_random or not (names and evaluation.seen.tracked):
        return Passed()
    wrapping = Wrapping(per_sample, options)
    return compare_with_plain(evaluation, wrapping, "as a per-sample gradient", names=names)


def _other_members(evaluation: Evaluation, batched: list[str]) -> list[Tensors] | None:
    """None unless a loop over them would work, and give results that can be stacked."""
    case, members = evaluation.case, []
    for number in range(1, _MEMBERS):
        other = other_case(case, number).inputs
        inputs = case.inputs | {name: other[name] for name in batched}
        try:
            answer = evaluation.context.kernel(case).answer(inputs, case.cotangents, case.wrt)
        except Raised:
            return None
        if not _is_alike(answer, evaluation.seen.answer):
            return None
        members.append(inputs)
    return members


def _is_alike(answer: Answer, plain: Answer) -> bool:
    """A NaN in one member would rightly reach the gradient of an input that all of them share."""
    shapes = [{name: each.shape for name, each in one.outputs.items()} for one in (answer, plain)]
    gradients = [each for each in answer.gradients.values() if each is not None]
    return shapes[0] == shapes[1] and all(each.isfinite().all() for each in gradients)
