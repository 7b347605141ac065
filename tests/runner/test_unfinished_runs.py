"""Runs that are interrupted, killed, broken or empty."""

import os
import signal
import time
from contextlib import ExitStack

import pytest

from conformance.runner.launch import termination_as_interrupt
from tests.runner.project import Project, verdicts

WAITING = """
import pathlib, time

def test_waits():
    pathlib.Path("waiting").touch()
    time.sleep(600)
"""


def start_interruptible(project, line):
    """A background job ignores these signals. A child inherits that, but not a handler."""
    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGHUP):
            stack.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        return project.start(line)


def signalled(project, number):
    line = "gradconform run slow_checks.py --profile quick --jobs 1"
    process = start_interruptible(project, line)
    try:
        while not (project.folder / "waiting").exists():
            assert process.poll() is None, process.communicate()
            time.sleep(0.05)
        os.killpg(process.pid, number)
        stdout, _ = process.communicate(timeout=120)
    finally:
        if process.poll() is None:  # it would outlive a failed test by ten minutes
            os.killpg(process.pid, signal.SIGKILL)
            process.communicate()
    return process.returncode, stdout


def test_an_interrupted_run_reports_what_finished(tmp_path):
    project = Project(tmp_path, "slow_checks.py")
    status, stdout = signalled(project, signal.SIGINT)
    assert status == 130
    assert not project.stored().complete
    assert verdicts(project.stored()) == {("square", "float32"): "pass"}
    for text in (stdout, *(f.read_text("utf-8") for f in tmp_path.glob("reports/report.*"))):
        assert "Incomplete run" in text


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_cancelled_job_or_a_closed_terminal_counts_as_interrupted(tmp_path, name):
    project = Project(tmp_path)
    project.write("slow_checks.py", WAITING)
    assert signalled(project, signal.Signals[name])[0] == 130
    assert not project.stored().complete


def test_a_run_under_nohup_goes_on_ignoring_a_hangup():
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with termination_as_interrupt():
            assert signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
            assert signal.getsignal(signal.SIGTERM) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGHUP, previous)


def test_a_killed_run_leaves_the_previous_reports_alone(tmp_path):
    project = Project(tmp_path)
    project.write("slow_checks.py", WAITING)
    previous = {name: f"old {name}" for name in ("results.json", "report.md", "report.html")}
    for name, text in previous.items():
        project.write(f"reports/{name}", text)
    status, _ = signalled(project, signal.SIGKILL)
    assert status == -signal.SIGKILL
    assert {file.name: file.read_text() for file in tmp_path.glob("reports/*")} == previous


def test_a_run_that_checked_nothing_is_no_success(tmp_path):
    project = Project(tmp_path)
    project.write("test_other.py", "def test_other():\n    assert True\n")
    assert "Nothing was checked" in project.run("gradconform run . --jobs 1", status=1).stdout
    assert project.stored().results == []
    assert "Nothing was checked" in project.run("pytest --gradconform", status=5).stdout


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import absent_module\n", "No module named 'absent_module'"),
        ("import ctypes\nctypes.string_at(0)\n", "Segmentation fault"),
        ("import os\ndef test_exits():\n    os._exit(3)\n", "ended abruptly"),
    ],
    ids=["import error", "crash on import", "crash outside a check"],
)
def test_tests_that_break_before_their_checks_leave_the_run_incomplete(tmp_path, source, cause):
    project = Project(tmp_path)
    project.write("test_broken.py", source)
    # This scheduler hands a crashed test to the next worker.
    project.write("pytest.ini", "[pytest]\naddopts = --dist loadfile\n")
    assert cause in project.run("gradconform run test_broken.py --jobs 1", status=1).stdout
    assert not project.stored().complete
