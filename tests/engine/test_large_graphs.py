"""A large graph is mostly judged by its parts, and no fault may hide behind that."""

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks

import conformance
from conformance.checks import values
from conformance.inference.declare import declare
from conformance.search.trials import run_trial
from conformance.trial import Trial
from tests.engine.kernels import assert_passes, kernel, quick, randn, sine

X, WEIGHT = randn(4, 6), randn(6, seed=1)
# The one size at which the parts below are used. Comparing with it gets it a case of its own.
ROWS = 11


def large(part):
    """A graph of some 50 stock nodes, which has `part` in its middle at one size."""

    def stock(x, weight):
        for _ in range(8):
            x = x + (x * weight).tanh() / 8
        return x

    def model(x, weight):
        x = stock(x, weight)
        return stock(x + (part(x, weight) if len(x) == ROWS else x.sin()), weight)

    return model


def hooked(x, _):
    (y := x.sin()).requires_grad and y.register_hook(lambda g: 2 * g)
    return y


def hooked_node(x, _):
    (y := x.sin()).requires_grad and y.grad_fn.register_hook(lambda g, _: (2 * g[0],))
    return y


def saved_coarsely(x, _):
    with saved_tensors_hooks(torch.Tensor.round, lambda saved: saved):
        return x.sin()


def written_unrecorded(x, _):
    y = x.clone()
    with torch.no_grad():
        y.mul_(2)
    return y


def through_its_bits(x, _):
    return x.contiguous().view(torch.int32).view(x.dtype)


def closing_over_a_weight(x, weight):
    return kernel(lambda x: x * weight, lambda g, _: g * weight)(x)


class WithUntrackedOutput(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_non_differentiable(side := x.sin())
        return 2 * x, side

    @staticmethod
    def backward(ctx, g, _):
        return 2 * g


def ignoring_strides(g, x):
    return g.as_strided(x.shape, (x.shape[1], 1)) * x.cos()


SCRIPTED = torch.jit.CompilationUnit("def scripted(x):\n    return x * x.detach()\n").scripted
HIDDEN = {
    "a detach": lambda x, _: x * x.detach(),
    "an item": lambda x, _: x * x.sum().item(),
    "NumPy": lambda x, _: x * torch.from_numpy(x.numpy(force=True)),
    "a new tensor": lambda x, _: x * x.new_tensor(x),
    "a hook": hooked,
    "a hook on a node": hooked_node,
    "packed activations": saved_coarsely,
    "a write under no_grad": written_unrecorded,
    "bits": through_its_bits,
    "TorchScript": lambda x, _: SCRIPTED(x),
    "a NaN": lambda x, _: x.where(x > 0, (-x).sqrt()),
    "a wrong backward": lambda x, _: sine(lambda g, x: 1.01 * g * x.cos())(x),
    "a missing gradient": lambda x, _: sine(lambda g, x: None)(x),
    "a captured weight": closing_over_a_weight,
    "an untracked output": lambda x, _: sum(WithUntrackedOutput.apply(x)),
    "an overwritten cotangent": lambda x, _: sine(lambda g, x: g.mul_(x.cos()))(x),
    "a strided cotangent": lambda x, _: sine(ignoring_strides)(x.T.contiguous()).T,
}


@pytest.fixture
def cleared(monkeypatch):
    """Whether the parts cleared each case that has `ROWS` rows."""
    answers, by_parts = [], values.is_right_by_parts

    def watched(problem):
        answer = by_parts(problem)
        if len(problem.point.inputs["x"]) == ROWS:
            answers.append(answer)
        return answer

    monkeypatch.setattr(values, "is_right_by_parts", watched)
    return answers


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("part", HIDDEN.values(), ids=HIDDEN)
def test_a_fault_at_one_size_is_never_cleared_by_the_parts(part, cleared):
    operator = declare(large(part), (X, WEIGHT), {}, None, None, None, 1, False)
    # It ends at the first finding, and neither shrinks nor explains that.
    trial = Trial(operator, "cpu", X.dtype, "quick", is_tentative=True, until=lambda _: True)
    (finding,) = run_trial(trial).findings
    assert finding.check == "gradient" and cleared and not any(cleared)


@pytest.mark.parametrize("part", [torch.mul, lambda x, _: sine()(x)], ids=["stock", "hand-written"])
def test_a_right_graph_is_cleared_by_its_parts(part, cleared):
    assert_passes(quick(large(part), X, WEIGHT))
    assert cleared and all(cleared)


def test_a_small_graph_gets_differences_in_every_case(cleared):
    def small(x, weight):
        return (x * weight).sin() if len(x) == ROWS else x * weight

    assert_passes(conformance.check(small, X, WEIGHT, profile="quick"))
    assert not cleared
