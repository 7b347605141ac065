"""A user's tests, known failures and replay commands, and the guide, still work as written."""

import re
import sys
from xml.etree import ElementTree

import pytest

from tests.released.frozen import FIRST, SECOND, read_json, users_project

RESULTS = read_json(FIRST / "results.json")["results"]
FINDINGS = {result["op"]: finding for result in RESULTS for finding in result.get("findings", [])}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return users_project(tmp_path_factory.mktemp("released"), FIRST)


def test_the_program_passes_with_its_three_failures_known_and_none_stale(project):
    options = "--known-failures known.toml --strict --junit-xml junit.xml --jobs 1"
    project.run(f"gradconform run test_program.py {options}", status=0)
    suite = ElementTree.parse(project.folder / "junit.xml").find("testsuite")
    counts = [suite.get(each) for each in ("tests", "failures", "errors", "skipped")]
    assert counts == ["4", "0", "0", "0"]

    run = project.stored()
    assert run.complete
    assert run.warnings == []
    verdicts = {result.op: result.verdict for result in run.results}
    assert verdicts == {"loss": "pass", "sine": "pass"} | dict.fromkeys(FINDINGS, "known")
    known = [(r.op, each.check, each.target, each.case) for r in run.results for each in r.known]
    stored = [(op, each["check"], each["target"], each["case"]) for op, each in FINDINGS.items()]
    assert sorted(known) == sorted(stored)


def test_the_known_failures_of_the_later_release_cover_their_faults_unedited(tmp_path):
    project = users_project(tmp_path, SECOND)
    command = "gradconform run test_program.py --known-failures known.toml --strict --jobs 1"
    assert "5 known, 4 pass" in project.run(command, status=0).stdout


@pytest.mark.parametrize("op", FINDINGS)
def test_a_stored_command_replays_the_same_check_target_and_case(project, op):
    stored = FINDINGS[op]
    shown = project.run(stored["replay"], status=1).stdout
    pattern = rf"^FAIL {op} +cpu float32 +(\w+)\n(.*)\n(?:  .*\n)*?  smallest case +(.*)$"
    ((check, message, case),) = re.findall(pattern, shown, re.MULTILINE)
    assert (check, case) == (stored["check"], stored["case"])
    assert f"`{stored['target']}`" in message


@pytest.mark.slow
def test_the_examples_of_the_guide_run(project):
    # In a process of its own: it registers the same torch operator as the present guide does.
    script = "import runpy, torch; torch.manual_seed(0); runpy.run_path('guide.py')"
    shown = project.run(f'"{sys.executable}" -c "{script}"', status=0).stdout
    assert shown.startswith("FAIL Square")


@pytest.mark.slow
def test_the_later_release_s_commands_replay_and_its_manual_runs(tmp_path):
    project = users_project(tmp_path, SECOND)
    for result in read_json(SECOND / "results.json")["results"]:
        for finding in result.get("findings", []):
            shown = project.run(finding["replay"], status=1).stdout
            assert f"FAIL {result['op']}  cpu {result['dtype']}  {finding['check']}\n" in shown
    assert "FAIL Swish" in project.run(f'"{sys.executable}" guide.py', status=0).stdout
