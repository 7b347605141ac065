"""Rounding that flips a choice or is all of a gradient is no fault, and hides none."""

import pytest

from tests.compare.sensitive_models import against_float32


# With the pinned torch, rounding flips a choice at each of the seeds from 9 up.
@pytest.mark.parametrize(
    ("model", "seed"),
    [("centred", 0), ("encoder", 0), ("rectified", 13), ("experts", 9), ("experts", 28)],
)
def test_a_narrower_dtype_is_no_fault(model, seed):
    result = against_float32(model, seed)
    assert result.verdict == "pass" or (seed and result.verdict == "inconclusive"), str(result)


@pytest.mark.parametrize(
    ("model", "seed", "faults", "place"),
    [
        ("centred", 0, {"leaks": True}, "`bias`"),
        ("encoder", 0, {"rate": 2e-3}, "the optimizer"),
        ("rectified", 13, {"doubles": "4"}, "The backward of `4`"),
        ("experts", 6, {"doubles": "head"}, "The backward of `head`"),
    ],
)
def test_a_fault_is_still_found(model, seed, faults, place):
    result = against_float32(model, seed, **faults)
    assert result.verdict == "fail" and place in result.findings[0].message, str(result)
