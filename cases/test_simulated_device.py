"""What only the simulated device can be made to do: lack memory or float64, and get lost."""

import ctypes
import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Shard

import conformance
from conformance.api import check_operator
from conformance.bench.benchmark import default_sizes, time_operator
from conformance.catalogue import find_operator
from conformance.errors import DeviceLost
from conformance.frameworks.pairs import pair_on
from tests.audit import steps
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
    outcome = quick(fatal_when_wide, example, devices="sim", dtypes=["float32", "float64"])
    assert [result.verdict for result in outcome.results] == ["crash", "inconclusive"]
    (finding,) = outcome.findings
    assert "illegal memory access" in finding.message and finding.case.startswith("x (")
    with pytest.raises(DeviceLost, match="`fatal_when_wide` on x"):
        quick(torch.sin, example, devices="sim")


def vectorised_sine(x):
    x = x.contiguous()
    simdevice.load_vectors(x)
    return x.sin()


def test_a_misaligned_case_comes_last_and_is_named():
    x = randn(3, 5).to("sim")
    right = assert_passes(conformance.check(lambda x: vectorised_sine(x.clone()), x)).results[0]
    (result,) = conformance.check(lambda x: wrong_if(len(x) == 1, vectorised_sine(x)), x).results
    crash, earlier = result.findings
    assert (result.verdict, earlier.check) == ("crash", "gradient")
    assert "misaligned address" in crash.message and "`.clone()`" in crash.message
    assert "offset 67" in crash.case and right.coverage["layout"]["offset"]
    simdevice.recover()
    assert conformance.check(vectorised_sine, x).results[0].judged > 0.9 * right.judged


@pytest.mark.parametrize("stage", ["forward", "backward"])
def test_an_unchecked_launch_is_the_kernels_own_error(stage):
    def launching(is_due, tensor):
        simdevice.launch(len(tensor) - 1 if is_due and tensor.ndim else 1)
        return tensor

    fn = kernels.kernel(
        lambda x: launching(stage == "forward", x.sin()),
        lambda g, x: launching(stage == "backward", g * x.cos()),
    )
    outcome = conformance.check(fn, randn(3, 5).to("sim"))
    if stage == "forward":
        assert "invalid configuration" in assert_passes(outcome).results[0].refusals[0].reason
    else:
        (finding,) = outcome.findings
        assert "invalid configuration" in finding.message and finding.case.startswith("arg0 (1")


def test_a_stock_backward_may_need_training_mode_but_a_hand_written_one_may_not():
    class Forgetful(nn.Module):
        def forward(self, x):
            cosine = x.detach().cos() if self.training else None
            return sine(lambda g, _: g * cosine)(x)

    x = randn(4, 2, 3).to("sim")
    result = assert_passes(quick(nn.LSTM(3, 5).to("sim"), x)).results[0]
    assert any("training mode" in refusal.reason for refusal in result.refusals)
    assert checks_failed(quick(Forgetful(), x)) == {"gradient"}


def test_ranks_that_lose_their_device_name_the_case_and_are_replaced():
    def fatal_when_narrow(x):
        if x.shape[-1] == 1:
            __import__("simdevice").lose()
        return x.sin()

    x = randn(4, 16).to("sim")
    with conformance.on_ranks(fatal_when_narrow, 2, inputs=[Shard(0)], outputs=Shard(0)) as whole:
        (finding,) = conformance.check(whole, x, reference=torch.sin).findings
        assert finding.check == "crash" and "1)" in finding.case
        assert torch.equal(whole(x), x.sin())


def test_ranks_refuse_what_would_assert_and_send_through_the_cpu():
    def passed_on(x):
        rank, received = dist.get_rank(), torch.empty_like(x)
        for work in [dist.isend(x.contiguous(), 1 - rank), dist.irecv(received, 1 - rank)]:
            work.wait()
        return received[:, [2]]

    x = randn(4, 3).to("sim")
    with conformance.on_ranks(passed_on, 2, inputs=[Shard(0)], outputs=Shard(0)) as whole:
        with pytest.raises(RuntimeError, match="raises IndexError"):
            whole(x[:, :2].contiguous())
        assert torch.equal(whole(x), x.roll(2, 0)[:, [2]])


