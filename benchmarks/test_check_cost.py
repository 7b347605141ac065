"""What a default check costs, as processor time in plain forward-and-backward passes.

pytest benchmarks/test_check_cost.py -s
"""

import time
import timeit

import pytest
import torch

import conformance
from benchmarks import kernels


def norm_example():
    return torch.randn(4, 16, requires_grad=True), torch.randn(16, requires_grad=True)


def layer_example():
    return torch.randn(2, 6, 32, requires_grad=True), *kernels.rotation_tables(2, 6, 8)


def seconds_of(work, repeats):
    """Return the processor time of one call, which is the least of three rounds."""
    return min(timeit.repeat(work, "gc.enable()", time.process_time, 3, repeats)) / repeats


@pytest.mark.parametrize(
    ("title", "make_kernel", "make_example", "reference", "verdict", "aim"),
    [
        ("RMS norm, reference", lambda: kernels.RMSNorm.apply, norm_example, True, "pass", 2500),
        ("RMS norm, alone", lambda: kernels.RMSNorm.apply, norm_example, False, "pass", 3500),
        ("lost tail", lambda: kernels.RMSNormWithLostTail.apply, norm_example, False, "fail", 5000),
        ("Llama layer", kernels.LlamaLayer, layer_example, False, "pass", 4000),
    ],
    ids=["reference", "alone", "tail", "llama"],
)
def test_check_cost(title, make_kernel, make_example, reference, verdict, aim):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    kernel, example = make_kernel(), make_example()
    options = {"reference": kernels.eager_rms_norm} if reference else {}
    cotangent, outcomes = torch.randn_like(kernel(*example)), []

    plain = seconds_of(lambda: kernel(*example).backward(cotangent), 200)
    check = seconds_of(lambda: outcomes.append(conformance.check(kernel, *example, **options)), 1)

    (result,) = outcomes[-1].results
    print(
        f"\n{title}: {check / plain:,.0f} passes (aim {aim:,}), {check:.2f} s, {result.tried} cases"
    )
    assert result.verdict == verdict
