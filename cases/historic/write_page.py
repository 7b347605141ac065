"""Runs every trial and writes docs/historic-faults.md: python -m cases.historic.write_page"""

from pathlib import Path

import torch

from cases.historic.faults import CHARGES, FAULTS, put_on_trial

PAGE = Path(__file__).parents[2] / "docs" / "historic-faults.md"
INTRODUCTION = """\
# Historic faults

These 28 faults come from the libraries that the catalogue descends from: PyTorch 0.2, MemCNN,
Chainer and Torch7. `cases/historic` rebuilds each as a faulty implementation and checks it with the
default profile, in its operator's ordinary domain, without giving the failing input. gradconform
was developed against them.

    pytest cases/historic                  # every fault must be found
    python -m cases.historic.write_page    # rewrites this page

Each line gives the operator and its mistake, and then the check that found it with seed 0, on the
CPU, with torch {version}. A fault of several operators has a line for each.
"""


def line(name):
    charge = CHARGES[name]
    result, found = put_on_trial(name)
    if found is None:
        raise SystemExit(f"the check {charge.check} did not find {name}:\n{result}")
    dtype = "" if charge.dtype == "float64" else f" in {charge.dtype}"
    return f"- `{FAULTS[name].name}`{dtype}: {charge.mistake} (`{found.check}`)\n"


def main():
    introduction = INTRODUCTION.format(version=torch.__version__.partition("+")[0])
    PAGE.write_text(f"{introduction}\n{''.join(map(line, CHARGES))}", encoding="utf-8")


if __name__ == "__main__":
    main()
