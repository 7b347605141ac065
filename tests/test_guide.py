"""The examples of docs/check-your-kernel.md run as one script, and print what the page shows."""

import inspect
import re
import runpy
from pathlib import Path

import torch

import conformance
from conformance.results import CHECKS

GUIDE = (Path(__file__).parents[1] / "docs" / "check-your-kernel.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```$", GUIDE, re.DOTALL | re.MULTILINE)


def test_the_examples_run_and_print_what_is_shown(tmp_path, capsys):
    script = tmp_path / "guide.py"
    script.write_text("\n\n".join(blocks("python")), encoding="utf-8")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        runpy.run_path(str(script))
    (shown,) = blocks("text")
    # The lines after the message hold numbers, which may differ between versions of torch.
    assert capsys.readouterr().out.splitlines()[:2] == shown.splitlines()[:2]


def test_every_argument_and_check_is_described():
    verdicts = (Path(__file__).parents[1] / "docs" / "verdicts.md").read_text(encoding="utf-8")
    first_cells = " ".join(re.findall(r"^\| (.*?) \|", GUIDE + verdicts, re.MULTILINE))
    described = set(re.findall(r"`\*?(\w+)`", first_cells))
    assert {*inspect.signature(conformance.check).parameters, *CHECKS} <= described
