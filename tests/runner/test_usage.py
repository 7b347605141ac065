"""Bad usage gets one line and exit status 2, before any work starts."""

import shlex

import pytest
import torch

from conformance.cli import main
from tests.runner.project import Project

ABSENT_DEVICE = "cuda:63" if torch.cuda.is_available() else "cuda"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "required: COMMAND"),
        ("rnu", "invalid choice"),
        ("run --fast", "unrecognized arguments: --fast"),
        ("run --dtype flaot32", "unknown dtype 'flaot32'; did you mean 'float32'?"),
        ("run --profile thorough", "unknown profile 'thorough'; choose from quick, default"),
        ("run --seed one", "expected a seed"),
        ("run --jobs 0", "expected a number of jobs"),
        ("run --timeout nan", "expected a timeout"),
        ("run --shard 0/2", "expected a shard"),
        ("run --shard 3/2", "expected a shard"),
        ("run --memory-budget plenty", "expected a memory budget"),
        ("run --out kernels.py/reports", "kernels.py/reports: reports cannot be written there"),
        ("run --out kernels.py", "kernels.py: reports cannot be written there"),
        ("run --known-failures absent.toml", "absent.toml: cannot be read"),
        ("run addmm", "addmm: no such file or folder; to select an operator, use --op"),
        ("run pyproject.toml", "pyproject.toml: not a Python file"),
        ("run kernels.py --op addmm", "--op selects catalogue operators"),
        ("list --catalogue refrence", "unknown catalogue 'refrence'"),
        ("replay addmm", "required: --case"),
        ("known", "reports/results.json: cannot be read"),
    ],
)
def test_refused_at_once(tmp_path, monkeypatch, capsys, line, cause):
    monkeypatch.chdir(Project(tmp_path).folder)
    assert main(shlex.split(line)) == 2
    stdout, stderr = capsys.readouterr()
    (complaint,) = stderr.splitlines()
    assert cause in complaint
    assert not stdout
    assert not (tmp_path / "reports").exists()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--op adddmm", "unknown operator 'adddmm'; did you mean 'addmm'?"),
        ("-k nosuchop", "-k 'nosuchop' matches no operator"),
        ("--device gpu", "unknown device 'gpu'"),
        (f"--device {ABSENT_DEVICE}", f"device '{ABSENT_DEVICE}' is not available"),
        ("--known-failures cut.toml", "cut.toml: entry 1: 'r1-W' is not a case id"),
        ("test_own.py -k 'a and'", "Wrong expression passed to '-k'"),
        ("test_own.py::test_absent", "test_absent"),
    ],
)
def test_refused_once_a_worker_has_looked(tmp_path, words, cause):
    project = Project(tmp_path)
    project.write("test_own.py", "def test_own():\n    pass\n")
    project.write("cut.toml", '[[known]]\nop="a"\ncheck="state"\ncase="r1-W"\nreason="b"\n')
    finished = project.run(f"gradconform run --jobs 1 {words}", status=2)
    (complaint,) = finished.stderr.splitlines()
    assert cause in complaint
    assert not finished.stdout
    assert not (tmp_path / "reports").exists()
