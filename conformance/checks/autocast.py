"""The check `autocast`, with the backward outside autocast as it is in training."""

from contextlib import suppress
from functools import partial
from typing import Any

import torch

from conformance.boundary import Raised
from conformance.checks.case_result import CaseResult, Failed, Failure, Passed
from conformance.checks.evaluation import Evaluation
from conformance.checks.in_modes import (
    compare_with_plain,
    facts_of_mode,
    in_place_of_kernel,
    is_due,
)
from conformance.devices import kind_of
from conformance.dtypes import roundoff
from conformance.execution.dispatch import Interceptor, is_plain, tensors_in
from conformance.execution.graph import running_node
from conformance.execution.observation import rerun
from conformance.execution.torch_function import TorchFunction
from conformance.execution.wrapping import under_autocast
from conformance.facts import Fact
from conformance.oracles.choices import FreeChoices
from conformance.oracles.distribution import Draws, draw_differently
from conformance.oracles.mismatch import Part
from conformance.oracles.problem import Problem

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution")
_ADVICE = "It then differentiates other values than the forward gave. Use `torch.amp.custom_bwd`."


def check_autocast(evaluation: Evaluation) -> CaseResult:
    """Check that the answer is right to bfloat16's precision, and recomputed in no other."""
    if not is_due(evaluation, "autocast"):
        return Passed()
    context = evaluation.context
    fn = under_autocast(context.operator.implementation, kind_of(context.device))
    function = in_place_of_kernel(evaluation, fn)
    least = max(roundoff(torch.bfloat16), evaluation.problem.arithmetic.least_roundoff)
    problem = evaluation.problem.at_roundoff(least)
    result = compare_with_plain(evaluation, function, "under autocast", problem=problem)
    if isinstance(result, Failed):
        return _with_its_choices(evaluation, function, problem, result)
    recomputation = _Recomputation()
    with suppress(Raised):
        rerun(function, evaluation.case, mode=recomputation)
    if not (product := recomputation.product):
        return result
    claim = f"The backward repeats in float32 the `{product}` that autocast has narrowed"
    facts = Fact.RECOMPUTED | facts_of_mode(evaluation, "autocast")
    return Failed([Failure("autocast", "recomputation", claim, detail=_ADVICE, facts=facts)])


def _with_its_choices(
    evaluation: Evaluation, function: TorchFunction, problem: Problem, result: Failed
) -> CaseResult:
    """Return the result, given that bfloat16 may select other scores and draw other numbers."""
    mismatches = [failure.mismatch for failure in result.failures if failure.mismatch]
    if not mismatches:
        return result
    case = evaluation.case
    run = partial(rerun, function, case)
    if problem.oracle is problem.model and (choices := FreeChoices.of(run)):
        problem = choices.followed_in(problem)
        followed = compare_with_plain(evaluation, function, "under autocast", problem=problem)
        if isinstance(followed, Passed) and evaluation.allows(Fact.FREE_CHOICE):
            return followed
    functions = function, evaluation.kernel()
    may_be_chance = evaluation.context.traits.is_random and mismatches[0].part is Part.OUTPUT
    if may_be_chance and draw_differently(functions, case.inputs):
        samples = Draws(functions, case.inputs, evaluation.seen.answer.outputs)
        largest = max(mismatch.allowed for mismatch in mismatches)
        allowed = dict.fromkeys(problem.truth.outputs, 2 * largest)
        is_constant = any(samples.are_constant([mismatch.name]) for mismatch in mismatches)
        if not (is_constant or samples.difference(allowed)):
            return Failed([failure.having(Fact.OTHER_DRAWS) for failure in result.failures])
    return result


class _Recomputation(Interceptor):
    """An interceptor that finds a float32 product in the backward that was bfloat16 before."""

    is_counting = False

    def __init__(self) -> None:
        super().__init__()
        self.product = ""  # the name of its primitive, once one is found
        self._narrowed: list[tuple[str, list[torch.Tensor]]] = []  # the forward's, with operands

    def intercept(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name in _PRODUCTS:
            self._note(name, [operand for operand in tensors_in(args) if is_plain(operand)])
        return self.run(primitive, *args, **kwargs)

    def _note(self, name: str, operands: list[torch.Tensor]) -> None:
        real = [operand for operand in operands if not operand.is_complex()]
        if not operands or any(len(operand.unique()) <= 1 for operand in real):
            return  # a constant operand might equal another by chance
        is_backward = running_node() is not None
        if not is_backward and operands[0].dtype == torch.bfloat16:
            self._narrowed.append((name, [operand.clone() for operand in operands]))
        elif is_backward and operands[0].dtype == torch.float32:
            rounded = [operand.bfloat16() for operand in operands]
            for earlier_name, earlier in self._narrowed:
                if earlier_name == name and all(map(torch.equal, earlier, rounded)):
                    self.product = name
