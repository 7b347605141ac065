"""What the kernel's own code shows: the sizes and bounds that it names, and what never ran."""

from collections import defaultdict
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from conformance.boundary import Raised
from conformance.checks.evaluation import Evaluation
from conformance.declaration.operator import Operator
from conformance.execution.dispatch import Interceptor, tensors_in
from conformance.execution.function import Function
from conformance.execution.lines import Lines
from conformance.findings.location import line_in
from conformance.inference.source import (
    bounds,
    comparisons,
    functions_of,
    package_of,
    powers_of_two,
    refusing_lines,
)
from conformance.oracles.primitives import BOUNDED

_MOST_SIZES, _MOST_BOUNDS = 12, 3
# The usual patterns pass a smaller bound, and no training run holds values near a larger one.
_LEAST_BOUND, _GREATEST_BOUND = 64, 1e5
_LARGEST_BLOCK = 2**16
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


def named_blocks(lines: Lines) -> list[int]:
    """Return a size just past each power of two that the code names, the largest first."""
    found = {each for pair in list(lines.scopes.items()) for each in powers_of_two(*pair)}
    return [each + 1 for each in sorted(found, reverse=True) if each <= _LARGEST_BLOCK]


class _Bounds(Interceptor):
    """Collects the plain numbers that floating tensors are clamped to or compared with."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[float] = []

    def intercept(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name.removesuffix("_") in BOUNDED and any(
            map(torch.is_floating_point, tensors_in(args))
        ):
            self.found += [each for each in args if type(each) in (int, float)]
        return self.run(primitive, *args, **kwargs)


def named_bounds(plain: Evaluation, lines: Lines) -> list[float]:
    """Return the bounds of the kernel and its reference that the usual values do not pass.

    Primitives show those that are computed, and the source those that are applied outside torch.
    """
    context, case, watcher = plain.context, plain.case, _Bounds()
    functions: list[Function] = [context.kernel(case)]
    functions += [context.reference(case)] if context.operator.framework else []
    for function in functions:
        with suppress(Raised), watcher.active():
            function.answer(case.inputs, case.cotangents, case.wrt)
    named = [each for pair in list(lines.scopes.items()) for each in bounds(*pair)]
    sizes = {float(f"{abs(each):g}") for each in (*watcher.found, *named)}
    return sorted(each for each in sizes if _LEAST_BOUND < each < _GREATEST_BOUND)[-_MOST_BOUNDS:]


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
