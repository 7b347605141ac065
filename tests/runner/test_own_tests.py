"""`gradconform run my_tests.py`, and what follows it: replaying and accepting failures."""

import re
from xml.etree import ElementTree

import pytest

from conformance.generator.recipe import Recipe
from tests.runner.project import Project, verdicts

RUN = "gradconform run faulty_checks.py --profile quick --jobs 1"


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("project"), "faulty_checks.py")
    return project, project.run(
        f"{RUN} --seed 5 --timeout 8 --junit-xml junit.xml", status=1
    ).stdout


def result_of(run, op, dtype="float32"):
    (result,) = (each for each in run.results if (each.op, each.dtype) == (op, dtype))
    return result


def test_every_call_is_recorded_and_a_crash_loses_nothing_else(first):
    project, stdout = first
    run = project.stored()
    assert run.complete
    assert not run.warnings
    assert verdicts(run) == {
        ("square", "float32"): "pass",
        ("lopsided", "float32"): "fail",
        ("doubled", "float32"): "fail",
        ("hangs", "float16"): "crash",
        ("loses_device", "float32"): "crash",
        ("segfaults", "float32"): "pass",
        ("segfaults", "float16"): "crash",
        ("segfaults", "float64"): "pass",
    }
    assert [result.source for result in run.results if result.op == "square"] == [
        "faulty_checks.py::test_right",
        "faulty_checks.py::test_right (call 2)",
    ]
    assert {(result.profile, result.seed) for result in run.results} == {("quick", 5)}

    assert "FAIL lopsided  cpu float32  gradient" in stdout
    assert "CRASH segfaults  cpu float16" in stdout

    for name in ("results.json", "report.md", "report.html"):
        text = (project.folder / "reports" / name).read_text(encoding="utf-8")
        assert "lopsided" in text
        assert str(project.folder) not in text
    junit = ElementTree.parse(project.folder / "junit.xml")
    failed = {case.get("name") for case in junit.iterfind(".//testcase[failure]")}
    assert failed == {"test_wrong", "test_hang", "test_lost_device", "test_segfault"}
    assert not list(project.folder.glob("gradconform-*/"))


@pytest.mark.parametrize(
    ("op", "dtype", "cause"),
    [
        ("segfaults", "float16", r"crashed in `segfaults` \(kernels.py:\d+\): Segmentation fault"),
        ("hangs", "float16", r"hung in `hangs` \(kernels.py:\d+\), and was stopped after 8 s"),
        ("loses_device", "float32", "unusable.*illegal memory access"),
    ],
)
def test_a_crash_names_its_cause_and_its_case(first, op, dtype, cause):
    (crash,) = result_of(first[0].stored(), op, dtype).findings
    assert re.search(cause, crash.message)
    assert "(3, 4)" in crash.case
    assert crash.replay.endswith(f"--case={Recipe.from_id(crash.case_id).id}")


def test_a_finding_replays_in_the_debugger(first):
    project, _ = first
    finding = result_of(project.stored(), "lopsided").findings[0]
    typed = "p 'stopped before ' + kernel.__name__\ncontinue\n"
    shown = project.run(f"{finding.replay} --pdb", status=1, typed=typed).stdout
    assert "'stopped before lopsided'" in shown
    assert "FAIL lopsided" in shown
    assert finding.case in shown


@pytest.mark.slow
def test_known_failures_hold_under_another_seed_and_stale_ones_are_reported(first):
    project, _ = first
    project.run("gradconform known --file accepted.toml --reason 'Tracked upstream'", status=0)
    with (project.folder / "accepted.toml").open("a") as file:
        file.write('\n[[known]]\nop = "gone"\ntest = "faulty_checks.py::test_gone"\n')
        file.write(f'check = "gradient"\ncase = "{Recipe(0).id}"\nreason = "r"\n')
    selection = "-k 'not (right or hang or lost)'"
    line = f"{RUN} {selection} --seed 6 --known-failures accepted.toml --out second"
    stdout = project.run(line, status=0, MENDED="1").stdout

    before, after = project.stored(), project.stored("second")
    assert result_of(after, "lopsided").verdict == "pass"
    for cell in (("doubled", "float32"), ("segfaults", "float16")):
        assert result_of(after, *cell).verdict == "known"
        known = result_of(after, *cell).known[0]
        assert known.reason == "Tracked upstream"
        assert known.case_id == result_of(before, *cell).findings[0].case_id
    fixed, unmatched = after.warnings
    assert "lopsided" in fixed
    assert "now passes" in fixed
    assert "gone" in unmatched
    assert "matches nothing" in unmatched
    assert fixed in stdout


CRASHES_WHEN_WIDE = """
import os, torch, conformance

def wave(x):
    if x.shape[-1] > 32:
        os.abort()
    return x.sin() + float(os.environ["SLOPE"]) * (x - x.detach())

def test_wave():
    conformance.assert_conforms(wave, torch.linspace(-1, 1, 12).view(3, 4), profile="quick")
"""


@pytest.mark.slow
def test_a_known_crash_hides_no_wrong_gradient(tmp_path):
    project, command = Project(tmp_path), "gradconform run test_wave.py --jobs 1"
    project.write("test_wave.py", CRASHES_WHEN_WIDE)
    project.run(command, status=1, SLOPE="0")
    project.run("gradconform known", status=0)
    project.run(f"{command} --strict --out accepted", status=0, SLOPE="0")
    (result,) = project.stored("accepted").results
    assert result.verdict == "known" and result.judged > 5
    project.run(command, status=1, SLOPE="1")
    assert "1 new failure" in project.run("gradconform diff accepted reports", status=1).stdout


def test_workers_do_not_let_jax_take_the_whole_gpu(tmp_path):
    project = Project(tmp_path)
    text = """
import os, conformance, kernels

def test_environment():
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
    conformance.assert_conforms(kernels.square, kernels.example(), profile="quick")
"""
    project.write("checks.py", text)
    project.run("gradconform run checks.py --jobs 1", status=0)
    assert len(project.stored().results) == 1
