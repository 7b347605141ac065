"""From an ordinary example, each fault is caught by its own check, and nothing right fails."""

from collections import Counter
from dataclasses import replace
from operator import attrgetter

import pytest

from cases.faults.corpus import PAIRS, RIGHT_KERNELS

by_name = attrgetter("name")

# Several pairs share one repaired twin, which is checked once for each dtype and option.
REPAIRED = {(pair.repaired, pair.arguments()[0].dtype, str(pair.options)): pair for pair in PAIRS}


@pytest.mark.parametrize("pair", PAIRS, ids=by_name)
def test_the_faulty_twin_fails_the_right_check(pair):
    outcome = pair.run(pair.faulty)
    assert outcome.verdict == "fail", str(outcome)
    assert pair.check in {finding.check for finding in outcome.findings}, str(outcome)


@pytest.mark.parametrize("pair", REPAIRED.values(), ids=by_name)
def test_the_repaired_twin_passes(pair):
    # benchmarks/test_scoreboard.py runs the default profile, over five seeds.
    outcome = pair.run(pair.repaired, profile="quick")
    assert outcome.verdict == "pass", str(outcome)


@pytest.mark.parametrize("right", RIGHT_KERNELS, ids=by_name)
def test_a_right_kernel_passes(right):
    outcome = right.run(right.kernel)
    assert outcome.verdict == "pass", str(outcome)
    assert right.note in "\n".join(outcome.notes)


def test_a_constant_that_requires_a_gradient_fails_and_is_told_how_to_be_declared():
    (right,) = [each for each in RIGHT_KERNELS if each.name == "kl_target"]
    logits, target = (each.requires_grad_() for each in right.arguments())
    marked = replace(right, example=lambda: (logits, target))
    (finding,) = marked.run(right.kernel, profile="quick").findings
    assert (finding.check, finding.target) == ("gradient", "target")
    assert "Domain(target=Floats(constant=True))" in finding.message


def test_each_reported_kind_is_also_tried_on_another_operator():
    reported = [pair for pair in PAIRS if pair.report]
    assert len({pair.report for pair in reported}) == 24
    assert {pair.kind for pair in reported} == {pair.kind for pair in PAIRS if not pair.report}
    assert max(Counter(map(by_name, [*PAIRS, *RIGHT_KERNELS])).values()) == 1
