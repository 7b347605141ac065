"""The inferred domain makes calls like the example, with other shapes, values and options."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import Any

import torch

from conformance.boundary import our_code
from conformance.declaration.domain import Domain
from conformance.declaration.draw import TRAINING, Draw, Kind
from conformance.declaration.specs import Floats, Indices, Offsets, Spec
from conformance.generator.axes import (
    ALIASING,
    CONSTANT,
    NO_REPEATS,
    VARIABLE,
    is_read_as,
    repeats_axis,
    role_axis,
)
from conformance.inference.callables import AXIS_OPTIONS
from conformance.inference.example_tensors import ExampleTensors, is_non_negative
from conformance.inference.options import (
    IGNORE_INDEX,
    GuessedOptions,
    guess_options,
    optional_tensor,
    other_axes,
    reads_training,
)
from conformance.inference.shapes import AS_IN_EXAMPLE, ExampleShapes, Shapes
from conformance.inference.stated import StatedDomain
from conformance.trees import map_leaves

_LEAST_REPEATED_EXTENT = 4  # a smaller option may well equal an extent by chance
# Such an option cuts an axis into pieces. If it followed that axis, there would only ever be one.
_PIECE = re.compile(r"(sliding_)?(chunk|tile|window)_?(size|len|length)?", re.IGNORECASE)
_MOST_ALIASED_TENSORS, _MOST_ALIASED_PAIRS = 8, 3
# Two specs that agree in these fields can describe one tensor.
_LIMITS = ("shape", "low", "high", "zeros", "constant", "symmetric", "transform", "pinned", "dtype")


class ExampleDomain:
    """A domain function that is inferred from the example, and from what the user has stated.

    The `sharded` tensors keep their rank.
    """

    def __init__(self, example: ExampleTensors, stated: Domain, sharded: set[str]) -> None:
        self.example = example
        self.stated = StatedDomain(stated, example.arguments, example.tensors)
        self.options = GuessedOptions()
        self._shapes = ExampleShapes(example, self.stated, sharded)

    def vary_options(self, fn: Any, reference: Any) -> None:
        """Guess other values for the options that are neither stated nor tied to a tensor."""
        stated, example = self.stated.domain.arguments, self.example
        repeating = filter(self._repeats_extents, example.arguments)
        settled = {*stated, *(name for name in repeating if not _PIECE.fullmatch(name))}
        settled |= {name for name in AXIS_OPTIONS if type(example.arguments.get(name)) is int}
        for spec in (*example.offsets.values(), *stated.values()):
            if isinstance(spec, Offsets):
                settled.update(spec.longest_names)
        rank = next((tensor.ndim for tensor in example.tensors.values()), 0)
        self.options = guess_options(fn, reference, example.arguments, settled, rank)
        # A reference that is a plain function has one mode written into it.
        follows_mode = reference is None or isinstance(reference, torch.nn.Module)
        if follows_mode and TRAINING not in stated and reads_training(example.modules):
            training = example.modules[0].training
            self.options.values[TRAINING] = [training, not training]

    @our_code()  # the generator calls every domain as if it were the user's code
    def __call__(self, draw: Draw) -> dict[str, Any]:
        shapes = self._shapes.drawn(draw)
        arguments, guesses = self.example.arguments, {}
        if not draw.wants_example:
            arguments = {name: self._fitted(draw, name, value) for name, value in arguments.items()}
            guesses = self._guessed_options(draw, shapes)
        specs = {name: self._spec(draw, name, shape, guesses) for name, shape in shapes.items()}
        spec_at = {place: specs[name] for place, name in self.example.name_at.items()}
        if not draw.wants_example:
            spec_at |= _other_aliasing(draw, spec_at)
        call = map_leaves(lambda place, leaf: spec_at.get(place, leaf), arguments)
        return call | guesses | self.stated.options(draw)

    def _fitted(self, draw: Draw, name: str, value: Any) -> Any:
        """Return an argument for this call's shapes: an axis varies, and an extent follows."""
        tensors = list(self.example.tensors.values())
        if name in self.stated.domain.arguments or not tensors:
            return value
        if type(value) is int and name in AXIS_OPTIONS:
            may_be_axis = any(value <= tensor.ndim for tensor in tensors)  # `dim` may be a width
            if may_be_axis or not is_read_as(draw, name, "a length"):
                axes = [value, *other_axes(value, tensors[0].ndim)]
                chosen = draw.option(name, axes)
                if chosen not in axes[:2]:
                    draw.guessed_options[name] = value
                return chosen
        if not self._repeats_extents(name):
            return value
        if _PIECE.fullmatch(name) and is_read_as(draw, name, "a piece"):
            return value
        extent_of = partial(self._shapes.extent, draw)
        if type(value) is int:
            role = draw.option(role_axis(name), [VARIABLE, CONSTANT], kind=Kind.ASSUMPTION)
            return extent_of(value) if role == VARIABLE else value
        return type(value)([1 if extent == 1 else extent_of(extent) for extent in value])

    def _repeats_extents(self, name: str) -> bool:
        """Return whether an option is an extent of the example, or the end of one of its shapes."""
        value = self.example.arguments[name]
        if type(value) is int:
            return value >= _LEAST_REPEATED_EXTENT and value in self._shapes.axes
        if isinstance(value, list | tuple) and value and all(type(item) is int for item in value):
            suffixes = [shape[-len(value) :] for shape in self._shapes.of_example().values()]
            return tuple(value) in suffixes and not name.startswith(AXIS_OPTIONS)
        return False

    def _guessed_options(self, draw: Draw, shapes: Shapes) -> dict[str, Any]:
        """Return the options, and the optional tensors, in which this call departs."""
        guesses = {}
        for name, values in self.options.values.items():
            value = draw.option(name, values)
            if value is not values[0]:
                guesses[name], draw.guessed_options[name] = value, values[0]
        for name in self.options.tensors:
            if spec := optional_tensor(draw, name, self._shapes.of_example(), shapes):
                guesses[name] = spec
        return guesses

    def _spec(self, draw: Draw, name: str, shape: tuple[int, ...], guesses: dict[str, Any]) -> Spec:
        example = self.example
        spec: Spec
        if offsets := example.offsets.get(name):
            total = self._shapes.extent(draw, int(offsets.total))
            spec = replace(offsets, shape=shape, total=total)
        elif name in example.integers:
            spec = example.integers[name].spec(shape, partial(self._shapes.least_extent, draw))
            if isinstance(spec, Indices) and name == list(example.integers)[-1]:  # the targets
                for option, (usual, *_) in self.options.values.items():
                    if IGNORE_INDEX.search(option) and spec.ignore in (None, usual):
                        spec = replace(spec, ignore=guesses.get(option, usual))
            if isinstance(spec, Indices) and example.integers[name].may_be_distinct:
                repeats = draw.option(
                    repeats_axis(name), ["some", NO_REPEATS], kind=Kind.ASSUMPTION
                )
                spec = replace(spec, unique=repeats == NO_REPEATS)
        else:
            spec = replace(example.specs[name], shape=shape)
        if isinstance(spec, Floats) and (name in example.tables or name in example.unmarked):
            roles = [VARIABLE, CONSTANT] if name in example.tables else [CONSTANT, VARIABLE]
            role = draw.option(role_axis(name), roles, kind=Kind.ASSUMPTION)
            spec = replace(spec, constant=role == CONSTANT)
        return self.stated.refine(draw, name, spec)

    def notes(self) -> Iterator[str]:
        """Yield a sentence for each limit that the example's own values have put on the cases."""
        example = self.example
        for name in example.tensors:
            if name in self.stated.domain.arguments:
                continue
            spec, integers = example.specs.get(name), example.integers.get(name)
            if type(spec) is Floats and is_non_negative(spec) and not spec.constant:
                yield f"`{name}` has no negative entry in the example, so it was given none."
            if integers and integers.described_extents and name not in example.offsets:
                kind = "the sizes of groups" if integers.is_group_sizes else "offsets"
                yield f"`{name}` looks like {kind}, so it kept the example's values."
            if integers and integers.is_permutation:
                yield f"`{name}` is a permutation in the example, so no index was repeated."
            is_uniform = integers and integers.high == integers.low + 1
            if is_uniform and example.tensors[name].numel() > 1:
                yield f"`{name}` holds one value in the example, so it was given no other."
            if spec and spec.pinned and not example.tensors[name].isfinite().all():
                yield f"`{name}` is not finite in the example, so it kept the example's values."


def _other_aliasing(draw: Draw, spec_at: dict[str, Spec]) -> dict[str, Spec]:
    """Return the specs that change if one tensor stands for two, or two tensors for one.

    Places that hold the same spec object get the same tensor.
    """
    floats = [(place, spec) for place, spec in spec_at.items() if isinstance(spec, Floats)]
    changes: dict[str, dict[str, Spec]] = {AS_IN_EXAMPLE: {}}
    for (first, earlier), (second, later) in combinations(floats[:_MOST_ALIASED_TENSORS], 2):
        if earlier is later:
            changes[f"`{second}` is not `{first}`"] = {second: replace(earlier)}
        elif len(changes) <= _MOST_ALIASED_PAIRS and _can_be_one_tensor(earlier, later):
            changes[f"`{second}` is `{first}`"] = {second: earlier}
    return draw.option(ALIASING, changes, kind=Kind.ALIASING) if len(changes) > 1 else {}


def _can_be_one_tensor(first: Floats, second: Floats) -> bool:
    if first.example is None or second.example is None or first.pinned:
        return False
    return (
        all(getattr(first, field) == getattr(second, field) for field in _LIMITS)
        and first.example.dtype == second.example.dtype
        and first.example.device == second.example.device
    )
