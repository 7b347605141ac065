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
WITHIN_BFLOAT16 = ["tanh_gelu", "unbiased_variance", "mismatched_gelu", "narrow_statistics"]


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
def test_a_planted_fault_is_traced(tmp_path, name, precision, request):
    if precision == "bfloat16" and name in WITHIN_BFLOAT16:
        request.applymarker(pytest.mark.xfail(reason="it is within the allowance"))
    fault, flags = FAULTS[name], f"--precision {precision}"
    result, done = compared(tmp_path, flags, f"{flags} {fault.flags} --fault {name}")
    assert result.verdict == "fail", done.stdout
    checks = {"backward": "gradient", "reduction": "gradient"}
    assert result.findings[0].check == checks.get(fault.stage, fault.stage)
    # A fault of the optimizer is in many parameters, of which any may be named.
    assert fault.stage == "optimizer" or result.op == (fault.place or "every parameter")


@pytest.mark.parametrize(("flags", "place"), [("", "the step"), ("--fault", "model.norm")])
def test_liger_against_stock_llama(tmp_path, flags, place):
    pytest.importorskip("liger_kernel")
    script = "training_runs/trainer_lora.py"
    result, done = compared(tmp_path, "", f"--liger {flags}", "--emulate-cuda", script=script)
    assert result.op.endswith(place), done.stdout
    assert result.verdict == ("fail" if flags else "pass"), done.stdout
