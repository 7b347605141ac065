"""What the kernel's own code shows: the sizes that it names, and the lines that never ran."""

from collections import defaultdict
from itertools import groupby
from pathlib import Path
from types import FrameType

from conformance.declaration.operator import Operator
from conformance.execution.lines import Lines
from conformance.findings.location import line_in
from conformance.inference.source import comparisons, functions_of, package_of, refusing_lines

_MOST_SIZES = 6
_PASSES = ("forward", "backward")


def lines_of(operator: Operator) -> Lines:
    """Own code is the user's project, and the installed packages that the kernel comes from."""
    packages = {package_of(each.__globals__) for each in functions_of(operator.implementation)[:8]}

    def is_own(frame: FrameType) -> bool:
        package, file = package_of(frame.f_globals), frame.f_code.co_filename
        is_installed = not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
        is_written = bool(package) and Path(file).is_file()
        return is_written and (
            not is_installed or package in packages or frame.f_code.co_name in _PASSES
        )

    lines = Lines(is_own)
    if operator.runs_elsewhere:  # its source still names sizes
        lines.scopes |= {e.__code__: e.__globals__ for e in functions_of(operator.implementation)}
    return lines


def named_sizes(lines: Lines) -> list[int]:
    """At each constant that a size may be compared with, and just past a threshold."""
    sizes = []
    for code, scope in list(lines.scopes.items()):
        for each in comparisons(code, scope):
            if each.may_be_of_a_size and (size := int(each.constant)) > 3:
                sizes += [size] if each.is_equality else [size, size + 1]
    return list(dict.fromkeys(sizes))[:_MOST_SIZES]


def never_run(operator: Operator, lines: Lines) -> list[str]:
    """Custom Functions that were never entered, then lines, those of a backward first."""
    if operator.runs_elsewhere:
        return ["which of the kernel's lines ran, since its ranks are not traced"]
    texts = [
        f"`{code.co_qualname.rpartition('>.')[2]}` at {line_in(code, code.co_firstlineno)}, "
        "which was never entered"
        for code in (each.__code__ for each in functions_of(operator.implementation))
        if code.co_name == "backward"
        and code not in lines.scopes
        and Path(code.co_filename).is_file()
    ]
    by_file: dict[str, set[int]] = defaultdict(set)
    for code in sorted(lines.missing, key=lambda each: "backward" not in each.co_name):
        if lines.missing[code]:
            by_file[code.co_filename] |= lines.missing[code] - refusing_lines(code)
    for file, numbers in by_file.items():
        for _, run in groupby(enumerate(sorted(numbers)), lambda each: each[1] - each[0]):
            first, *rest = (number for _, number in run)
            texts.append(f"{Path(file).name}:{first}" + (f"-{rest[-1]}" if rest else ""))
    return texts
