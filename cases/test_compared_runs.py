"""`gradconform compare` on a pretrained model, and on a Llama with Liger's kernels."""

import shlex
import sys
from pathlib import Path

import pytest

from cases.commands import TWO_RANKS, results_of

pytest.importorskip("transformers")

from cases.compared_runs.faults import FAULTS

pytestmark = pytest.mark.slow
CASES = Path(__file__).parent
PRECISIONS = ["float32", "bfloat16"]
SAME_STEP = {
    "fused attention": "--attention sdpa",
    "custom kernels": "--kernels",
    "compiled": "--compile",
    "accumulation": "--parts 4",
    "DDP": "--parallel ddp",
    "FSDP2": "--parallel fsdp",
}


def command(script, flags):
    launcher = TWO_RANKS if "--parallel" in flags else shlex.quote(sys.executable)
    return f"{launcher} {shlex.quote(str(CASES / script))} {flags}"


def compared(folder, baseline, candidate, *options, script="compared_runs/finetune.py"):
    commands = command(script, baseline), command(script, candidate)
    (result,), done = results_of(folder, "compare", *options, *commands)
    print(result)
    return result, done


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("variant", SAME_STEP)
def test_the_same_step_raises_no_alarm(tmp_path, variant, precision):
    flags = f"--precision {precision}"
    result, done = compared(tmp_path, flags, f"{flags} {SAME_STEP[variant]}")
    assert result.verdict == "pass" and done.returncode == 0, done.stdout


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_traced(tmp_path, name, precision):
    fault, flags = FAULTS[name], f"--precision {precision}"
    result, done = compared(tmp_path, flags, f"{flags} {fault.flags} --fault {name}")
    print(f"planted: {fault.stage} in {fault.place}")
    assert result.verdict == "fail", done.stdout
