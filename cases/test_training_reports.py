"""Public reports of wrong training gradients, model-rebuilt, each with its repaired twin."""

from pathlib import Path

import pytest

from cases.commands import audited

pytestmark = pytest.mark.slow
SCRIPTS = sorted(Path(__file__).with_name("training_reports").glob("*.py"))
UNSEEN = {}


def audit(folder, script, *flags):
    return audited(folder, script, *flags, ranks=2 if "RANKS = 2" in script.read_text() else 1)


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_the_fault_is_caught(tmp_path, script, request):
    if script.stem in UNSEEN:
        request.applymarker(pytest.mark.xfail(reason=UNSEEN[script.stem], strict=True))
    results, done = audit(tmp_path, script)
    print(done.stdout)
    assert any(result.verdict == "fail" for result in results)


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_its_twin_passes(tmp_path, script):
    _, done = audit(tmp_path, script, "--repaired")
    assert done.returncode == 0, done.stdout
