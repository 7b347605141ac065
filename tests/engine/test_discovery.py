"""Parameters and state are found by what the call touches, and left as they were."""

import functools
import itertools
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.engine.kernels import assert_passes, checks_failed, kernel, quick, randn
from tests.engine.unexplained import unexplained

X = randn(3, 5)


def scaled(x, weight, factor=1):
    return x * kernel(torch.clone, lambda g, w: g * factor)(weight)


class Gain(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.weight, self.factor = nn.Parameter(randn(5, seed=1)), factor

    def forward(self, x):
        return scaled(x, self.weight, self.factor)


class Aliasing(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.weight, self.table, self.factor = gain.weight, {"w": gain.weight}, gain.factor

    def forward(self, x):
        return scaled(x, self.table["w"], self.factor) + self.weight.sum()


def routes(gain):
    weight, factor = gain.weight, gain.factor
    deep = SimpleNamespace(inner=SimpleNamespace(layers=({"gain": gain},)))
    computed = weight * 1
    return {
        "a module deep in an object": lambda x: deep.inner.layers[0]["gain"](x),
        "a module that is never called": lambda x: scaled(
            x, deep.inner.layers[0]["gain"].weight, factor
        ),
        "its module, and a table beside it": Aliasing(gain),
        "a closure": lambda x: scaled(x, weight, factor),
        "a default": lambda x, w=weight: scaled(x, w, factor),
        "a partial": functools.partial(lambda w, x: scaled(x, w, factor), weight),
        "a computed tensor": lambda x: scaled(x, computed, factor),
    }


@pytest.mark.parametrize("route", routes(Gain(1)))
def test_a_parameter_is_checked_however_it_is_reached(route):
    right, wrong = Gain(1), Gain(2)
    assert_passes(quick(routes(right)[route], X))
    (finding,) = unexplained(routes(wrong)[route], X).findings
    assert finding.check == "gradient" and finding.target != "x"
    for weight in (right.weight, wrong.weight):
        assert torch.equal(weight, randn(5, seed=1)) and weight.is_leaf and weight.grad is None


@pytest.mark.parametrize("shares", [True, False])
def test_a_reference_may_share_the_parameter_or_hold_a_copy(shares):
    for factor, verdict in ((1, "pass"), (2, "fail")):
        gain = Gain(factor)
        theirs = gain.weight if shares else gain.weight.detach().clone()
        outcome = quick(routes(gain)["a closure"], X, reference=lambda x, w=theirs: x * w)
        assert outcome.verdict == verdict, str(outcome)


def test_a_call_with_only_indices_finds_its_table():
    holder = SimpleNamespace(table=nn.Embedding(7, 4))
    assert_passes(quick(lambda index: holder.table(index), torch.tensor([1, 5, 2])))


def test_state_is_left_as_it_was():
    mean, variance = torch.zeros(5), torch.ones(5)
    holder = SimpleNamespace(norm=[nn.BatchNorm1d(5)], average=torch.zeros(()))
    average = holder.average

    def fn(x):
        holder.average = holder.average + x.detach().mean()
        return holder.norm[0](F.batch_norm(x, mean, variance, training=True) * x)

    assert_passes(quick(fn, X, reference=lambda x: fn(x)))
    assert not mean.any() and (variance == 1).all() and holder.average is average
    assert not holder.norm[0].running_mean.any() and holder.norm[0].num_batches_tracked == 0


def test_a_cache_and_the_flag_that_describes_it_stay_in_step():
    class Cached(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("table", torch.zeros(5))
            self.is_filled = False

        def forward(self, x):
            if not self.is_filled:
                self.table.copy_(torch.arange(1, 6))
                self.is_filled = True
            return x * self.table

    assert_passes(quick(Cached(), X, reference=lambda x: x * torch.arange(1, 6)))


def test_tensors_keep_their_attributes():
    weight = nn.Parameter(randn(5))
    weight.scale, weight.main_grad = 3.0, torch.zeros(5)

    def fn(x, w):
        assert isinstance(w, nn.Parameter)
        w.main_grad += 1
        return x * w * w.scale

    assert not assert_passes(quick(fn, X, weight, reference=lambda x, w: 3 * x * w)).findings
    assert not weight.main_grad.any()


def test_a_lazy_module_gets_a_verdict_and_stays_lazy():
    module = nn.LazyLinear(2)
    assert_passes(quick(module, X))
    assert module.has_uninitialized_params()


def test_finding_the_parameters_does_not_use_up_a_fault_of_the_first_call():
    calls = itertools.count()
    outcome = quick(lambda x: x.sin() * (1 + (next(calls) == 0)), X, reference=torch.sin)
    assert checks_failed(outcome) == {"state"}


@pytest.mark.parametrize("is_trained", [False, True])
def test_complex_state_stays_complex_under_a_real_input(is_trained):
    class Spectral(nn.Module):
        def __init__(self, phase):
            super().__init__()
            self.weight = nn.Parameter(randn(5, dtype=torch.complex64), is_trained)
            self.product = kernel(
                torch.mul, lambda g, z, w: (g * phase(w), (g * z.conj()).sum_to_size(w.shape))
            )

        def forward(self, x):
            return torch.fft.ifft(self.product(torch.fft.fft(x), self.weight)).real

    x = randn(3, 5).requires_grad_()
    assert_passes(quick(Spectral(torch.conj), x))
    assert checks_failed(quick(Spectral(torch.clone), x)) == {"gradient"}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_module_may_hold_a_sparse_matrix(layout):
    class Mixing(Gain):
        def forward(self, x):
            return super().forward(self.matrix @ x)

    for factor, verdict in ((1, "pass"), (2, "fail")):
        module = Mixing(factor)
        module.register_buffer("matrix", randn(3, 3).tril().to_sparse(layout=layout))
        assert unexplained(module, X).verdict == verdict


@pytest.mark.parametrize("factor", [1, 2])
def test_a_backward_may_hold_the_parameters_itself(factor):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = weight = nn.Parameter(randn(5, seed=1))
            self.scale = kernel(
                torch.mul, lambda g, x, _: (factor * g * weight, (g * x).sum_to_size(weight.shape))
            )

        def forward(self, x):
            return self.scale(x, self.weight)

    assert unexplained(Scaled(), randn(3, 5)).verdict == ("pass" if factor == 1 else "fail")


@pytest.mark.parametrize("most_rows", [1000, 32])
def test_a_module_may_expect_a_backward_for_each_forward(most_rows):
    class Stacking(nn.Module):
        def __init__(self):
            super().__init__()
            self.pending = []

        def backward(self, g, x):
            assert self.pending.pop(0).shape == x.shape and x.numel() <= 5 * most_rows
            return g * x.cos()

        def forward(self, x):
            self.pending.append(x.detach())
            return kernel(torch.sin, self.backward)(x)

    assert unexplained(Stacking(), randn(3, 5)).verdict == ("pass" if most_rows > 32 else "fail")


@pytest.mark.parametrize("factor", [1, 2])
def test_an_empty_tensor_may_keep_a_node_in_the_graph(factor):
    layer, phony = nn.Linear(5, 4), torch.empty(0, requires_grad=True)

    def backward(g, _, x):
        with torch.enable_grad():
            layer(x := x.detach().requires_grad_()).backward(factor * g)
        return None, x.grad

    def half_checkpointed(x):
        return layer(x).sin() + kernel(lambda _, x: layer(x), backward)(phony, x)

    assert unexplained(half_checkpointed, randn(3, 5)).verdict == (
        "pass" if factor == 1 else "fail"
    )