class DeviceArray:
    """An array that, like CuPy's, takes no memory of the CPU."""

    __module__ = "devicepy"

    def __init__(self, tensor):
        assert not tensor.is_cpu
        self.tensor = tensor

    def __dlpack__(self):
        raise NotImplementedError


def test_numpy_arrays_beside_a_devices_and_a_numpy_reference_for_them(monkeypatch):
    def forward(x, scale):
        assert isinstance(scale, np.ndarray)
        factor = torch.from_numpy(scale).to("sim")
        return DeviceArray(x.tensor * factor), (x.tensor, factor)

    def backward(saved, g):
        x, factor = saved
        return DeviceArray(g.tensor * factor), (g.tensor * x).sum_to_size(
            factor.shape
        ).cpu().numpy()

    monkeypatch.setitem(sys.modules, "devicepy", SimpleNamespace(from_dlpack=DeviceArray))
    monkeypatch.setattr(torch, "from_dlpack", lambda array: array.tensor)
    x, scale = DeviceArray(randn(3, 5).to("sim")), randn(5).numpy()
    assert_passes(quick(conformance.from_pair(forward, backward), x, scale))
    assert_passes(quick(torch.sin, x.tensor, reference=pair_on("numpy", np.sin, None)))


def test_timings_use_events_after_a_flush_and_pass_the_cache(monkeypatch):
    log = []

    class Event:
        def __init__(self, *args, own=torch.Event, **kwargs):
            self.own = own(*args, **kwargs)
            self.synchronize = self.own.synchronize
            self.elapsed_time = lambda end: self.own.elapsed_time(end.own)

        def record(self):
            log.append("event")
            self.own.record()

    def sine(input):
        log.append("kernel")
        return input.sin()

    def zero_(tensor):
        log.append("flush" if tensor.nbytes >= 2 * simdevice.CACHE_BYTES else "")
        return tensor.fill_(0)

    monkeypatch.setattr(torch, "Event", Event)
    monkeypatch.setattr(torch.Tensor, "zero_", zero_)
    operator = conformance.Operator("sine", sine, domain=conformance.Domain(input="n"))
    sizes = default_sizes("sim", torch.float32)
    *_, last = time_operator(operator, "sim", torch.float32, sizes).timings
    assert log[-7:] == ["flush", "event", "kernel", "event", "flush", "event", "event"]
    assert 4 * last.elements > 3 * simdevice.CACHE_BYTES and 0 < last.forward_seconds < 1
    assert last.forward_bytes == last.backward_bytes == 2 * 4 * last.elements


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


def test_an_audit_names_the_case_that_loses_the_device_and_keeps_the_rest():
    fatal = kernels.kernel(fatal_when_wide, lambda g, x: g * x.cos())
    model, x = steps.model_of(steps.bad_sine, fatal, steps.sine).to("sim"), randn(4, 6).to("sim")
    results = steps.audit(model, lambda model: model(x).square().sum().backward())
    assert steps.verdicts(results) == {"Kernel": "crash", "BadSine": "fail", "Sine": "inconclusive"}
    assert results["Kernel"].findings[0].case and "`Kernel` on" in results["Sine"].notes[0]


@pytest.mark.parametrize("context", [nullcontext, simdevice.capturing])
def test_a_recording_never_waits_for_the_device(context):
    model, x = steps.model_of(steps.sine, steps.sine).to("sim"), randn(4, 6).to("sim")
    optimizer, labels = torch.optim.SGD(model.parameters()), torch.arange(4).to("sim")
    with conformance.record() as recording, context():
        before = simdevice.waits()
        for _ in range(2):
            optimizer.zero_grad()
            F.cross_entropy(model(x), labels).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        assert simdevice.waits() == before
    verdict = "pass" if context is nullcontext else "inconclusive"
    assert recording.check(profile="quick").verdict == verdict
