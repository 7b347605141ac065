"""A fixed slice of the OpInfo catalogue. `gradconform run --catalogue opinfo` runs all of it."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch

pytest.importorskip("expecttest", reason="torch's OpInfo database needs it")

from cases.findings_page import IS_TRIED
from conformance.generator.case import build_case
from conformance.generator.recipe import Recipe
from conformance.known_failures import read_known
from conformance.search.trials import run_trial
from conformance.trial import Trial
from reference_impls.opinfo import CATALOGUE, KNOWN_FAILURES
from reference_impls.opinfo.database import ENTRIES
from reference_impls.opinfo.limits import LIMITS

OPERATORS = {operator.name.removeprefix("torch."): operator for operator in CATALOGUE}
KNOWN = read_known(KNOWN_FAILURES)
# One for each kind of sample, and for each kind of false alarm that a checker can raise.
SLICE = {
    "abs": "a kink, and a second derivative without storage",
    "acos": "a bounded domain",
    "cat": "a list of tensors",
    "chalf": "an output in half complex precision",
    "cummin": "many tied entries",
    "floor": "a gradient that is always zero",
    "gather": "pinned indices",
    "linalg.cholesky": "a symmetric, definite input",
    "linalg.eig": "outputs in any order and phase",
    "linalg.vector_norm": "no second derivative at zero",
    "masked.amax": "a mask, and torch's own wrapper",
    "nn.functional.conv2d": "many options",
    "nn.functional.dropout": "random numbers",
    "normal": "a gradient that is stopped by design",
    "sparse.sampled_addmm": "a sparse argument and output",
}
# The database gains and loses entries, so a limit may name one of another version.
OF_SOME_VERSIONS = {
    "qr",
    "nn.functional.linear_cross_entropy.chunked",
    "nn.functional.linear_cross_entropy.chunked_none",
}


def run(operator, dtype=torch.float64, **options):
    return run_trial(Trial(operator, "cpu", dtype, "quick", **options))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
@pytest.mark.parametrize("name", SLICE)
def test_a_right_operator_passes(name, dtype):
    result = run(OPERATORS[name], dtype)
    assert result.verdict == "pass", f"{SLICE[name]}\n{result}"


def test_a_wrong_gradient_fails_through_the_same_declaration():
    def skewed(input):
        return (input.detach() + (1 + 1e-4) * (input - input.detach())).acos()

    result = run(replace(OPERATORS["acos"], implementation=skewed))
    assert ("gradient", "input") in [(each.check, each.target) for each in result.findings]


def test_a_gradient_that_should_be_zero_and_is_not_fails(monkeypatch):
    def leaky(input):
        return input.floor() + 1e-6 * (input - input.detach())

    monkeypatch.setattr(ENTRIES["floor"], "call", leaky)
    result = run(OPERATORS["floor"])
    assert ("gradient", "input") in [(each.check, each.target) for each in result.findings]


@pytest.mark.parametrize(
    "name",
    [
        "clamp",
        "linalg.det",
        "linalg.lstsq",
        "native_group_norm",
        "nextafter",
        "select_scatter",
        "sinc",
    ],
)
def test_a_known_failure_fails_in_its_versions_and_hides_no_other(name):
    if name not in OPERATORS:
        pytest.skip("this torch's database has no such entry")
    operator = OPERATORS[name]
    pins = tuple(each.pin for each in KNOWN if each.matches(operator.name, "cpu", "float64"))
    result = run(operator, pins=pins)
    assert result.verdict == ("known" if result.known else "pass"), str(result)
    if IS_TRIED:  # another torch may have mended it
        assert len(result.known) == len(pins), str(result)


def test_every_limit_and_known_failure_names_an_operator():
    assert len(CATALOGUE) >= 500
    if IS_TRIED:
        assert LIMITS.keys() - OPERATORS.keys() <= OF_SOME_VERSIONS
        named = {each.op for each in KNOWN if each.applies_to_this_torch}
        assert named <= {operator.name for operator in CATALOGUE}


def test_samples_do_not_depend_on_the_callers_random_state():
    first = ENTRIES["gather"].samples(torch.float32, "cpu")
    torch.rand(3)
    state = torch.get_rng_state()
    second = ENTRIES["gather"].samples(torch.float32, "cpu")
    assert torch.equal(first[0].arguments["input"], second[0].arguments["input"])
    assert torch.equal(state, torch.get_rng_state())


def test_a_sample_is_tried_with_its_own_values_and_with_others():
    own = ENTRIES["mm"].samples(torch.float64, "cpu")[0].arguments["input"]
    recipes = Recipe(0, {"sample": "0 with its own values"}), Recipe(0, {"sample": "0"})
    pinned, drawn = (build_case(OPERATORS["mm"], each, torch.float64, "cpu") for each in recipes)
    assert torch.equal(pinned.inputs["input"], own)
    assert drawn.inputs["input"].shape == own.shape
    assert not torch.equal(drawn.inputs["input"], own)


@pytest.mark.slow
def test_loading_leaves_the_settings_of_torch_and_hypothesis_alone():
    script = """
import hypothesis, torch
state = lambda: (hypothesis.settings(), torch.backends.flags_frozen(), torch.initial_seed())
before = repr(state())
import reference_impls.opinfo
assert repr(state()) == before, state()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
