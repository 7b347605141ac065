"""What the engine learns of a kernel from its example call, which nobody has declared."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from conformance.declaration.specs import Spec

if TYPE_CHECKING:
    from conformance.declaration.operator import Operator


@dataclass(frozen=True)
class Recorded:
    """The circumstances of a call that a training step made."""

    cotangents: Mapping[str, torch.Tensor] = field(default_factory=dict)  # by output
    autocast: torch.dtype | None = None  # around the forward alone, as in training


@dataclass(frozen=True, kw_only=True)
class Discovered:
    """What is discovered of a kernel. The defaults suit one that touches only its arguments."""

    # Where the example comes from
    redeclare: "partial[Operator] | None" = None  # declares it with other arguments of `check`
    recorded: Recorded | None = None  # set if the example is a call that a training step made
    # The catalogue operator that `reference` names, whose oracles and accuracy apply here.
    named_reference: "Operator | None" = None

    # What the call reaches besides its arguments
    other_modules: tuple[torch.nn.Module, ...] = ()  # they run, but their parameters are not varied
    captured: tuple[torch.Tensor, ...] = ()  # the caller's, whose values and `.grad` are put back
    # Parameters and state that the call reaches through no module.
    free_tensors: Mapping[str, torch.Tensor] = field(default_factory=dict)
    generators: tuple[tuple[dict[Any, Any], Any], ...] = ()  # its modules' own: a table and a key
    adapters: tuple[Any, ...] = ()  # `frameworks.adapter.Adapter`s that the kernel is, or calls
    calls_collectives: bool = False  # in a group of one, which no child process would have

    # Its inputs and outputs
    parameter_specs: Mapping[str, Spec] = field(default_factory=dict)  # from the user's `Domain`
    unshared: frozenset[str] = frozenset()  # parameters and buffers that the reference does not use
    unvaried: tuple[str, ...] = ()  # options that are left alone, or have no value to guess
    updated: tuple[str, ...] = ()  # inputs that count as outputs too, as the call leaves them
    differentiable_outputs: frozenset[str] = frozenset()  # they get a cotangent even if detached
    # Tensors of a subclass whose values cannot be varied, by name. The call gets them as they are.
    opaque: Mapping[str, torch.Tensor] = field(default_factory=dict)
    # For each argument of another subclass, what makes such a tensor from plain values.
    wraps: Mapping[str, Callable[[torch.Tensor], torch.Tensor]] = field(default_factory=dict)

    # Its use of memory
    is_raw: bool = False  # it takes raw pointers, or calls a primitive that checks no argument
    has_raw_reference: bool = False  # then the reference cannot say which calls are valid
    has_margins: bool = False  # its allocations are padded, so that a stray store does no harm

    # Its modes
    supplied_modes: tuple[str, ...] = ()  # those for which it has a rule of its own
    drops_tangents: bool = False  # torch gives a custom operator's outputs none, and no error
    takes_func_transforms: bool = True  # such as `torch.func.vjp`
