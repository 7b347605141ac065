"""What a default check costs: calls of a one-input kernel, and time for a module of many weights.

pytest benchmarks/test_kernel_calls.py -s
"""

import time

import pytest
import torch

import conformance
from tests.engine.kernels import kernel, randn, wrong_if


@pytest.mark.parametrize(
    ("title", "factor", "reference", "most"),
    [
        ("a pass, with a reference", 1, torch.sin, 400),
        ("a pass, without", 1, None, 1000),
        ("a shrunk finding, without", 2, None, 600),
    ],
)
def test_kernel_calls(title, factor, reference, most):
    calls = []
    sine = kernel(lambda x: calls.append(1) or x.sin(), lambda g, x: factor * g * x.cos())
    outcome = conformance.check(sine, randn(4, 6), reference=reference)
    print(f"\n{title}: {len(calls)} calls")
    assert bool(outcome.findings) == (factor != 1) and len(calls) <= most


class Residual(torch.nn.Linear):
    is_wrong = False

    def forward(self, x):
        bias = wrong_if(True, self.bias) if self.is_wrong else self.bias
        return x + torch.nn.functional.linear(x, self.weight, bias).tanh() / 8


def test_one_wrong_gradient_among_two_hundred():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = torch.nn.Sequential(*(Residual(8, 8) for _ in range(100)))
    model[61].is_wrong = True
    started = time.process_time()
    outcome = conformance.check(model, randn(4, 8))
    print(f"\n200 parameters: {time.process_time() - started:.1f} s of CPU")
    assert [each.target for each in outcome.findings] == ["61.bias"]
