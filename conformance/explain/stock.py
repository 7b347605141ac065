"""Finding out whether a wrong value comes from one of torch's own operators."""

from contextlib import suppress
from typing import Any

import torch

from conformance.boundary import Raised
from conformance.checks.case_result import Failure
from conformance.checks.diagnosis import is_right
from conformance.checks.evaluation import Evaluation
from conformance.dtypes import ALL, widen
from conformance.execution.dispatch import Interceptor, is_custom_operator, is_plain, tensors_in
from conformance.execution.observation import rerun
from conformance.trees import map_tensors

_MOST_SUSPECTS = 32  # primitives that are corrected in turn; each costs a call


class _Corrector(Interceptor):
    """An interceptor that gives one primitive the result that it has in contiguous float64."""

    def __init__(self, suspect: str) -> None:
        super().__init__()
        self._suspect = suspect

    def intercept(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name != self._suspect or is_custom_operator(primitive):
            return self.run(primitive, *args, **kwargs)
        wide_args, wide_kwargs = map_tensors(_wide_copy, (args, kwargs))
        result = self.run(primitive, *args, **kwargs)
        exact = self.run(primitive, *wide_args, **wide_kwargs)
        for tensor, corrected in zip(tensors_in(result), tensors_in(exact), strict=False):
            if tensor.dtype in ALL and tensor.shape == corrected.shape:
                self.run(tensor.copy_, corrected)
        return result


def _wide_copy(value: torch.Tensor) -> torch.Tensor:
    if not is_plain(value):
        return value
    wide = widen(value) if value.dtype in ALL else value
    return wide.clone(memory_format=torch.contiguous_format)


def stock_fault(evaluation: Evaluation, failure: Failure) -> str:
    """Return a sentence that blames torch, if the reference fails alike and one operator is why."""
    context, case = evaluation.context, evaluation.case
    problem, mismatch = failure.problem, failure.mismatch
    if not (context.operator.framework and problem and mismatch) or mismatch.is_of_wide_run:
        return ""
    in_reference, in_kernel = Interceptor(), Interceptor()
    with suppress(Raised):
        if is_right(problem, rerun(context.eager(case), case, mode=in_reference), mismatch):
            return ""
        if is_right(problem, rerun(context.kernel(case), case, mode=in_kernel), mismatch):
            return ""  # watching it has cured it already
    shared = [name for name in in_kernel.primitives if name in in_reference.primitives]
    for name in list(dict.fromkeys(shared))[:_MOST_SUSPECTS]:
        with suppress(Raised):
            answer = rerun(context.kernel(case), case, mode=_Corrector(name))
            if is_right(problem, answer, mismatch):
                return (
                    f"This is torch's fault: the wrong value comes from its `aten.{name}`, "
                    "and the reference, which uses that too, is as wrong in this call."
                )
    return ""
