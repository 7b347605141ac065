from math import inf, nan

import pytest
import torch

from reference_impls.ordering import sort, topk
from tests.catalogue.gradients import leaf, vjp


def test_nan_counts_as_largest():
    x = leaf([nan, 1, inf, nan])
    assert sort(x)[1].tolist() == [1, 2, 0, 3]
    assert topk(x, 1)[1].tolist() == [0]
    assert topk(x, 3, largest=False)[1].tolist() == [1, 2, 0]


def test_at_a_tie_the_gradient_follows_the_returned_indices():
    x = leaf([2, 1, 2, 2])
    values, indices = topk(x, 2)
    assert indices.tolist() == [0, 2]
    assert not indices.requires_grad
    assert vjp(values, x, [3, 4]) == [3, 0, 4, 0]


@pytest.mark.parametrize("largest", [True, False])
def test_topk_is_the_start_of_a_stable_sort(largest):
    x = torch.randint(60, (40, 30), generator=torch.Generator().manual_seed(0)).float()
    expected = x.argsort(dim=0, descending=largest, stable=True)
    for k in (0, 1, 3, 39, 40):
        assert torch.equal(topk(x, k, 0, largest)[1], expected[:k])


def test_none_is_the_last_axis_and_values_can_come_alone():
    x = leaf([[3, 1], [0, 2]])
    assert sort(x, None, return_indices=False).tolist() == [[1, 3], [0, 2]]
    assert topk(x, 1, None, return_indices=False).tolist() == [[3], [2]]


def test_bad_calls_name_their_cause():
    with pytest.raises(ValueError, match="k must be between 0 and 2, got 3"):
        topk(torch.ones(2), 3)
    with pytest.raises(IndexError, match="dim must be between -1 and 0, got 1"):
        sort(torch.ones(2), 1)
    with pytest.raises(TypeError, match="no order"):
        sort(torch.ones(2, dtype=torch.complex64))
