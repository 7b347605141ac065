"""Where the drop-in sees more than torch's gradcheck, or raises fewer false alarms."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.gradcheck import GradcheckError

from conformance import gradcheck, gradgradcheck
from tests.dropin.kernels import altered, layer_norm, normal, one_entry_scaled, scaled

SMOOTH = {
    "layer norm": layer_norm,
    "softmax": lambda x: x.softmax(-1),
    "gelu": F.gelu,
    "product": lambda x: x @ x.mT,
    "loss": lambda x: F.cross_entropy(x, torch.arange(len(x))),
    "relu network": lambda x: (x @ x.mT - 1).relu().sum(0),
    "sort": lambda x: x.sort().values,
    "logcumsumexp": lambda x: (30 * x).logcumsumexp(-1),
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("name", SMOOTH)
def test_right_gradients_pass_and_scaled_ones_fail(name, dtype):
    for seed in range(3):
        x = normal(6, 11, dtype=dtype, seed=seed)
        assert gradcheck(SMOOTH[name], x)
        assert not gradcheck(scaled(SMOOTH[name], 1.05), x, raise_exception=False)


@pytest.mark.parametrize(("dtype", "factor"), [(torch.float64, 1 + 1e-6), (torch.float32, 1.5)])
def test_the_wrong_entry_is_named(dtype, factor):
    with pytest.raises(GradcheckError) as raised:
        gradcheck(one_entry_scaled(torch.sin, (5, 17), factor), normal(8, 64, dtype=dtype))
    assert "Jacobian mismatch for output 0 with respect to input 0" in str(raised.value)
    assert "entry [5, 17] of input 0" in str(raised.value)
    assert "entry [5, 17] of output 0" in str(raised.value)


def test_the_wrong_input_and_part_are_named():
    wrong = altered(torch.exp, lambda g, *_: torch.complex(g.real, 2 * g.imag))
    with pytest.raises(GradcheckError, match=r"imaginary part of entry \[0\] of input 1"):
        gradcheck(lambda a, b: a * wrong(b), (normal(1), normal(1, dtype=torch.complex128)))


def test_a_zero_softmax_gradient_fails_in_fast_mode():
    wrong = scaled(SMOOTH["softmax"], 0)
    assert not gradcheck(wrong, normal(32, 128), fast_mode=True, raise_exception=False)


def test_small_errors_fail_unless_a_tolerance_is_named():
    wrong, x = scaled(layer_norm, 1 + 1e-7), normal(64, 64)
    assert not gradcheck(wrong, x, raise_exception=False)
    assert gradcheck(wrong, x, rtol=1e-3)


def test_a_named_tolerance_does_not_hide_a_gross_entry_of_a_large_input():
    wrong = scaled(one_entry_scaled(torch.sin, (40, 3), 2), 1 + 1e-4)
    with pytest.raises(GradcheckError, match=r"\[40, 3\]"):
        gradcheck(wrong, normal(64, 64), rtol=1e-3)


def test_a_step_too_short_for_float32_does_not_undo_a_tolerance():
    assert gradcheck(scaled(torch.sin, 1.02), normal(5, dtype=torch.float32), eps=1e-6, rtol=0.05)


def at_kinks():
    return torch.tensor([-1.5, 0.0, 0.5, 0.0, 1.0], dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("function", [torch.relu, torch.abs, F.hardtanh])
def test_subgradients_pass(function):
    assert gradcheck(function, at_kinks())
    assert gradcheck(function, torch.zeros(3, dtype=torch.float64, requires_grad=True))


def test_a_gradient_that_no_side_of_a_kink_supports_fails():
    wrong = altered(torch.abs, lambda g, x, v: g.where(x != 0, 3 * v))
    with pytest.raises(GradcheckError, match=r"entry \[[13]\] of input 0"):
        gradcheck(wrong, at_kinks())


def test_a_kink_does_not_hide_a_small_error_beside_it():
    with pytest.raises(GradcheckError, match=r"entry \[2\] of input 0"):
        gradcheck(one_entry_scaled(F.hardtanh, 2, 1.001), at_kinks())


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_kinks_among_small_inputs_are_not_taken_for_half_precision(dtype):
    x = (normal(3, 12, dtype=dtype) * 1e-4).detach().requires_grad_()
    assert gradcheck(torch.relu, x)
    assert not gradcheck(scaled(torch.relu, 1.02), x, raise_exception=False)


def test_tied_entries_are_named_as_the_cause():
    each_maximum = altered(torch.amax, lambda g, x, v: v * (x == x.max()))
    with pytest.raises(GradcheckError, match="tied with other entries"):
        gradcheck(each_maximum, torch.tensor([2.0, 2.0, 1.0]).double().requires_grad_())


def test_a_median_of_ties_passes():
    assert gradcheck(torch.median, torch.tensor([0.5, 1, 1, 1, 3]).double().requires_grad_())


def test_a_doubled_gradient_is_no_pass_in_half_precision():
    x = normal(3, 12, dtype=torch.bfloat16)
    assert gradcheck(torch.sin, x)
    assert not gradcheck(scaled(torch.sin, 2), x, raise_exception=False)


def test_float32_inside_float64_is_judged_at_float32():
    def narrow(x):
        return layer_norm(x.float()).double()

    assert gradcheck(narrow, normal(4, 9))
    assert not gradcheck(scaled(narrow, 1.01), normal(4, 9), raise_exception=False)


def test_nothing_resolved_is_no_pass():
    with pytest.raises(GradcheckError, match="cannot be ruled out"):
        gradcheck(lambda x: x + 1e9, normal(3, dtype=torch.float32))


def test_second_order_in_float32():
    x = normal(3, 5, dtype=torch.float32)
    assert gradgradcheck(layer_norm, x)
    flat_sin = altered(torch.sin, lambda g, x, v: v * x.detach().cos())
    assert not gradgradcheck(flat_sin, x, raise_exception=False)


def test_generated_grad_outputs_are_strided_on_request():
    seen = []
    spy = altered(torch.sin, lambda g, x, v: seen.append(v.is_contiguous()) or g)
    assert gradgradcheck(spy, normal(2, 3), gen_non_contig_grad_outputs=True)
    assert seen and not any(seen)


@pytest.mark.parametrize("factor", [1, 2])
def test_inputs_and_random_state_are_left_alone(factor):
    x = normal(3, 4).t()
    before, state = x.detach().clone(), torch.get_rng_state()
    gradgradcheck(torch.sin, x)
    assert gradcheck(scaled(torch.sin, factor), x, raise_exception=False) == (factor == 1)
    assert torch.equal(x, before) and x._version == 0
    assert torch.equal(torch.get_rng_state(), state)


def test_inputs_are_restored_after_an_interrupt():
    x = normal(3)
    before = x.detach().clone()

    def impatient(x):
        if not torch.equal(x, before):
            raise KeyboardInterrupt
        return x.sin()

    with pytest.raises(KeyboardInterrupt):
        gradcheck(impatient, x)
    assert torch.equal(x, before)
