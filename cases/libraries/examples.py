"""Ordinary tensors for the examples, as code for a GPU would make them, and their check."""

import torch

import conformance


def normal(*shape, dtype=torch.bfloat16, scale=1.0):
    return (scale * torch.randn(shape, device="cuda")).to(dtype).requires_grad_()


def single(*shape, scale=1.0):
    return normal(*shape, dtype=torch.float32, scale=scale)


def mapped(function, tensor):
    """Return a new leaf with the function's values."""
    return function(tensor.detach().float()).to(tensor.dtype).requires_grad_()


def labels(count, classes):
    return torch.randint(classes, (count,), device="cuda")


def assert_has_only(faults, name, make_call, **declared):
    """Check one kernel, and hold the checks that it fails against those that are confirmed."""
    torch.manual_seed(0)
    outcome = conformance.check(*make_call(), name=name, **declared)
    assert {finding.check for finding in outcome.findings} == set(faults.split()), str(outcome)
    assert outcome.verdict == ("fail" if faults else "pass"), str(outcome)
