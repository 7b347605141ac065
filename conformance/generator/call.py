"""A call before its tensors exist: enough to know its size and its axes."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import torch

from conformance.boundary import Stage, users_code
from conformance.declaration.draw import TRAINING, Draw, Guess
from conformance.declaration.operator import Operator
from conformance.declaration.specs import Floats, Indices, Initial, Mask, Offsets, Spec
from conformance.dtypes import is_float8, is_inexact, roundoff, with_precision
from conformance.errors import UsageError
from conformance.generator.offsets import with_offsets
from conformance.generator.recipe import Recipe
from conformance.subclasses import Wrap, example_values, is_opaque, wrap_of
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
    training: bool | None = None  # the mode of its modules, if that is not left as it is
    slots: dict[str, Slot] = field(default_factory=dict)
    slot_of: dict[str, str] = field(default_factory=dict)  # by each place where a tensor appears
    # Where parameters and buffers live: the module's own table, the key in it, and the slot.
    homes: list[tuple[dict[str, Any], str, str]] = field(default_factory=list)
    wraps: dict[str, Wrap] = field(default_factory=dict)  # for the slots that are of a subclass
    buffered: list[torch.nn.Module] = field(default_factory=list)  # the modules that have buffers

    @cached_property
    def largest(self) -> int:
        return max((math.prod(slot.shape) for slot in self.slots.values()), default=0)

    @cached_property
    def differentiable(self) -> tuple[str, ...]:
        slots = self.slots.values() if self.operator.order else ()
        return tuple(slot.name for slot in slots if slot.is_differentiable)

    @cached_property
    def guesses(self) -> frozenset[Guess]:
        """Return what makes this a guessed call. An ordinary call has none of them."""
        guesses = set(self.draw.guesses)
        is_inferred = self.operator.example and not self.operator.promised
        for slot in self.slots.values() if is_inferred else ():
            if 0 in slot.shape and (slot.spec.example is None or slot.spec.example.numel()):
                has_no_width = len(slot.shape) > 1 and not slot.shape[-1]
                guesses.add(Guess.EMPTY_ROWS if has_no_width else Guess.EMPTY_BATCH)
        return frozenset(guesses)

    @property
    def longest(self) -> int:
        return max((extent for slot in self.slots.values() for extent in slot.shape), default=0)

    @property
    def working_bytes(self) -> int:
        return sum(working_bytes(math.prod(each.shape), each.dtype) for each in self.slots.values())

    @cached_property
    def attributes(self) -> dict[str, dict[str, Any]]:
        """Those of the example's tensors, which generated ones have too."""
        found = {}
        for name, slot in self.slots.items():
            if (example := slot.spec.example) is not None:
                # `isinstance` takes a tensor with this mark for a parameter.
                mark = {"_is_param": True} if isinstance(example, torch.nn.Parameter) else {}
                found[name] = vars(example) | mark
        return {name: each for name, each in found.items() if each}

    @property
    def asks_to_overwrite(self) -> bool:
        guessed = (name for name in self.draw.guessed_options if self.template.get(name) is True)
        return any(re.search("in_?place|overwrite", name.lower()) for name in guessed)

    @property
    def takes_seed(self) -> bool:
        given = self.template.items()
        is_given = any(isinstance(v, torch.Generator) or _is_seed(k, v) for k, v in given)
        return is_given or bool(self.operator.discovered.generators)

    @cached_property
    def _nested(self) -> list[str]:
        holders = {name for name, value in self.template.items() if not isinstance(value, Spec)}
        return [
            name
            for name in holders
            if any(isinstance(leaf, Spec) for _, leaf in leaves(self.template[name]))
        ]

    def device_of(self, name: str) -> str:
        """An example on an accelerator may have some tensors on the CPU, such as lengths."""
        example, place = self.slots[name].spec.example, self.operator.example
        stays = example is not None and example.is_cpu and place is not None and place[1] != "cpu"
        return "cpu" if stays else self.draw.device

    def wrapped(self, name: str, values: torch.Tensor) -> torch.Tensor:
        """Return a slot's values in the kind of tensor that its example has."""
        if (wrap := self.wraps.get(name) or self.operator.discovered.wraps.get(name)) is None:
            return values
        with users_code(Stage.FORWARD):
            return wrap(values)

    def arguments(self, tensors: dict[str, Any], seed: int | None = None) -> dict[str, Any]:
        """With a `seed`, the call's own generators and seeds give other numbers than usual."""

        def fill(name: str, leaf: Any) -> Any:
            if isinstance(leaf, torch.Generator):
                copy = leaf.clone_state()  # each call draws the same, and leaves it as it is
                return copy if seed is None else copy.manual_seed(seed)
            if seed is not None and _is_seed(name, leaf):
                return seed % 2**31
            return tensors[self.slot_of[name]] if isinstance(leaf, Spec) else leaf

        arguments = {name: fill(name, value) for name, value in self.template.items()}
        return arguments | {name: map_leaves(fill, arguments[name], name) for name in self._nested}


