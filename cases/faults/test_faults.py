"""From an ordinary example, each fault is caught by its own check, and nothing right fails."""

from collections import Counter
from dataclasses import replace
from operator import attrgetter

import pytest

from cases.faults.corpus import PAIRS, RIGHT_KERNELS

pytestmark = pytest.mark.slow  # CI names this file
by_name = attrgetter("name")

# Several pairs share one repaired twin, which is checked once for each distinct call.
REPAIRED = {(p.repaired, p.reference, p.example, str(p.options)): p for p in PAIRS}


@pytest.fixture
def profile(on):
    """Of the right kernels. The simulated device is slow, and rounds as the CPU does."""
    return "quick" if on == "sim" else "default"


@pytest.mark.parametrize("pair", PAIRS, ids=by_name)
def test_the_faulty_twin_fails_the_right_check(pair, on, stop_at):
    stop_at(pair.check)
    outcome = pair.run(pair.faulty, on=on)
    assert outcome.verdict == "fail", str(outcome)
    assert pair.check in {finding.check for finding in outcome.findings}, str(outcome)


@pytest.mark.parametrize("pair", REPAIRED.values(), ids=by_name)
def test_the_repaired_twin_passes(pair, on, profile):
    outcome = pair.run(pair.repaired, on=on, profile=profile)
    assert outcome.verdict == "pass", str(outcome)


@pytest.mark.parametrize("right", RIGHT_KERNELS, ids=by_name)
def test_a_right_kernel_passes(right, on, profile):
    outcome = right.run(right.kernel, on=on, profile=profile)
    assert outcome.verdict == "pass", str(outcome)
    assert right.note in str(outcome)


@pytest.mark.parametrize("is_marked", [False, True])
def test_a_target_with_no_gradient_fails_and_is_told_how_to_be_declared(is_marked):
    (right,) = [each for each in RIGHT_KERNELS if each.name == "kl_target"]
    example = tuple(each.requires_grad_(is_marked) for each in right.arguments())
    (finding,) = replace(right, example=lambda: example).run(right.kernel, profile="quick").findings
    assert (finding.check, finding.target) == ("gradient", "target")
    assert finding.declaration == "domain=Domain(target=Floats(constant=True))"


def test_no_two_kernels_share_a_name():
    # The benchmarks file their outcomes by name, so one would hide the other.
    uses = Counter(map(by_name, [*PAIRS, *RIGHT_KERNELS]))
    assert [name for name, count in uses.items() if count > 1] == []
