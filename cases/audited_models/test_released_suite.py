"""The tests that entmax ships, unedited."""

import pytest
import torch
from entmax import budget_bisect

from tests.runner.project import Project


def test_the_audit_finds_its_one_fault(tmp_path):
    project = Project(tmp_path)
    options = "--gradconform-profile quick --gradconform-out reports"
    printed = project.run(f"pytest --pyargs entmax --gradconform-audit {options}", status=1).stdout
    verdicts = {each.op: each.verdict for each in project.stored().results}
    assert "127 passed" in printed and len(verdicts) == 11
    assert {k: v for k, v in verdicts.items() if v != "pass"} == {"BudgetBisectFunction": "fail"}


def test_that_fault_without_the_checker():
    y = budget_bisect(torch.randn(4, 6, requires_grad=True), 2, dim=1)
    with pytest.raises(IndexError):
        y.square().sum().backward()
