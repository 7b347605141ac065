"""A deselected check, a known crash and a dying worker hide no failure from pytest."""

import pytest

from conformance.generator.recipe import Recipe
from tests.runner.project import Project

CHECKS = """
import torch, conformance, kernels

def test_deselected_last():
    outcome = conformance.check(kernels.lopsided, kernels.example())
    conformance.check(kernels.square, kernels.example().double())
    assert outcome.verdict == "pass"

def wrong_at_23(x):  # as text, or the search would try that size itself
    return kernels.doubled(x) if str(x.shape[-1]) == "23" else kernels.square(x)

def test_crash_has_become_a_wrong_answer():
    conformance.assert_conforms(wrong_at_23, kernels.example())
"""
DIES_AT_THE_END = """
import os, pytest

@pytest.hookimpl(wrapper=True)
def pytest_runtestloop(session):
    outcome = yield
    if os.environ.get("PYTEST_XDIST_WORKER") == "gw0":
        os._exit(1)
    return outcome
"""
KNOWN = f"""
[[known]]
op = "wrong_at_23"
check = "crash"
case = "{Recipe(0, {"x.shape[1]": 23}).id}"
reason = "It used to crash"

[[known]]
op = "square"
device = "npu"
check = "layout"
case = "{Recipe(0).id}"
reason = "This build of torch has no such device"
"""


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("project"))
    project.write("test_it.py", CHECKS)
    project.write("conftest.py", DIES_AT_THE_END)
    project.write("gradconform-known.toml", KNOWN)
    options = "--gradconform-out reports --gradconform-dtype float32 --gradconform-profile quick"
    stdout = project.run(f"pytest -n 1 {options}", status=1).stdout
    return project.stored(), stdout


def test_a_deselected_check_does_not_turn_an_earlier_failure_into_a_skip(finished):
    assert "FAILED test_it.py::test_deselected_last" in finished[1]


def test_a_known_crash_that_now_answers_wrongly_fails(finished):
    (result,) = (result for result in finished[0].results if result.op == "wrong_at_23")
    assert (result.verdict, len(result.fixed)) == ("fail", 1)
    assert result.findings[0].case_id == result.fixed[0].case_id


def test_a_worker_that_dies_after_its_tests_leaves_the_run_incomplete(finished):
    assert not finished[0].complete


def test_the_terminal_does_not_ask_for_other_devices(finished):
    assert "judged." in finished[1] and "No device but" not in finished[1]
