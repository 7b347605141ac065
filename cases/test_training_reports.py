"""Public reports of wrong training gradients, model-rebuilt, each with its repaired twin."""

from pathlib import Path

import pytest

from cases.commands import audited

pytestmark = pytest.mark.slow
SCRIPTS = sorted(Path(__file__).with_name("training_reports").glob("*.py"))
UNSEEN = {
    "policy_update_clips_value_head": "nothing says which gradients were meant to be clipped",
    "rbm_negative_phase_hidden_means": "the script computes its gradients without a backward",
}
REJECTED_TWINS = {
    "concept_token_gradient_mask": "it clears rows of a gradient, and must declare that",
    "rbm_negative_phase_hidden_means": "with no backward, the audit is inconclusive",
}


def expect_failure(request, reason):
    if reason:
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))


def audit(folder, script, *flags):
    return audited(folder, script, *flags, ranks=2 if "RANKS = 2" in script.read_text() else 1)


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_the_fault_is_caught(tmp_path, script, request):
    expect_failure(request, UNSEEN.get(script.stem))
    results, done = audit(tmp_path, script)
    print(done.stdout)
    assert any(result.verdict == "fail" for result in results)


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_its_twin_passes(tmp_path, script, request):
    expect_failure(request, REJECTED_TWINS.get(script.stem))
    _, done = audit(tmp_path, script, "--repaired")
    assert done.returncode == 0, done.stdout
