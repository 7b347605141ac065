"""The torch snippets of docs/findings.md give the wrong values that the page states."""

import re

import pytest
import torch

from cases.findings_page import PAGE, SNIPPETS

IN_TORCH = [snippet for snippet in SNIPPETS if not snippet.packages]


def test_no_finding_escapes_its_trial_by_a_slip_in_its_markup():
    titles = re.findall(r"^### (.+)$", PAGE, re.MULTILINE)
    assert titles
    assert [snippet.title for snippet in SNIPPETS] == titles


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="they are torch 2.13's")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("snippet", IN_TORCH, ids=str)
def test_the_snippet_gives_the_wrong_value(snippet):
    assert snippet.run() == "wrong"
