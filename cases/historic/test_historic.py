"""The default profile finds every historic fault in its operator's ordinary domain."""

import pytest

from cases.historic.faults import CHARGES, FAULTS, put_on_trial
from cases.historic.rebuild import RIGHT

SLOW = (
    "euclidean_epsilon cumprod_underflow cumprod_cancellation affine_inverse_swapped unscale_early"
).split()
# Both tables, so that a fault without a charge fails instead of going untried.
NAMES = [
    pytest.param(name, marks=pytest.mark.slow if name in SLOW else ()) for name in CHARGES | FAULTS
]


@pytest.mark.parametrize("name", NAMES)
def test_found(name, on):
    assert FAULTS[name].domain is RIGHT[FAULTS[name].name].domain
    result, finding = put_on_trial(name, on=on)
    assert result.verdict == "fail" and finding, str(result)
