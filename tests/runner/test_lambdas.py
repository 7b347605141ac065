"""Lambdas have names, files that call them all `<lambda>` still apply, and one may call exit."""

from dataclasses import replace

import pytest

from conformance.cli import main
from conformance.generator.recipe import Recipe
from conformance.storage import save_run
from tests.runner.project import Project

CHECKS = """
import sys, torch, conformance

def test_three():
    x = torch.randn(3, 4)
    conformance.check(lambda x: sys.exit(1), x)
    conformance.check(lambda x: torch.cos(x), x, profile="quick")
    conformance.check(lambda x: x * x.detach(), x, profile="quick")
"""
CASE = Recipe(0).id
KNOWN = f"""
[[known]]
op = "<lambda>"
test = "test_it.py::test_three (call 3)"
check = "gradient"
target = "x"
case = "{CASE}"
reason = "Half of it is stopped"
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("lambdas"))
    project.write("test_it.py", CHECKS)
    project.write("gradconform-known.toml", KNOWN)
    project.run("gradconform run test_it.py --jobs 1", status=1)
    return project


def test_a_kernel_that_exits_costs_one_verdict_and_a_known_failure_still_matches(project):
    run = project.stored()
    verdicts = {each.op: each.verdict for each in run.results}
    assert verdicts == {"exit (lambda)": "fail", "cos (lambda)": "pass", "detach (lambda)": "known"}
    assert run.complete and not run.warnings


@pytest.mark.slow
def test_a_stored_command_still_replays(project):
    line = f"gradconform replay <lambda> --test test_it.py::test_three --call 3 --case={CASE}"
    assert "FAIL detach (lambda)" in project.run(f"{line} --dtype float32", status=1).stdout


def test_a_diff_against_an_older_run_finds_nothing_new(project, capsys):
    run, old = project.stored(), project.folder / "old.json"
    save_run(replace(run, results=[replace(each, op="<lambda>") for each in run.results]), old)
    assert main(["diff", "--strict", str(old), str(project.folder / "reports")]) == 0
    assert "1 still failing" in capsys.readouterr().out
