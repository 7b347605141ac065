"""`gradconform compare` on whole commands, and on commands that go wrong."""

import pickle
import shlex
import signal
import sys
import time

import psutil
import pytest

from conformance.cli import main
from tests.audit.forking import run_script
from tests.compare.training import pickled_traces
from tests.runner.project import Project

PYTHON = shlex.quote(sys.executable)
SCRIPT = """
import os, subprocess, sys, torch, torch.distributed as dist
from torch.utils.checkpoint import checkpoint

class Net(torch.nn.ModuleDict):
    def forward(self, x):
        keeps_masks = "forgets" not in sys.argv
        x = checkpoint(self.drop, self.stem(x), use_reentrant=True, preserve_rng_state=keeps_masks)
        return self.head(x)

dropout = torch.nn.Dropout(0.5 * ("forgets" in sys.argv))
model = Net({"stem": torch.nn.Linear(8, 32), "drop": dropout, "head": torch.nn.Linear(32, 3)})
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if ranks > 1:
    dist.init_process_group("gloo", os.environ.get("STORE"), rank=rank, world_size=ranks)
if "sharded" in sys.argv:
    from torch.distributed.fsdp import fully_shard
    for unit in model.stem, model:
        fully_shard(unit, mesh=dist.device_mesh.init_device_mesh("cpu", (ranks,)))
if "undivided" in sys.argv:
    model.set_gradient_divide_factor(1.0)
    model.set_force_sum_reduction_for_comms(True)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
sleeper = "import time; time.sleep(600)"
subprocess.Popen([sys.executable, "-c", sleeper], start_new_session=True)
try:
    while True:
        model(torch.randn(8, 8).chunk(ranks)[rank]).square().mean().backward()
        for parameter in model.parameters() if "summed" in sys.argv else ():
            dist.all_reduce(parameter.grad)
        optimizer.step()
        optimizer.zero_grad()
finally:
    open("checkpoint", "w")
"""
TWO_RANKS = (
    f"env GLOO_SOCKET_IFNAME=lo {PYTHON} -m torch.distributed.run --standalone "
    "--local-addr 127.0.0.1 --nproc-per-node 2"
)


@pytest.fixture
def project(tmp_path, monkeypatch):
    project = Project(tmp_path)
    project.write("train.py", SCRIPT)
    monkeypatch.chdir(tmp_path)
    yield project
    deadline = time.monotonic() + 10
    while (left := processes_in(tmp_path)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not left and not (tmp_path / "checkpoint").exists()


@pytest.fixture
def forked(monkeypatch):
    """Have each rank of a command run in a process that has imported torch already."""

    def traces_of(command, options, timeout):
        ranks = 2 if command.startswith(TWO_RANKS) else 1
        words = shlex.split(command.removeprefix(TWO_RANKS).removeprefix(PYTHON))
        return list(map(pickle.loads, pickled_traces(options, run_script, *words, ranks=ranks)))

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr("conformance.compare.commands.traces_of", traces_of)


def processes_in(folder):
    others = (each for each in psutil.process_iter(["cwd"]) if each != psutil.Process())
    return [each for each in others if each.info["cwd"] == str(folder)]


def test_one_command_is_held_against_its_plain_self(project, forked, capsys):
    assert main(["compare", f"{PYTHON} {project.folder}/train.py forgets"]) == 1
    assert "The backward of `drop` is at fault" in capsys.readouterr().out
    run = project.stored()
    assert [(each.op, each.verdict) for each in run.results] == [("drop", "fail")]
    assert str(project.folder) not in run.environment["command"]
    assert "drop" in (project.folder / "reports" / "report.md").read_text(encoding="utf-8")


def test_one_command_with_nothing_to_switch_off_is_inconclusive(project, forked, capsys):
    project.write("train.py", SCRIPT.replace("x = checkpoint(", "x = self.stem(x) # "))
    assert main(["compare", f"{PYTHON} train.py"]) == 1
    assert "neither compiled nor checkpointed" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("candidate", "words"),
    [
        ("", "The runs agree when nothing is compiled."),
        ("always", "The forward of `stem` is at fault."),
        ("forgets", "compiled code may make other random masks"),
    ],
)
def test_a_difference_in_compiled_code_is_looked_for_eagerly(
    project, forked, capsys, candidate, words
):
    compiling = """
is_wrong = lambda: torch.compiler.is_compiling() or "always" in sys.argv
model.stem.register_forward_hook(lambda _, __, y: y * (1.01 if is_wrong() else 1))
model = torch.compile(model, backend="aot_eager")
optimizer = """
    project.write("compiled.py", SCRIPT.replace("\noptimizer = ", compiling))
    commands = (f"{PYTHON} {script} {candidate}" for script in ("train.py", "compiled.py"))
    assert main(["compare", *commands]) == 1
    assert words in capsys.readouterr().out


def test_shards_are_put_together(project):
    assert main(["compare", f"{PYTHON} -m train", f"{TWO_RANKS} train.py sharded"]) == 0
    assert project.stored().results[0].counts["parameter"] == 4


def test_a_wrong_reduction_of_shards_is_not_blamed_on_a_backward(project, forked, capsys):
    command = f"{TWO_RANKS} train.py sharded"
    assert main(["compare", command, f"{command} undivided"]) == 1
    assert "a factor of 2. That happens in the accumulation" in capsys.readouterr().out


@pytest.mark.slow
def test_compiled_dropout_draws_the_eager_masks(project):
    script = SCRIPT.replace('0.5 * ("forgets" in sys.argv)', "0.5")
    script = script.replace("x = checkpoint(", "x = self.drop(self.stem(x)) # ")
    project.write("train.py", script.replace("\noptimizer = ", "\nmodel.compile()\noptimizer = "))
    assert main(["compare", f"{PYTHON} train.py"]) == 0


def test_a_sum_over_ranks_is_named_by_its_factor(project, forked, capsys):
    assert main(["compare", f"{PYTHON} train.py", f"{TWO_RANKS} train.py summed"]) == 1
    assert "every gradient is 2 times the baseline's" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("print('loading'); 1 / 0", "ZeroDivisionError"),
        ("print('loading')", "None of its processes imported torch"),
        (
            "import os, time; os.fork() or os.setsid(); print('loading'); time.sleep(600)",
            "after 2 s",
        ),
        ("import os; print('loading'); os.abort()", "Aborted"),
    ],
)
def test_a_command_that_gives_no_step_is_an_error(project, capsys, code, words):
    command = f"{PYTHON} -c {shlex.quote(code)}"
    assert main(["compare", "--timeout", "2", command, command]) == 2
    printed = capsys.readouterr().err
    assert "loading\n" in printed and words in printed and "the baseline" in printed
    assert not (project.folder / "reports" / "results.json").exists()


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("", "names no program"),
        ("A=1", "names no program"),
        ("python 'train.py", "No closing quotation"),
        ("no-such-program", "cannot be started"),
    ],
)
def test_a_bad_command_is_refused(project, capsys, command, words):
    assert main(["compare", command]) == 2
    assert words in capsys.readouterr().err


def test_an_interrupt_leaves_no_process(project):
    project.write("wait.py", "import time; open('started', 'w'); time.sleep(600)")
    process = project.start(f"gradconform compare {shlex.quote(f'{PYTHON} wait.py')}")
    while not (project.folder / "started").exists():
        assert process.poll() is None
        time.sleep(0.02)
    process.send_signal(signal.SIGTERM)
    process.communicate(timeout=60)
    assert process.returncode == 130
