"""A call before its tensors exist, which is enough to know its size and its choices."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import torch
from torch.nn.parameter import is_lazy

from conformance.boundary import Stage, users_code
from conformance.declaration.draw import TRAINING, Draw, Guess
from conformance.declaration.operator import Operator
from conformance.declaration.specs import Floats, Indices, Initial, Mask, Offsets, Spec
from conformance.dtypes import is_float8, is_inexact, roundoff, with_precision
from conformance.errors import UsageError
from conformance.generator.recipe import Recipe
from conformance.generator.sampling import with_offsets
from conformance.subclasses import Wrap, example_values, is_opaque, wrap_of
from conformance.trees import leaves, map_leaves

Role = Literal["argument", "parameter", "buffer"]
# This many float64 copies of each input are alive at once while a case is judged.
_WORKING_COPIES = 12


@dataclass(frozen=True)
class Slot:
    """The description of one tensor of a call."""

    name: str
    spec: Spec
    shape: tuple[int, ...]
    dtype: torch.dtype
    role: Role

    @property
    def is_differentiable(self) -> bool:
        return isinstance(self.spec, Floats) and not self.spec.constant


@dataclass
class CallSpec:
    """The arguments that a domain gives for one recipe, with a `Slot` for each tensor."""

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
        """Return the number of elements in the largest tensor."""
        return max((math.prod(slot.shape) for slot in self.slots.values()), default=0)

    @property
    def longest(self) -> int:
        """Return the longest extent of any tensor."""
        return max((extent for slot in self.slots.values() for extent in slot.shape), default=0)

    @property
    def working_bytes(self) -> int:
        """Return roughly how much memory the inputs take while the case is judged."""
        return sum(working_bytes(math.prod(slot.shape), slot.dtype) for slot in self.slots.values())

    @cached_property
    def differentiable(self) -> tuple[str, ...]:
        """Return the names of the tensors that can have a gradient."""
        if not self.operator.order:
            return ()
        return tuple(name for name, slot in self.slots.items() if slot.is_differentiable)

    @cached_property
    def guesses(self) -> frozenset[Guess]:
        """Return what makes this a guessed call. An ordinary call has none of them."""
        guesses = set(self.draw.guesses)
        if self.operator.example and not self.operator.promised:
            for slot in self.slots.values():
                if 0 in slot.shape and (slot.spec.example is None or slot.spec.example.numel()):
                    has_no_width = len(slot.shape) > 1 and not slot.shape[-1]
                    guesses.add(Guess.EMPTY_ROWS if has_no_width else Guess.EMPTY_BATCH)
        return frozenset(guesses)

    @cached_property
    def attributes(self) -> dict[str, dict[str, Any]]:
        """Return the Python attributes of the example's tensors, which generated ones get too."""
        by_slot = {}
        for name, slot in self.slots.items():
            example = slot.spec.example
            if isinstance(example, torch.nn.Parameter):
                # `isinstance` takes a tensor with this mark for a parameter.
                by_slot[name] = vars(example) | {"_is_param": True}
            elif example is not None and vars(example):
                by_slot[name] = dict(vars(example))
        return by_slot

    @cached_property
    def training_flags(self) -> dict[torch.nn.Module, bool]:
        """Return the value of `training` that the call gives each module, if it sets any."""
        if self.training is None:
            return {}
        roots = self.operator.held_modules
        return {module: bool(self.training) for root in roots for module in root.modules()}

    @property
    def asks_to_overwrite(self) -> bool:
        """Return whether a guessed option, such as `inplace=True`, permits writes to an input."""
        turned_on = (name for name in self.draw.guessed_options if self.template.get(name) is True)
        return any(re.search("in_?place|overwrite", name.lower()) for name in turned_on)

    @property
    def takes_seed(self) -> bool:
        """Return whether the call has a generator or a seed of its own."""
        return bool(self.operator.discovered.generators) or any(
            isinstance(value, torch.Generator) or _is_seed(name, value)
            for name, value in self.template.items()
        )

    @cached_property
    def _containers(self) -> list[str]:
        """Return the names of the arguments that have tensors nested in them."""
        return [
            name
            for name, value in self.template.items()
            if not isinstance(value, Spec)
            and any(isinstance(leaf, Spec) for _, leaf in leaves(value))
        ]

    def device_of(self, name: str) -> str:
        """Return a slot's device. One that the example keeps on the CPU, such as lengths, stays."""
        tensor, example = self.slots[name].spec.example, self.operator.example
        is_on_accelerator = example is not None and example[1] != "cpu"
        stays = is_on_accelerator and tensor is not None and tensor.is_cpu
        return "cpu" if stays else self.draw.device

    def wrapped(self, name: str, values: torch.Tensor) -> torch.Tensor:
        """Return a slot's values in the kind of tensor that its example has."""
        wrap = self.wraps.get(name) or self.operator.discovered.wraps.get(name)
        if wrap is None:
            return values
        with users_code(Stage.FORWARD):
            return wrap(values)

    def arguments(self, tensors: dict[str, Any], seed: int | None = None) -> dict[str, Any]:
        """Return the template with these tensors filled in.

        With a `seed`, the call's own generators and seeds give other numbers than usual.
        """

        def fill(name: str, leaf: Any) -> Any:
            if isinstance(leaf, Spec):
                return tensors[self.slot_of[name]]
            if isinstance(leaf, torch.Generator):
                copy = leaf.clone_state()  # each call draws the same, and leaves it as it is
                return copy if seed is None else copy.manual_seed(seed)
            return seed % 2**31 if seed is not None and _is_seed(name, leaf) else leaf

        arguments = {name: fill(name, value) for name, value in self.template.items()}
        for name in self._containers:
            arguments[name] = map_leaves(fill, arguments[name], name)
        return arguments


