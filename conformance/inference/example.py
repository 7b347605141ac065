"""A domain grown from one example call: equal extents are linked, and structure is kept."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from conformance.boundary import Raised, Stage, our_code, users_code
from conformance.declaration.domain import Domain
from conformance.declaration.draw import Draw, Kind
from conformance.declaration.specs import Floats, Spec
from conformance.dtypes import is_inexact
from conformance.errors import UsageError, one_line
from conformance.generator.axes import ADDED_AXIS, CONSTANT, POINTWISE, role_axis
from conformance.inference.callables import AXIS_OPTIONS
from conformance.inference.indices import IntegerExample, infer_integers
from conformance.inference.stated import StatedDomain
from conformance.inference.structure import infer_floats, infer_mask
from conformance.inference.tables import is_additive_mask, rotation_tables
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


def _require_ordinary(tensor: torch.Tensor) -> None:
    try:
        with users_code(Stage.DECLARATION):
            tensor.is_complex()
    except Raised as raised:
        kind, error = type(tensor).__name__, one_line(raised.error)
        message = f"the call holds a {kind}, which refuses torch's functions: {error}"
        raise UsageError(message) from raised.error


class ExampleDomain:
    def __init__(
        self, arguments: dict[str, Any], modules: Mapping[str, torch.nn.Module], stated: Domain
    ) -> None:
        self.arguments = arguments
        self.tensors: dict[str, torch.Tensor] = {}
        self._name_of: dict[int, str] = {}
        self.held = held = list(modules.values())
        self.is_marked = any(getattr(e, "requires_grad", 0) is True for _, e in leaves(arguments))
        for name, leaf in leaves(arguments):
            if isinstance(leaf, torch.Tensor) and not self._is_sparse_constant(leaf):
                if (
                    leaf.layout != torch.strided
                    or leaf.is_nested
                    or leaf.is_quantized
                    or leaf.is_meta
                ):
                    raise UsageError(f"`{name}` is not a dense tensor with values")
                self.tensors.setdefault(self._name_of.setdefault(id(leaf), name), leaf)
            elif isinstance(leaf, torch.nn.Module):
                held.append(leaf)
        self.parameters = [each for module in held for each in torch.nn.Module.parameters(module)]
        for each in (*self.tensors.values(), *self.parameters):
            _require_ordinary(each)
        self.stated = StatedDomain(stated, arguments, self.tensors)
        self.extent_names: dict[int, str] = {}
        for name, tensor in self.tensors.items():
            for axis, extent in enumerate(tensor.shape):
                if self._varies(tensor, axis):
                    self.extent_names.setdefault(extent, f"{name}.shape[{axis}]")
        for name in stated.limits:
            if ".shape[" in name and name not in self.extent_names.values():
                known = ", ".join(self.extent_names.values())
                raise UsageError(f"the domain limits {name}, but the extents that vary are {known}")
        self.extents = {
            n for each in (*self.tensors.values(), *self.parameters) for n in each.shape
        }
        self.specs: dict[str, Spec] = {}
        self.integers: dict[str, IntegerExample] = {}
        self._tables: list[str] = []
        self._infer_specs()

    def _is_sparse_constant(self, tensor: torch.Tensor) -> bool:
        """Such as an adjacency matrix. It is passed on as it is."""
        return tensor.layout != torch.strided and self.is_marked and not tensor.requires_grad

    def _infer_specs(self) -> None:
        floating = {k: v for k, v in self.tensors.items() if is_inexact(v.dtype)}
        rotations = rotation_tables({k: v for k, v in floating.items() if not v.requires_grad})
        for name, tensor in self.tensors.items():
            if name in floating:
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

    def infer_integers(self, name: str, accepts: Callable[[int], bool | None]) -> None:
        vectors = [t for t in self.tensors.values() if t.ndim == 1 and not is_inexact(t.dtype)]
        sequences = [len(each) for each in vectors if each.dtype != torch.bool]
        found = self.integers[name] = infer_integers(
            self.tensors[name], self.extents, sequences, accepts
        )
        # Offsets may vary unless something else, such as a longest length, describes them too.
        is_alone = len(vectors) == 1 and not any(
            type(v) is int and v > 1 for v in self.arguments.values()
        )
        first = next(iter(self.tensors.values()))
        rows = next((extent for extent in first.shape if extent > 1), None)
        if found.fixes and is_alone and found.fixes[0] < found.fixes[1] == rows:
            found.total, found.fixes = rows, ()

    def _varies(self, tensor: torch.Tensor, axis: int) -> bool:
        """An extent of 1 is there to broadcast, unless it is a batch of one."""
        first = next(iter(self.tensors.values()))
        is_batch = axis == 0 and first.shape[:1] == (1,) and tensor.ndim >= min(first.ndim, 2)
        return tensor.shape[axis] > 1 or (is_batch and len(tensor) == 1)

    def _extent(self, draw: Draw, extent: int) -> int:
        if draw.wants_example or extent not in self.extent_names:
            return extent
        if any(extent in each.fixes for each in self.integers.values()):
            return extent
        stated = self.stated.linked_extent(draw, extent)
        name = self.extent_names[extent]
        return self.stated.domain.extent(draw, name, {name: extent}) if stated is None else stated

    @our_code()  # it is called as any domain is, which is to say as the user's
    def __call__(self, draw: Draw) -> dict[str, Any]:
        shapes = {name: self._shape(draw, name) for name in self.tensors}
        if not draw.wants_example and not self.stated.has_shapes:
            self._vary_rank(draw, shapes)
            self._vary_broadcast(draw, shapes)
        specs = {name: self._spec(draw, name, shape) for name, shape in shapes.items()}

        def fill(name: str, leaf: Any) -> Any:
            return specs[self._name_of[id(leaf)]] if id(leaf) in self._name_of else leaf

        options = {name: self._option(draw, name, value) for name, value in self.arguments.items()}
        return map_leaves(fill, options) | self.stated.options(draw)

    def _shape(self, draw: Draw, name: str) -> tuple[int, ...]:
        tensor = self.tensors[name]

        def inferred(axis: int) -> int:
            extent = tensor.shape[axis]
            return self._extent(draw, extent) if self._varies(tensor, axis) else extent

        if draw.wants_example:
            return tuple(tensor.shape)
        stated = self.stated.shape(draw, name, inferred)
        return tuple(map(inferred, range(tensor.ndim))) if stated is None else stated

    def _vary_rank(self, draw: Draw, shapes: dict[str, tuple[int, ...]]) -> None:
        if not self.tensors or any(each.fixes or each.total for each in self.integers.values()):
            return
        if self.integers and draw.device != "cpu":
            return  # an index might then leave its axis, which costs a GPU its context
        first_name, first = next(iter(self.tensors.items()))
        batched = [k for k, v in self.tensors.items() if v.shape[:1] == first.shape[:1]]
        ranks = {
            label: (added, alone)
            for label, (added, alone) in _RANKS.items()
            if (added >= 0 or (first.ndim > 1 and not any(map(self._is_structured, batched))))
            and not (alone and len(batched) == 1)
        }
        added, alone = draw.option("the rank", ranks, kind=Kind.RANK)
        draw.is_guess |= added != 0
        least = self.stated.domain.least_batch
        batch = tuple(draw.extent(f"{ADDED_AXIS} {i}", 2 + i, low=least) for i in range(added))
        for name in [first_name] if alone else batched:
            shapes[name] = shapes[name][1:] if added < 0 else batch + shapes[name]

    def _is_structured(self, name: str) -> bool:
        """Whether its values are tied to its axes, none of which may then go."""
        spec = self.specs.get(name)
        return spec is not None and bool(spec.transform or getattr(spec, "symmetric", False))

    def _vary_broadcast(self, draw: Draw, shapes: dict[str, tuple[int, ...]]) -> None:
        floating = [name for name, spec in self.specs.items() if isinstance(spec, Floats)]
        if any(map(self._is_structured, floating)):
            return
        if len(floating) < 2 or not draw.option(POINTWISE, [False, True], kind=Kind.ASSUMPTION):
            return
        for name in floating:
            whole, shapes[name] = shapes[name], draw.broadcastable(name, shapes[name])
            draw.is_guess |= whole != shapes[name]

    def _spec(self, draw: Draw, name: str, shape: tuple[int, ...]) -> Spec:
        if name in self.integers:
            spec = self.integers[name].spec(shape, lambda extent: self._extent(draw, extent))
        else:
            spec = replace(self.specs[name], shape=shape)
        if name in self._tables and isinstance(spec, Floats):
            role = draw.option(role_axis(name), ["variable", CONSTANT], kind=Kind.ASSUMPTION)
            spec = replace(spec, constant=role == CONSTANT)
        return self.stated.refine(draw, name, spec)

    def _option(self, draw: Draw, name: str, value: Any) -> Any:
        """An option that repeats an extent follows it. An axis is counted from both ends."""
        if draw.wants_example or name in self.stated.domain.arguments or not self.tensors:
            return value
        if type(value) is int and name in AXIS_OPTIONS:
            rank = next(iter(self.tensors.values())).ndim
            return draw.option(name, [value, value + rank if value < 0 else value - rank])
        if type(value) is int and value >= 4:
            return self._extent(draw, value)
        if isinstance(value, list | tuple) and value and all(type(each) is int for each in value):
            suffixes = [tuple(each.shape[-len(value) :]) for each in self.tensors.values()]
            if tuple(value) in suffixes and not name.startswith(AXIS_OPTIONS):
                return type(value)([self._extent(draw, each) if each != 1 else 1 for each in value])
        return value
