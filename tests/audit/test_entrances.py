"""`gradconform audit` and `pytest --gradconform-audit`, on code that knows nothing of them."""

import time
from contextlib import suppress

import psutil
import pytest

from conformance.cli import main
from tests.audit.forking import printed_by, run_script, start
from tests.runner.project import Project

KERNELS = """
import torch

class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, g):
        return 2 * g * ctx.saved_tensors[0]

class Halved(Square):
    @staticmethod
    def backward(ctx, g):
        (x,) = ctx.saved_tensors
        return g * x * (1 if x.shape == (23, 19) and x.diff().min() > 0 else 2)

def batch():
    return torch.linspace(-1, 1, 23 * 19).view(23, 19).requires_grad_()
"""
SCRIPT = """
import os, sys

class Activation(torch.nn.Module):
    def forward(self, x):
        return (Halved if len(steps) == int(sys.argv[2]) else Square).apply(x)

def train():
    os.chdir("..")
    while True:
        try:
            model(batch()).sum().backward()
        except Exception:
            pass

steps, model = [], torch.nn.ModuleDict({"act": Activation()})
model.forward = lambda x: (steps.append(1), model.act(x))[1]
history = train()
"""


def audit(project, words, status, **variables):
    words = ["audit", *words.split()]
    return printed_by(main, words, folder=project.folder, status=status, **variables)


def audit_suite(project, words):
    words = ["--gradconform-audit", *words.split()]
    return printed_by(pytest.main, words, folder=project.folder, status=1)


def test_a_script_is_audited_reproduced_and_accepted_as_known(tmp_path):
    project = Project(tmp_path)
    project.write("train.py", KERNELS + SCRIPT)
    command = "--profile quick --steps 2 train.py --steps 2"
    printed = audit(project, command, status=1)
    assert "`Halved` is wrong in your step" in printed and "wrong in: act" in printed
    run = project.stored()
    judged = {e.op: e.verdict for e in run.results if e.verdict != "skipped"}
    assert judged == {"Halved": "fail", "Square": "pass"}
    assert run.results[0].locations == ["act train.py:15"]
    assert str(tmp_path) not in (tmp_path / "reports" / "results.json").read_text("utf-8")

    script = f"reports/reproducers/{run.results[0].findings[0].script_file}"
    reproduced = printed_by(run_script, tmp_path / script, folder=tmp_path, status=1)
    assert "AssertionError: The gradient" in reproduced
    printed_by(main, ["known"], folder=tmp_path, status=0)
    assert "1 known" in audit(project, command, status=0)


def test_a_script_that_raises_leaves_an_incomplete_report(tmp_path):
    project = Project(tmp_path)
    project.write("train.py", "raise OSError('no data')")
    assert "OSError: no data" in audit(project, "train.py", status=1)
    run = project.stored()
    assert not run.complete and "no data" in run.warnings[0]
    assert [each.verdict for each in run.results] == ["inconclusive"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["absent.py"], "no such file"),
        (["-m", "absent.train"], "no such module"),
        (["--steps=0", __file__], "at least 1"),
    ],
)
def test_bad_usage_is_named(words, cause, capsys):
    assert main(["audit", *words]) == 2 and cause in capsys.readouterr().err


SUITE = """
import pytest

@pytest.mark.parametrize("kernel", [Square, Square, Halved, Halved])
def test_it_runs(kernel):
    kernel.apply(batch()).sum().backward()
"""


@pytest.mark.parametrize("workers", [0, 2])
def test_a_passing_suite_fails_for_its_faulty_kernel(tmp_path, workers):
    project = Project(tmp_path)
    project.write("test_suite.py", KERNELS + SUITE)
    options = f"-n {workers} --gradconform-profile quick --gradconform-out reports"
    printed = audit_suite(project, options)
    assert "4 passed" in printed and "`Halved` is wrong in your step" in printed
    found = [(each.op, each.verdict, each.source) for each in project.stored().results]
    assert found == [("Halved", "fail", "audit"), ("Square", "pass", "audit")]
    assert len(list((tmp_path / "reports" / "reproducers").iterdir())) == 2


STOPPED = """
import atexit, os, subprocess, sys, torch
from pathlib import Path

def save():
    Path("last.ckpt").write_text("overwritten")

atexit.register(save)
quiet = dict.fromkeys(["stdout", "stderr"], subprocess.DEVNULL)
worker = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], **quiet)
Path("worker").write_text(str(worker.pid))
first, second = torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)
optimizers = [torch.optim.SGD(each.parameters()) for each in (first, second)]
try:
    for step in range(100):
        print("step", step)
        try:
            second(first(torch.randn(4, 3))).square().mean().backward()
            for optimizer in optimizers[: 1 + step % 2]:
                optimizer.step()
                optimizer.zero_grad()
        except:
            pass
finally:
    save()
"""


def test_a_module_is_stopped_when_each_optimizer_has_stepped_twice_and_no_more_runs(tmp_path):
    project = Project(tmp_path)
    project.write("package/train.py", STOPPED)
    printed = project.run("gradconform audit -m package.train", status=0).stdout
    assert "step 3" in printed and "step 4" not in printed
    assert "0 kernels, 4 parameters and 6 optimizer steps" in printed and "wrong forward" in printed
    assert not (tmp_path / "last.ckpt").exists()
    with suppress(psutil.NoSuchProcess):
        assert psutil.Process(int((tmp_path / "worker").read_text())).status() == "zombie"
    assert "RANK is set to 1" in audit(project, "-m package.train", status=1, RANK="1")


def test_a_suites_own_steps_are_judged(tmp_path):
    project = Project(tmp_path)
    text = """
import torch

def test_it_trains():
    model = torch.nn.Linear(3, 3)
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(2):
        model(torch.randn(4, 3)).square().sum().backward()
        optimizer.step()
"""
    project.write("test_suite.py", text)
    assert "still holds that of the step before" in audit_suite(project, "")


IDLE = """
import os, sys, time, torch
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
os.system("sleep 600 >/dev/null 2>&1 & echo $! > started")
try:
    for _ in range(int(sys.argv[1])):
        model(torch.ones(2)).sum().backward()
    time.sleep(int(sys.argv[2]))
finally:
    open("checkpoint", "w")
"""


@pytest.mark.parametrize(
    ("backwards", "words"),
    [
        (3, "No optimizer ever uses the backward"),
        (300, "No optimizer made a step in 256"),
    ],
)
def test_an_optimizer_that_never_steps_is_no_pass(tmp_path, backwards, words):
    project = Project(tmp_path)
    project.write("train.py", IDLE)
    assert words in audit(project, f"train.py {backwards} 0", status=1)


def test_an_interrupt_runs_no_more_of_the_script_and_leaves_no_process(tmp_path):
    project, started = Project(tmp_path), tmp_path / "started"
    project.write("train.py", IDLE)
    process = start(main, "audit train.py 0 600".split(), folder=tmp_path)
    while not (started.exists() and started.read_text()):
        assert process.is_alive()
        time.sleep(0.02)
    process.terminate()
    process.join(60)
    assert process.exitcode == 130 and not (tmp_path / "checkpoint").exists()
    with suppress(psutil.NoSuchProcess):
        assert psutil.Process(int(started.read_text())).status() == psutil.STATUS_ZOMBIE
