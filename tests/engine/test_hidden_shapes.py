"""Shapes and values that the example hides: equal extents, ones, packing, buffers, aliases."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import conformance
from conformance import Domain, Extent, Offsets
from tests.engine.kernels import (
    assert_accepts,
    assert_passes,
    at,
    checks_failed,
    kernel,
    pasted,
    quick,
    randn,
    sine,
    wrong_if,
)
from tests.engine.unexplained import first_failure, unexplained

X = randn(3, 5)
OFFSETS = torch.tensor([0, 2, 7, 10], dtype=torch.int32)


def test_equal_extents_come_apart_unless_the_kernel_needs_them_equal():
    assert checks_failed(unexplained(lambda x: wrong_if(len(x) != x.shape[-1], x), randn(4, 4)))
    (result,) = assert_passes(quick(lambda x: x @ x, randn(4, 4))).results
    assert 'x=Floats(shape="a a")' in result.domain


def test_key_heads_may_divide_query_heads():
    def scores(q, k):
        groups = q.unflatten(0, (len(k), -1))
        return wrong_if(len(q) > len(k), groups) * k[:, None]

    assert checks_failed(unexplained(scores, randn(2, 5), randn(2, 5, seed=1))) == {"gradient"}


@pytest.mark.parametrize(("queries", "keys"), [(4, 4), (4, 2), (12, 12), (16, 4)])
def test_an_option_meets_groups_of_an_uneven_size(queries, keys):
    def scores(q, k, interleaved: bool = False):
        groups = q.unflatten(0, (len(k), -1))
        is_uneven = len(k) > 1 and groups.shape[1] not in (1, len(k))
        return wrong_if(interleaved and is_uneven, groups) * k[:, None]

    outcome = unexplained(scores, randn(queries, 5), randn(keys, 5, seed=1))
    assert checks_failed(outcome) == {"gradient"}


def test_a_forward_that_needs_equal_extents_is_offered_their_link():
    def causal(x, alignment):
        return x.tril(alignment * (x.shape[-1] - x.shape[-2]))

    options = {"reference": lambda x: causal(x, 0)}
    outcome = quick(lambda x: causal(x, 1), randn(4, 4), **options)
    assert pasted(outcome)["domain"].limits == {"x.shape[1]": Extent(like="x.shape[0]")}


def test_an_extent_of_one_grows_unless_it_broadcasts():
    assert checks_failed(
        unexplained(lambda x: wrong_if(x.shape[-2] > 1 < x.ndim - 1, x), randn(3, 1, 5))
    )
    (result,) = assert_passes(quick(lambda x, scale: x * scale, X, randn(3, 1))).results
    assert 'scale=Floats(shape="a 1")' in result.domain


def test_an_inner_axis_of_one():
    def fn(x):
        return wrong_if(x.ndim == 3 and x.shape[1] == 1 and len(x) > 1, x)

    assert checks_failed(unexplained(fn, X, profile="default")) == {"gradient"}


def test_a_size_that_the_backward_names():
    backward = sine(lambda g, x: g * x.cos() * (2 if x.shape[-1] == 96 else 1))
    assert "is 96" in quick(backward, X).findings[0].message


def test_batch_axes_broadcast_where_the_reference_agrees():
    def backward(g, a, b):
        by_batch = a.mT @ g
        return (g @ b.mT).sum_to_size(a.shape), by_batch[:1] if len(
            b
        ) == 1 < b.ndim - 1 else by_batch

    example = randn(2, 3, 4), randn(2, 4, 5)
    outcome = conformance.check(kernel(torch.matmul, backward), *example, reference=torch.matmul)
    assert outcome.findings[0].case == "input (2, 1, 3); other (1, 3, 1)"


def packed(is_wrong):
    def fn(q, k, cu_q, cu_k, max_seqlen):
        lengths = cu_q.diff().tolist()
        assert max(lengths) == max_seqlen and torch.equal(cu_q, cu_k)
        pairs = zip(q.split(lengths), k.split(lengths), strict=True)
        return wrong_if(is_wrong(lengths), torch.cat([a * b.sum(0) for a, b in pairs]))

    return fn, randn(10, 3), randn(10, 3, seed=1), OFFSETS, OFFSETS.clone(), 5


@pytest.mark.parametrize(
    "condition",
    [lambda n: 0 in n, lambda n: max(n) > 100, lambda n: len(n) == 1, lambda n: len(n) > 8],
    ids=["an empty segment", "a long one", "only one", "many"],
)
def test_packed_segments_vary(condition):
    assert checks_failed(unexplained(*packed(condition), profile="default")) == {"gradient"}


def test_the_longest_length_follows_the_offsets():
    (result,) = assert_passes(conformance.check(*packed(lambda _: False))).results
    assert "AssertionError" not in str(result)


def test_stated_offsets_are_a_promise():
    cuts = {name: Offsets("n", total="rows", longest="max_seqlen") for name in ("cu_q", "cu_k")}
    domain = Domain(q="rows d", k="rows d", **cuts)
    assert_passes(quick(*packed(lambda _: False), domain=domain))
    assert checks_failed(conformance.check(*packed(lambda n: 0 in n), domain=domain))
    with pytest.raises(conformance.UsageError, match="one axis"):
        Offsets("a b", total=4)
    with pytest.raises(conformance.UsageError, match="named 'rows'"):
        Domain(cu=Offsets("n", total="rows"))


def test_one_tensor_goes_in_two_places_and_comes_apart():
    (finding,) = conformance.check(lambda a, b: wrong_if(a is b, a) * b, X, X + 1).findings
    assert finding.trigger == ["`b` is `a`"]
    swapped = kernel(lambda a, b: a * b.exp(), lambda g, a, b: (g * a * b.exp(), g * b.exp()))
    assert checks_failed(unexplained(swapped, X, X, profile="default")) == {"gradient"}


def test_a_kernel_that_works_in_place_need_not_take_one_tensor_twice():
    options = {"reference": lambda a, b: 2 * a + b}
    assert_passes(conformance.check(lambda a, b: a.mul_(2).add_(b), X, X + 1, **options))


class Scaled(nn.Module):
    def __init__(self, backward):
        super().__init__()
        self.register_buffer("scale", torch.ones(5))
        self.multiply = kernel(torch.mul, backward)

    def forward(self, x):
        return self.multiply(x, self.scale)


def test_a_buffer_leaves_its_initial_value():
    outcome = conformance.check(Scaled(lambda g, x, scale: (g, None)), X)
    assert outcome.findings[0].trigger == ["`self.scale` is off its initial value"]


def test_a_buffer_that_the_reference_does_not_read_keeps_its_value():
    module = Scaled(lambda g, x, scale: (g * scale, None))
    assert_passes(conformance.check(module, X, reference=torch.clone))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_cotangent_reaches_the_size_of_a_loss_scale(dtype):
    clipped = kernel(F.softsign, lambda g, x: g.clamp(-100, 100) / (1 + x.abs()) ** 2)
    outcome = conformance.check(clipped, X.to(dtype), reference=F.softsign)
    assert outcome.findings[0].trigger == ["the cotangent is loss-scaled"]


def test_a_loss_scale_leaves_float16_room_for_honest_intermediates():
    def stepwise(x, y):
        return x * x.sigmoid() * y

    choices = {"values of every input": "large", "values of the cotangent": "loss-scaled"}
    example = randn(8, 64).half(), randn(8, 64, seed=1).half()
    assert_accepts(at(choices, stepwise, *example, reference=lambda x, y: F.silu(x) * y))


def test_a_count_passes_the_largest_float16():
    def backward(g, x):
        return (g / g.new_tensor(x.shape[-1])).expand(x.shape) * 4096

    def mean(x):
        return x.mean(-1, keepdim=True) * 4096

    assert first_failure(kernel(mean, backward), randn(5).half(), reference=mean, profile="default")
