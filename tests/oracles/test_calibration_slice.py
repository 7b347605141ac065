"""A fixed slice of the calibration benchmark: each family once, in turn in each dtype."""

import pytest
import torch

from benchmarks.calibration.kernels import FAMILIES
from benchmarks.calibration.scoring import PEERS, Point, check_fails, planted

POINTS = [index + len(FAMILIES) * (index % 3) for index in range(len(FAMILIES))]
# Catches among 48 kernels, or 12 for a fault in one entry. At 4u there are none to hold.
MEASURED = {"all by 16u": 19, "all by 64u": 40, "one by 256u": 10}
MARGIN = 1  # another processor may round a borderline case the other way


@pytest.fixture(scope="module")
def scores():
    return [score for number in POINTS for score in Point(number).scores()]


def test_no_correct_kernel_raises_an_alarm(scores):
    assert [score.label for score in scores if score.alarms["gradconform"]] == []


def times_caught(scores, rule, fault):
    return sum(score.caught[rule].get(fault, False) for score in scores)


@pytest.mark.parametrize("fault", MEASURED)
def test_a_planted_fault_is_caught_as_often_as_measured(scores, fault):
    ours = times_caught(scores, "gradconform", fault)
    assert ours >= MEASURED[fault] - MARGIN
    assert ours > times_caught(scores, "allclose", fault)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("fault", ["all by 1u", "all by 4u", "all by 16u", "one by 256u"])
def test_the_stand_in_for_assert_close_agrees_with_it(dtype, fault):
    truth = torch.linspace(-50, 50, 33, dtype=torch.float64)
    got = planted(truth.to(dtype), fault)
    try:
        torch.testing.assert_close(got, truth.to(dtype))
    except AssertionError:
        assert PEERS["assert_close"](got, truth, None)
    else:
        assert not PEERS["assert_close"](got, truth, None)


def test_a_check_fails_for_the_planted_factor_alone():
    assert check_fails(FAMILIES[0], torch.float32, 64)
    assert not check_fails(FAMILIES[0], torch.float32, 0)
