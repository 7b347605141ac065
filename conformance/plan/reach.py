"""What the kernel's own code shows: the sizes and bounds that it names, and what never ran."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

from conformance.boundary import Raised
from conformance.checks.evaluation import Evaluation
from conformance.declaration.operator import Operator
from conformance.execution.dispatch import Interceptor, tensors_in
from conformance.execution.function import Function
from conformance.execution.lines import Lines
from conformance.inference.source import (
    bounds,
    comparisons,
    functions_of,
    line_in,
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
    """Return a tracer of the user's project, and of the packages that the kernel comes from."""
    functions = functions_of(operator.implementation)
    packages = {package_of(function.__globals__) for function in functions[:8]}

    def is_own(frame: FrameType) -> bool:
        package, file = package_of(frame.f_globals), Path(frame.f_code.co_filename)
        is_installed = not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
        is_kernels = not is_installed or package in packages or frame.f_code.co_name in _PASSES
        return bool(package) and file.is_file() and is_kernels

    lines = Lines(is_own)
    if operator.runs_elsewhere:  # its source still names sizes
        lines.scopes |= {function.__code__: function.__globals__ for function in functions}
    return lines


def named_sizes(lines: Lines) -> list[int]:
    """Return each constant that a size may be compared with, and the size just past a threshold."""
    sizes = []
    for code, scope in list(lines.scopes.items()):
        for comparison in comparisons(code, scope):
            if comparison.may_be_of_a_size and (size := int(comparison.constant)) > 3:
                sizes += [size] if comparison.is_equality else [size, size + 1]
    return list(dict.fromkeys(sizes))[:_MOST_SIZES]


def named_blocks(lines: Lines) -> list[int]:
    """Return a size just past each power of two that the code names, the largest first."""
    scopes = list(lines.scopes.items())
    blocks = {block for code, scope in scopes for block in powers_of_two(code, scope)}
    return [block + 1 for block in sorted(blocks, reverse=True) if block <= _LARGEST_BLOCK]


class _Bounds(Interceptor):
    """Collects the plain numbers that floating tensors are clamped to or compared with."""

    def __init__(self) -> None:
        super().__init__()
        self.numbers: list[float] = []

    def intercept(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        is_bound = name.removesuffix("_") in BOUNDED
        if is_bound and any(tensor.is_floating_point() for tensor in tensors_in(args)):
            self.numbers += [argument for argument in args if type(argument) in (int, float)]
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
    named = [bound for code, scope in list(lines.scopes.items()) for bound in bounds(code, scope)]
    sizes = {float(f"{abs(bound):g}") for bound in (*watcher.numbers, *named)}
    return sorted(size for size in sizes if _LEAST_BOUND < size < _GREATEST_BOUND)[-_MOST_BOUNDS:]


def never_run(operator: Operator, lines: Lines) -> list[str]:
    """Return the backwards that were never entered, and then the lines that never ran."""
    if operator.runs_elsewhere:
        return ["which of the kernel's lines ran, since its ranks are not traced"]
    texts = [
        f"`{code.co_qualname.rpartition('>.')[2]}` at {line_in(code, code.co_firstlineno)}, "
        "which was never entered"
        for code in (function.__code__ for function in functions_of(operator.implementation))
        if code.co_name == "backward" and code not in lines.scopes
        if Path(code.co_filename).is_file()
    ]
    by_file: dict[str, set[int]] = defaultdict(set)
    for code in sorted(lines.missing, key=lambda code: "backward" not in code.co_name):
        if lines.missing[code]:
            by_file[code.co_filename] |= lines.missing[code] - refusing_lines(code)
    for file, numbers in by_file.items():
        starts = sorted(number for number in numbers if number - 1 not in numbers)
        ends = sorted(number for number in numbers if number + 1 not in numbers)
        for start, end in zip(starts, ends, strict=True):
            texts.append(f"{Path(file).name}:{start}" + (f"-{end}" if end > start else ""))
    return texts
