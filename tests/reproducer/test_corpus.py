"""One pair for each check. benchmarks/test_reproducers.py runs the whole corpus."""

import pytest

from cases.faults.corpus import PAIRS
from cases.faults.unseen.pairs import UNSEEN
from tests.reproducer.corpus import assert_tells_twins_apart

_BY_NAME = {pair.name: pair for pair in [*PAIRS, *UNSEEN]}
SAMPLE = [
    "rms_norm_no_weight_gradient",
    "token_losses_dense_cotangent",
    "rms_norm_unit_column_stride",
    "maximum_pays_both",
    "sine_unconjugated",
    "rms_norm_overwrites_cotangent",
    "softmax_shifts_its_input",
    "linear_bias_follows_weight",
    "fit_rows_leaves_rows_unwritten",
    "sinh_keeps_its_slope",
    "fused_mlp_keeps_activations",
    "silu_returns_its_workspace",
    "tanh_scales_its_slope_in_place",
]


@pytest.mark.parametrize("name", SAMPLE)
def test_a_reproducer_tells_the_twins_apart(name, run_script):
    assert_tells_twins_apart(_BY_NAME[name], run_script)


@pytest.mark.parametrize("name", ["sine_unconjugated", "maximum_pays_both"])
def test_without_a_reference(name, run_script):
    assert_tells_twins_apart(_BY_NAME[name], run_script, reference=None)


@pytest.mark.parametrize(
    "name",
    [
        "packed_attention_ignores_the_cap",
        "logistic_loss_weighs_the_wrong_term",
        "frozen_batch_norm_forgets_the_mean",
        "batch_norm_always_trains",
    ],
)
def test_a_guessed_option_or_mode_is_part_of_the_script(name, run_script):
    assert_tells_twins_apart(_BY_NAME[name], run_script)
