"""A user's `Domain` is fitted to the example, and what it states replaces what is inferred."""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from conformance.declaration.domain import Domain
from conformance.declaration.draw import TRAINING, Draw
from conformance.declaration.specs import Floats, Indices, Offsets, Positive, Spec, spec_kind
from conformance.errors import UsageError
from conformance.generator.axes import is_read_as
from conformance.generator.floats import inset
from conformance.trees import Tensors

# A term of a shape pattern is a factor and the name of an extent. A fixed extent has no name.
_Term = tuple[int, str]
_BATCH = "..."


class StatedDomain:
    """A user's `Domain`, checked against the example, whose extents become its plain ones."""

    def __init__(self, domain: Domain, arguments: dict[str, Any], tensors: Tensors) -> None:
        self._arguments, self._tensors = arguments, tensors
        # A spec that fits no argument may be a parameter's, which only running the example shows.
        self.parameter_specs = {
            name: spec
            for name, spec in domain.arguments.items()
            if isinstance(spec, Floats) and spec.shape is None and not spec.optional
            if name not in tensors
        }
        self.domain = copy.copy(domain)
        self.domain.arguments = stated = {
            name: value
            for name, value in domain.arguments.items()
            if name not in self.parameter_specs
        }
        self._patterns = self.domain.patterns()
        self._plain: dict[str, int] = {}  # the length of each named extent in the example
        self._term_of: dict[int, _Term] = {}  # by extent of the example
        for name, value in stated.items():
            self._validate(name, value)
        for name in self._patterns:
            if name in tensors:
                self._match_pattern(name)
        shaped = {name for name in tensors if getattr(stated.get(name), "shape", None) is not None}
        self.has_shapes = bool(shaped)
        # A complete domain states every shape, and so is its author's promise.
        self.is_complete = self.has_shapes and all(
            name in shaped or tensor.ndim == 0 for name, tensor in tensors.items()
        )

    def _validate(self, name: str, value: Any) -> None:
        if name in self._tensors:
            dtype, kind = self._tensors[name].dtype, spec_kind(self._tensors[name])
            if not isinstance(value, Indices | Offsets if kind is Indices else kind):
                raise UsageError(
                    f"`{name}` is a {dtype} tensor, so describe it with {kind.__name__}"
                )
        elif isinstance(value, list) and name in self.domain.extent_names():
            raise UsageError(f"`{name}` names both an option and an extent; rename the extent")
        elif isinstance(value, Spec) and not value.optional:
            raise no_such_tensor(name, list(self._tensors))
        elif isinstance(value, Spec) and value.shape is None:
            raise UsageError(f"the example leaves `{name}` out, so state its shape")

    def _terms(self, name: str) -> list[_Term]:
        """Return a tensor's pattern with one term for each axis that it has in the example."""
        terms, rank = self._patterns[name], self._tensors[name].ndim
        if (1, _BATCH) not in terms:
            return terms
        position = terms.index((1, _BATCH))
        return terms[:position] + [(1, _BATCH)] * (rank - len(terms) + 1) + terms[position + 1 :]

    def _match_pattern(self, name: str) -> None:
        """Record the example's length for each extent in a tensor's pattern, which must fit."""
        shape, terms = tuple(self._tensors[name].shape), self._terms(name)
        fits = len(terms) == len(shape)
        for (factor, extent), size in zip(terms, shape, strict=False):
            if not extent:
                fits &= factor == size
            elif extent != _BATCH:
                fits &= factor * self._plain.setdefault(extent, size // max(factor, 1)) == size
                self._term_of.setdefault(size, (factor, extent))
        if not fits:
            pattern = self.domain.arguments[name].shape
            raise UsageError(f"`{name}` has shape {shape} in the example, which is not {pattern!r}")

    def _length(self, draw: Draw, extent: int | str) -> int:
        """Return this call's length of a named extent. A number stands for itself."""
        return self.domain.extent(draw, extent, self._plain) if isinstance(extent, str) else extent

    def linked_extent(self, draw: Draw, extent: int) -> int | None:
        """Return what an extent of the example becomes, or None if no pattern has a name for it."""
        if extent not in self._term_of:
            return None
        factor, name = self._term_of[extent]
        return factor * self._length(draw, name)

    def shape(
        self, draw: Draw, name: str, inferred: Callable[[int], int]
    ) -> tuple[int, ...] | None:
        """Return a tensor's stated shape, if any. `inferred` gives the length of any other axis."""
        if name not in self.domain.arguments:
            return None
        if self.is_complete or name not in self._patterns:
            shape = self.domain.sized(draw, self.domain.arguments[name], self._plain).shape
            return None if shape is None else tuple(map(int, shape))
        # Tensors with no pattern follow the example's batch axes, so these must too.
        return tuple(
            inferred(axis) if extent == _BATCH else factor * self._length(draw, extent or 1)
            for axis, (factor, extent) in enumerate(self._terms(name))
        )

    def refine(self, draw: Draw, name: str, inferred: Spec) -> Spec:
        """Return a tensor's stated spec, completed by the inferred one."""
        if name not in self.domain.arguments:
            return inferred
        stated = replace(
            self.domain.arguments[name], shape=inferred.shape, example=inferred.example
        )
        dtype = self._tensors[name].dtype
        if isinstance(stated, Indices):
            return replace(stated, high=self._length(draw, stated.high), dtype=dtype)
        if isinstance(stated, Offsets):
            return replace(stated, total=self._length(draw, stated.total), dtype=dtype)
        if isinstance(stated, Floats) and isinstance(inferred, Floats):
            spec = _completed_floats(stated, inferred)
            fields = _literal_fields(stated, inferred, draw.dtype)
            is_same = all(getattr(spec, field) == value for field, value in fields.items())
            if not is_same and (draw.wants_example or is_read_as(draw, name, "exactly as stated")):
                return replace(spec, **fields)
            return spec
        return stated

    def options(self, draw: Draw) -> dict[str, Any]:
        """Return this call's stated options, and the optional tensors that it adds or drops."""
        chosen = {}
        for name, value in self.domain.arguments.items():
            is_tensor = isinstance(value, Spec)
            if draw.wants_example and (is_tensor or name in (*self._arguments, TRAINING)):
                continue
            if not is_tensor or value.optional:
                resolved = self.domain.resolve(draw, name, self._plain)
                if resolved is None or name not in self._tensors:
                    chosen[name] = resolved
        return chosen


def _completed_floats(stated: Floats, inferred: Floats) -> Floats:
    """Return the stated spec. If it says nothing of the values, it takes the inferred limits."""
    stated = replace(stated, constant=stated.constant or inferred.constant)
    if stated.low is not None or stated.high is not None or stated.transform is not None:
        return stated
    spec = replace(
        stated,
        low=inferred.low,
        high=inferred.high,
        transform=inferred.transform,
        symmetric=inferred.symmetric,
        zeros=inferred.zeros if stated.zeros is None else stated.zeros,
        pinned=stated.pinned or inferred.pinned,
    )
    return Positive(**vars(spec)) if isinstance(inferred, Positive) and not spec.pinned else spec


def _literal_fields(stated: Floats, inferred: Floats, tested: torch.dtype) -> dict[str, Any]:
    """Return the fields without which generated values would not be what the domain states."""
    fields: dict[str, Any] = {"dtype": stated.dtype or inferred.dtype}
    if stated.symmetric:
        fields["symmetric"] = True
    low, high = stated.low, stated.high
    if low is not None and high is not None and high < math.inf and not stated.transform:
        if high - inset(high, fields["dtype"] or tested) <= low:  # no room is left between them
            middle, radius = (low + high) / 2, (high - low) / 4
            fields |= {"low": None, "high": None, "zeros": False}
            fields["transform"] = lambda values: middle + radius * (values / radius).sin()
    return fields


def no_such_tensor(name: str, tensors: list[str]) -> UsageError:
    """Return the error for a stated spec that describes none of the example's tensors."""
    return UsageError(
        f"the domain describes a tensor `{name}`, but the example's are {', '.join(tensors)}. "
        f"For a string option, write {name}=[...]"
    )
