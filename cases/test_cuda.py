"""What only a GPU can show: TF32, sums in a varying order, transfers, a lost context, size."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import conformance
from conformance.api import check_operator
from conformance.catalogue import find_operator
from reference_impls.indexing import index_select
from reference_impls.scans import cumprod
from reference_impls.transformer import rms_norm
from tests.engine.kernels import assert_passes, checks_failed, kernel, quick, randn, sine, spy

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no CUDA device")
GIB = 2**30


@pytest.fixture(params=["cuda", "cuda:1"])
def device(request):
    if request.param == "cuda:1" and torch.cuda.device_count() < 2:
        pytest.skip("there is only one CUDA device")
    return request.param


@pytest.fixture
def tf32(device):
    if torch.cuda.get_device_capability(device) < (8, 0):
        pytest.skip("this GPU has no TF32")
    before, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, True
    yield
    torch.backends.cuda.matmul.allow_tf32 = before


def require_memory(device, gibibytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info(device)[0] < gibibytes * GIB:
        pytest.skip(f"this needs {gibibytes} GiB of free GPU memory")


def factors(device):
    return randn(64, 128).to(device), randn(128, 96, seed=1).to(device)


def test_tf32_is_named_and_can_be_declared(device, tf32):
    def product(a, b):
        return a @ b

    outcome = quick(product, *factors(device), reference=torch.mm)
    assert "precision" in checks_failed(outcome)
    assert any("looks like TF32" in finding.message for finding in outcome.findings)
    assert_passes(quick(product, *factors(device), reference=torch.mm, tf32=True))


def test_oracles_run_without_tf32_and_the_kernel_with_it(device, tf32):
    seen = {"kernel": set(), "oracle": set()}

    def product(a, b):
        if a.dtype == torch.float32:
            seen["kernel"].add(torch.backends.cuda.matmul.allow_tf32)
        return a @ b

    def reference(a, b):
        if a.dtype == torch.float64 and not a.is_cpu:
            seen["oracle"].add(torch.backends.cuda.matmul.allow_tf32)
        return a @ b

    assert_passes(quick(product, *factors(device), reference=reference, tf32=True))
    assert seen == {"kernel": {True}, "oracle": {False}}
    assert torch.backends.cuda.matmul.allow_tf32 and torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize("name", ["addmm", "conv2d"])
def test_the_catalogue_keeps_full_precision_under_tf32(device, tf32, name):
    assert_passes(check_operator(find_operator(name), dtypes="float32", devices=device))


def lookup(table, index):
    return table.index_select(0, index)


def plain_lookup(table, index):
    return table[index]


def lookups(device, dtype):
    """Each row of the table is read about a thousand times."""
    index = torch.randint(3, (3000,), generator=torch.Generator().manual_seed(0))
    return randn(3, 16, dtype=dtype).to(device), index.to(device)


def test_sums_in_a_varying_order_are_a_note(device):
    outcome = assert_passes(quick(lookup, *lookups(device, torch.float32), reference=plain_lookup))
    assert any("differ from run to run" in note for note in outcome.notes)


def test_bfloat16_index_select_sums_too_narrowly_and_the_catalogues_does_not(device):
    table, index = lookups(device, torch.bfloat16)
    example = table[:, 0].contiguous(), index
    assert "precision" in checks_failed(conformance.check(lookup, *example, reference=plain_lookup))
    assert_passes(
        conformance.check(
            lambda table, index: index_select(table, 0, index), *example, reference=plain_lookup
        )
    )


def test_no_index_is_out_of_range_without_a_reference(device):
    outcome = assert_passes(conformance.check(lookup, *lookups(device, torch.float32)))
    assert not outcome.results[0].refusals


def test_transfers_conform(device):
    outcome = check_operator(find_operator("to_device"), dtypes="float64", devices=device)
    assert "device=the CPU" in assert_passes(outcome).results[0].coverage["option"]


def test_an_output_left_on_the_cpu_fails(device):
    outcome = quick(lambda x: x.sin().cpu(), randn(3, 5).to(device), reference=torch.sin)
    assert checks_failed(outcome) == {"forward"}
    assert "has device cpu" in outcome.findings[0].message


def test_a_tensor_that_the_example_has_on_the_cpu_stays_there(device):
    def shifted(x, shift):
        assert shift.is_cpu and not x.is_cpu
        return (x + shift.to(x.device)).sin()

    assert_passes(quick(shifted, randn(3, 5).to(device), randn(5), order=2))


def test_a_catalogue_operator_lends_its_oracles(device):
    example = randn(3, 5).to(device), randn(5).to(device)
    assert_passes(quick(rms_norm, *example, reference="rms_norm"))


def test_the_tested_device_is_the_current_one(device):
    def fn(x):
        return x.sin() + torch.zeros((), device="cuda")

    before = torch.cuda.current_device()
    assert_passes(quick(fn, randn(3, 5).to(device), reference=torch.sin))
    assert torch.cuda.current_device() == before


def test_cumprod_keeps_a_zero_that_comes_before_an_overflow(device):
    x = torch.tensor([0.0] + [1e30] * 4096, device=device)
    assert not cumprod(x, 0).any()


def test_values_that_the_reference_asserts_against_never_reach_the_device(device):
    def loss(p):
        return F.binary_cross_entropy(p + 0.5, torch.ones_like(p), reduction="none")

    outcome = conformance.check(loss, (randn(3, 5) / 16).to(device), reference=lambda p: loss(p))
    assert assert_passes(outcome).results[0].refusals


LOSES_ITS_DEVICE = """
import sys, torch, conformance
from conformance.errors import DeviceLost

