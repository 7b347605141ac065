"""This module finds the tensors of the example, and says what kind of values each one holds."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from conformance.declaration.domain import Domain
from conformance.declaration.specs import Floats, Indices, Offsets, Positive, Sparse, Spec
from conformance.devices import device_among
from conformance.dtypes import ALL, dtype_name, is_float8, is_inexact, roundoff
from conformance.errors import UsageError
from conformance.execution.dispatch import is_ordinary
from conformance.frameworks.pairs import TORCH, libraries_among
from conformance.inference.callables import parameters_behind
from conformance.inference.structure import (
    infer_floats,
    infer_mask,
    is_additive_mask,
    rotation_tables,
)
from conformance.subclasses import Wrap, example_values, has_own_dispatch, is_opaque, wrap_of
from conformance.trees import Tensors, leaves, tensors_among

# A shorter vector may well be sorted, or a permutation, by chance.
_SHORTEST_SORTED, _SHORTEST_PERMUTATION = 6, 4
_SPARSE = (torch.sparse_coo, torch.sparse_csr)


@dataclass
class IntegerExample:
    """An integer tensor of the example, and the limits that generated values must keep."""

    example: torch.Tensor
    low: int = 0
    high: int | None = None  # a fixed bound, where the values may not exceed the example's
    stays_below: tuple[int, ...] = ()  # extents of the example, which the values may index
    may_reach: tuple[int, ...] = ()  # extents that the values may also equal, as lengths do
    ignore: int | None = None
    # Only offsets and sizes have these: their own length, their total, and the lengths they cut.
    described_extents: tuple[int, ...] = ()
    is_group_sizes: bool = False
    is_permutation: bool = False
    is_sorted: bool = False
    may_be_distinct: bool = False  # no row has a value twice, though that may be by chance

    def spec(self, shape: tuple[int, ...], extent_of: Callable[[int], int]) -> Spec:
        """Return the spec for one call. `extent_of` maps the example's extents to that call's."""
        if self.described_extents:
            return Spec(shape, example=self.example, pinned=True)
        bounds = [extent_of(extent) for extent in self.stays_below]
        bounds += [extent_of(extent) + 1 for extent in self.may_reach]
        return Indices(
            shape,
            example=self.example,
            low=self.low,
            high=min(bounds if self.high is None else [*bounds, self.high]),
            ignore=self.ignore,
            unique=self.is_permutation,
            dtype=self.example.dtype,
            transform=(lambda values: values.sort().values) if self.is_sorted else None,
        )


def _infer_integers(
    example: torch.Tensor,
    extents: Collection[int],
    vector_lengths: Collection[int],
    accepts: Callable[[int], bool | None],
) -> IntegerExample:
    """Return what an integer tensor seems to be.

    `extents` are all those of the example, and `vector_lengths` those of its integer vectors.
    `accepts` says whether the reference takes a value in this tensor, or None if that is unknown.
    """
    values = example.detach().flatten().cpu().long()
    negatives = values[values < 0].unique().tolist()
    # One negative value among others is a marker, such as -100 or -1 for padding.
    ignore = negatives[0] if len(negatives) == 1 and (values >= 0).any() else None
    values = values if ignore is None else values[values >= 0]
    if not len(values):
        return IntegerExample(example, high=1)
    least, most, count = int(values.min()), int(values.max()), len(values)
    integers = IntegerExample(example, least, most + 1, ignore=ignore)

    # Offsets rise from 0, and either end at an extent or cut another integer vector into parts.
    is_ascending = example.ndim == 1 and ignore is None and bool((values.diff() >= 0).all())
    cut_lengths = [length for length in vector_lengths if length > most and length != count]
    if is_ascending and count > 1 and least == 0 and (most in extents or cut_lengths):
        integers.described_extents = (count, most, *cut_lengths)
    integers.is_sorted = is_ascending and count >= _SHORTEST_SORTED and least < most

    # The indexed extent is the first value that the reference refuses.
    larger = sorted(extent for extent in extents if extent > most)
    refused = next((extent for extent in larger if accepts(extent) is False), None)
    if refused is not None and accepts(refused - 1):
        integers.low = 0 if accepts(0) else least
        integers.high, integers.stays_below = None, (refused,)
        if not cut_lengths:
            integers.described_extents = ()
    elif least >= 0:  # any extent might be the one indexed, so the values stay below them all
        integers.low, integers.stays_below = min(least, 1), tuple(larger)
        integers.may_reach = (most,) if most in extents else ()

    has_each_once = example.ndim == 1 and len(values.unique()) == count == most + 1
    is_shuffled = count >= _SHORTEST_PERMUTATION and not is_ascending
    if has_each_once and is_shuffled and count in integers.stays_below:
        integers.is_permutation, integers.high, integers.stays_below = True, None, (count,)
    elif example.ndim and example.shape[-1] > 1:
        integers.may_be_distinct = bool(example.long().sort().values.diff().all())
    return integers


def _as_group_sizes(example: torch.Tensor, others: list[torch.Tensor]) -> IntegerExample | None:
    """Return a vector as the sizes of groups of rows, such as an expert's tokens, if it seems so.

    Its sum is some tensor's length, or its last entry is, if it holds running sums. Labels may do
    so by chance, so its own length must be that of a stack of matrices, or of nothing.
    """
    has_arithmetic = example.dtype not in (torch.uint16, torch.uint32, torch.uint64)
    if not has_arithmetic or example.ndim != 1 or len(example) < 2 or example.min() < 0:
        return None
    count, totals = len(example), [int(example.sum())]
    if (example.diff() >= 0).all():
        totals.append(int(example[-1]))
    is_of_groups = any(other.ndim == 3 and len(other) == count for other in others)
    is_of_groups |= all(count not in other.shape for other in others)
    for total in totals if is_of_groups else ():
        if total > count and any(other.shape[:1] == (total,) for other in others):
            return IntegerExample(example, described_extents=(count, total), is_group_sizes=True)
    return None


def _packed_offsets(
    integers: Mapping[str, IntegerExample], tensors: Tensors, arguments: Mapping[str, Any]
) -> dict[str, Offsets]:
    """Return specs for the offsets that cut packed rows into segments, so that they can vary.

    None are returned if another integer vector or option might describe the segments too.
    """
    totals = {
        name: integer.described_extents[1]
        for name, integer in integers.items()
        if integer.described_extents and not integer.is_group_sizes and name in arguments
    }
    others = [tensor for name, tensor in tensors.items() if name not in totals]
    if any(map(_is_discrete_vector, others)):
        return {}
    row_counts = {next((size for size in tensor.shape if size > 1), None) for tensor in others}
    if not all(
        len(tensors[name]) < total and total in row_counts for name, total in totals.items()
    ):
        return {}
    longest_segments = {int(tensors[name].long().diff().max()) for name in totals}
    numbers = {name: value for name, value in arguments.items() if type(value) is int and value > 1}
    for name, value in numbers.items():
        if value not in longest_segments and not ("max" in name and "len" in name):
            return {}
    return {
        name: Offsets(
            total=total, longest=list(numbers), example=tensors[name], dtype=tensors[name].dtype
        )
        for name, total in totals.items()
    }


def marks_gradients(arguments: Any) -> bool:
    """Return whether some tensor requires a gradient. If none does, all floating ones get one."""
    return any(
        not is_opaque(tensor) and tensor.requires_grad for tensor in tensors_among(arguments)
    )


class ExampleTensors:
    """The tensors of the example call by name, with a spec for the values of each.

    A recorded call is taken more literally than a written one, since a training step shows exactly
    which inputs take a gradient, and which signs they have.
    """

    def __init__(
        self, arguments: dict[str, Any], modules: dict[str, Any], stated: Domain, is_recorded: bool
    ) -> None:
        self._is_marked = is_recorded or marks_gradients(arguments)
        self.arguments = {
            name: Sparse.of(value) if self._is_sparse_variable(value) else value
            for name, value in arguments.items()
        }
        self.tensors: Tensors = {}  # one that is passed twice has the name of its first place
        self.name_at: dict[str, str] = {}  # the name of the tensor at each place
        self.opaque: Tensors = {}  # subclasses that are passed on as they are
        self.wraps: dict[str, Wrap] = {}  # for the subclasses whose values can be varied
        self.with_fixed_rank: set[str] = set()  # jagged and distributed tensors, which name an axis
        self.sparse_extents: set[int] = set()  # those that a sparse or jagged pattern fixes
        first_places: dict[int, str] = {}
        self.parameters: list[torch.Tensor] = []
        in_modules = parameters_behind(arguments)
        for place, leaf in leaves(self.arguments):
            if id(leaf) in in_modules and not is_opaque(leaf):
                self.parameters.append(example_values(leaf))  # it varies as its module's does
            elif isinstance(leaf, torch.Tensor):
                self._add_tensor(place, first_places.setdefault(id(leaf), place), leaf)
        for argument in self.arguments.values():
            if isinstance(argument, Sparse):
                self.sparse_extents.update(argument.pattern.size, argument.values.shape)

        passed = {
            name: leaf for name, leaf in leaves(self.arguments) if isinstance(leaf, torch.nn.Module)
        }
        self.modules = [*modules.values(), *passed.values()]
        for prefix, module in (modules | passed).items():
            for name, parameter in torch.nn.Module.named_parameters(module, prefix or "self"):
                if is_opaque(parameter):
                    self.opaque[name] = parameter
                elif not torch.nn.parameter.is_lazy(parameter):
                    self.parameters.append(example_values(parameter))

        self.specs: dict[str, Spec] = {}  # of the floating and the boolean tensors
        self.integers: dict[str, IntegerExample] = {}
        self.offsets: dict[str, Offsets] = {}  # the integer tensors that are offsets, and may vary
        self.tables: set[str] = set()  # inputs with a gradient, which may really be constants
        self.unmarked: set[str] = set()  # constants, which may really take a gradient
        self._infer_specs()
        for name, spec in self.specs.items():
            if isinstance(spec, Floats) and not is_recorded:
                self._widen(name, spec, stated)
            elif isinstance(spec, Floats) and spec.constant and is_non_negative(spec):
                # A recorded exponent, say, has limits of its own.
                self.specs[name] = Floats(example=spec.example, constant=True, pinned=True)

    def _widen(self, name: str, spec: Floats, stated: Domain) -> None:
        """Let some cases give a tensor negative values, or a gradient, that its example lacks."""
        if spec.pinned or spec.dtype:
            return
        if is_non_negative(spec):
            self.specs[name] = Positive(**vars(spec))
        if spec.constant and not getattr(stated.arguments.get(name), "constant", False):
            self.unmarked.add(name)

    def _is_sparse_variable(self, value: Any) -> bool:
        is_sparse = torch.is_tensor(value) and not is_opaque(value) and value.layout in _SPARSE
        return is_sparse and not self.is_constant(value)

    def is_constant(self, tensor: torch.Tensor) -> bool:
        return self._is_marked and not tensor.requires_grad

    def _add_tensor(self, place: str, name: str, tensor: torch.Tensor) -> None:
        if is_opaque(tensor):
            self.opaque[name] = tensor
            return
        values = example_values(tensor)
        if wrap := wrap_of(tensor):
            self.wraps[name] = wrap
            if has_own_dispatch(type(tensor)):
                self.with_fixed_rank.add(name)
            if tensor.is_nested:
                ragged_axis = [type(extent) is not int for extent in tensor.shape].index(True)
                self.sparse_extents.add(values.shape[ragged_axis - 1])
        if values.layout != torch.strided and self.is_constant(values):
            return  # a sparse constant, such as an adjacency matrix, is passed on as it is
        if not is_ordinary(values):
            raise UsageError(f"`{place}` is not a dense tensor with values")
        self.name_at[place], self.tensors[name] = name, values

    def _infer_specs(self) -> None:
        floating = [name for name, tensor in self.tensors.items() if _takes_gradient(tensor)]
        rotations = rotation_tables(
            {name: self.tensors[name] for name in floating if not self.tensors[name].requires_grad}
        )
        for name, tensor in self.tensors.items():
            is_constant = self.is_constant(tensor)
            if is_float8(tensor.dtype):
                self.specs[name] = Floats(example=tensor, constant=True, dtype=tensor.dtype)
            elif name in rotations:
                transform = rotations[name]
                self.specs[name] = Floats(example=tensor, constant=is_constant, transform=transform)
            elif name in floating:
                self.specs[name] = infer_floats(tensor, is_constant, is_alone=len(floating) == 1)
            elif tensor.dtype == torch.bool:
                self.specs[name] = infer_mask(tensor)
            else:
                self.infer_integers(name, accepts=lambda _: None)
        if not self._is_marked:  # the first floating input is never taken for a table
            for name in floating[1:]:
                if name in rotations or is_additive_mask(self.tensors[name]):
                    self.tables.add(name)

    def infer_integers(self, name: str, accepts: Callable[[int], bool | None]) -> None:
        """Record what an integer tensor is. `accepts` is as in `_infer_integers`."""
        tensors = self.tensors.values()
        extents = {extent for tensor in (*tensors, *self.parameters) for extent in tensor.shape}
        vectors = filter(_is_discrete_vector, tensors)
        lengths = [len(vector) for vector in vectors if vector.dtype != torch.bool]
        example = self.tensors[name]
        self.integers[name] = integers = _infer_integers(example, extents, lengths, accepts)
        if not integers.described_extents and integers.high is not None:  # it indexes nothing known
            others = [other for other in (*tensors, *self.parameters) if other is not example]
            self.integers[name] = _as_group_sizes(example, others) or integers
        self.offsets = _packed_offsets(self.integers, self.tensors, self.arguments)

    def is_structured(self, name: str) -> bool:
        """Return whether a tensor's values are tied to its axes, none of which may then go."""
        spec = self.specs.get(name)
        return spec is not None and bool(spec.transform or getattr(spec, "symmetric", False))

    @property
    def floating(self) -> list[torch.Tensor]:
        """Return the arguments and the parameters that can take a gradient."""
        return list(filter(_takes_gradient, (*self.tensors.values(), *self.parameters)))

    def dtype_and_device(self, hidden_parameters: list[torch.Tensor]) -> tuple[torch.dtype, str]:
        """Return the example's dtype, which is that of its coarsest variable, and its device.

        The parameters that only a call has shown count if there is no other floating tensor.
        """
        tensors = self.floating or hidden_parameters
        if not tensors:
            raise UsageError(self._why_nothing_is_checked())
        if not any(tensor.numel() for tensor in tensors):
            raise UsageError("the example is empty; give one with values in it")
        if unknown := [tensor.dtype for tensor in tensors if tensor.dtype not in ALL]:
            raise UsageError(f"the example holds {dtype_name(unknown[0])}, which cannot be checked")
        variables = [tensor for tensor in tensors if not self.is_constant(tensor)] or tensors
        coarsest = max(variables, key=lambda tensor: (roundoff(tensor.dtype), tensor.is_complex()))
        return coarsest.dtype, device_among(tensors)

    def _why_nothing_is_checked(self) -> str:
        if foreign := libraries_among(self.arguments) - {TORCH}:
            return (
                f"the example holds arrays of {min(foreign)}, which has no autograd; "
                "give check the very function that conformance.from_pair returns"
            )
        if self.opaque:
            name, tensor = next(iter(self.opaque.items()))
            return (
                f"`{name}` is a {type(tensor).__name__}, whose values cannot be varied, and there "
                "is no other tensor; check a function that makes it from a plain one"
            )
        return "the example has no floating-point tensor, so there is no gradient to check"


def is_non_negative(spec: Floats) -> bool:
    """Return whether the example has no negative entry, and no structure that explains it."""
    return spec.low == 0 and not spec.transform


def _takes_gradient(tensor: torch.Tensor) -> bool:
    return is_inexact(tensor.dtype) and not is_float8(tensor.dtype)


def _is_discrete_vector(tensor: torch.Tensor) -> bool:
    return tensor.ndim == 1 and not is_inexact(tensor.dtype)
