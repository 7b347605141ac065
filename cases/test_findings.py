"""The torch snippets of docs/findings.md give the wrong values that the page states."""

import pytest
import torch

from cases.findings_page import PAGE, SNIPPETS

IN_TORCH = [snippet for snippet in SNIPPETS if not snippet.packages]


def test_the_page_counts_its_findings():
    assert len(SNIPPETS) == PAGE.count("\n### ")
    assert f"{len(IN_TORCH)} faults in torch and {len(SNIPPETS) - len(IN_TORCH)} in third" in PAGE


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="they are torch 2.13's")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("snippet", IN_TORCH, ids=str)
def test_the_snippet_gives_the_wrong_value(snippet):
    assert snippet.run() == "wrong"
