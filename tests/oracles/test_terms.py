"""Each term of the allowance is needed: without it alone, some right kernel fails."""

import math
from dataclasses import replace

import pytest
import torch

import conformance
from conformance.checks.context import Context
from conformance.declaration.operator import Operator
from conformance.declaration.specs import Floats
from conformance.dtypes import roundoff
from conformance.execution.function import Answer
from conformance.execution.torch_function import Style
from conformance.generator.case import build_case
from conformance.generator.recipe import Recipe
from conformance.oracles import allowance_terms
from conformance.oracles.comparison import THOROUGH_SAMPLES
from conformance.oracles.consistency import self_consistency
from conformance.oracles.mismatch import unexplained
from tests.oracles import honest_kernels as honest

LEAVES = Style(leaves=True)  # none of these kernels works in place
UNIT = roundoff(torch.float32)

# By term: the value that switches it off, and a right kernel that needs it on.
NEEDED = {
    "ENTRY_FLOOR": (0, honest.sign_by_normalising),
    "BIAS_FLOOR": (0, honest.scale_rounded_to_bfloat16),
    "FLUSHED_BELOW": (0, honest.square_flushed_to_zero),
    "TAIL": (0, honest.one_minus_sigmoid),
    "ZERO_GRADIENT": (0, honest.gradient_of_sign_by_normalising),
    "ZERO_OUTPUT": (0, honest.compiled_centring_of_constant_rows),
    "HIDDEN_ROUNDINGS": (0, honest.compiled_decay_in_many_steps),
    "HIDDEN_SUM": (0, honest.compiled_long_sum),
    "HIDDEN_CANCELLATION": (0, honest.compiled_rms_norm_of_one_feature),
    "SAMPLED_REACH": (1, honest.expanded_square_with_one_outlier),
    "SHARED_SPREAD": (0, honest.difference_scaled_by_fused_multiply_add),
    "BIAS_DEVIATIONS": (1, honest.expanded_square_of_one_pair),
    "NO_DIGITS_LEFT": (1, honest.group_norm_of_thousands_of_pairs),
    "SQUARED_CONDITION": (1, honest.expanded_square_far_from_zero),
    "INTEGERS_MAY_FLIP": (False, honest.argmax_of_rounded_scores),
    "OVERFLOW_IS_UNJUDGED": (False, honest.scan_by_matrix_product),
    "LATER_GAIN": (1, honest.bin_by_two_rounded_constants),
    "INPUT_BIAS": (0, honest.exponential_with_a_folded_constant),
    "SUM_DRIFT": (0, honest.long_sum_of_one_sign),
    "SUM_WANDER": (0, honest.long_sum_of_a_wave),
    "OPAQUE_SUM": (0, honest.norm_by_a_long_sum),
    "OPAQUE_NORM": (0, honest.least_singular_value_with_a_repeated_row),
    "FACTORISATION_LEAN": (0, honest.singular_values_by_jacobi_rotations),
    "LOG_SUM_EXP": (0, honest.softmax_from_its_log_sum_exp),
    "STEEPER_DERIVATIVE": ({}, honest.layer_norm_that_cubes_its_scale),
    "ROUNDS_TO_NEAREST": (False, honest.saturated_tanh),
    "DIFFERENCE_ERRORS": (1, honest.pseudo_huber_loss),
    "SPELT_CONSTANTS": (0, honest.log10_with_eight_digits),
    "MANY_SIDES": (0, honest.clamp_for_relu_where_all_units_are_at_zero),
    "INNER_KINK_SAMPLES": (0, honest.maxima_that_one_scale_decides),
    "BIAS_AT_A_KINK": (False, honest.clamp_for_relu_over_a_row_of_padding),
}


