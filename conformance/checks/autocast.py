"""`autocast`: right to bfloat16's precision, with the backward outside it as in training."""

from contextlib import suppress
from typing import Any

import torch

from conformance.boundary import Raised
from conformance.devices import kind_of
from conformance.dtypes import roundoff
from conformance.execution.dispatch import Interceptor, is_plain, tensors_in
from conformance.execution.graph import running_node
from conformance.execution.observation import rerun
from conformance.execution.wrapping import Wrapping, under_autocast
from conformance.judging.case_result import CaseResult, Failed, Failure, Passed
from conformance.judging.evaluation import Evaluation
from conformance.judging.modes import compare_with_plain, is_due, wrapped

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
    if not isinstance(result, Passed):
        return result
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
    return Failed([Failure("autocast", "recomputation", claim, detail=detail)])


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
