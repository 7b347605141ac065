"""A domain grown from one example call: equal extents are linked, and structure is kept."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch

from conformance.boundary import our_code
from conformance.declaration.domain import Domain
from conformance.declaration.draw import Draw, Guess, Kind
from conformance.declaration.sparse import Sparse
from conformance.declaration.specs import Floats, Indices, Offsets, Positive, Spec
from conformance.dtypes import is_float8, is_inexact
from conformance.errors import UsageError
from conformance.execution.dispatch import is_ordinary
from conformance.generator.axes import (
    ADDED_AXIS,
    BATCH_AXES,
    CONSTANT,
    POINTWISE,
    VARIABLE,
    role_axis,
)
from conformance.inference.aliasing import vary_aliasing
from conformance.inference.callables import AXIS_OPTIONS
from conformance.inference.indices import IntegerExample, infer_integers, packed_offsets
from conformance.inference.links import Links
from conformance.inference.optional import optional_tensor
from conformance.inference.options import MARKER, Options
from conformance.inference.stated import StatedDomain
from conformance.inference.structure import infer_floats, infer_mask
from conformance.inference.tables import is_additive_mask, rotation_tables
from conformance.subclasses import Wrap, example_values, has_own_dispatch, is_opaque, wrap_of
from conformance.trees import leaves, map_leaves

_SHAPED_LIKE_EXAMPLE = "as in the example"
# The extents of added batch axes, and whether only the first tensor gets them.
_RANKS = {
    _SHAPED_LIKE_EXAMPLE: (0, False),
    "one higher": (1, False),
    "two higher": (2, False),
    "one lower": (-1, False),
    "one higher in the first input": (1, True),
}


class ExampleDomain:
    def __init__(
        self,
        arguments: dict[str, Any],
        modules: Mapping[str, torch.nn.Module],
        stated: Domain,
        is_recorded: bool = False,  # then `requires_grad` is as the step had it
    ) -> None:
        self.arguments = arguments
        self.tensors: dict[str, torch.Tensor] = {}
        self._name_of: dict[str, str] = {}  # by each place where a tensor appears
        self.held = held = list(modules.values())
        self.opaque: dict[str, torch.Tensor] = {}  # passed on as they are
        self.wraps: dict[str, Wrap] = {}
        given = {k: v for k, v in leaves(arguments) if isinstance(v, torch.Tensor)}
        self.is_marked = is_recorded or any(
            not is_opaque(each) and each.requires_grad for each in given.values()
        )
        for name, tensor in given.items():
            self._take(name, tensor, next(k for k, v in given.items() if v is tensor))
        named = {k: v for k, v in leaves(arguments) if isinstance(v, torch.nn.Module)}
        held += named.values()
        self.parameters: list[torch.Tensor] = []
        for prefix, module in (dict(modules) | named).items():
            for name, each in torch.nn.Module.named_parameters(module, prefix or "self"):
                if is_opaque(each):
                    self.opaque[name] = each
                else:
                    self.parameters.append(example_values(each))
        self.stated = StatedDomain(stated, arguments, self.tensors)
        self.links = Links(self.tensors, stated)
        # The tensors whose axes a placement on ranks names, or that are jagged along one.
        self.placed = {name for name in self.wraps if has_own_dispatch(type(given[name]))}
        self.options = Options()  # set by `declare`, which knows the signatures
        self.extents = {
            n for each in (*self.tensors.values(), *self.parameters) for n in each.shape
        }
        self.specs: dict[str, Spec] = {}
        self.integers: dict[str, IntegerExample] = {}
        self.offsets: dict[str, Offsets] = {}
        self._fixed: set[int] = set()  # the extents that unvarying offsets describe
        self._tables: list[str] = []
        sparse = (each for each in arguments.values() if isinstance(each, Sparse))
        self._sparse_extents = {n for e in sparse for n in (*e.pattern.size, *e.values.shape)}
        for name in (each for each in self.wraps if given[each].is_nested):
            ragged = [type(extent) is not int for extent in given[name].shape].index(True)
            self._sparse_extents.add(self.tensors[name].shape[ragged - 1])
        self._infer_specs()
        # The floating inputs that take no gradient in the example, though they could.
        self.unmarked: set[str] = set()
        if is_recorded:
            self._pin_settings()
        else:
            self._look_beyond_example()

    def _take(self, name: str, tensor: torch.Tensor, first_name: str) -> None:
        """Note a tensor among the arguments, under the name of the first place that it has."""
        if is_opaque(tensor):
            self.opaque[first_name] = tensor
            return
        if wrap := wrap_of(tensor):
            self.wraps[first_name], tensor = wrap, example_values(tensor)
        if self._is_sparse_constant(tensor):
            return
        if not is_ordinary(tensor):
            raise UsageError(f"`{name}` is not a dense tensor with values")
        self._name_of[name], self.tensors[first_name] = first_name, tensor

    def _is_sparse_constant(self, tensor: torch.Tensor) -> bool:
        """Such as an adjacency matrix. It is passed on as it is."""
        return tensor.layout != torch.strided and self.is_marked and not tensor.requires_grad

    def _infer_specs(self) -> None:
        floating = {
            k: v for k, v in self.tensors.items() if is_inexact(v.dtype) and not is_float8(v.dtype)
        }
        rotations = rotation_tables({k: v for k, v in floating.items() if not v.requires_grad})
        for name, tensor in self.tensors.items():
            if is_float8(tensor.dtype):
                self.specs[name] = Floats(example=tensor, constant=True, dtype=tensor.dtype)
            elif name in floating:
                is_constant = self.is_marked and not tensor.requires_grad
                self.specs[name] = infer_floats(tensor, is_constant, len(floating) == 1)
                if name in rotations:
                    self.specs[name] = Floats(
                        example=tensor, constant=is_constant, transform=rotations[name]
                    )
                is_table = name in rotations or is_additive_mask(tensor)
                if is_table and not self.is_marked and name != next(iter(floating)):
                    self._tables.append(name)
            elif tensor.dtype == torch.bool:
                self.specs[name] = infer_mask(tensor)
            else:
                self.infer_integers(name, lambda _: None)

    def _look_beyond_example(self) -> None:
        """Let some cases have signs, and gradients, that the example does not show."""
        for name, spec in self.specs.items():
            if isinstance(spec, Floats) and not (spec.pinned or spec.dtype):
                if spec.low == 0 and not spec.transform:
                    self.specs[name] = Positive(**vars(spec))
                stated = self.stated.domain.arguments.get(name)
                if spec.constant and not getattr(stated, "constant", False):
                    self.unmarked.add(name)

    def _pin_settings(self) -> None:
        """A positive constant of a recorded call, such as an exponent, has limits of its own."""
        for name, spec in self.specs.items():
            if isinstance(spec, Floats) and spec.constant and spec.low == 0 and not spec.transform:
                self.specs[name] = Floats(example=spec.example, constant=True, pinned=True)

    def infer_integers(self, name: str, accepts: Callable[[int], bool | None]) -> None:
        vectors = [t for t in self.tensors.values() if t.ndim == 1 and not is_inexact(t.dtype)]
        sequences = [len(each) for each in vectors if each.dtype != torch.bool]
        self.integers[name] = infer_integers(self.tensors[name], self.extents, sequences, accepts)
        self.offsets = packed_offsets(self.integers, self.tensors, self.arguments)
        cuts = [each.fixes for k, each in self.integers.items() if k not in self.offsets]
        self._fixed = {extent for each in cuts for extent in each}

    @cached_property
    def _bound(self) -> set[int]:
        """The extents whose axes are tied together by values, or by a stated shape."""
        ordered = [k for k, v in self.integers.items() if v.fixes or v.is_permutation]
        names = [k for k in self.tensors if self._is_structured(k) or self.stated.has_shapes]
        totals = {extent for name in ordered for extent in self.integers[name].fixes}
        return totals | {
            extent for name in (*ordered, *names) for extent in self.tensors[name].shape
        }

    def _extent(self, draw: Draw, extent: int, axis: str = "") -> int:
        """Of this axis of the example, or else of the first that has this extent."""
        axis = axis or next(iter(self.links.axes.get(extent, ())), "")
        if draw.wants_example or extent in self._fixed or extent in self._sparse_extents:
            return extent
        if (name := self.links.name(draw, axis, extent, self._bound)) is None:
            return extent
        stated = self.stated.linked_extent(draw, extent)
        return self.stated.domain.extent(draw, name, {name: extent}) if stated is None else stated

    def _least_extent(self, draw: Draw, extent: int) -> int:
        return min(self._extent(draw, extent, axis) for axis in self.links.axes.get(extent, [""]))

    @our_code()  # it is called as any domain is, which is to say as the user's
    def __call__(self, draw: Draw) -> dict[str, Any]:
        shapes = {name: self._shape(draw, name) for name in self.tensors}
        if not draw.wants_example and not self.stated.is_complete:
            draw.note_guess(Guess.APART, self.links.are_apart(draw))
        if not draw.wants_example and not self.stated.has_shapes:
            self._vary_rank(draw, shapes)
            self._vary_rank_after_parameters(draw, shapes)
            self._vary_broadcast(draw, shapes)
        options = {name: self._option(draw, name, value) for name, value in self.arguments.items()}
        guesses = {} if draw.wants_example else self._guesses(draw, shapes)
        specs = {name: self._spec(draw, name, shape, guesses) for name, shape in shapes.items()}
        places = {place: specs[name] for place, name in self._name_of.items()}
        places = places if draw.wants_example else vary_aliasing(draw, places)
        call = map_leaves(lambda name, leaf: places.get(name, leaf), options)
        return call | guesses | self.stated.options(draw)

    def _guesses(self, draw: Draw, shapes: dict[str, tuple[int, ...]]) -> dict[str, Any]:
        """The options that depart from the example. The others are passed as they were, or not."""
        guesses, examples = {}, {name: tuple(each.shape) for name, each in self.tensors.items()}
        for name, values in self.options.values.items():
            if (value := draw.option(name, values)) is not values[0]:
                guesses[name], draw.guessed_options[name] = value, values[0]
        for name in self.options.tensors:
            if spec := optional_tensor(draw, name, examples, shapes):
                guesses[name] = spec
        return guesses

    def _shape(self, draw: Draw, name: str) -> tuple[int, ...]:
        tensor = self.tensors[name]

        def inferred(axis: int) -> int:
            return self._extent(draw, tensor.shape[axis], f"{name}.shape[{axis}]")

        if draw.wants_example:
            return tuple(tensor.shape)
        stated = self.stated.shape(draw, name, inferred)
        return tuple(map(inferred, range(tensor.ndim))) if stated is None else stated

    def _vary_rank(self, draw: Draw, shapes: dict[str, tuple[int, ...]]) -> None:
        if not self.tensors or any(each.fixes for each in self.integers.values()):
            return
        first_name, first = next(iter(self.tensors.items()))
        batched = [k for k, v in self.tensors.items() if v.shape[:1] == first.shape[:1]]
        if self.placed.intersection(batched):
            return
        ranks = {
            label: (added, alone)
            for label, (added, alone) in _RANKS.items()
            if (added >= 0 or (first.ndim > 1 and not any(map(self._is_structured, batched))))
            and not (alone and len(batched) == 1)
        }
        added, alone = draw.option("the rank", ranks, kind=Kind.RANK)
        draw.note_guess(Guess.RANK, added)
        draw.note_guess(Guess.BROADCAST, alone)
        least = self.stated.domain.least_batch
        batch = tuple(draw.extent(f"{ADDED_AXIS} {i}", 2 + i, low=least) for i in range(added))
        for name in [first_name] if alone else batched:
            shapes[name] = shapes[name][1:] if added < 0 else batch + shapes[name]

    def _vary_rank_after_parameters(self, draw: Draw, shapes: dict[str, tuple[int, ...]]) -> None:
        """In `f(parameters, x)` the batch is not in the first tensor."""
        first = next(iter(self.arguments.values()), None)
        name = next((each for each in self.tensors if each in self.arguments), "")
        if not isinstance(first, Mapping) or name not in self.specs or name in self.placed:
            return
        if draw.option(
            f"the rank of {name}", {_SHAPED_LIKE_EXAMPLE: 0, "one higher": 1}, kind=Kind.RANK
        ):
            draw.note_guess(Guess.RANK)
            extent = draw.extent(f"{ADDED_AXIS} 0", 2, low=self.stated.domain.least_batch)
            rows = shapes[name][:1]
            for each in shapes.keys() & self.arguments.keys():
                shapes[each] = (extent,) * (shapes[each][:1] == rows) + shapes[each]

    def _is_structured(self, name: str) -> bool:
        """Whether its values are tied to its axes, none of which may then go."""
        spec = self.specs.get(name)
        return spec is not None and bool(spec.transform or getattr(spec, "symmetric", False))

    def _vary_broadcast(self, draw: Draw, shapes: dict[str, tuple[int, ...]]) -> None:
        floating = [name for name, spec in self.specs.items() if isinstance(spec, Floats)]
        if any(map(self._is_structured, floating)) or self.placed:
            return
        kinds = [False, True, BATCH_AXES]
        if len(floating) < 2 or not (kind := draw.option(POINTWISE, kinds, kind=Kind.ASSUMPTION)):
            return
        for name in floating if kind is True else floating[1:]:
            whole, kept = shapes[name], 0 if kind is True else 2  # a matrix stays whole
            if len(whole) > kept or kind is True:
                batch, matrix = whole[: len(whole) - kept], whole[len(whole) - kept :]
                shapes[name] = draw.broadcastable(name, batch) + matrix
                draw.note_guess(Guess.BROADCAST, whole != shapes[name])

    def _spec(self, draw: Draw, name: str, shape: tuple[int, ...], guesses: dict[str, Any]) -> Spec:
        spec: Spec
        if offsets := self.offsets.get(name):
            spec = replace(offsets, shape=shape, total=self._extent(draw, int(offsets.total)))
        elif name in self.integers:
            spec = self.integers[name].spec(shape, partial(self._least_extent, draw))
            if isinstance(spec, Indices) and name == [*self.integers][-1]:
                for option, (usual, *_) in self.options.values.items():
                    if MARKER.search(option) and spec.ignore in (None, usual):
                        spec = replace(spec, ignore=guesses.get(option, usual))
        else:
            spec = replace(self.specs[name], shape=shape)
        if name in self._tables and isinstance(spec, Floats):
            role = draw.option(role_axis(name), [VARIABLE, CONSTANT], kind=Kind.ASSUMPTION)
            spec = replace(spec, constant=role == CONSTANT)
        if name in self.unmarked and isinstance(spec, Floats):
            role = draw.option(role_axis(name), [CONSTANT, VARIABLE], kind=Kind.ASSUMPTION)
            spec = replace(spec, constant=role == CONSTANT)
        return self.stated.refine(draw, name, spec)

    def _option(self, draw: Draw, name: str, value: Any) -> Any:
        """An option that repeats an extent follows it. An axis is counted from both ends."""
        if draw.wants_example or name in self.stated.domain.arguments or not self.tensors:
            return value
        if type(value) is int and name in AXIS_OPTIONS:
            rank = next(iter(self.tensors.values())).ndim
            spellings = [value, value + rank if value < 0 else value - rank]
            other = [-1 if value % rank == 0 else 0] if rank > 1 else []
            if (chosen := draw.option(name, spellings + other)) not in spellings:
                draw.guessed_options[name] = value
            return chosen
        if not self.repeats_extents(name, value):
            return value
        if type(value) is int:
            return self._extent(draw, value)
        return type(value)([self._extent(draw, each) if each != 1 else 1 for each in value])

    def repeats_extents(self, name: str, value: Any) -> bool:
        """Return whether an option is an extent of the example, or the end of one of its shapes."""
        if type(value) is int:
            return value >= 4 and value in self.links.axes
        if isinstance(value, list | tuple) and value and all(type(each) is int for each in value):
            suffixes = [tuple(each.shape[-len(value) :]) for each in self.tensors.values()]
            return tuple(value) in suffixes and not name.startswith(AXIS_OPTIONS)
        return False
