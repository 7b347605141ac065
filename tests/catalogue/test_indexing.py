import random

import pytest
import torch

from reference_impls import indexing
from tests.catalogue.gradients import leaf, vjp

TWICE = torch.tensor([0, 0])
OVERWRITERS = {
    "set_item": lambda x, index, source: indexing.set_item(x.clone(), index, source),
    "index_copy": lambda x, index, source: indexing.index_copy(x, 0, index, source),
    "scatter": lambda x, index, source: indexing.scatter(x, 0, index, source),
}


@pytest.mark.parametrize("write", OVERWRITERS.values(), ids=OVERWRITERS)
def test_the_last_writer_wins_and_alone_gets_a_gradient(write):
    x, source = leaf([1, 2]), leaf([5, 6])
    y = write(x, TWICE, source)
    assert y.tolist() == [6, 2]
    assert vjp(y, [x, source]) == [[0, 1], [0, 1]]


def test_a_negative_entry_names_the_same_destination_as_its_positive_twin():
    value = leaf([5, 6])
    y = indexing.set_item(torch.zeros(3, dtype=value.dtype), [-1, 2], value)
    assert y.tolist() == [0, 0, 6]
    assert vjp(y, value) == [0, 1]


def test_a_broadcast_value_gets_the_sum():
    value = leaf([7])
    x = torch.zeros(2, dtype=value.dtype)
    assert vjp(indexing.set_item(x.clone(), slice(None), value), value, [1, 2]) == [3]
    assert vjp(indexing.advanced_index_add(x.clone(), [0, 0], value), value) == [2]


def test_scatter_pads_the_gradient_of_a_large_source():
    src = leaf([5, 6])
    assert vjp(indexing.scatter(leaf([1]), 0, torch.tensor([0]), src), src) == [1, 0]


@pytest.mark.parametrize(
    "read",
    [
        indexing.index,
        lambda x, index: indexing.index_select(x, 0, index),
        lambda x, index: indexing.gather(x, 0, index),
        lambda x, index: indexing.masked_select(x, index == 0),
    ],
)
def test_repeated_reads_are_summed_in_more_than_half_precision(read):
    x = leaf([1], torch.bfloat16)
    assert vjp(read(x, torch.zeros(4096, dtype=torch.int64)), x) == [4096]


def test_repeated_additions_are_summed_in_more_than_half_precision():
    index, ones = torch.zeros(4096, dtype=torch.int64), torch.ones(4096, dtype=torch.bfloat16)
    assert indexing.index_add(ones.new_zeros(1), 0, index, ones).tolist() == [4096]
    assert indexing.advanced_index_add(ones.new_zeros(1), index, ones).tolist() == [4096]


def random_key(rng):
    """A key for shape (3, 3, 3, 3) that names no destination twice."""
    entries = [
        *(0, -1, slice(None), slice(1, None), slice(None, None, 2), None, True),
        *(torch.tensor(1), torch.tensor([2, 0]), [0, -1], torch.tensor([[1], [0]])),
        torch.tensor([True, False, True]),
    ]
    key = rng.sample(entries, rng.randint(0, 4))
    if rng.random() < 0.4:
        key.insert(rng.randint(0, len(key)), ...)
    return tuple(key)


def test_any_mixture_of_key_entries_behaves_as_in_torch():
    rng = random.Random(0)
    x = torch.arange(81.0, dtype=torch.float64).view(3, 3, 3, 3).requires_grad_()
    for key in (random_key(rng) for _ in range(300)):
        picked = indexing.index(x, key)
        assert torch.equal(picked, x[key]), key
        assert vjp(picked, x, picked.detach()) == vjp(x[key], x, picked.detach()), key
        expected = x.detach().clone()
        expected[key] = -picked.detach()
        assert torch.equal(indexing.set_item(x.detach().clone(), key, -picked), expected), key


def test_changing_a_key_later_does_not_change_the_gradient():
    x, key = leaf([1, 2]), torch.tensor([0])
    y = indexing.index(x, key)
    key += 1
    assert vjp(y, x) == [1, 0]


def test_writing_into_a_view_reaches_its_base():
    x, value = leaf([[1, 2], [3, 4]]), leaf([5, 6])
    base = x.clone()
    indexing.set_item(base[1], TWICE, value)
    assert base.tolist() == [[1, 2], [6, 4]]
    assert vjp(base, [x, value]) == [[[1, 1], [0, 1]], [0, 1]]


def test_masked_scatter_reads_its_source_flat_and_pads_the_gradient():
    x, source = leaf([1, 2, 3]), leaf([[7, 8], [9, 10]])
    y = indexing.masked_scatter(x, torch.tensor([True, False, True]), source)
    assert y.tolist() == [7, 2, 8]
    assert vjp(y, [x, source], [1, 2, 3]) == [[0, 2, 0], [[1, 3], [0, 0]]]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: indexing.index(x, torch.ones(1)), IndexError, "must be int64, int32 or bool"),
        (lambda x: indexing.index(x, [True, False]), IndexError, r"mask of shape \(2,\)"),
        (lambda x: indexing.index(x, [3]), IndexError, "out of bounds"),
        (lambda x: indexing.set_item(x, [0, 3], 9), IndexError, "out of bounds"),
        (lambda x: indexing.set_item(x, [0, -4], 9), IndexError, "out of bounds"),
        (lambda x: indexing.set_item(x, [0], torch.ones(2, 1)), ValueError, "cannot assign"),
        (lambda x: indexing.index_select(x, 0, TWICE - 1), IndexError, "no negative index"),
        (lambda x: indexing.index_copy_(x, 0, TWICE, x * 2), ValueError, r"of shape \(2,\)"),
        (lambda x: indexing.index_fill_(x, 0, TWICE, leaf(2)), TypeError, "Python scalar"),
        (lambda x: indexing.scatter_(x, 0, TWICE, torch.ones(1)), ValueError, "must fit in src"),
        (lambda x: indexing.masked_scatter_(x, x > 0, x[:2] * 2), ValueError, "selects 3"),
        (lambda x: indexing.masked_fill_(x, x.expand(2, 3) > 0, 0), ValueError, "in place"),
    ],
)
def test_a_bad_call_names_its_cause_and_writes_nothing(call, error, message):
    x = torch.ones(3)
    with pytest.raises(error, match=message):
        call(x)
    assert x.tolist() == [1, 1, 1]
