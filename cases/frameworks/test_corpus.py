"""From an ordinary example, each fault outside autograd is caught, and each repair passes."""

from dataclasses import replace

import pytest

import conformance
from cases.frameworks.jax_rules import RULES
from cases.frameworks.parallel import PARALLEL
from conformance.search.trials import run_trial

each_layer = pytest.mark.parametrize("layer", PARALLEL, ids=lambda layer: layer.name)
each_rule = pytest.mark.parametrize(
    "rule",
    [
        pytest.param(rule, marks=() if rule.build.__name__ == "rms_norm" else pytest.mark.slow)
        for rule in RULES
    ],
    ids=lambda rule: rule.build.__name__,
)


@each_layer
def test_a_faulty_layer_fails(layer):
    with layer.on_ranks(layer.faulty) as whole:
        outcome = conformance.check(
            whole, *layer.arguments(), reference=layer.reference, profile="quick"
        )
    assert outcome.verdict == "fail" and not outcome.declaration, str(outcome)
    assert all("rank" in each.message for each in outcome.findings), str(outcome)
    assert layer.words in str(outcome)


@each_layer
def test_a_repaired_layer_passes(layer):
    with layer.on_ranks(layer.repaired) as whole:
        conformance.assert_conforms(
            whole, *layer.arguments(), reference=layer.reference, profile="quick"
        )


@each_rule
def test_a_faulty_rule_fails(rule, monkeypatch):
    def until_caught(trials):
        return [run_trial(replace(each, until=lambda _: True)) for each in trials]

    monkeypatch.setattr("conformance.trial.supervisor", until_caught)
    outcome = conformance.check(rule.build(True), *rule.example(), reference=rule.reference)
    assert [each.check for each in outcome.findings] == ["gradient"], str(outcome)
    assert not outcome.declaration


@each_rule
def test_a_repaired_rule_passes(rule):
    conformance.assert_conforms(
        rule.build(False), *rule.example(), reference=rule.reference, profile="quick"
    )
