"""The manual's examples run and print what it shows, its links resolve, and its lists are whole."""

import inspect
import re
import runpy
from dataclasses import fields
from pathlib import Path

import pytest
import torch

import conformance
from conformance.policy import WORST_FIRST
from conformance.results import CHECKS, Finding, Result

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def blocks(page, language):
    found = FENCED.findall(page.read_text(encoding="utf-8"))
    return [text for kind, text in found if kind == language]


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def wording(text):
    """Return the words without notes, and without what differs between runs or versions."""
    return re.sub(r"note: .*|(?<=cases:).*|-?\d[\d.e+-]*|\S+\.py", "", text).split()


# cases/test_findings.py runs the findings, and the README's example has no kernel.
WITH_EXAMPLES = [each for each in PAGES[1:] if blocks(each, "python") and each.stem != "findings"]


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.stem)
def test_the_examples_run_as_one_script_and_print_what_is_shown(page, tmp_path, capsys):
    script = tmp_path / "example.py"
    script.write_text("\n\n".join(blocks(page, "python")), encoding="utf-8")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        runpy.run_path(str(script))
    printed, shown = capsys.readouterr().out, "".join(blocks(page, "text"))
    assert wording(printed) == wording(shown), printed


def test_the_readme_shows_the_failure_that_the_manual_prints():
    assert blocks(PAGES[0], "text") == blocks(DOCS / "check-your-kernel.md", "text")


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_every_link_resolves(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))
    assert [each for each in links if not resolves(each)] == []


def test_the_readme_links_to_every_page():
    assert [each.name for each in PAGES[1:] if f"(docs/{each.name})" not in prose(PAGES[0])] == []


def test_every_argument_check_verdict_and_stored_field_is_described():
    def described(name):
        first_cells = " ".join(re.findall(r"^\| (.*?) \|", prose(DOCS / name), re.MULTILINE))
        return set(re.findall(r"`\*?(\w+)`", first_cells))

    assert set(inspect.signature(conformance.check).parameters) <= described("check-your-kernel.md")
    assert {*CHECKS, *WORST_FIRST} <= described("verdicts.md")
    stored = {field.name for kind in (Result, Finding) for field in fields(kind)}
    assert stored - {"tensor_bytes"} <= described("reports.md")
