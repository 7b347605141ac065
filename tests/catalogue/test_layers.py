"""The right value at each historic fault's smallest input, and the layer's own rules."""

import math

import pytest
import torch
from torch import tensor

from cases.historic.layers import FAULTS
from reference_impls import layers
from reference_impls.layers import WeightedEuclidean, binary_step, smooth_l1, weighted_euclidean
from tests.catalogue.gradients import leaf, vjp

ones = torch.ones


def leaves(*values, dtype=torch.float64):
    return [leaf(value, dtype) for value in values]


def unit_layer(**options):
    layer = WeightedEuclidean(1, 1, **options)
    layer.weight.zero_()
    return layer


@pytest.mark.parametrize(
    ("fault", "values", "options", "right"),
    [
        ("euclidean_scale", ([1], [[0]], [[1]]), {"scale": 0.5}, [1, 1, -1, 1]),
        (
            "euclidean_zero_cov",
            ([1, 1], [[0], [0]], [[0], [1]]),
            {},
            [1, 0, 1, 0, -1, 0, 1],
        ),
        ("euclidean_epsilon", ([1e-7], [[0]], [[1]]), {}, [1e-7, 1, -1, 1e-7]),
        (
            "euclidean_stale_cache",
            ([2], [[0]], [[1]]),
            {"calls": "update accumulate update accumulate"},
            [2, 1, -1, 2],
        ),
        (
            "euclidean_accumulate_twice",
            ([2], [[0]], [[1]]),
            {"calls": "update accumulate accumulate"},
            [2, 1, -1, 2],
        ),
        ("smooth_l1_downcast", (1e8 + 0.5, 1e8, 1), {"sigma": 1}, [0.125, 0.5, -0.5, 0.25]),
        ("smooth_l1_blend", (1e200, 0, 1), {"sigma": 1}, [1e200, 1, -1, 1e200]),
    ],
)
def test_the_reference_is_right_where_the_old_formula_was_wrong(fault, values, options, right):
    def output_and_gradients(operator):
        inputs = leaves(*values)
        y = operator.implementation(*inputs, **options)
        results = [y, *torch.autograd.grad(y.sum(), inputs)]
        return torch.cat([result.flatten() for result in results]).tolist()

    (reference,) = (each for each in layers.OPERATORS if each.name == FAULTS[fault].name)
    assert output_and_gradients(reference) == pytest.approx(right)
    assert output_and_gradients(FAULTS[fault]) != pytest.approx(right)


def test_a_point_on_a_centre_has_zero_gradients():
    inputs = leaves([1, 2], [[1], [2]], [[3], [-4]])
    gradients = torch.autograd.grad(weighted_euclidean(*inputs).sum(), inputs)
    assert not any(gradient.any() for gradient in gradients)


def test_a_new_layer():
    layer = WeightedEuclidean(16, 50)
    assert layer.weight.shape == (16, 50)
    assert -0.25 <= layer.weight.min() < -0.2 and 0.2 < layer.weight.max() <= 0.25
    assert torch.equal(layer.diag_cov, ones(16, 50))


def test_accumulating_adds_the_scaled_gradient_to_what_is_there():
    layer, x = unit_layer(), tensor([2.0])
    layer.weight.grad, layer.diag_cov.grad = tensor([[10.0]]), tensor([[20.0]])
    layer.acc_grad_parameters(x, ones(1), scale=-0.5)
    assert (layer.weight.grad.item(), layer.diag_cov.grad.item()) == (10.5, 19)


def test_only_a_fast_backward_trusts_the_latest_forward():
    for fast_backward, wanted in {False: 1, True: -1}.items():
        layer = unit_layer(fast_backward=fast_backward)
        layer(tensor([-2.0])).zero_()  # The output is the caller's to overwrite.
        assert layer.update_grad_input(tensor([2.0]), ones(1)).item() == wanted


def test_parameters_are_trained_with_input_gradients_off():
    layer = unit_layer(input_gradient=False)
    assert layer.backward(tensor([2.0]), ones(1)) is None
    assert layer.weight.grad.item() == -1


def test_smooth_l1_weighs_inside_the_loss():
    # The weight moves d from the parabola to the line.
    assert smooth_l1(tensor(0.125), tensor(0.0), tensor(-4.0), sigma=2).item() == 0.5 - 1 / 8


def test_smooth_l1_of_scalars_is_computed_in_more_than_half_precision():
    x, target, weight = leaves(1, 0, [2**-13], dtype=torch.float16)
    assert vjp(smooth_l1(x, target, weight, sigma=2**-7), weight, 2**14) == [2**-13]


def test_binary_step_passes_no_gradient():
    x = tensor([-1, -0.0, 0, math.nan, 6e-8, math.inf], dtype=torch.float16, requires_grad=True)
    y = binary_step(x)
    assert y.tolist() == [0, 0, 0, 0, 1, 1]
    assert y.dtype == x.dtype
    assert not y.requires_grad


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: weighted_euclidean(ones(1, 1, 2), ones(2, 3), ones(2, 3)), r"shape \(1, 1, 2\)"),
        (lambda: weighted_euclidean(ones(()), ones(1, 3), ones(1, 3)), r"shape \(\)"),
        (lambda: weighted_euclidean(ones(1), ones(2, 3), ones(2, 3)), r"\(1, outputs\)"),
        (lambda: unit_layer(fast_backward=True).backward(ones(1), ones(1)), "latest forward"),
        (lambda: smooth_l1(ones(1), ones(1), ones(1), 0), "sigma must be nonzero"),
    ],
)
def test_bad_input_is_refused_with_the_cause(call, cause):
    with pytest.raises((ValueError, RuntimeError), match=cause):
        call()
