"""Conventions, limits and errors. The dtype matrix is in cases/."""

import inspect
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from conformance.declaration.draw import Draw
from conformance.declaration.specs import Indices, Mask, Spec
from reference_impls.transformer import (
    OPERATORS,
    attention,
    cross_entropy,
    gelu,
    layer_norm,
    linear_cross_entropy,
    rms_norm,
    rope,
    swiglu,
)

ones = torch.ones


def normal(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def labels(*values):
    return torch.tensor(values)


@pytest.mark.parametrize("operator", OPERATORS, ids=lambda operator: operator.name)
def test_the_oracles_have_the_implementations_defaults(operator):
    """A user's example may pass the required arguments only."""
    plain = operator.domain(Draw({}, torch.float64, "cpu"))
    parameters = inspect.signature(operator.implementation).parameters
    assert plain.keys() == parameters.keys()
    required = {}
    for seed, (name, parameter) in enumerate(parameters.items()):
        if not isinstance(plain[name], Spec):
            assert plain[name] == parameter.default
        elif isinstance(plain[name], Indices):
            required[name] = labels(1, -100, 0)
        elif parameter.default is parameter.empty and not isinstance(plain[name], Mask):
            required[name] = normal(*plain[name].shape, seed=seed)
    got = operator.implementation(**required)
    assert_close(operator.framework(**required), got, rtol=1e-12, atol=1e-12)
    value, _ = operator.analytic(**{name: each.numpy() for name, each in required.items()})
    np.testing.assert_allclose(value, got, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_is_a_complex_rotation_with_either_kind_of_table(interleaved):
    pairs, angles = torch.complex(normal(2, 5, 3), normal(2, 5, 3, seed=1)), normal(5, 3, seed=2)

    def lay_out(first, second):
        return torch.stack([first, second], -1 if interleaved else -2).flatten(-2)

    turned = pairs * (1j * angles).exp()
    for table in (angles, lay_out(angles, angles)):
        got = rope(lay_out(pairs.real, pairs.imag), table.cos(), table.sin(), interleaved)
        assert_close(got, lay_out(turned.real, turned.imag))


def test_rope_transposes_tables_whose_pair_members_differ():
    x = normal(3, 4).requires_grad_()
    assert torch.autograd.gradcheck(rope, (x, normal(3, 4, seed=1), normal(3, 4, seed=2)))


def test_causal_attention_counts_from_the_first_key():
    values = torch.tensor([[1.0], [3.0], [8.0]])
    assert attention(ones(2, 1), ones(3, 1), values, causal=True).tolist() == [[1.0], [2.0]]


def test_consecutive_query_heads_share_a_key_head():
    values = torch.tensor([1.0, 2.0]).view(2, 1, 1)
    assert attention(ones(4, 1, 1), ones(2, 1, 1), values).flatten().tolist() == [1, 1, 2, 2]


@pytest.mark.parametrize("additive", [False, True])
def test_a_query_that_sees_no_key_gives_zeros_to_second_order(additive):
    inputs = [normal(2, 3, seed=seed).requires_grad_() for seed in range(3)]
    mask = torch.tensor([[False, False], [True, True]])
    if additive:
        mask = mask.double().log()
    assert not attention(*inputs, mask)[0].any()
    assert torch.autograd.gradcheck(attention, (*inputs, mask))
    assert torch.autograd.gradgradcheck(attention, (*inputs, mask))


def test_a_mean_over_no_targets_is_nan_with_a_zero_gradient():
    logits = normal(2, 3).requires_grad_()
    loss = cross_entropy(logits, labels(-100, -100), label_smoothing=0.1)
    loss.backward()
    assert loss.isnan()
    assert not logits.grad.any()


def test_a_class_masked_with_minus_infinity_takes_no_part():
    logits = torch.tensor([[0.0, -math.inf, 0.0]], requires_grad=True)
    loss = cross_entropy(logits, labels(0))
    loss.backward()
    assert loss.item() == pytest.approx(math.log(2))
    assert logits.grad.tolist() == [[-0.5, 0.0, 0.5]]


def test_classes_are_on_the_last_axis():
    logits, target = normal(1, 3, 3), labels([2, 0, 0])
    assert_close(cross_entropy(logits, target), F.cross_entropy(logits.mT, target))


def test_half_precision_rows_are_summed_in_float32():
    bias = torch.zeros(2, dtype=torch.bfloat16, requires_grad=True)
    y = layer_norm(normal(4096, 2).bfloat16(), bias=bias)
    y.backward(torch.ones_like(y))
    assert bias.grad.tolist() == [4096, 4096]
    assert rms_norm(torch.full((2,), 3e4, dtype=torch.float16)).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: gelu(ones(1), "fast"), "'none' or 'tanh'"),
        (lambda: swiglu(ones(2), ones(1)), r"gate has shape \(2,\)"),
        (lambda: rms_norm(ones(())), "at least one axis"),
        (lambda: layer_norm(ones(2, 3), bias=ones(1)), r"bias has shape \(1,\)"),
        (lambda: cross_entropy(ones(2, 3), labels(0)), r"target has shape \(1,\)"),
        (lambda: cross_entropy(ones(1, 3), ones(1)), "class indices"),
        (lambda: cross_entropy(ones(1, 3), labels(3)), "index 3 is out of bounds"),
        (lambda: cross_entropy(ones(1, 3), labels(0), reduction="max"), "reduction"),
        (lambda: linear_cross_entropy(ones(2), ones(3, 2), labels(), label_smoothing=2), "0 to 1"),
        (lambda: rope(ones(2, 3), ones(2, 3), ones(2, 3)), "must be even"),
        (lambda: rope(ones(2, 4), ones(3, 4), ones(2, 4)), r"cos has shape \(3, 4\)"),
        (lambda: rope(ones(2), ones(2), ones(2, requires_grad=True)), "sin is a constant"),
        (lambda: attention(ones(2, 3), ones(2, 4), ones(2, 4)), "do not fit"),
        (lambda: attention(ones(3, 1, 1), ones(2, 1, 1), ones(2, 1, 1)), "not a multiple"),
    ],
)
def test_bad_input_is_refused_with_the_cause(call, cause):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=cause):
        call()
