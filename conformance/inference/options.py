"""Other values for a kernel's options, from its signature and from its source."""

import enum
import inspect
import math
import re
import typing
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import UnionType
from typing import Any, Literal

import torch

from conformance.boundary import Raised, Stage, users_code
from conformance.inference.callables import AXIS_OPTIONS, keyword_parameters, signed_function
from conformance.inference.source import Comparison, comparisons, functions_of

# They print, write or reach outside the call, or other parts of the engine set them.
_LEFT_ALONE = frozenset(
    """
    cuda debug device device_id download dump generator gpu local_rank log out plot print profile
    progress quiet random_seed rank save seed show show_progress silent use_cuda use_gpu verbose
    verbosity world_size
    """.split()
)
MARKER = re.compile(r"ignore_?(index|idx|label|id)")
# Tensors whose values cannot be guessed.
_STRUCTURED = re.compile(r"ind(ex|ices)|idx|ids|len|position|offset|label|target|cache|seq|cos|sin")
_OFF_NEUTRAL: dict[type, dict[float, float]] = {
    int: {0: 1, 1: 2, -1: 2},
    float: {0: 0.25, 1: 0.5, -1: 0.5},
}
_FOR_NONE: dict[Any, list[Any]] = {int: [2], float: [0.5], bool: [True, False]}
_REDUCTIONS = ("mean", "sum", "none")
_MOST_VALUES, _MOST_TENSORS = 8, 4
_BLOCK = 8  # from here on, a whole number may have to be a power of two
_VERY_NEGATIVE = -1e4  # in place of minus infinity, which may be what a mask is filled with


@dataclass
class Options:
    values: dict[str, list[Any]] = field(default_factory=dict)  # the first is the example's
    tensors: list[str] = field(default_factory=list)  # optional ones, which the example leaves out
    unvaried: list[str] = field(default_factory=list)


def guess_options(
    fn: Any, reference: Any, arguments: Mapping[str, Any], settled: Collection[str]
) -> Options:
    """With a reference, those that both take. The `settled` ones are neither varied nor listed."""
    ours = keyword_parameters(fn)
    theirs = ours if reference is None else keyword_parameters(reference)
    defaults = {k: v.default for k, v in ours.items() if v.default is not v.empty}
    functions = [*functions_of(fn), *functions_of(reference)]
    compared = [each for f in functions for each in comparisons(f.__code__, f.__globals__)]
    options = Options()
    for name, value in (defaults | dict(arguments)).items():
        is_option = value is None or isinstance(value, int | float | str | enum.Enum)
        if name in settled or not (is_option or _are_numbers(value)):
            continue
        if name.lower() in _LEFT_ALONE:
            options.unvaried.append(name)
            continue
        kinds = [*_annotated(fn, name), *_annotated(reference, name)]
        is_shared = name in arguments or name in theirs
        if is_shared and value is None and torch.Tensor in kinds and not _STRUCTURED.search(name):
            (options.tensors if len(options.tensors) < _MOST_TENSORS else options.unvaried).append(
                name
            )
            continue
        found = _alternatives(name, value, kinds, [e for e in compared if name in e.names])
        others = [*{repr(each): each for each in found if each != value}.values()][:_MOST_VALUES]
        if is_shared and others:
            options.values[name] = [value, *others]
        elif name not in AXIS_OPTIONS or _are_numbers(value):
            options.unvaried.append(name)
    return options


def _are_numbers(value: Any) -> bool:
    """Return whether it is an option such as `stride=(1, 1)` or `betas=(0.9, 0.99)`."""
    return type(value) in (tuple, list) and {*map(type, value)} in ({int}, {float}, {int, float})


def _other_numbers(value: float, kind: type) -> list[float]:
    """Return values that are likely to be as valid as this one.

    A real number is halved, which keeps a probability one and makes a tolerance no looser. A whole
    number grows, since it may count iterations. A large one is doubled, since it may be a block.
    """
    if value in _OFF_NEUTRAL[kind]:
        return [_OFF_NEUTRAL[kind][value]]
    if kind is int:
        return [value + 1] * (value < _BLOCK) + [2 * value] * (value > 0)
    return [value / 2 if math.isfinite(value) else 2.0 if value > 0 else _VERY_NEGATIVE]


def _annotated(fn: Any, name: str) -> list[Any]:
    """The members of a parameter's annotation, which may be a union, or text."""
    function = signed_function(fn)
    annotation = getattr(function, "__annotations__", {}).get(name)
    if isinstance(annotation, str):
        try:
            with users_code(Stage.DECLARATION):
                annotation = eval(annotation, inspect.unwrap(function).__globals__)
        except Raised:  # it names what is imported only for type checkers
            return [torch.Tensor] if "Tensor" in annotation else []
    is_union = typing.get_origin(annotation) in (typing.Union, UnionType)
    members = typing.get_args(annotation) if is_union else [annotation]
    return [torch.Tensor if _is_subclass(each, torch.Tensor) else each for each in members]


def _is_subclass(kind: Any, base: type) -> bool:
    return isinstance(kind, type) and not typing.get_origin(kind) and issubclass(kind, base)


def _alternatives(
    name: str, value: Any, kinds: list[Any], compared: Iterable[Comparison]
) -> Iterator[Any]:
    if literals := [each for each in kinds if typing.get_origin(each) is Literal]:
        yield from typing.get_args(literals[0])
        return
    if enums := [each for each in (type(value), *kinds) if _is_subclass(each, enum.Enum)]:
        yield from enums[0].__members__.values()
        return
    if isinstance(value, bool):
        yield not value
        return
    if name in AXIS_OPTIONS:
        return
    if _are_numbers(value):  # the last alone, so that they differ
        lasts = _other_numbers(value[-1], type(value[-1]))
        yield from (type(value)([*value[:-1], each]) for each in lasts)
        return
    number = float if float in kinds and isinstance(value, int) else type(value)
    if value is None:
        yield from next((_FOR_NONE[each] for each in _FOR_NONE if each in kinds), [])
    elif MARKER.search(name):
        yield 1
        return
    elif number in _OFF_NEUTRAL:
        yield from _other_numbers(value, number)
    elif name == "reduction" and value in _REDUCTIONS:
        yield from _REDUCTIONS
    for each in compared:
        if value is not None and isinstance(each.constant, str) != isinstance(value, str):
            continue
        if each.is_equality and (value is not None or type(each.constant) in (str, *kinds)):
            yield each.constant
        elif number is int and type(each.constant) is int and 2 <= each.constant <= 4096:
            yield each.constant + (value <= each.constant) - (value > each.constant)


def reads_training(modules: Iterable[torch.nn.Module]) -> bool:
    """Whether `train` and `eval` can make a difference."""
    kinds = {kind for root in modules for each in root.modules() for kind in type(each).__mro__}
    members = [each for kind in kinds - {torch.nn.Module} for each in vars(kind).values()]
    functions = [inspect.unwrap(each) for each in members if inspect.isfunction(each)]
    return any(
        "training" in each.__code__.co_names for each in filter(inspect.isfunction, functions)
    )
