"""`memory`: whether a result depends on what `torch.empty` happened to return."""

import math

import torch

from conformance.checks.case_result import CaseResult, Failure, Passed, Symptom, result_of, subject
from conformance.checks.context import MEDIUM
from conformance.checks.evaluation import Evaluation
from conformance.execution.dispatch import Poison
from conformance.execution.observation import rerun
from conformance.oracles.mismatch import Mismatch, index_of, parts

_CAUSE = "Some entries come from a `torch.empty` that is never written there."


def run(evaluation: Evaluation) -> CaseResult:
    if not evaluation.options.poison or evaluation.size > MEDIUM:
        return Passed()
    case, poison = evaluation.case, evaluation.poison
    kernel = evaluation.context.kernel(case)
    poisoned = parts(rerun(kernel, case, mode=poison))
    if not poison.was_used or not any(each.isnan().any() for each in poisoned.values()):
        return Passed()
    zeroed, failures = parts(rerun(kernel, case, mode=Poison(0))), []
    for key, tensor in poisoned.items():
        if key not in zeroed or zeroed[key].shape != tensor.shape:
            continue
        if (leaked := tensor.isnan() & ~zeroed[key].isnan()).any():
            index = index_of(int(leaked.flatten().nonzero()[0]), tensor.shape)
            expected = {"with zeroed memory": zeroed[key][index].item()}
            shares = torch.where(leaked, math.inf, 0.0)
            mismatch = Mismatch(*key, tensor, index, expected, 0.0, shares=shares)
            claim = f"{subject(key)} holds uninitialised memory"
            failures.append(
                Failure("memory", key[1], claim, Symptom.POISONED, _CAUSE, mismatch=mismatch)
            )
    return result_of(failures, is_final=True)
