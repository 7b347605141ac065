"""`conformance.strategies`, as users' own property tests use them."""

import pytest
import torch
from hypothesis import find, given, settings

import conformance
from conformance import Domain, Extent, Floats, Indices, Offsets
from conformance.strategies import calls, tensors

SEEDED = settings(max_examples=150, derandomize=True, database=None, deadline=None)
DOMAIN = Domain(
    x="rows d",
    weight=Floats("d", low=0, optional=True),
    index=Indices("n", high="rows"),
    cuts=Offsets("segments", total="rows", longest="longest"),
    eps=[1e-5, 1e-3],
    d=Extent(low=2, multiple_of=2),
    rows=Extent(low=8),
)


@SEEDED
@given(calls(DOMAIN, dtype="bfloat16", max_elements=500))
def test_a_call_lies_in_its_domain(call):
    x, weight, cuts = call["x"], call["weight"], call["cuts"]
    assert x.dtype == torch.bfloat16 and x.shape[1] % 2 == 0 and x.numel() <= 500
    assert weight is None or (weight.shape == x.shape[1:] and (weight > 0).all())
    assert ((call["index"] >= 0) & (call["index"] < len(x))).all()
    assert (cuts[0], cuts[-1], cuts.diff().max()) == (0, len(x), call["longest"])
    assert x.requires_grad or weight.requires_grad


def test_a_failing_tensor_shrinks_to_the_one_departure_that_matters():
    found = find(tensors("a b"), lambda x: not x.is_contiguous(), settings=SEEDED)
    assert found.shape == (3, 4) and not found.requires_grad
    zeros = find(tensors("a b"), lambda x: x.numel() and not x.all(), settings=SEEDED)
    assert zeros.is_contiguous() and zeros.shape == (3, 4)


def test_the_random_state_is_left_alone():
    before = torch.get_rng_state()
    find(conformance.strategies.tensors(), lambda x: x.ndim == 3, settings=SEEDED)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: calls({"x": "a"}), "must be a Domain"),
        (lambda: tensors(3), "shape pattern"),
        (lambda: tensors("a", dtype="int8"), "unknown dtype"),
        (lambda: tensors("1000 1000"), "at most 16384 elements"),
    ],
)
def test_bad_arguments_are_refused_at_once(make, cause):
    with pytest.raises(conformance.UsageError, match=cause):
        make()
