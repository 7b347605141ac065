"""Whether a case that passes is free of an error, or only hides it within its allowance.

An error near its allowance fails in some cases and passes in others, by luck alone.
"""

from contextlib import suppress

import torch

from conformance.boundary import Raised
from conformance.checks.case_result import Failure
from conformance.checks.evaluation import Evaluation
from conformance.dtypes import roundoff, widen
from conformance.oracles.allowance import slope_of
from conformance.oracles.mismatch import is_factor, parts

_MOSTLY_A_FACTOR = 0.7  # the cosine between an error and the truth


def has_error(evaluation: Evaluation, failure: Failure) -> bool | None:
    """Return whether the case has the failure's error, shown or not, or None if it cannot tell."""
    if (shows := evaluation.shows(failure)) is not False:
        return shows
    if mismatch := is_of_coarse_differences(failure) and failure.mismatch:
        error = abs(mismatch.bias or mismatch.error / (mismatch.true_size or mismatch.error))
        resolutions = evaluation.measurement.resolutions if evaluation.measurement else {}
        return None if error < 1 and error < 2 * resolutions.get(mismatch.name, 1) else False
    return _has_same_bias(evaluation, failure)


def is_of_coarse_differences(failure: Failure) -> bool:
    """Return whether finite differences found it in half precision, where they resolve little."""
    mismatch, problem = failure.mismatch, failure.problem
    if not (problem and mismatch and mismatch.is_of_wide_run and mismatch.is_finite):
        return False
    return mismatch.error > 0 and roundoff(problem.model.precision) > roundoff(torch.float32)


def _has_same_bias(evaluation: Evaluation, failure: Failure) -> bool:
    """Return whether a case that passes leans as the failing one does."""
    mismatch = failure.mismatch
    if not (failure.problem and mismatch and mismatch.is_marginal and evaluation.has_run):
        return False
    if mismatch.got is None or mismatch.truth is None or mismatch.is_of_wide_run:
        return False
    if mismatch.bias is None and not is_factor(mismatch.got, mismatch.truth, _MOSTLY_A_FACTOR):
        return False
    key = mismatch.part, mismatch.name
    with suppress(Raised):
        got, truth = (
            parts(evaluation.seen.answer).get(key),
            parts(evaluation.problem.truth).get(key),
        )
        if got is not None and truth is not None and got.shape == truth.shape and got.numel():
            return bool(_bias(got, truth) / _bias(mismatch.got, mismatch.truth) > 1 / 2)
    return False


def _bias(got: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
    return slope_of(widen(got) - widen(truth).to(got.device), widen(truth).to(got.device))
