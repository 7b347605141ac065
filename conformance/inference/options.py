"""This module guesses other values for a kernel's options, from its signature and its source."""

import enum
import inspect
import math
import re
import typing
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import product
from types import UnionType
from typing import Any, Literal

import torch

from conformance.boundary import Raised, Stage, users_code
from conformance.declaration.draw import Draw, Guess, Kind
from conformance.declaration.specs import Floats, Mask, Spec
from conformance.generator.axes import CONSTANT, GIVEN, VARIABLE, form_axis, role_axis
from conformance.inference.callables import AXIS_OPTIONS, keyword_parameters, signed_function
from conformance.inference.shapes import Shapes
from conformance.inference.source import SourceComparison, comparisons, functions_of

# These options print, write or reach outside the call, or other parts of the engine set them.
_LEFT_ALONE = frozenset(
    """
    cuda debug device device_id download dump generator gpu local_rank log out plot print profile
    progress quiet random_seed rank save seed show show_progress silent use_cuda use_gpu verbose
    verbosity world_size
    """.split()
)
IGNORE_INDEX = re.compile(r"ignore_?(index|idx|label|id)")
# The values of an optional tensor with such a name cannot be guessed.
_STRUCTURED = re.compile(r"ind(ex|ices)|idx|ids|len|position|offset|label|target|cache|seq|cos|sin")
# A value of 0, 1 or -1 often switches a feature off, so these replace it.
_INSTEAD_OF_NEUTRAL: dict[type, dict[float, float]] = {
    int: {0: 1, 1: 2, -1: 2},
    float: {0: 0.25, 1: 0.5, -1: 0.5},
}
_INSTEAD_OF_NONE: dict[Any, list[Any]] = {int: [2], float: [0.5], bool: [True, False]}
_REDUCTIONS = ("mean", "sum", "none")
_MOST_VALUES, _MOST_TENSORS = 32, 4
_MOST_MATRIX_EXTENTS = 4  # an optional tensor is tried as a matrix of any two of so many extents
_SMALLEST_BLOCK = 8  # from here on, a whole number may have to be a power of two
_LARGEST_THRESHOLD = 4096  # an option is not moved across a larger one
_VERY_NEGATIVE = -1e4  # in place of minus infinity, which may be what a mask is filled with


@dataclass
class GuessedOptions:
    """The options that are varied, and those that are not."""

    values: dict[str, list[Any]] = field(default_factory=dict)  # the first is the example's
    tensors: list[str] = field(default_factory=list)  # optional ones, which the example leaves out
    unvaried: list[str] = field(default_factory=list)


def guess_options(
    fn: Any, reference: Any, arguments: Mapping[str, Any], settled: Collection[str], rank: int
) -> GuessedOptions:
    """Return other values for the options that both the kernel and its reference take.

    The `settled` options are neither varied nor listed as unvaried. `rank` is the first tensor's.
    """
    parameters = keyword_parameters(fn)
    shared = {*arguments, *(parameters if reference is None else keyword_parameters(reference))}
    defaults = {
        name: parameter.default
        for name, parameter in parameters.items()
        if parameter.default is not parameter.empty
    }
    usual = {
        name: value
        for name, value in (defaults | dict(arguments)).items()
        if name not in settled and _is_option(value)
    }
    options = GuessedOptions()
    if not usual:  # then the source need not be read
        return options
    compared = [
        comparison
        for function in (*functions_of(fn), *functions_of(reference))
        for comparison in comparisons(function.__code__, function.__globals__)
    ]
    for name, value in usual.items():
        if name.lower() in _LEFT_ALONE:
            options.unvaried.append(name)
            continue
        types = [*_annotated_types(fn, name), *_annotated_types(reference, name)]
        is_tensor = value is None and torch.Tensor in types and not _STRUCTURED.search(name)
        if name in shared and is_tensor:
            has_room = len(options.tensors) < _MOST_TENSORS
            (options.tensors if has_room else options.unvaried).append(name)
            continue
        relevant = [comparison for comparison in compared if name in comparison.names]
        guesses = _alternatives(name, value, types, relevant, rank)
        distinct = {repr(guess): guess for guess in guesses if guess != value}
        if name in shared and distinct:
            options.values[name] = [value, *list(distinct.values())[:_MOST_VALUES]]
            if len(distinct) > _MOST_VALUES:
                options.unvaried.append(name)
        else:
            options.unvaried.append(name)
    return options


def _is_option(value: Any) -> bool:
    return value is None or isinstance(value, int | float | str | enum.Enum) or _are_numbers(value)


def _are_numbers(value: Any) -> bool:
    """Return whether it is an option such as `stride=(1, 1)` or `betas=(0.9, 0.99)`."""
    return type(value) in (tuple, list) and {*map(type, value)} in ({int}, {float}, {int, float})


def _annotated_types(fn: Any, name: str) -> list[Any]:
    """Return the members of a parameter's annotation, which may be a union, or text."""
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
    return [torch.Tensor if _is_subclass(member, torch.Tensor) else member for member in members]


def _is_subclass(kind: Any, base: type) -> bool:
    return isinstance(kind, type) and not typing.get_origin(kind) and issubclass(kind, base)


