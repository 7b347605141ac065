"""The snippets of docs/findings.md, with the values that the page states."""

import re
from dataclasses import dataclass
from math import inf, nan
from pathlib import Path

import torch

PAGE = (Path(__file__).parents[1] / "docs" / "findings.md").read_text(encoding="utf-8")
_PREAMBLE = re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1]
_SECTION = r"### ([^\n]+)\n\n```python\n(.*?)```\n\nWrong: `(.*?)`\. Right: `(.*?)`([^#]*)"
_TRIED = re.findall(r"\d+\.\d+\.\d+", re.search(r"was run on the CPU with torch (.*)", PAGE)[1])
_THIS_TORCH = torch.__version__.partition("+")[0]
IS_TRIED = _THIS_TORCH in _TRIED


@dataclass
class Snippet:
    title: str
    code: str
    wrong: str
    right: str
    remarks: str

    def __str__(self):
        return self.title

    @property
    def packages(self):
        return re.findall(r"^from (\w+)", self.code, re.MULTILINE)

    @property
    def versions(self):
        """Of those that the page has tried, the versions of torch that have the fault."""
        line = re.search(r"^Only in torch (.*)", self.remarks, re.MULTILINE)
        if not line:
            return _TRIED
        named = re.findall(r"\d+\.\d+", line[1])
        return [each for each in _TRIED if each.rpartition(".")[0] in named]

    @property
    def outcomes(self):
        """What `run` may give on this torch."""
        if _THIS_TORCH in self.versions:
            return {"wrong"}
        sound = {"right", "refused"} if "no derivative" in self.remarks else {"right"}
        return sound if IS_TRIED else {"wrong", *sound}

    def run(self):
        """Which of the stated values it gives, or else the value itself."""
        names = {}
        try:
            with torch.random.fork_rng():
                exec(_PREAMBLE + self.code, names)
        except NotImplementedError:
            return "refused"
        got = names["got"]
        got = (torch.stack(got) if isinstance(got, tuple) else got).detach().double()
        stated = {"right": self.right, "wrong": self.wrong}
        return next((name for name, text in stated.items() if _equals(got, text)), str(got))


def _equals(got, text):
    """To the four digits that the page gives."""
    value = torch.tensor(eval(text, {"nan": nan, "inf": inf}), dtype=torch.float64)
    return got.shape == value.shape and torch.allclose(got, value, 5e-4, 1e-12, equal_nan=True)


SNIPPETS = [Snippet(*each) for each in re.findall(_SECTION, PAGE, re.DOTALL)]
