"""The timeout is for one call of the kernel, however many a case makes."""

import pytest

from tests.runner.project import Project

CHECKS = """
import time

import torch

import conformance

SLOW_CALLS = iter(range(16))  # all are in the example's case


def unhurried(x):
    time.sleep(0.5 * (next(SLOW_CALLS, None) is not None))
    return x.sin()


def test_unhurried():
    conformance.assert_conforms(unhurried, torch.randn(3, 5), profile="quick")
"""


@pytest.mark.slow
def test_a_case_may_outlast_the_timeout(tmp_path):
    project = Project(tmp_path)
    project.write("unhurried_checks.py", CHECKS)
    project.run("gradconform run unhurried_checks.py --jobs 1 --timeout 5 --no-timings", status=0)
    assert [each.verdict for each in project.stored().results] == ["pass"]
