"""A sketch is linear, keeps distances, and is the same however a tensor is laid out or cut."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from conformance.audit import samples
from conformance.audit.samples import Piece, sketch
from tests.engine.kernels import randn


@pytest.mark.parametrize("shape", [(), (3,), (700, 1100), (509, 509), (2**20 + 3,)])
def test_it_keeps_a_norm_even_of_equal_entries_and_shows_one_nan(shape):
    for tensor in (randn(*shape), torch.ones(shape)):
        assert 1 / 4 < sketch(tensor).norm() / tensor.norm() < 4
    tensor.view(-1)[-1] = torch.nan
    assert sketch(tensor).isnan().any()


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(1, 900), st.integers(1, 900), st.integers(0, 1), st.integers(0, 900))
def test_the_pieces_add_up_to_the_whole(rows, columns, axis, cut):
    whole = randn(columns, rows, dtype=torch.float64).T
    cut = min(cut, whole.shape[axis])
    total = 0
    for start, part in zip((0, cut), whole.tensor_split([cut], axis), strict=True):
        stand_in = torch.empty(()).expand(whole.shape)
        stand_in._local_tensor = part
        offsets = (start, 0) if axis == 0 else (0, start)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(samples, "piece_of", lambda _, offsets=offsets: Piece(offsets))
            total = total + sketch(stand_in)
    assert torch.allclose(total, sketch(whole.contiguous()))
