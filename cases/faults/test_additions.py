"""No excuse hides a fault: each stays caught when something unrelated is added to its kernel."""

import random
from functools import partial

import pytest

from cases.faults.additions import ADDITIONS, with_addition
from cases.faults.corpus import PAIRS
from tests.engine.kernels import run_unexplained


def _cases():
    """Yield each fault with each addition. CI takes a seeded sample of them."""
    generator = random.Random(0)
    for pair in PAIRS:
        drawn = int(generator.random() * 3 * len(ADDITIONS))  # one addition, for one fault in three
        for number, addition in enumerate(ADDITIONS):
            marks = () if number == drawn else pytest.mark.slow
            yield pytest.param(pair, addition, id=f"{pair.name} and {addition}", marks=marks)


@pytest.mark.parametrize(("pair", "addition"), list(_cases()))
def test_a_fault_stays_caught(pair, addition, monkeypatch):
    until_caught = partial(run_unexplained, until=lambda finding: finding.check == pair.check)
    monkeypatch.setattr("conformance.trial.supervisor", until_caught)
    pair = with_addition(pair, addition)
    outcome = pair.run(pair.faulty)
    assert pair.check in {finding.check for finding in outcome.findings}, str(outcome)
