"""Draws a container whose children all take one input."""

from collections.abc import Sequence


def format_branch_tree(name: str, children: Sequence[object]) -> str:
    lines = [f"{name} {{", "  input"]
    for position, child in enumerate(children):
        first, *later = str(child).split("\n")
        bar = " " if position == len(children) - 1 else "|"
        lines.append(f"    |`-> ({position}): {first}")
        lines += [f"    {bar}    {line}" for line in later]
    return "\n".join([*lines, "     +. -> output", "}"])
