"""Writes pip constraints that hold each dependency at the lower bound in pyproject.toml.

Torch stays at the pin of constraints.txt, unless the variable TORCH is a version or "lowest".
"""

import os
import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def lower_bounds() -> dict[str, str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = project["optional-dependencies"]
    for_users = [*project["dependencies"], *extras["opinfo"]]
    bounds = {}
    for requirement in [*for_users, *extras["test"]]:
        if bound := re.match(r"([\w.-]+)\s*>=\s*([\d.]+)", requirement):
            bounds[bound[1]] = bound[2]
        elif requirement in for_users:
            sys.exit(f"pyproject.toml: {requirement} has no lower bound")
    return bounds


def constraints(torch: str) -> list[str]:
    bounds = lower_bounds()
    if not torch:
        pins = (ROOT / "constraints.txt").read_text(encoding="utf-8").split()
        bounds["torch"] = dict(pin.split("==") for pin in pins)["torch"]
    elif torch != "lowest":
        bounds["torch"] = torch
    return [f"{name}=={version}" for name, version in bounds.items()]


if __name__ == "__main__":
    text = "\n".join(constraints(os.environ.get("TORCH", "")))
    Path(sys.argv[1]).write_text(text + "\n", encoding="utf-8")
    print(text)