def working_bytes(elements: int, dtype: torch.dtype) -> int:
    return 8 * _WORKING_COPIES * elements * (1 + dtype.is_complex)


def _is_seed(name: str, value: Any) -> bool:
    return type(value) is int and "seed" in name.lower()


def specify_call(operator: Operator, recipe: Recipe, dtype: torch.dtype, device: str) -> CallSpec:
    """Run the domain. Raises OutsideDomain if the recipe makes no valid call."""
    draw = Draw(recipe.choices, dtype, device)
    torch.default_generator.manual_seed(recipe.seed)  # a domain may initialise modules
    with users_code(Stage.DECLARATION):
        template = dict(operator.domain(draw))
    training = template.pop(TRAINING, None)
    call = CallSpec(operator, recipe, draw, with_offsets(template, draw, recipe.seed), training)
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
            call.buffered += [m for m in leaf.modules() if m._buffers and m not in call.buffered]
            for path, table, key, role in _module_state(name, leaf):
                spec = _state_spec(operator, path, example_values(table[key]), role)
                if wrap := wrap_of(table[key]):
                    call.wraps[path] = wrap
                if (
                    slot := add(path, table[key], spec, role)
                ) not in operator.discovered.free_tensors:
                    call.homes.append((table, key, slot))
    for name, tensor in operator.discovered.free_tensors.items():
        role = "parameter" if tensor.requires_grad else "buffer"
        add(name, tensor, _state_spec(operator, name, tensor, role), role)
    return call


def _module_state(name: str, root: torch.nn.Module) -> Iterator[tuple[str, Any, str, str]]:
    for prefix, module in root.named_modules(prefix=name, remove_duplicate=False):
        for role, table in (("parameter", module._parameters), ("buffer", module._buffers)):
            for key, tensor in table.items():
                # A sparse matrix has no strides to copy, and stays where it is.
                if tensor is not None and not is_opaque(tensor) and tensor.layout == torch.strided:
                    yield f"{prefix or 'self'}.{key}", table, key, role


def _state_spec(operator: Operator, name: str, tensor: torch.Tensor, role: str) -> Spec:
    if not is_inexact(tensor.dtype) or is_float8(tensor.dtype):
        return Spec(example=tensor, pinned=True, layouts=())
    frozen = role == "buffer" or not tensor.requires_grad
    stated = operator.discovered.parameter_specs.get(name)
    if not isinstance(stated, Floats):
        if frozen and name not in operator.discovered.unshared and _is_initial(tensor):
            return Initial(example=tensor, pinned=True, constant=True, layouts=())
        return Floats(
            example=tensor,
            pinned=frozen or name in operator.discovered.unshared,
            constant=frozen,
            layouts=(),
        )
    constant, pinned = (
        stated.constant or frozen,
        stated.pinned or name in operator.discovered.unshared,
    )
    return replace(stated, shape=None, example=tensor, constant=constant, pinned=pinned, layouts=())


def _is_initial(tensor: torch.Tensor) -> bool:
    """A single zero is more often a flag, and a matrix of ones a mask."""
    if sum(extent > 1 for extent in tensor.shape) > 1:
        return False
    return bool((tensor == 1).all() or (tensor.numel() > 1 and not tensor.any()))


def _shape(name: str, spec: Spec) -> tuple[int, ...]:
    if spec.shape is None and spec.example is not None:
        return tuple(spec.example.shape)
    if spec.shape is None or isinstance(spec.shape, str):
        raise UsageError(f"`{name}` needs its extents; shape patterns work only inside a Domain")
    return tuple(spec.shape)


def _dtype(operator: Operator, spec: Spec, tested: torch.dtype) -> torch.dtype:
    if isinstance(spec, Indices | Offsets):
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
    elif own.is_complex and not (leading.is_complex or spec.real):
        dtype = with_precision(own, dtype)  # such as a spectral weight, under a real input
    # In a mixed-precision call, the wider tensors stay wider.
    stays_wide = roundoff(own) < min(roundoff(leading), roundoff(dtype))
    return with_precision(dtype, own) if stays_wide else dtype
