"""Runs every trial and writes docs/historic-faults.md: python -m cases.historic.write_page"""

from pathlib import Path

import torch

from cases.historic.faults import CHARGES, FAULTS, put_on_trial

PAGE = Path(__file__).parents[2] / "docs" / "historic-faults.md"
INTRODUCTION = """\
# Historic faults

These 28 faults come from the libraries that the catalogue descends from: PyTorch 0.2, MemCNN,
Chainer and Torch7. `cases/historic` rebuilds each as a faulty implementation and checks it with the
default profile, in its operator's ordinary domain, without giving the failing input.

    pytest cases/historic                  # every fault must be found
    python -m cases.historic.write_page    # rewrites this page

The last column is the smallest case that the search found with seed 0, on the CPU, with torch
{version}. A fault of several operators has a row for each one rebuilt.
"""


def row(name):
    charge = CHARGES[name]
    result, found = put_on_trial(name)
    if found is None:
        raise SystemExit(f"the check {charge.check} did not find {name}:\n{result}")
    trigger = "; ".join(found.trigger) or "the plain call"
    fault = f"`{name.partition('.')[0]}`"
    operator = f"`{FAULTS[name].name}`, {charge.dtype}"
    cells = fault, operator, charge.mistake, found.check, trigger, f"`{found.case}`"
    return [cell.replace("|", r"\|") for cell in cells]


def main():
    headers = "Fault", "Operator", "Mistake", "Check", "Trigger", "Smallest case"
    table = "\n".join(
        f"| {' | '.join(cells)} |"
        for cells in (headers, ["---"] * len(headers), *map(row, CHARGES))
    )
    introduction = INTRODUCTION.format(version=torch.__version__.partition("+")[0])
    PAGE.write_text(f"{introduction}\n{table}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
