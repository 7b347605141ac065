"""The fault corpus under our default check, beside the checks that kernel authors use today.

pytest benchmarks/test_scoreboard.py -n 2             # everything
pytest benchmarks/test_scoreboard.py -k seed0         # a part: a seed, a kernel or `unreferenced`
"""

import time
from functools import partial
from operator import attrgetter

import pytest
import torch

from benchmarks.scoreboard import ALONE, OURS, PROPERTY
from cases.faults.corpus import PAIRS, RIGHT_KERNELS
from cases.faults.peers import gradcheck_accepts, sum_backward_accepts

PEERS = {
    "gradcheck": gradcheck_accepts,
    "fast mode": partial(gradcheck_accepts, fast_mode=True),
    ".sum().backward()": sum_backward_accepts,
}
ROUNDS = [
    *(pytest.param(seed, True, id=f"seed{seed}") for seed in range(5)),
    pytest.param(0, False, id="unreferenced"),
]
_OUTCOMES = {}  # several pairs share one repaired twin


@pytest.fixture(scope="module", autouse=True)
def one_warm_core():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    PAIRS[0].run(PAIRS[0].repaired, profile="quick")  # the first call pays for imports
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def score(record_property, seed, has_reference):
    """Checks one kernel, and records whether we and each peer got it right."""

    def run(subject, kernel, role):
        key = kernel, subject.reference, subject.example, str(subject.options), seed, has_reference
        is_new, start = key not in _OUTCOMES, time.process_time()
        if is_new:
            _OUTCOMES[key] = subject.run(
                kernel, seed, **({} if has_reference else {"reference": None})
            )
        seconds, outcome = time.process_time() - start, _OUTCOMES[key]
        is_faulty = role == "faulty"
        checks = {finding.check for finding in outcome.findings}
        rejects = {
            OURS if has_reference else ALONE: subject.check in checks if is_faulty else bool(checks)
        }
        for name, accepts in PEERS.items() if has_reference else ():
            if subject.reference or accepts is not sum_backward_accepts:
                rejects[name] = not accepts(subject, kernel, seed)
        row = {"name": subject.name, "role": role, "rejects": rejects}
        if is_new and has_reference and role == "repaired":
            row["seconds"] = seconds
        record_property(PROPERTY, row)
        return outcome

    return run


@pytest.mark.parametrize(("seed", "has_reference"), ROUNDS)
@pytest.mark.parametrize("pair", PAIRS, ids=attrgetter("name"))
def test_pair(score, pair):
    faulty, repaired = score(pair, pair.faulty, "faulty"), score(pair, pair.repaired, "repaired")
    assert pair.check in {finding.check for finding in faulty.findings}, str(faulty)
    assert not repaired.findings, str(repaired)


@pytest.mark.parametrize(("seed", "has_reference"), ROUNDS)
@pytest.mark.parametrize("right", RIGHT_KERNELS, ids=attrgetter("name"))
def test_right_kernel(score, right, has_reference):
    if right.is_surrogate and not has_reference:
        pytest.skip("only a reference can say that a surrogate gradient is meant")
    outcome = score(right, right.kernel, "right")
    expected = {right.fails_alone} if right.fails_alone and not has_reference else set()
    assert {finding.check for finding in outcome.findings} == expected, str(outcome)
