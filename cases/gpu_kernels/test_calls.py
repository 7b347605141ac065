"""Verdicts on released GPU kernels, for `.ci/gpu` to record."""

import pytest
import torch

import conformance
from cases.gpu_kernels.calls import CALLS
from cases.moving import moved


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.name)
def test_call(call, on):
    if on == "cpu":
        pytest.skip("it needs --on DEVICE")
    pytest.importorskip(call.package)
    torch.manual_seed(0)
    example = moved(call.build(), on)
    conformance.assert_conforms(*example, kwargs=call.kwargs, name=call.name, time_budget=240)
