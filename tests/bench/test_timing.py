import pytest
import torch

from conformance.bench.benchmark import time_operator
from conformance.bench.scaling import CaseScaler
from conformance.bench.workload import peak_bytes, workloads
from conformance.catalogue import load_operators
from tests.bench.kernels import Clock, costly, operator

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


def measured(subject, sizes=(1000,)):
    return time_operator(subject, "cpu", torch.float32, sizes, seconds=0)


def timed(subject, sizes=(1000,)):
    return measured(subject, sizes).timings


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr("conformance.bench.workload.time", clock)
    monkeypatch.setattr("conformance.bench.benchmark._SLOWEST_ROUND", float("inf"))
    return clock


def test_each_phase_of_each_side_gets_its_own_time(clock):
    timings = timed(operator(costly(clock, 1, 2), costly(clock, 3, 5)), [100, 1000])
    assert [timing.subject for timing in timings] == ["kernel", "torch"] * 2
    assert [timing.elements for timing in timings] == pytest.approx([100, 100, 1000, 1000], 0.05)
    for timing, costs in zip(timings, [(1, 2), (3, 5)] * 2, strict=True):
        seconds = timing.forward_seconds, timing.backward_seconds
        assert seconds == pytest.approx([cost * timing.elements for cost in costs])
        assert timing.spread < 1e-6


def test_compiling_on_the_first_call_is_not_timed(clock):
    compiled, kernel = set(), costly(clock, 1, 1)

    def compiling(x):
        clock.now += 0 if x.shape in compiled else 1e9
        compiled.add(x.shape)
        return kernel(x)

    (timing,) = timed(operator(compiling))
    assert timing.forward_seconds == pytest.approx(timing.elements)


def test_an_in_place_kernel_gets_the_same_values_every_round():
    seen = set()

    def doubling(x):
        seen.add((x.numel(), x[0].item()))
        return x.mul_(2)

    (timing,) = timed(operator(doubling))
    assert timing.backward_seconds
    assert len(seen) == len({size for size, _ in seen})


def test_a_kernel_without_a_backward_has_no_backward_time():
    (timing,) = timed(operator(lambda x: x.argmax()))
    assert timing.forward_seconds > 0
    assert timing.backward_seconds is None


def test_refusals_cost_only_the_refused_timing():
    def small_only(x):
        assert x.numel() < 500, "too long"
        return x.sin()

    timings = timed(operator(small_only, small_only), [100, 1000])
    assert [timing.elements < 500 for timing in timings] == [True, True]
    assert [timing.subject for timing in timed(operator(lambda x: x.sin(), small_only))] == [
        "kernel"
    ]
    refused = measured(operator(small_only))
    assert not refused.timings
    assert "the kernel raises AssertionError: too long" in refused.notes[0]


def test_outputs_and_intermediates_count_towards_the_size():
    outer = operator(lambda x, y: torch.outer(x, y), x="n", y="m")
    assert timed(outer, [2**16])[0].elements == pytest.approx(2**16, 0.2)
    pairwise = operator(lambda x: x.sum(), lambda x: (x[:, None] - x).sum())
    assert timed(pairwise, [2**12])[0].elements ** 2 == pytest.approx(16 * 2**12, 0.2)


def test_timing_leaves_the_random_state_alone():
    before = torch.get_rng_state()
    timed(operator(lambda x: x * torch.rand_like(x)))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("device", DEVICES)
def test_peak_memory_sees_a_temporary_that_is_freed_again(device):
    def wasteful(x):
        x.new_zeros(10 * x.numel())
        return x.neg()

    scaler = CaseScaler(operator(wasteful, lambda x: x.neg()), device, torch.float32)
    with workloads(scaler, 2**14) as ready:
        in_tensors = [peak_bytes(each) / (4 * each.elements) for each in ready]
    assert in_tensors == pytest.approx([10, 2], 0.05)  # torch: the output and the gradient


def test_every_catalogue_operator_can_be_timed_beside_its_twin():
    for name, subject in load_operators(["reference"]).items():
        dtype = torch.float32 if torch.float32 in subject.dtypes else subject.dtypes[0]
        timings = time_operator(subject, "cpu", dtype, [256], seconds=0).timings
        assert [timing.subject for timing in timings] == ["kernel", "torch"], name
