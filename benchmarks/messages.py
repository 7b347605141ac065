"""Messages for a reader who has seen nothing else, and the key by which to mark their answers.

python -m benchmarks.messages FOLDER
"""

import inspect
import random
import re
import sys
from dataclasses import replace
from pathlib import Path
from textwrap import dedent, indent

import torch

from cases.faults.corpus import PAIRS
from conformance.inference.source import functions_of

SEED, COUNT = 0, 30
# Everything that the corpus has named after its fault. Arguments keep their names.
_NAMES = {
    r"\w+\.py\b": "file{}.py",
    r"\b[A-Z_]\w*(?=\.(?:backward|forward) at )|\b\w+(?=Backward returns)": "Function{}",
    r"(?<=\d in )(?!backward$|forward$)\w+$|(?<=code           )\w+(?= at )": "helper{}",
}


def neutral(text):
    """Return the text with numbered names in place of those that give a fault away."""
    for pattern, template in _NAMES.items():
        names = list(dict.fromkeys(re.findall(pattern, text, re.MULTILINE)))
        numbered = {name: template.format(n) for n, name in enumerate(names, 1)}
        text = re.sub(pattern, lambda m, known=numbered: known[m[0]], text, flags=re.MULTILINE)
    return text


def message_of(pair):
    (result,) = pair.run(pair.faulty).results
    return neutral(str(replace(result, op="kernel")))


def cause_of(pair):
    """Return a fault's name and kind, and the code that only one of its twins has."""
    twins = {"faulty": functions_of(pair.faulty), "repaired": functions_of(pair.repaired)}
    lines = [f"{pair.name}: a fault of the kind {pair.kind!r}, for the check {pair.check!r}"]
    lines += filter(None, [getattr(getattr(pair.faulty, "__self__", None), "__doc__", None)])
    own = [each for each in twins["faulty"] if each not in twins["repaired"]]
    replaced = {each.__name__ for each in own}
    theirs = [e for e in twins["repaired"] if e not in twins["faulty"] or e.__name__ in replaced]
    for twin, functions in (("faulty", own), ("repaired", theirs)):
        for each in functions:
            source = indent(dedent(inspect.getsource(each)), "    ")
            lines.append(f"{twin}, {each.__qualname__}:\n{source}")
    return "\n".join(lines)


def main(folder):
    torch.set_num_threads(1)
    drawn = random.Random(SEED).sample(sorted(PAIRS, key=lambda each: each.name), COUNT)
    Path(folder).mkdir(parents=True, exist_ok=True)
    for file, describe in (("messages.txt", message_of), ("key.txt", cause_of)):
        entries = (f"=== {n} ===\n{describe(each)}\n" for n, each in enumerate(drawn, 1))
        Path(folder, file).write_text("\n".join(entries), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
