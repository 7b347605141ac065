"""Unedited scripts for common frameworks raise no alarm, and a fault in each is traced."""

from pathlib import Path

import pytest

from cases.commands import audited

pytestmark = pytest.mark.slow
pytest.importorskip("lightning", reason="it needs the packages of `tox -e training`")
# By command line: the check that its fault fails, and the words that say where.
RUNS = {
    "trainer_lora.py": ("saved", "recomputation of a checkpoint"),
    "trainer_lora.py --liger": ("context", "wrong in: base_model.model.model.norm"),
    "lightning_run.py": ("disconnected", "`positions.weight`"),
    "accelerate_run.py": ("accumulation", "That happens at accelerate_run.py"),
    "compiled_gpt.py": ("gradient", "`Gelu` is wrong in your step"),
    "ddp_run.py": ("replicas", "differs between ranks"),
    "fsdp_run.py": ("accumulation", "a factor of 2"),
}


def audit(folder, line):
    script, *flags = line.split()
    options = ["--emulate-cuda"] * ("--liger" in flags)
    path = Path(__file__).with_name("training_runs") / script
    return audited(folder, *options, path, *flags, ranks=2 if "dp_run" in script else 1)


@pytest.mark.parametrize("line", RUNS)
def test_a_healthy_run_passes(tmp_path, line):
    _, done = audit(tmp_path, line)
    assert done.returncode == 0 and "2 optimizer steps" in done.stdout, done.stdout


@pytest.mark.parametrize("line", RUNS)
def test_its_fault_is_traced(tmp_path, line):
    (results, done), (check, words) = audit(tmp_path, f"{line} --fault"), RUNS[line]
    assert check in [finding.check for each in results for finding in each.findings], done.stdout
    assert words in done.stdout
