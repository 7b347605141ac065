"""A user's `Domain`, fitted to the example: what it states replaces what would be inferred."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from conformance.declaration.domain import Domain
from conformance.declaration.draw import TRAINING, Draw
from conformance.declaration.specs import Floats, Indices, Offsets, Positive, Spec, spec_kind
from conformance.errors import UsageError
from conformance.trees import Tensors


class StatedDomain:
    def __init__(self, domain: Domain, arguments: dict[str, Any], tensors: Tensors) -> None:
        # Which parameters there are shows only when the example runs.
        self.parameter_specs = {
            name: each
            for name, each in domain.arguments.items()
            if isinstance(each, Floats) and each.shape is None and name not in tensors
            if not each.optional
        }
        domain = copy.copy(domain)
        domain.arguments = {
            k: v for k, v in domain.arguments.items() if k not in self.parameter_specs
        }
        self.domain, self._arguments, self._tensors = domain, arguments, tensors
        self._given = copy.copy(domain)  # in which no tensor is left out
        self._given.arguments = {
            k: replace(v, optional=False) if isinstance(v, Spec) else v
            for k, v in domain.arguments.items()
        }
        self._patterns = domain.patterns()
        self._plain: dict[str, int] = {}
        self._links: dict[int, tuple[int, str]] = {}  # from an extent of the example to its term
        for name, value in domain.arguments.items():
            self._validate(name, value)
        for name in (each for each in self._patterns if each in tensors):
            self._solve(name)
        specs = {k: v for k, v in domain.arguments.items() if isinstance(v, Spec) and k in tensors}
        shaped = [name for name, each in specs.items() if each.shape is not None]
        self.has_shapes = bool(shaped)
        self.is_complete = self.has_shapes and all(
            k in shaped or not v.ndim for k, v in tensors.items()
        )

    def _validate(self, name: str, value: Any) -> None:
        tensor = self._tensors.get(name)
        if isinstance(value, Spec) and tensor is None and value.optional:
            if value.shape is None:
                raise UsageError(f"the example leaves `{name}` out, so state its shape")
        elif isinstance(value, Spec) and tensor is None:
            raise UsageError(
                f"the domain describes a tensor `{name}`, but the example's are "
                f"{', '.join(self._tensors)}. For a string option, write {name}=[...]"
            )
        if tensor is not None:
            kind = spec_kind(tensor)
            if not isinstance(value, Indices | Offsets if kind is Indices else kind):
                raise UsageError(
                    f"`{name}` is a {tensor.dtype} tensor, so describe it with {kind.__name__}"
                )

    def _terms(self, name: str) -> list[tuple[int, str]]:
        """One term for each axis of the example."""
        terms, rank = self._patterns[name], self._tensors[name].ndim
        if (1, "...") not in terms:
            return terms
        at = terms.index((1, "..."))
        return terms[:at] + [(1, "...")] * (rank - len(terms) + 1) + terms[at + 1 :]

    def _solve(self, name: str) -> None:
        shape, terms = tuple(self._tensors[name].shape), self._terms(name)
        fits = len(terms) == len(shape)
        for (factor, extent), size in zip(terms, shape, strict=False):
            if extent and extent != "...":
                fits &= factor * self._plain.setdefault(extent, size // max(factor, 1)) == size
                self._links.setdefault(size, (factor, extent))
            elif not extent:
                fits &= factor == size
        if not fits:
            pattern = self.domain.arguments[name].shape
            raise UsageError(f"`{name}` has shape {shape} in the example, which is not {pattern!r}")

    def linked_extent(self, draw: Draw, extent: int) -> int | None:
        if extent not in self._links:
            return None
        factor, name = self._links[extent]
        return factor * self.domain.extent(draw, name, self._plain)

    def shape(
        self, draw: Draw, name: str, inferred: Callable[[int], int]
    ) -> tuple[int, ...] | None:
        if not isinstance(self.domain.arguments.get(name), Spec):
            return None
        if self.is_complete or name not in self._patterns:
            shape = self._given.resolve(draw, name, self._plain).shape
            return None if shape is None else tuple(shape)
        # Tensors with no pattern follow the example's batch axes, so these must too.
        return tuple(
            inferred(axis)
            if extent == "..."
            else factor * (self.domain.extent(draw, extent, self._plain) if extent else 1)
            for axis, (factor, extent) in enumerate(self._terms(name))
        )

    def refine(self, draw: Draw, name: str, inferred: Spec) -> Spec:
        stated = self.domain.arguments.get(name)
        if not isinstance(stated, Spec):
            return inferred
        stated = replace(stated, shape=inferred.shape, example=inferred.example)
        if isinstance(stated, Indices):
            high = stated.high
            high = self.domain.extent(draw, high, self._plain) if isinstance(high, str) else high
            return replace(stated, high=high, dtype=self._tensors[name].dtype)
        if isinstance(stated, Offsets):
            total = stated.total
            total = (
                self.domain.extent(draw, total, self._plain) if isinstance(total, str) else total
            )
            return replace(stated, total=total, dtype=self._tensors[name].dtype)
        if isinstance(stated, Floats) and isinstance(inferred, Floats):
            stated = replace(stated, constant=stated.constant or inferred.constant)
            if stated.low is None and stated.high is None and stated.transform is None:
                kept = {
                    key: getattr(inferred, key) for key in ("low", "high", "transform", "symmetric")
                }
                zeros = inferred.zeros if stated.zeros is None else stated.zeros
                stated = replace(
                    stated, zeros=zeros, pinned=stated.pinned or inferred.pinned, **kept
                )
                is_open = isinstance(inferred, Positive) and not stated.pinned
                return Positive(**vars(stated)) if is_open else stated
        return stated

    def options(self, draw: Draw) -> dict[str, Any]:
        chosen = {}
        for name, value in self.domain.arguments.items():
            if draw.wants_example and (
                name in (*self._arguments, TRAINING) or isinstance(value, Spec)
            ):
                continue
            if not isinstance(value, Spec) or value.optional:
                found = self.domain.resolve(draw, name, self._plain)
                if found is None or name not in self._tensors:
                    chosen[name] = found
        return chosen
