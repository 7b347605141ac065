"""What only the simulated device can be made to do: lack memory or float64, and get lost."""

import ctypes
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import conformance
from conformance.api import check_operator
from conformance.catalogue import find_operator
from conformance.errors import DeviceLost
from tests.engine import kernels
from tests.engine.kernels import assert_passes, checks_failed, quick, randn, sine, wrong_if
from tests.runner.project import Project

simdevice = pytest.importorskip("simdevice", reason="it needs PYTHONPATH=tests/simulator")


@pytest.fixture(autouse=True)
def restored():
    yield
    simdevice.recover()
    simdevice.limit_memory()
    simdevice.set_float64(True)


@pytest.mark.parametrize("free", [2**power for power in (*range(6, 17), 19)])
def test_running_out_of_memory_anywhere_is_no_error_and_no_false_verdict(free):
    x, w = randn(3, 5).to("sim"), randn(5).to("sim")
    simdevice.limit_memory(torch.sim.memory_allocated() + free)
    right = quick(lambda x, w: x.sin() * w, x, w, reference=lambda x, w: w * x.sin())
    wrong = quick(lambda x: wrong_if(True, x), x)
    assert right.verdict != "fail" and wrong.verdict != "pass"
    for outcome, verdict in ((right, "pass"), (wrong, "fail")):
        assert outcome.verdict == verdict or ("out of memory" in str(outcome) and free < 2**19)


class TestWithoutFloat64:
    @pytest.fixture(autouse=True)
    def without_float64(self):
        simdevice.set_float64(False)

    def test_the_kernel_runs_on_the_device_and_in_float64_on_the_cpu(self):
        seen = set()

        def watched(x):
            seen.add((x.device.type, x.dtype))
            return x.sin()

        result = assert_passes(quick(watched, randn(3, 5).to("sim"), order=2)).results[0]
        assert seen == {("sim", torch.float32), ("cpu", torch.float64)}
        assert result.resolution < 1e-4

    def test_modules_indices_and_captured_tensors_follow(self):
        scale, labels = randn(4).to("sim"), torch.tensor([0, 3, 1], device="sim")
        linear = nn.Linear(5, 4).to("sim")
        assert_passes(
            quick(lambda x, y: F.cross_entropy(linear(x) * scale, y), randn(3, 5).to("sim"), labels)
        )

    @pytest.mark.parametrize("reference", [None, torch.sin])
    def test_a_fault_of_the_device_alone_is_found_and_reproduced(self, reference, monkeypatch):
        faulty = sine(lambda g, x: g * x.cos() * (1 if x.is_cpu else 1.01))
        (finding,) = quick(faulty, randn(3, 5).to("sim"), reference=reference).findings
        monkeypatch.setenv("SIMDEVICE_FLOAT64", "0")
        done = subprocess.run([sys.executable, "-c", finding.reproducer], capture_output=True)
        assert b"AssertionError: The gradient" in done.stderr

    def test_a_kernel_that_runs_nowhere_else_is_still_judged(self):
        def tied(is_wrong):
            def kernel(x):
                assert not x.is_cpu
                return wrong_if(is_wrong, x.sin())

            return kernel

        assert_passes(quick(tied(False), randn(3, 5).to("sim")))
        assert checks_failed(quick(tied(True), randn(3, 5).to("sim"))) == {"gradient"}

    def test_a_kernel_that_needs_float64_is_not_helped(self):
        outcome = quick(lambda x: x.double().sin().float(), randn(3, 5).to("sim"))
        assert checks_failed(outcome) == {"forward"}

    def test_the_catalogue_leaves_float64_out(self):
        dtypes = ["float32", "float64"]
        outcome = check_operator(find_operator("rms_norm"), devices="sim", dtypes=dtypes)
        assert [each.verdict for each in outcome.results] == ["pass", "unsupported"]


def fatal_when_wide(x):
    if x.shape[-1] > 8:
        simdevice.lose()
    return x.sin()


def test_a_lost_device_is_no_refusal_and_no_absent_device():
    example = randn(3, 5)
    for fn in (fatal_when_wide, torch.sin):
        with pytest.raises(DeviceLost):
            quick(fn, example, devices="sim")


LOSES_ITS_DEVICE = """
import torch, conformance, simdevice

def kernel(x):
    if x.shape == (3, 1):
        simdevice.lose()
    return x.sin()

def test_lost():
    example, domain = torch.randn(3, 5).to("sim"), conformance.Domain(x="3 columns")
    conformance.assert_conforms(kernel, example, domain=domain, profile="quick")

def test_later():
    conformance.assert_conforms(torch.cos, torch.randn(3, 5).to("sim"), profile="quick")
"""


def test_a_lost_device_costs_a_recorded_run_one_case(tmp_path):
    project = Project(tmp_path)
    project.write("checks.py", LOSES_ITS_DEVICE)
    project.run("gradconform run checks.py --jobs 1", status=1)
    run = project.stored()
    assert {each.op: each.verdict for each in run.results} == {"kernel": "crash", "cos": "pass"}
    assert min(each.judged for each in run.results) > 10
    assert "a simulated device" in run.environment["hardware"]
    assert "cuda" not in (tmp_path / "reports" / "report.md").read_text(encoding="utf-8").lower()


def test_a_lost_device_costs_an_isolated_check_one_case():
    def kernel(x):
        if x.shape == (3, 1):
            __import__("simdevice").lose()
        return x.sin()

    domain = conformance.Domain(x="3 columns")
    (result,) = quick(kernel, randn(3, 5).to("sim"), domain=domain, isolate=True).results
    assert result.verdict == "crash" and result.judged > 10
    assert "unusable" in result.findings[0].message


def test_after_a_backward_beside_a_device_a_child_still_takes_a_cpu_kernel():
    assert_passes(quick(torch.sin, randn(3, 5).to("sim")))  # autograd now refuses every fork
    assert_passes(quick(torch.sin, randn(3, 5), isolate=True))


def test_a_store_past_an_output_on_a_device_is_seen():
    def copy(x):
        out = torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x)
        ctypes.memset(out.data_ptr() + out.nbytes, 0, 4)  # this device's memory is the host's
        return out

    x = randn(3, 5).to("sim")
    assert checks_failed(quick(kernels.kernel(copy, lambda g, _: g), x)) == {"memory"}