def kernel(x):
    code = "template <typename T> T f(T x) { __trap(); return x; }"
    torch.cuda.jiterator._create_jit_fn(code)(x.detach())  # it fails after it has returned
    return x.sin()

example = torch.randn(3, 5)
for fn in (kernel, torch.sin):
    try:
        print(conformance.check(fn, example, devices=sys.argv[1], profile="quick").verdict)
    except DeviceLost:
        print("DeviceLost")
"""


def test_a_lost_context_is_no_refusal_and_no_absent_device(device):
    command = [sys.executable, "-c", LOSES_ITS_DEVICE, device]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.stdout.split() == ["crash", "DeviceLost"], done.stdout + done.stderr


def test_a_recurrent_network_of_cudnn_passes(device):
    assert_passes(quick(torch.nn.LSTM(3, 5).to(device), randn(4, 2, 3).to(device)))


def test_running_out_of_memory_is_a_refusal(device):
    def greedy(x):
        if x.numel() > 100:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return x.sin()

    domain = conformance.Domain(x="rows columns")
    outcome = quick(greedy, randn(3, 5).to(device), reference=torch.sin, domain=domain)
    assert "out of memory" in assert_passes(outcome).results[0].refusals[0].reason


def test_huge_offsets_find_a_32_bit_index(device):
    def backward(g, x):
        wraps = x.ndim == 2 and (len(x) - 1) * x.stride(0) >= 2**31
        return g * (x[:1] if wraps else x).cos()

    require_memory(device, 24)
    example = randn(3, 5, dtype=torch.bfloat16).to(device)
    assert_passes(quick(sine(), example, reference=torch.sin, huge_offsets=True))
    outcome = quick(sine(backward), example, reference=torch.sin, huge_offsets=True)
    assert checks_failed(outcome) == {"layout"}
    assert "2**31" in outcome.findings[0].message


def test_the_large_profile_finds_what_only_size_shows(device):
    def backward(g, x):
        gradient = (g * x.cos()).contiguous()
        gradient.view(-1)[2**21 :] = 0  # a grid that is too small
        return gradient

    require_memory(device, 16)
    example = randn(3, 5, dtype=torch.bfloat16).to(device)
    watched, calls = spy(sine())
    assert_passes(conformance.check(watched, example, reference=torch.sin, profile="large"))
    assert max(x.numel() for (x,) in calls) > 2**21
    faulty = kernel(torch.sin, backward)
    assert_passes(conformance.check(faulty, example, reference=torch.sin))
    outcome = conformance.check(faulty, example, reference=torch.sin, profile="large")
    assert checks_failed(outcome) == {"gradient"}


def test_gradcheck_names_a_wrong_entry(device):
    x = randn(3, 5, dtype=torch.float64).to(device).requires_grad_()
    wrong = torch.ones_like(x).index_fill(1, torch.tensor([4], device=device), 1.01)
    assert conformance.gradcheck(sine(), x)
    with pytest.raises(RuntimeError, match=r"at entry \[\d, 4\] of input 0"):
        conformance.gradcheck(sine(lambda g, x: g * x.cos() * wrong), x)
