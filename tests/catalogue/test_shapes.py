import pytest
import torch

from reference_impls import shapes
from tests.catalogue.gradients import leaf, vjp


def test_expand_keeps_an_axis_given_as_minus_one():
    x = leaf([5, 6])
    assert vjp(shapes.expand(x, (-1,)), x, [1, 2]) == [1, 2]


def test_expand_to_nothing_gives_a_zero_gradient():
    x = leaf([5])
    assert vjp(shapes.expand(x, (0,)), x) == [0]


def test_repeat_drops_its_new_axes_from_the_gradient():
    x = leaf([5])
    assert vjp(shapes.repeat(x, (2, 1)), x, [[1], [2]]) == [3]
    assert vjp(shapes.repeat(x, (0,)), x) == [0]


def test_repeat_needs_a_count_for_every_axis():
    with pytest.raises(ValueError, match=r"shape \(2, 3\) needs 2 repeats, got \(2,\)"):
        shapes.repeat(torch.ones(2, 3), (2,))


@pytest.mark.parametrize("tile", [shapes.expand, shapes.repeat])
def test_tiles_are_summed_in_more_than_half_precision(tile):
    x = leaf([1], torch.bfloat16)
    assert vjp(tile(x, (4096,)), x) == [4096]


@pytest.mark.parametrize(
    ("size", "step", "reads"),
    [(3, 1, [1, 2, 3, 2, 1]), (2, 2, [1, 1, 1, 1, 0]), (1, 3, [1, 0, 0, 1, 0]), (0, 1, [0] * 5)],
)
def test_unfold_credits_each_entry_once_for_each_read(size, step, reads):
    x = leaf([1, 2, 3, 4, 5])
    assert vjp(shapes.unfold(x, 0, size, step), x) == reads


def test_resize_names_both_shapes_and_counts():
    with pytest.raises(ValueError, match=r"\(2, 3\) \(6 elements\) to \(4, 2\) \(8 elements\)"):
        shapes.resize(torch.ones(2, 3), (4, 2))


def test_resize_copies_where_view_refuses():
    x = torch.arange(6.0).view(2, 3)
    assert shapes.resize(x, (6,)).data_ptr() == x.data_ptr()
    assert shapes.resize(x.T, (6,)).tolist() == [0, 3, 1, 4, 2, 5]
    with pytest.raises(RuntimeError, match="stride"):
        shapes.view(x.T, (6,))


@pytest.mark.parametrize("alias", [torch.clone, lambda t: t[1], lambda t: t.mT, torch.conj])
def test_squeeze_in_place_also_works_on_a_view(alias):
    x = torch.randn(2, 1, 3, 1, dtype=torch.complex128, requires_grad=True)
    target = alias(x.clone())
    assert shapes.squeeze_(target) is target
    g = torch.randn_like(target)
    assert vjp(target, x, g) == vjp(alias(x).squeeze(), x, g)


def test_chunk_may_return_fewer_pieces_and_gives_zeros_for_unused_ones():
    x = leaf([1, 2, 3, 4, 5, 6])
    pieces = shapes.chunk(x, 4)
    assert [piece.tolist() for piece in pieces] == [[1, 2], [3, 4], [5, 6]]
    assert vjp(pieces[1], x) == [0, 0, 1, 1, 0, 0]


def test_cat_takes_a_tensor_twice_mixed_dtypes_and_a_shapeless_empty_piece():
    x, empty, z = leaf([[1]], torch.float32), leaf([]), leaf([[1j]], torch.complex128)
    joined = shapes.cat([x, empty, z, x], 1)
    assert vjp(joined, [x, empty, z], [[1 + 1j, 2j, 4]]) == [[[5]], [], [[2j]]]


def test_cast_gives_a_real_input_the_real_part():
    x = leaf([1])
    assert vjp(shapes.cast(x, torch.complex64), x, [2 + 3j]) == [2]


def test_detach_and_integer_casts_leave_the_graph():
    x = leaf([1.5])
    assert not shapes.detach(x).requires_grad
    assert not shapes.cast(x, torch.int64).requires_grad


def test_to_device_moves():
    assert shapes.to_device(leaf([1]), "meta").is_meta
