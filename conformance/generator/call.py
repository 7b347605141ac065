"""A call before its tensors exist: enough to know its size and its axes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import torch

from conformance.boundary import Stage, users_code
from conformance.declaration.draw import Draw
from conformance.declaration.operator import Operator
from conformance.declaration.specs import Floats, Indices, Mask, Spec
from conformance.dtypes import is_inexact, roundoff, with_precision
from conformance.errors import UsageError
from conformance.generator.recipe import Recipe
from conformance.trees import leaves, map_leaves

# Copies of each input that are alive at once while a case is judged, each 8 bytes an element.
_WORKING_COPIES = 12


@dataclass(frozen=True)
class Slot:
    """One tensor of a call."""

    name: str
    spec: Spec
    shape: tuple[int, ...]
    dtype: torch.dtype
    role: Literal["argument", "parameter", "buffer"]

    @property
    def is_differentiable(self) -> bool:
        return isinstance(self.spec, Floats) and not self.spec.constant


@dataclass
class CallSpec:
    operator: Operator
    recipe: Recipe
    draw: Draw
    template: dict[str, Any]  # the arguments, with specs in place of tensors
    slots: dict[str, Slot] = field(default_factory=dict)
    slot_of: dict[str, str] = field(default_factory=dict)  # by each place where a tensor appears
    # Where parameters and buffers live: the module's own table, the key in it, and the slot.
    homes: list[tuple[dict[str, Any], str, str]] = field(default_factory=list)

    @cached_property
    def largest(self) -> int:
        return max((math.prod(slot.shape) for slot in self.slots.values()), default=0)

    @cached_property
    def differentiable(self) -> tuple[str, ...]:
        return tuple(slot.name for slot in self.slots.values() if slot.is_differentiable)

    @property
    def longest(self) -> int:
        return max((extent for slot in self.slots.values() for extent in slot.shape), default=0)

    @property
    def working_bytes(self) -> int:
        reals = sum(math.prod(s.shape) * (1 + s.dtype.is_complex) for s in self.slots.values())
        return 8 * _WORKING_COPIES * reals

    @cached_property
    def _nested(self) -> list[str]:
        holders = {name for name, value in self.template.items() if not isinstance(value, Spec)}
        return [
            name
            for name in holders
            if any(isinstance(leaf, Spec) for _, leaf in leaves(self.template[name]))
        ]

    def arguments(self, tensors: dict[str, Any]) -> dict[str, Any]:
        def fill(name: str, leaf: Any) -> Any:
            if isinstance(leaf, torch.Generator):
                return leaf.clone_state()  # each call draws the same, and leaves it as it is
            return tensors[self.slot_of[name]] if isinstance(leaf, Spec) else leaf

        arguments = {name: fill(name, value) for name, value in self.template.items()}
        return arguments | {name: map_leaves(fill, arguments[name], name) for name in self._nested}


def specify_call(operator: Operator, recipe: Recipe, dtype: torch.dtype, device: str) -> CallSpec:
    """Run the domain. Raises OutsideDomain if the recipe makes no valid call."""
    draw = Draw(recipe.choices, dtype, device)
    torch.default_generator.manual_seed(recipe.seed)  # a domain may initialise modules
    with users_code(Stage.DECLARATION):
        call = CallSpec(operator, recipe, draw, operator.domain(draw))
    first_name: dict[int, str] = {}

    def add(name: str, identity: object, spec: Spec, role: Any) -> str:
        call.slot_of[name] = first = first_name.setdefault(id(identity), name)
        if first == name:
            call.slots[name] = Slot(
                name, spec, _shape(name, spec), _dtype(operator, spec, dtype), role
            )
        return first

    for name, leaf in [*leaves(call.template), *operator.modules.items()]:
        if isinstance(leaf, Spec):
            add(name, leaf, leaf, "argument")
        elif isinstance(leaf, torch.nn.Module):
            for path, table, key, role in _module_state(name, leaf):
                spec = _state_spec(table[key], role)
                call.homes.append((table, key, add(path, table[key], spec, role)))
    return call


def _module_state(name: str, root: torch.nn.Module) -> Iterator[tuple[str, Any, str, str]]:
    for prefix, module in root.named_modules(prefix=name, remove_duplicate=False):
        for role, table in (("parameter", module._parameters), ("buffer", module._buffers)):
            for key, tensor in table.items():
                if tensor is not None:
                    yield f"{prefix or 'self'}.{key}", table, key, role


def _state_spec(tensor: torch.Tensor, role: str) -> Spec:
    if not is_inexact(tensor.dtype):
        return Spec(example=tensor, pinned=True, layouts=())
    frozen = role == "buffer" or not tensor.requires_grad
    return Floats(example=tensor, pinned=frozen, constant=frozen, layouts=())


def _shape(name: str, spec: Spec) -> tuple[int, ...]:
    if spec.shape is None and spec.example is not None:
        return tuple(spec.example.shape)
    if spec.shape is None or isinstance(spec.shape, str):
        raise UsageError(f"`{name}` needs its extents; shape patterns work only inside a Domain")
    return tuple(spec.shape)


def _dtype(operator: Operator, spec: Spec, tested: torch.dtype) -> torch.dtype:
    if isinstance(spec, Indices):
        return spec.dtype
    if not isinstance(spec, Floats):
        return torch.bool if isinstance(spec, Mask) or spec.example is None else spec.example.dtype
    if spec.dtype:
        return spec.dtype
    dtype = tested.to_real() if spec.real else tested
    if spec.example is None or operator.example is None:
        return dtype
    own, leading = spec.example.dtype, operator.example[0]
    if leading.is_complex and not own.is_complex:
        dtype = dtype.to_real()
    # In a mixed-precision call, the wider tensors stay wider.
    stays_wide = roundoff(own) < min(roundoff(leading), roundoff(dtype))
    return with_precision(dtype, own) if stays_wide else dtype
