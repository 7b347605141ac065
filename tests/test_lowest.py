"""`tox -e lowest` installs what the package declares."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
DECLARED = {each.name: str(each) for each in map(Requirement, PROJECT["dependencies"])}
LOWEST = {name: text.replace(">=", "==") for name, text in DECLARED.items()}


@pytest.mark.parametrize(
    ("variable", "torch"),
    [
        ("", (ROOT / "constraints.txt").read_text("utf-8").split()[0]),
        ("lowest", LOWEST["torch"]),
        ("2.12.1", "torch==2.12.1"),
    ],
)
def test_every_dependency_is_held_at_its_lower_bound(tmp_path, variable, torch):
    file = tmp_path / "lowest.txt"
    script = [sys.executable, ROOT / ".ci/lowest.py", file]
    subprocess.run(script, env=os.environ | {"TORCH": variable}, check=True)
    pins = file.read_text("utf-8").split()
    assert set((LOWEST | {"torch": torch}).values()) <= set(pins)
    assert len({Requirement(pin).name for pin in pins}) == len(pins)