def pose(subject):
    """Return the problem at the subject's point, and its kernel's answer."""
    inputs = {f"x{index}": tensor.clone() for index, tensor in enumerate(subject.inputs)}
    specs = {name: Floats(tuple(tensor.shape)) for name, tensor in inputs.items()}
    dtype = inputs["x0"].dtype
    operator = Operator(
        "subject",
        subject.kernel,
        domain=lambda _: specs,
        framework=subject.reference,
        positional=tuple(specs),
    )
    cotangents = {} if subject.cotangent is None else {"output": subject.cotangent}
    case = replace(
        build_case(operator, Recipe(0, {}), dtype, "cpu"), inputs=inputs, cotangents=cotangents
    )
    context = Context(operator, "cpu", dtype, style=LEAVES, reference_style=LEAVES)
    problem = context.problem(case, THOROUGH_SAMPLES)
    return problem, context.kernel(case).answer(*problem.point)


def raises_alarm(subject):
    if subject.by_gradcheck:
        inputs = [tensor.requires_grad_() for tensor in subject.inputs]
        return not conformance.gradcheck(subject.kernel, inputs, raise_exception=False)
    problem, answer = pose(subject)
    wrong = problem.assess_outputs(answer.outputs).wrong
    if subject.cotangent is not None:
        # As for a check's example. Otherwise a bias within the entries' floor is never looked at.
        wrong += problem.assess_gradients(answer, problem.point.wrt, measure=True).wrong
        if subject.reference is None:
            wrong += unexplained(self_consistency(problem, problem.point.wrt)[1])
    return bool(wrong)


def test_every_term_has_a_kernel_that_needs_it():
    elsewhere = {"FLOAT8_BIAS_FLOOR"}  # in tests/engine/test_modes.py
    assert set(NEEDED) | elsewhere == {name for name in vars(allowance_terms) if name.isupper()}


@pytest.mark.parametrize("term", NEEDED)
def test_a_right_kernel_passes_with_the_term_and_fails_without(term, monkeypatch):
    neutral, subject = NEEDED[term]
    assert not raises_alarm(subject())
    monkeypatch.setattr(allowance_terms, term, neutral)
    assert raises_alarm(subject())


def mismatches_after(plant):
    """Return the mismatches of an exact gradient, between 1.5 and 3, once `plant` changes it."""
    x, cotangent = honest.uniform(0.5, 1, 2, 4096)
    problem, _ = pose(honest.Subject(lambda x: 3 * x, lambda x: 3 * x, [x], cotangent))
    gradient = problem.true_gradients["x0"].clone()
    plant(gradient)
    answer = Answer({}, {"x0": gradient.float()})
    return problem.assess_gradients(answer, ["x0"], measure=True).mismatches


def test_one_entry_is_wrong_just_beyond_its_allowance():
    (gross,) = mismatches_after(lambda gradient: gradient[7].add_(1))
    assert gross.allowed < 40 * UNIT * 3
    assert mismatches_after(lambda gradient: gradient[7].add_(0.9 * gross.allowed)) == []
    (slight,) = mismatches_after(lambda gradient: gradient[7].add_(1.1 * gross.allowed))
    assert (slight.index, slight.bias) == ((7,), None)
    assert not slight.singularity


@pytest.mark.parametrize("sign", [1, -1])
def test_a_bias_is_wrong_though_each_entry_is_within_its_allowance(sign):
    assert mismatches_after(lambda gradient: gradient.mul_(1 + sign * 5.5 * UNIT)) == []
    (mismatch,) = mismatches_after(lambda gradient: gradient.mul_(1 + sign * 7 * UNIT))
    assert mismatch.bias / UNIT == pytest.approx(sign * 7, abs=0.1)
    assert mismatch.shares.max() < 1
    assert not mismatch.singularity


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_one_entry_that_is_not_finite_is_wrong(value):
    (mismatch,) = mismatches_after(lambda gradient: gradient[7].fill_(value))
    assert mismatch.index == (7,)
    assert not mismatch.is_finite
    assert not mismatch.singularity
