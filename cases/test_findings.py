"""The torch snippets of docs/findings.md give the values that the page states for this torch."""

import re

import pytest

from cases.findings_page import PAGE, SNIPPETS

IN_TORCH = [snippet for snippet in SNIPPETS if not snippet.packages]


def test_no_finding_escapes_its_trial_by_a_slip_in_its_markup():
    titles = re.findall(r"^### (.+)$", PAGE, re.MULTILINE)
    assert titles
    assert [snippet.title for snippet in SNIPPETS] == titles
    assert [snippet.title for snippet in IN_TORCH if not snippet.versions] == []


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("snippet", IN_TORCH, ids=str)
def test_the_snippet_is_wrong_in_the_versions_that_it_names(snippet):
    assert snippet.run() in snippet.outcomes
