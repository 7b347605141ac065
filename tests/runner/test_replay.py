"""A replay repeats a failure exactly, whatever drew the test's example."""

import re

from tests.runner.project import Project

UNSEEDED = """
import random, numpy, pytest, torch, helper, kernels

ON_IMPORT = torch.randn(3, 4)

@pytest.fixture(scope="session")
def shared():
    return torch.randn(3, 4)

def test_earlier(shared):
    torch.randn(7), random.random(), numpy.random.rand()

def test_drawn(shared):
    x = ON_IMPORT + shared + torch.randn(3, 4) + random.random() + numpy.random.rand()
    helper.verify(kernels.lopsided, x)

def test_own_generator():
    x = torch.randn(3, 4) * (1 + numpy.random.default_rng().random())
    helper.verify(kernels.doubled, x)
"""
HELPER = """
import conformance

def verify(kernel, x):
    conformance.assert_conforms(kernel, x, profile="quick")
"""
OTHER = """
import random

random.seed(3)
EXPECTED = random.Random(3).random()

def test_its_own_seed_holds():
    assert random.random() == EXPECTED
"""


def test_a_replay_has_the_numbers_of_the_run_or_says_why_not(tmp_path):
    project = Project(tmp_path)
    project.write("test_unseeded.py", UNSEEDED)
    project.write("helper.py", HELPER)
    project.run("pytest --gradconform-out reports --gradconform-seed 7", status=1)
    findings = {result.op: result.findings[0] for result in project.stored().results}
    drawn, own = findings["lopsided"], findings["doubled"]
    replays = [project.start(finding.replay) for finding in (drawn, own)]
    of_drawn, of_own = (replay.communicate(timeout=600)[0] for replay in replays)
    assert re.search(r"^at \[.*", str(drawn), re.MULTILINE)[0] in of_drawn
    assert "another example" not in of_drawn and "another example" in of_own
    assert "gradconform replay" not in of_drawn


def test_with_no_seed_plain_pytest_seeds_only_the_files_that_name_the_package(tmp_path):
    project = Project(tmp_path)
    project.write("pyproject.toml", "[tool.gradconform]\n")
    project.write("test_other.py", OTHER)
    project.write("test_ours.py", f"import conformance\n{OTHER.replace('==', '!=')}")
    assert "2 passed" in project.run("pytest", status=0).stdout
