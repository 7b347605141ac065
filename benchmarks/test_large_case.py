"""One bfloat16 RMS norm case of a real model's size, against the float64 reference.

pytest benchmarks/test_large_case.py -s
"""

import time
from collections import Counter
from statistics import median

import pytest
import torch
from torch.overrides import TorchFunctionMode

from benchmarks.measuring import seconds
from conformance.checks.evaluation import CheckOptions
from conformance.declaration.draw import EXAMPLE
from conformance.execution.isolation import isolated
from conformance.generator.recipe import Recipe
from conformance.inference.declare import declare
from conformance.plan.case_runner import CaseRunner
from conformance.trial import Trial
from reference_impls.transformer import rms_norm

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# On the CPU, just enough elements to take the same path through the engine.
SHAPE, ROUNDS = ((8192, 4096), 9) if DEVICE == "cuda" else ((512, 4096), 3)
TARGET = 25


def reference(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight


def normal(*shape, dtype):
    generator = torch.Generator(DEVICE).manual_seed(len(shape))
    return torch.randn(shape, dtype=dtype, device=DEVICE, generator=generator)


def device_seconds(call):
    """Return the processor time on the CPU, and on a GPU the time until its work is done."""
    return seconds(call) if DEVICE == "cpu" else seconds(call, clock=time_once_idle)


def time_once_idle():
    torch.cuda.synchronize()
    return time.perf_counter()


def typical_seconds(call):
    call()
    return median(device_seconds(call) for _ in range(ROUNDS))


class Waits(TorchFunctionMode):
    """Counts the calls that bring a value to the host, and so wait for the device."""

    NAMES = "item tolist __bool__ __int__ __float__ equal nonzero unique cpu numpy".split()

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in self.NAMES:
            self.counts[func.__name__] += 1
        return func(*args, **kwargs or {})


def judge(runner, choices, options):
    case = runner.build(Recipe(0, choices))
    assert case.inputs["x"].shape == SHAPE
    found = runner.run(case, options)
    assert found.is_clean and found.is_judged


@pytest.fixture(scope="module")
def reference_seconds():
    inputs = [normal(*shape, dtype=torch.float64).requires_grad_() for shape in (SHAPE, SHAPE[1:])]
    cotangent = normal(*SHAPE, dtype=torch.float64)
    return typical_seconds(lambda: torch.autograd.grad(reference(*inputs), inputs, cotangent))


@pytest.fixture(scope="module")
def first_case():
    """The runner, once the example has shown it how to drive the kernel, and what that cost."""
    example = normal(*SHAPE, dtype=torch.bfloat16), normal(SHAPE[1], dtype=torch.bfloat16)
    operator = declare(rms_norm, example, {}, reference, None, None, 1, False)
    runner = CaseRunner(Trial(operator, DEVICE, torch.bfloat16, "large"))
    with isolated(DEVICE):
        yield runner, device_seconds(lambda: judge(runner, EXAMPLE, CheckOptions(measure=True)))


def test_a_case_costs_at_most_25_references(reference_seconds, first_case):
    runner, first = first_case
    ratio = typical_seconds(lambda: judge(runner, {}, CheckOptions())) / reference_seconds
    print(
        f"\n{SHAPE[0]}x{SHAPE[1]} on {DEVICE}: one case takes {ratio:.1f}x the float64 reference's "
        f"forward and backward ({reference_seconds * 1e3:.1f} ms). The first, which also "
        f"calibrates and measures the resolution, takes {first / reference_seconds:.0f}x."
    )
    assert ratio <= TARGET


def test_a_case_seldom_waits_for_the_device(first_case):
    with Waits() as waits:
        judge(first_case[0], {}, CheckOptions())
    print(f"\nOne case reads from the device {waits.counts.total()} times: {dict(waits.counts)}")
    assert 0 < waits.counts.total() <= 40
    assert not waits.counts["cpu"] and not waits.counts["numpy"]
