from math import inf

import pytest
import torch

from reference_impls.scans import cumprod, cumsum, reverse_cumsum
from reference_impls.scans.recurrence import solve_backwards
from tests.catalogue.gradients import leaf, vjp

HUGE = 2.0**100  # float32 holds it, but not its square


def test_reverse_cumsum_is_inclusive():
    x = leaf([1, 2, 3])
    y = reverse_cumsum(x, 0)
    assert y.tolist() == [6, 5, 3]
    assert vjp(y, x) == [1, 2, 3]


@pytest.mark.parametrize(
    ("dtype", "large"), [(torch.float64, 1e17), (torch.float32, 1e8), (torch.float16, 4096)]
)
def test_cumsum_loses_no_small_term_to_a_large_one_before_it(dtype, large):
    x = leaf([0, 0, 0], dtype)
    assert vjp(cumsum(x, 0), x, [large, 1, 1])[1:] == [2, 1]


def test_an_infinite_cotangent_spoils_only_its_own_sums():
    x = leaf([0, 0])
    assert vjp(cumsum(x, 0), x, [inf, 1]) == [inf, 1]


@pytest.mark.parametrize("scan", [cumsum, reverse_cumsum, cumprod])
def test_an_empty_scan_has_an_empty_gradient(scan):
    x = leaf([])
    assert vjp(scan(x, 0), x) == []


@pytest.mark.parametrize(
    ("values", "g", "dx"),
    [
        ([1, 1e-20, 1], None, [1, 2, 1e-20]),
        ([0.5, 5e-324], [0, 1], [5e-324, 0.5]),
        ([[0, 2]], None, [[3, 0]]),
        ([2, 0, 3, 0, 5], None, [1, 8, 0, 0, 0]),
    ],
)
def test_cumprod_neither_divides_nor_subtracts(values, g, dx):
    x = leaf(values)
    assert vjp(cumprod(x, -1), x, g) == dx


@pytest.mark.parametrize(
    ("values", "g", "dx"),
    [
        ([3, 0, 0, HUGE, HUGE, HUGE], None, [1, 3, 0, 0, 0, 0]),
        ([1 / HUGE, HUGE, HUGE], [1, 0, 0], [1, 0, 0]),
        ([HUGE, 1 / HUGE, 1 / HUGE, HUGE], [0, 0, 0, 1], [1 / HUGE, HUGE, HUGE, 1 / HUGE]),
        ([2, inf, 3], [1, 1, 1], [inf, 8, inf]),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cumprod_is_right_where_only_partial_products_leave_the_range(values, g, dx, dtype):
    x = leaf(values, dtype)
    assert vjp(cumprod(x, 0), x, g) == dx


def test_cumprod_conjugates():
    x = leaf([1, 1j], torch.complex128)
    assert vjp(cumprod(x, 0), x, [0, 1]) == [-1j, 1]


def test_cumprod_keeps_products_that_float16_would_lose():
    x = leaf([2**-14, 2**-14, 1, 2**14], torch.float16)
    assert vjp(cumprod(x, 0), x, [0, 0, 0, 1])[2] == 2**-14


def test_the_second_derivative_of_cumprod_is_right_at_zeros():
    x = leaf([2, 0, 3, 0, 5])
    assert torch.autograd.gradgradcheck(lambda x: cumprod(x, 0), x)


def test_the_recurrence_equals_its_loop_at_every_length():
    generator = torch.Generator().manual_seed(0)
    for n in range(1, 20):
        links, terms = torch.randint(-2, 3, (2, n), generator=generator).double()
        expected = terms.clone()
        for k in reversed(range(n - 1)):
            expected[k] += links[k] * expected[k + 1]
        assert torch.equal(solve_backwards(links[:-1], terms), expected)