def working_bytes(elements: int, dtype: torch.dtype) -> int:
    """Return roughly how much memory an input of this size takes while its case is judged."""
    return _WORKING_COPIES * elements * (16 if dtype.is_complex else 8)


def _is_seed(name: str, value: Any) -> bool:
    return type(value) is int and "seed" in name.lower()


def specify_call(operator: Operator, recipe: Recipe, dtype: torch.dtype, device: str) -> CallSpec:
    """Return the call that the domain makes of a recipe, or raise `OutsideDomain`."""
    draw = Draw(recipe.choices, dtype, device)
    torch.default_generator.manual_seed(recipe.seed)  # a domain may initialise modules
    with users_code(Stage.DECLARATION):
        template = dict(operator.domain(draw))
    training = template.pop(TRAINING, None)
    call = CallSpec(operator, recipe, draw, with_offsets(template, draw, recipe.seed), training)
    free_tensors = operator.discovered.free_tensors
    first_names: dict[int, str] = {}  # by the id of a spec or a tensor, which may appear twice

    def add_slot(name: str, identity: object, spec: Spec, role: Role) -> str:
        call.slot_of[name] = first_name = first_names.setdefault(id(identity), name)
        if first_name == name:
            shape, own_dtype = _shape(name, spec), _dtype(operator, spec, dtype)
            call.slots[name] = Slot(name, spec, shape, own_dtype, role)
        return first_name

    def add_module(name: str, root: torch.nn.Module) -> None:
        for prefix, module in root.named_modules(prefix=name, remove_duplicate=False):
            if module._buffers and module not in call.buffered:
                call.buffered.append(module)
            for table, key, role in _own_state(module):
                path, tensor = f"{prefix or 'self'}.{key}", table[key]
                spec = _state_spec(operator, path, example_values(tensor), role)
                if wrap := wrap_of(tensor):
                    call.wraps[path] = wrap
                slot_name = add_slot(path, tensor, spec, role)
                if slot_name not in free_tensors:
                    call.homes.append((table, key, slot_name))

    for name, leaf in [*leaves(call.template), *operator.modules.items()]:
        if isinstance(leaf, Spec):
            add_slot(name, leaf, leaf, "argument")
        elif isinstance(leaf, torch.nn.Module):
            add_module(name, leaf)
    for name, tensor in free_tensors.items():
        role: Role = "parameter" if tensor.requires_grad else "buffer"
        add_slot(name, tensor, _state_spec(operator, name, tensor, role), role)
    return call


def _own_state(module: torch.nn.Module) -> Iterator[tuple[Any, str, Role]]:
    """Yield the table, key and role of each parameter and buffer that a case can replace."""
    tables: dict[Role, Any] = {"parameter": module._parameters, "buffer": module._buffers}
    for role, table in tables.items():
        for key, tensor in table.items():
            # One that is still lazy is unused, and a sparse matrix has no strides to copy.
            if tensor is None or is_lazy(tensor) or is_opaque(tensor):
                continue
            if tensor.layout == torch.strided:
                yield table, key, role


def _state_spec(operator: Operator, name: str, tensor: torch.Tensor, role: Role) -> Spec:
    """Return the spec of a parameter or a buffer, which always keeps its shape and layout."""
    if not is_inexact(tensor.dtype) or is_float8(tensor.dtype):
        return Spec(example=tensor, pinned=True, layouts=())
    is_frozen = role == "buffer" or not tensor.requires_grad
    is_unshared = name in operator.discovered.unshared
    stated = operator.discovered.parameter_specs.get(name)
    if isinstance(stated, Floats):
        constant, pinned = stated.constant or is_frozen, stated.pinned or is_unshared
        return replace(
            stated, shape=None, example=tensor, constant=constant, pinned=pinned, layouts=()
        )
    kind = Initial if is_frozen and not is_unshared and _is_initial(tensor) else Floats
    return kind(example=tensor, pinned=is_frozen or is_unshared, constant=is_frozen, layouts=())


def _is_initial(tensor: torch.Tensor) -> bool:
    """Return whether it is a vector of ones or of zeros, as a new module's statistics are.

    A single zero is more often a flag, and a matrix of ones a mask.
    """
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
    """Return the dtype that a tensor of this spec has when the call is tested in `tested`."""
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
