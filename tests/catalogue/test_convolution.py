import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from reference_impls.convolution import (
    conv2d,
    conv2d_grad_weight,
    conv_out_size,
    deconv2d,
    infer_cover_all,
)

seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)
# Kernel, stride, padding and dilation.
axes = st.tuples(st.integers(1, 3), st.integers(1, 5), st.integers(0, 2), st.integers(1, 3))


@seeded
@given(st.integers(0, 20), axes, st.booleans())
def test_out_size_counts_the_windows(size, axis, cover_all):
    kernel, stride, padding, dilation = axis
    ends = [start + dilation * (kernel - 1) + 1 for start in range(0, 50, stride)]
    whole = sum(end <= size + 2 * padding for end in ends)
    windows = sum(end < size + 2 * padding + stride for end in ends) if cover_all else whole
    if windows:
        assert conv_out_size(size, *axis, cover_all) == windows
        assert infer_cover_all(size, windows, *axis) == (windows != whole)
    else:
        with pytest.raises(ValueError, match="does not fit"):
            conv_out_size(size, *axis, cover_all)


@seeded
@given(axes, axes, st.tuples(st.booleans(), st.booleans()), st.integers(1, 3))
def test_the_three_operators_are_derivatives_of_one_form(rows, columns, cover_all, groups):
    torch.manual_seed(0)
    kernel, *steps = zip(rows, columns, strict=True)
    x = torch.randn(2, 2 * groups, 8, 9, dtype=torch.float64)
    weight = torch.randn(3 * groups, 2, *kernel, dtype=torch.float64)
    windows = conv2d(x, weight, None, *steps, groups, cover_all)
    y = torch.randn_like(windows)
    form = (windows * y).sum()
    assert_close((deconv2d(y, weight, None, *steps, groups, (8, 9)) * x).sum(), form)
    assert_close((conv2d_grad_weight(x, y, weight.shape, *steps, groups) * weight).sum(), form)


def test_cover_all_is_decided_per_axis():
    y = torch.ones(1, 1, 2, 1, requires_grad=True)
    weight = torch.ones(1, 1, 1, 1, requires_grad=True)
    deconv2d(y, weight, stride=2, output_size=(2, 2)).sum().backward()
    assert y.grad[0, 0].tolist() == [[1], [0]]
    assert weight.grad.item() == 1


def test_half_precision_sums_are_wide():
    x = torch.ones(4096, 1, 1, 1, dtype=torch.bfloat16)
    weight, bias = x[:1].clone().requires_grad_(), x[0, 0, 0].clone().requires_grad_()
    conv2d(x, weight, bias).backward(x)
    assert weight.grad.item() == bias.grad.item() == 4096


def test_a_cropped_output_may_be_changed_in_place():
    y = torch.ones(1, 1, 2, 2, requires_grad=True)
    deconv2d(y, torch.ones(1, 1, 2, 2), stride=2, output_size=3).relu_().sum().backward()
    assert y.grad[0, 0].tolist() == [[4, 2], [2, 1]]


X, W = torch.ones(1, 2, 4, 4), torch.ones(2, 2, 3, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: conv2d(X, W, dilation=2), "would be 0: a kernel of 3 with dilation 2"),
        (lambda: deconv2d(X, W, stride=2, output_size=(9, 11)), "width from 8 to 10, not 11"),
        (lambda: deconv2d(X, W, padding=3), "output size must be at least 1"),
        (lambda: conv2d_grad_weight(X, X, W.shape), "height 4 goes with a height from 6 to 6"),
        (lambda: conv2d_grad_weight(X, X[:0], W.shape, padding=1), "y a batch of 0"),
        (lambda: conv2d(X, W, groups=2), r"x must have shape \(batch, 4,"),
        (lambda: conv2d(X, W, groups=3), "2 out channels into 3 groups"),
        (lambda: conv2d(X, W, torch.ones(1)), r"bias must have shape \(2,\)"),
        (lambda: conv2d(X, W, stride=0), "stride must be at least 1"),
        (lambda: conv2d(X, W, padding="same"), "padding must be one integer or a pair"),
        (lambda: conv2d(X, W[0]), "the weight must have shape"),
        (lambda: conv2d(X * 1j, W * 1j), "one real floating dtype"),
        (lambda: conv2d(X.half(), W), "one real floating dtype"),
    ],
)
def test_bad_calls_name_the_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
