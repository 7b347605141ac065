from math import nan

import pytest
import torch

from reference_impls import blas
from tests.catalogue.gradients import leaf, vjp


def test_beta_scales_c_and_alpha_the_product():
    c, a, b = leaf([[1]]), leaf([[2]]), leaf([[3]])
    y = blas.addmm(c, a, b, beta=2, alpha=10)
    assert y.tolist() == [[62]]
    assert vjp(y, [c, a, b]) == [[[2]], [[30]], [[20]]]


def test_beta_zero_ignores_nan_in_c():
    c = leaf([nan])
    y = blas.addmv(c, leaf([[2]]), leaf([3]), beta=0)
    assert y.tolist() == [6]
    assert vjp(y, c) == [0]


def test_addmv_broadcasts_c_when_there_is_nothing_to_sum():
    assert blas.addmv(torch.ones(1), torch.ones(2, 0), torch.ones(0), beta=3).tolist() == [3, 3]


def test_dot_conjugates_in_the_gradient_only():
    a, b = leaf([1], torch.complex128), leaf([1j], torch.complex128)
    y = blas.dot(a, b)
    assert y.tolist() == 1j
    assert vjp(y, a) == [-1j]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.complex64])
@pytest.mark.parametrize("column_major", ["", "a", "b", "ab", "cab"])
def test_a_column_major_matrix_gets_a_column_major_gradient(column_major, dtype):
    matrices = [
        torch.ones(shape[::-1], dtype=dtype).T
        if name in column_major
        else torch.ones(shape, dtype=dtype)
        for name, shape in {"c": (2, 4), "a": (2, 3), "b": (3, 4)}.items()
    ]
    y = blas.addmm(*(matrix.requires_grad_() for matrix in matrices), alpha=2)
    gradients = torch.autograd.grad(y, matrices, torch.ones_like(y))
    assert [each.stride() for each in gradients] == [each.stride() for each in matrices]


def test_addbmm_sums_its_batch_in_more_than_half_precision():
    ones = torch.ones(4096, 1, 1, dtype=torch.bfloat16)
    assert blas.addbmm(ones.new_zeros(1, 1), ones, ones).tolist() == [[4096]]


def test_overwriting_a_factor_is_an_error_and_not_a_wrong_gradient():
    c, b = leaf([[2]]).clone(), leaf([[3]])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        vjp(blas.addmm_(c, c, b), b)


@pytest.mark.parametrize(
    ("operator", "shapes", "message"),
    [
        (blas.addmm, [(), (2, 3), (4, 2)], r"needs shapes \(n, k\) and \(k, m\), got \(2, 3\)"),
        (blas.addbmm, [(), (2, 1, 3), (3, 2, 1)], r"needs shapes \(B, n, k\)"),
        (blas.addr, [(), (2, 1), (2,)], r"needs shapes \(n\) and \(m\)"),
        (blas.addmv, [(3,), (2, 1), (1,)], r"c of shape \(3,\) does not broadcast to \(2,\)"),
        (blas.addmm_, [(1, 2), (2, 2), (2, 2)], r"in place, c must have shape \(2, 2\)"),
    ],
)
def test_mismatched_shapes_are_named(operator, shapes, message):
    with pytest.raises(ValueError, match=message):
        operator(*(torch.ones(shape) for shape in shapes))


def test_mixed_dtypes_and_tensor_coefficients_are_refused():
    one = torch.ones(1)
    with pytest.raises(TypeError, match="one dtype"):
        blas.addr(one, one.half(), one)
    with pytest.raises(TypeError, match="one dtype"):
        blas.dot(one.half(), one)
    with pytest.raises(TypeError, match="Python scalars"):
        blas.addr(one, one, one, alpha=leaf(2))