def _alternatives(
    name: str, value: Any, types: list[Any], compared: list[SourceComparison], rank: int
) -> Iterable[Any]:
    """Return values to try for an option. They may repeat, and may include `value` itself."""
    if literals := [kind for kind in types if typing.get_origin(kind) is Literal]:
        return typing.get_args(literals[0])
    if enums := [kind for kind in (type(value), *types) if _is_subclass(kind, enum.Enum)]:
        return enums[0].__members__.values()
    if isinstance(value, bool):
        return [not value]
    if name in AXIS_OPTIONS:  # it is left at its default, and a large one is a width
        return other_axes(value, rank) if type(value) is int and value <= rank else []
    if _are_numbers(value):  # only the last changes, so that the numbers differ
        lasts = _other_numbers(value[-1], type(value[-1]))
        return [type(value)([*value[:-1], last]) for last in lasts]
    value_type = float if float in types and isinstance(value, int) else type(value)
    guesses: Iterable[Any] = []
    if value is None:
        guesses = next((values for kind, values in _INSTEAD_OF_NONE.items() if kind in types), [])
    elif IGNORE_INDEX.search(name):
        return [1]
    elif value_type in (int, float):
        guesses = _other_numbers(value, value_type)
    elif name == "reduction" and value in _REDUCTIONS:
        guesses = _REDUCTIONS
    return [*guesses, *_values_from_source(value, value_type, types, compared)]


def other_axes(axis: int, rank: int) -> list[int]:
    """Return the same axis as counted from the other end, and then another axis if there is one."""
    same = axis + rank if axis < 0 else axis - rank
    return [same, -1 if axis % rank == 0 else 0] if rank > 1 else [same]


def _other_numbers(value: float, kind: type) -> list[float]:
    """Return values that are likely to be as valid as this one.

    A real number is halved, which keeps a probability one and makes a tolerance no looser. A whole
    number grows, since it may count iterations. A large one is doubled, since it may be a block.
    """
    if value in _INSTEAD_OF_NEUTRAL[kind]:
        return [_INSTEAD_OF_NEUTRAL[kind][value]]
    if kind is int and value < 0:
        return [value + 1]
    if kind is int:
        return [value + 1, 2 * value] if value < _SMALLEST_BLOCK else [2 * value]
    if math.isfinite(value):
        return [value / 2]
    return [2.0 if value > 0 else _VERY_NEGATIVE]


def _values_from_source(
    value: Any, value_type: type, types: list[Any], compared: list[SourceComparison]
) -> Iterator[Any]:
    """Yield the values that take the other branch of each comparison with the option."""
    for _, constant, is_equality in compared:
        if value is not None and isinstance(constant, str) != isinstance(value, str):
            continue
        if is_equality and (value is not None or type(constant) in (str, *types)):
            yield constant
        elif value_type is int and type(constant) is int and 2 <= constant <= _LARGEST_THRESHOLD:
            yield constant + 1 if value <= constant else constant - 1


def reads_training(roots: Iterable[torch.nn.Module]) -> bool:
    """Return whether `train` and `eval` can make a difference to these modules."""
    classes = {kind for root in roots for module in root.modules() for kind in type(module).__mro__}
    members = [member for kind in classes - {torch.nn.Module} for member in vars(kind).values()]
    methods = map(inspect.unwrap, filter(inspect.isfunction, members))
    return any("training" in fn.__code__.co_names for fn in filter(inspect.isfunction, methods))


def optional_tensor(draw: Draw, name: str, in_example: Shapes, in_call: Shapes) -> Spec | None:
    """Return the spec of a tensor that the example leaves out, or None if this call does too.

    The search finds its shape by trying those that the shapes of the other tensors suggest.
    """
    candidates = _candidate_shapes(in_example, in_call)
    shape = draw.option(form_axis(name), candidates, kind=Kind.ASSUMPTION)
    role = draw.option(role_axis(name), [VARIABLE, CONSTANT], kind=Kind.ASSUMPTION)
    if shape is None or not draw.option(name, {"None": False, GIVEN: True}):
        return None
    draw.guessed_options[name] = None
    draw.note_guess(Guess.INVENTED)
    if "mask" in name:
        return Mask(shape)
    # A weight or a scale may have to be positive, and nothing minds if it is.
    return Floats(shape, low=0.0, zeros=False, constant=role == CONSTANT)


def _candidate_shapes(in_example: Shapes, in_call: Shapes) -> dict[str, tuple[int, ...] | None]:
    """Return shapes by label. The smallest come first, as autograd hides too large a gradient."""
    axes: dict[int, tuple[str, int]] = {}  # by extent in the example: an axis, and its length now
    for name, shape in in_example.items():
        for axis in reversed(range(len(shape))):
            if shape[axis] > 1 and len(in_call[name]) == len(shape):
                axes.setdefault(shape[axis], (f"{name}.shape[{axis}]", in_call[name][axis]))
    candidates: dict[str, tuple[int, ...] | None] = {"unknown": None}
    candidates |= {label: (extent,) for label, extent in axes.values()}
    matrix_axes = list(axes.values())[:_MOST_MATRIX_EXTENTS]
    for (row_axis, rows), (column_axis, columns) in product(matrix_axes, repeat=2):
        candidates[f"{row_axis} by {column_axis}"] = (rows, columns)
    return candidates | {f"that of {name}": shape for name, shape in in_call.items()}
