"""Each reproducer of the fault corpus shows its fault, and is silent on the repaired twin.

pytest benchmarks/test_reproducers.py
"""

import pytest

from cases.faults.corpus import PAIRS
from tests.reproducer.conftest import fork_server, run_script  # noqa: F401
from tests.reproducer.corpus import assert_tells_twins_apart


@pytest.mark.parametrize("pair", PAIRS, ids=lambda pair: pair.name)
def test_with_its_reference(pair, run_script):  # noqa: F811
    assert_tells_twins_apart(pair, run_script)


@pytest.mark.parametrize(
    "pair", [each for each in PAIRS if each.check == "gradient"], ids=lambda pair: pair.name
)
def test_by_finite_differences(pair, run_script):  # noqa: F811
    assert_tells_twins_apart(pair, run_script, reference=None)
