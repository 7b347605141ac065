"""What any accelerator shows, simulated or real: `pytest cases/test_device.py --on DEVICE`."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import conformance
from conformance.generator.recipe import Recipe
from conformance.reports.summary import summarise
from conformance.results import Run
from tests.audit import steps
from tests.engine.kernels import assert_passes, checks_failed, kernel, quick, randn, sine
from tests.runner.project import Project


@pytest.fixture(autouse=True)
def accelerator(on):
    if on == "cpu":
        pytest.skip("it needs --on DEVICE")


def test_finite_differences_trip_no_assertion(on):
    p, target = (randn(4, 6, seed=each).sigmoid().to(on) for each in (0, 1))
    assert_passes(conformance.check(F.binary_cross_entropy, p.requires_grad_(), target))


def test_nor_do_those_of_the_drop_in(on):
    p = torch.tensor([0.5, 1 - 1e-4, 1e-4], dtype=torch.float64, device=on, requires_grad=True)
    assert conformance.gradcheck(lambda p: F.binary_cross_entropy(p, torch.ones_like(p)), p)


class Positions(nn.Embedding):
    def forward(self, x):
        return x + super().forward(torch.arange(x.shape[1], device=x.device))


@pytest.mark.parametrize("name", ["positions", "columns", "probabilities", "one_hot"])
def test_what_the_cpu_would_refuse_is_refused(on, name):
    kernels = {
        "positions": Positions(6, 8).to(on),
        "columns": lambda x: x[:, [0, 2, 4]].sin(),
        "probabilities": lambda x: x * torch.bernoulli(x.detach() * 0 + 5 / x.shape[1]),
        "one_hot": lambda x: x * F.one_hot(torch.tensor(7, device=x.device), x.shape[-1]),
    }
    assert assert_passes(quick(kernels[name], randn(2, 5, 8).to(on))).results[0].refusals


def test_a_backward_that_indexes_out_of_range_fails(on):
    def backward(g, x):
        return (g * x.cos()).index_select(1, torch.arange(x.shape[1], device=x.device) + 1)

    (finding,) = quick(sine(backward), randn(3, 5).to(on)).findings
    assert finding.check == "gradient" and "backward raises" in finding.message


def test_torch_has_its_own_primitives_back_afterwards(on):
    before = torch._C._dispatch_dump("aten::gather")
    quick(torch.sin, randn(3).to(on))
    assert torch._C._dispatch_dump("aten::gather") == before


def test_a_reference_may_capture_an_index_on_the_device(on):
    order = torch.randperm(7).to(on)
    example, reference = randn(4, 7).to(on), lambda x: x.sin()[..., order]
    assert_passes(quick(lambda x: x.index_select(-1, order).sin(), example, reference=reference))


def test_dropout_is_judged_on_its_own_mask(on):
    def forgets_the_scale(x):
        mask = F.dropout(torch.ones_like(x), 0.1)
        return kernel(lambda x: x * mask, lambda g, x: g * (mask != 0))(x)

    x = randn(4, 8).to(on)
    outcome = quick(lambda x, r: r + F.dropout(x.tanh(), 0.1), x, x.flip(0))
    assert assert_passes(outcome).results[0].resolution < 1e-4
    assert checks_failed(quick(forgets_the_scale, x)) == {"gradient"}


def test_a_cpu_tensor_may_be_shaped_like_one_on_the_device(on):
    assert_passes(quick(lambda x, t: F.mse_loss(x, t.to(on)), randn(3, 5).to(on), randn(3, 5)))


def test_a_device_that_takes_nothing_spoils_a_pass(on):
    def tied_to_the_cpu(x):
        return x * torch.ones(x.shape[-1], dtype=x.dtype)

    outcome = quick(tied_to_the_cpu, randn(3, 5), devices=["cpu", on])
    assert outcome.verdict == "unsupported"
    assert f"was not judged on {on}: the forward raises" in str(outcome)
    others = quick(torch.sin, randn(3), devices=on).results
    summary = summarise(Run({}, outcome.results + others))
    assert not summary.success and "same device" in summary.alerts[0]


def test_the_random_state_of_the_device_is_left_alone(on):
    x, backend = randn(3, 5).to(on), torch.get_device_module(on)
    lazy = nn.Sequential(nn.LazyLinear(2), nn.Dropout()).to(on)
    before = backend.get_rng_state(on)
    quick(lazy, x)
    assert torch.equal(backend.get_rng_state(on), before)


def test_a_reproducer_runs_under_a_default_device(on):
    def halved(x):
        return x * x.detach() * torch.ones(x.shape, dtype=x.dtype)

    example = randn(3, 5).to(on)
    with torch.device(on):
        (finding,) = quick(halved, example, reference=torch.square).findings
    done = subprocess.run(
        [sys.executable, "-c", finding.reproducer], capture_output=True, text=True
    )
    assert "AssertionError: The gradient of `x`" in done.stderr


def test_a_step_is_audited_though_its_backward_has_its_own_thread(on):
    model, x = steps.model_of(steps.sine, steps.bad_sine).to(on), randn(4, 6).to(on)
    with conformance.record(model) as recording:
        checkpoint(model, x.requires_grad_(), use_reentrant=True).square().sum().backward()
    bad, good = recording.check(profile="quick").results
    assert (bad.verdict, good.verdict, steps.modules(bad)) == ("fail", "pass", ["1"])
    assert bad.findings[0].in_step and bad.device.startswith(on) and not good.unreached


DEBUGGED = """
import torch, conformance

class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent * ctx.saved_tensors[0]  # line 12

def test_square():
    conformance.assert_conforms(Square.apply, torch.ones(2, 3, device={on!r}), name="square")
"""


def test_a_breakpoint_in_the_backward_fires(on, tmp_path):
    project = Project(tmp_path)
    project.write("checks.py", DEBUGGED.format(on=on))
    line = f"gradconform replay square --test checks.py::test_square --device {on} --pdb"
    line += f" --case={Recipe(0).id}"
    typed = "tbreak checks.py:12\ncontinue\np 'stopped on ' + cotangent.device.type\ncontinue\n"
    assert f"'stopped on {on}'" in project.run(line, status=1, typed=typed).stdout
