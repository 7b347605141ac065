"""The terminal shows what a reader acts on, and the rest when it is asked to."""

from dataclasses import replace

from conformance.results import Refusal, Result
from tests.runner.project import Project

PASS = Result(
    "norm",
    "cpu",
    "float32",
    "pass",
    tried=100,
    judged=80,
    refusals=[Refusal("a rank", 5, "x (3,)"), Refusal("a layout", 9, "x (3, 4)")],
    rules={"repaired_broadcast": 53},
    unjudged={"the point is a kink": 6},
)
TWICE = """
import pytest, torch, conformance

def wave(x):
    if x.ndim > 9:
        return x
    return x.sin()

@pytest.mark.parametrize("width", [4, 5])
def test_wave(width):
    conformance.assert_conforms(wave, torch.randn(3, width), profile="quick")
"""


def test_the_cases_add_up_and_only_a_verbose_result_accounts_for_them():
    assert str(PASS).splitlines()[1:] == [
        "  cases: 100 tried, 80 judged, 14 refused, 6 proved nothing"
    ]
    for detail in ("repaired_broadcast 53", "refused 5: a rank", "6: the point is a kink"):
        assert detail in PASS.describe(verbose=True)


def test_the_commonest_refusal_is_shown_where_refusals_spoil_a_result():
    for result in (replace(PASS, verdict="inconclusive"), replace(PASS, judged=3)):
        assert "refused 9: a layout" in str(result) and "a rank" not in str(result)


def test_pytest_says_once_what_passes_did_not_reach(tmp_path):
    project = Project(tmp_path)
    project.write("test_twice.py", TWICE)
    lines = "pytest -n 1", "gradconform run test_twice.py -j 1 --verbose"
    plain, verbose = (run.communicate(timeout=600)[0] for run in [*map(project.start, lines)])
    assert "2 passed" in plain and plain.count("test_twice.py:6") == 1
    assert "passed, but not checked" in plain
    assert verbose.count("PASS wave") == verbose.count("test_twice.py:6") == 2
