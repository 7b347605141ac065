"""Code that insists on CUDA runs unedited. Emulation lasts, so each test has its own process."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from conformance.cli import main
from tests.audit.forking import printed_by, run_script

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU is never emulated")
ROOT = Path(__file__).parents[2]
RACE = "race for an entry of `DW`"

QUERIES = """
import sys
import conformance, torch
conformance.emulate_cuda()
assert "triton" not in sys.modules
import triton

x = torch.randn(2, 4, device="cuda")
moved = [torch.ones(2).cuda(), torch.ones(2).to("cuda:0"), x.new_zeros(2), x.to(x.device)]
with torch.device("cuda"):
    moved.append(torch.arange(3))
layer = torch.nn.Linear(4, 4, device="cuda").cuda().to(torch.device("cuda"))
assert all(each.is_cuda and each.device.type == "cuda" for each in [x, layer.weight, *moved])
assert torch.cuda.is_available() and torch.cuda.get_device_capability(x.device) == (9, 0)
assert torch.cuda.get_device_properties(0).multi_processor_count > 1
assert triton.runtime.driver.active.get_current_target().backend == "cuda"
torch.randn(2, device="cuda", generator=torch.Generator("cuda").manual_seed(0))
draws = [(torch.cuda.manual_seed(1), torch.rand(2, device="cuda"))[1] for _ in range(2)]
assert torch.equal(*draws)

stream = torch.cuda.Stream()
stream.wait_stream(torch.cuda.current_stream())
with torch.cuda.device(x.device), torch.cuda.stream(stream):
    torch.cuda.Event(enable_timing=True).record()
torch.cuda.synchronize()

with torch.autocast("cuda"):
    assert torch.is_autocast_enabled("cuda") and layer(x).dtype == torch.float16
with torch.autocast("cuda", torch.bfloat16):
    assert torch.get_autocast_dtype("cuda") == layer(x).dtype == torch.bfloat16

@torch.library.custom_op("emulated::twice", mutates_args=(), device_types="cuda")
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x
assert torch.equal(twice(x), 2 * x)
library = torch.library.Library("emulated", "FRAGMENT")
library.define("thrice(Tensor x) -> Tensor")
torch.library.impl(library, "thrice", "CUDA")(lambda x: 3 * x)
library.impl("thrice", lambda x: 0 * x, "CPU")
assert torch.equal(torch.ops.emulated.thrice(x), 3 * x)

outcome = conformance.check(torch.sin, x, devices=["cuda"], profile="quick")
assert [(e.device, e.verdict) for e in outcome.results] == [("cpu", "pass"), ("cuda", "skipped")]
assert "emulated" in str(outcome) and torch.version.cuda

outcome = conformance.check(lambda x: torch.ops.absent.extension(x), x)
assert outcome.verdict == "unsupported" and "the emulated CUDA may lack" in str(outcome)
assert conformance.check(lambda x: x @ x, x).verdict == "fail"
"""

TEST_FILE = """
import torch, conformance
from tests.launches.kernels import eager_gate, gate

X = torch.randn(3, 32, device="cuda")

def kernel(x, w):
    return gate("race")(x, w) if x.is_cuda else eager_gate(x, w)

def test_gate():
    conformance.assert_conforms(kernel, X, X[0].clone(), reference=eager_gate, profile="quick")
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    (tmp_path / "test_gate.py").write_text(TEST_FILE)
    return tmp_path


def test_tensors_queries_streams_and_autocast(tmp_path):
    command = [sys.executable, "-c", QUERIES]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_flag_of_pytest(project):
    assert RACE in printed_by(pytest.main, ["--emulate-cuda"], folder=project, status=1)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--emulate-cuda"], []])
def test_a_run_and_its_replay(project, flags):
    if not flags:
        (project / "pyproject.toml").write_text("[tool.gradconform]\nemulate-cuda = true\n")
    printed_by(main, ["run", "test_gate.py", *flags], folder=project, status=1)
    (result,) = json.loads((project / "reports" / "results.json").read_text())["results"]
    assert result["device"] == "cpu" and "emulated" in " ".join(result["notes"])
    (finding,) = result["findings"]
    assert RACE in printed_by(main, shlex.split(finding["replay"])[1:], folder=project, status=1)
    (script := project / "reproducer.py").write_text(finding["reproducer"])
    assert RACE in printed_by(run_script, script, folder=project, status=1)
