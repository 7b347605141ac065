"""Each mode catches its fault, blames nothing else, and passes the repaired twin."""

from operator import attrgetter

import pytest

from cases.faults.modes import MODE_PAIRS
from tests.reproducer.conftest import fork_server, run_script  # noqa: F401

by_name = attrgetter("name")
REPAIRED = {(each.repaired, str(each.options)): each for each in MODE_PAIRS}


@pytest.mark.parametrize("pair", MODE_PAIRS, ids=by_name)
def test_the_faulty_twin_fails_its_mode_alone(pair, run_script):  # noqa: F811
    outcome = pair.run(pair.faulty, profile="quick")
    assert {each.check for each in outcome.findings} == {pair.check}, str(outcome)
    if pair.check not in ("autocast", "compile"):  # one has no script, and one takes long
        assert "AssertionError: The " in run_script(outcome.findings[0].reproducer, absent=())


@pytest.mark.parametrize("pair", REPAIRED.values(), ids=by_name)
def test_the_repaired_twin_passes(pair):
    outcome = pair.run(pair.repaired, profile="quick")
    assert outcome.verdict == "pass" and pair.check in outcome.results[0].modes, str(outcome)
