"""`autocast`: right to bfloat16's precision, with the backward outside it as in training."""

from contextlib import suppress
from functools import partial
from typing import Any

import torch

from conformance.boundary import Raised
from conformance.checks.case_result import CaseResult, Failed, Failure, Passed
from conformance.checks.evaluation import Evaluation
from conformance.checks.in_modes import compare_with_plain, facts_of_mode, is_due, wrapped
from conformance.devices import kind_of
from conformance.dtypes import roundoff
from conformance.execution.dispatch import Interceptor, is_plain, tensors_in
from conformance.execution.graph import running_node
from conformance.execution.observation import rerun
from conformance.execution.wrapping import Wrapping, under_autocast
from conformance.facts import Fact
from conformance.oracles.choices import FreeChoices
from conformance.oracles.distribution import Draws, draw_differently
from conformance.oracles.mismatch import Part
from conformance.oracles.problem import Problem

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution")


def run(evaluation: Evaluation) -> CaseResult:
    if not is_due(evaluation, "autocast"):
        return Passed()
    wrapping, plain = (
        Wrapping(under_autocast, (kind_of(evaluation.context.device),)),
        evaluation.problem,
    )
    problem = plain.at_roundoff(max(roundoff(torch.bfloat16), plain.arithmetic.least_roundoff))
    result = compare_with_plain(evaluation, wrapping, "under autocast", problem=problem)
    if isinstance(result, Failed):
        return _with_its_choices(evaluation, wrapping, problem, result)
    recomputation = _Recomputation()
    with suppress(Raised):
        rerun(wrapped(evaluation, wrapping), evaluation.case, mode=recomputation)
    if not recomputation.found:
        return result
    claim = (
        f"The backward repeats in float32 the `{recomputation.found}` that autocast has narrowed"
    )
    detail = (
        "It then differentiates other values than the forward gave. Use `torch.amp.custom_bwd`."
    )
    facts = Fact.RECOMPUTED | facts_of_mode(evaluation, "autocast")
    return Failed([Failure("autocast", "recomputation", claim, detail=detail, facts=facts)])


def _with_its_choices(
    evaluation: Evaluation, wrapping: Wrapping, problem: Problem, result: Failed
) -> CaseResult:
    """Return the result, given that bfloat16 may select other scores and draw other numbers."""
    if not (mismatches := [each.mismatch for each in result.failures if each.mismatch]):
        return result
    context, is_forward = evaluation.context, mismatches[0].part is Part.OUTPUT
    run = partial(rerun, wrapped(evaluation, wrapping), evaluation.case)
    if problem.oracle is problem.model and (choices := FreeChoices.of(run)):
        problem = choices.followed_in(problem)
        followed = compare_with_plain(evaluation, wrapping, "under autocast", problem=problem)
        if isinstance(followed, Passed) and evaluation.allows(Fact.FREE_CHOICE):
            return followed
    functions = wrapped(evaluation, wrapping), context.kernel(evaluation.case)
    if context.is_random and is_forward and draw_differently(functions, evaluation.case.inputs):
        samples = Draws(functions, evaluation.case.inputs, evaluation.seen.answer.outputs)
        allowed = dict.fromkeys(problem.truth.outputs, 2 * max(e.allowed for e in mismatches))
        is_constant = any(samples.are_constant([each.name]) for each in mismatches)
        if not (is_constant or samples.difference(allowed)):
            return Failed([each.having(Fact.OTHER_DRAWS) for each in result.failures])
    return result


class _Recomputation(Interceptor):
    """Finds a product of the backward whose operands round to those of one in the forward."""

    is_counting = False

    def __init__(self) -> None:
        super().__init__()
        self.found = ""
        self._narrowed: list[tuple[str, list[torch.Tensor]]] = []

    def intercept(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        operands = (
            [each for each in tensors_in(args) if is_plain(each)] if name in _PRODUCTS else []
        )
        is_telling = operands and all(
            len(each.unique()) > 1 for each in operands if not each.is_complex()
        )
        is_backward = running_node() is not None
        if is_telling and not is_backward and operands[0].dtype == torch.bfloat16:
            self._narrowed.append((name, [each.clone() for each in operands]))
        elif is_telling and is_backward and operands[0].dtype == torch.float32:
            rounded = [each.bfloat16() for each in operands]
            if any(k == name and all(map(torch.equal, v, rounded)) for k, v in self._narrowed):
                self.found = name
        return self.run(primitive, *args, **kwargs)
