"""The declaration of one operator, with its oracles, its promises and what is discovered."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any, Literal

import torch

from conformance.declaration.domain import DomainFunction
from conformance.declaration.specs import Spec
from conformance.dtypes import ALL

# It takes the call's arguments, with float64 or complex128 arrays for tensors. It returns the
# outputs, and a function from their cotangents (one per floating output) to the gradients by name.
# A module arrives as itself, with float64 parameters; its gradient is a dict by parameter name.
Analytic = Callable[..., tuple[Any, Callable[..., Mapping[str, Any]]]]


@dataclass(frozen=True)
class Recorded:
    """The circumstances of a call that a training step made."""

    cotangents: Mapping[str, torch.Tensor] = field(default_factory=dict)  # by output
    autocast: torch.dtype | None = None  # around the forward alone, as in training


@dataclass(frozen=True, kw_only=True)
class Discovered:
    """What a kernel's example shows. The defaults suit one that touches only its arguments."""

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

    # Its Triton kernels
    is_interpreted: bool = False  # those launches are on the CPU
    has_interpreted_reference: bool = False
    has_idle_triton: bool = False  # its code names a Triton kernel, and the example launches none

    # Its modes
    supplied_modes: tuple[str, ...] = ()  # those for which it has a rule of its own
    drops_tangents: bool = False  # torch gives a custom operator's outputs none, and no error
    takes_func_transforms: bool = True  # such as `torch.func.vjp`


@dataclass(frozen=True, kw_only=True)
class Contract:
    """An operator's promises beyond its values. A predicate receives the call's arguments by name.

    Having a contract also promises float64 arithmetic on float64 inputs, gradients of exactly
    their input's shape and dtype, and no gradient that nobody asked for.
    """

    # Whether the outputs share the first tensor's storage. None promises neither.
    view: bool | None | Callable[..., bool | None] = False
    # The variant that overwrites and returns the first tensor. It may be the implementation itself.
    in_place: Callable[..., Any] | None = None
    differentiable: bool | Callable[..., bool] = True
    refuses: Callable[..., bool] | None = None  # when the call must raise
    frees_input: Callable[..., bool] | None = None  # when the first tensor's storage must be freed
    column_major: tuple[str, ...] = ()  # matrices whose gradient is column-major when they are
    per_entry: bool = False  # small entries are as accurate, relatively, as large ones
    wide_range: bool = False  # no intermediate overflows or underflows the tested dtype


@dataclass(frozen=True)
class Operator:
    """A kernel, with its domain, its oracles and whatever else is declared about it."""

    name: str
    implementation: Callable[..., Any]
    _: KW_ONLY
    domain: DomainFunction
    framework: Callable[..., Any] | None = None  # the same function in stock torch
    analytic: Analytic | None = None
    contract: Contract | None = None
    dtypes: tuple[torch.dtype, ...] = ALL
    order: int = 1  # of the highest derivative that is checked
    second_order_dtypes: tuple[torch.dtype, ...] = ALL  # where `order=2` applies
    formula: str = ""  # this and `family` are for reports
    family: str = ""
    # Shown when `framework` is the odd one out: where torch is wrong or undefined.
    framework_caveat: str = ""
    # The torch function whose rounding sets the allowance, if `framework` is a poor model of it.
    rounding_model: Callable[..., Any] | None = None
    positional: tuple[str, ...] = ()  # passed by position, in this order; the rest go by keyword
    # Whether the domain is the author's promise, so that raising inside it is a failure.
    promised: bool = True
    # The dtype and device of the example call, where the domain has one. It is tried first.
    example: tuple[torch.dtype, str] | None = None
    # Modules that the implementation is, or closes over, by the prefix of their parameters' names.
    modules: Mapping[str, torch.nn.Module] = field(default_factory=dict)
    tf32: bool = False  # float32 products are rounded to TF32 by design
    notes: tuple[str, ...] = ()
    # Inputs whose gradient is by design not the derivative, or outputs that carry none; or all.
    surrogate: tuple[str, ...] | Literal[True] = ()
    # The relative accuracy that a solver claims, or the dtype that the kernel rounds to.
    approximate: float | torch.dtype | None = None
    lacks: tuple[str, ...] = ()  # the modes that it is never run in
    # The engine fills this in. A catalogue leaves it out.
    discovered: Discovered = field(default_factory=Discovered)

    def with_discovered(self, **findings: Any) -> "Operator":
        """Return this operator with further fields of `Discovered` set."""
        return replace(self, discovered=replace(self.discovered, **findings))

    @property
    def runs_elsewhere(self) -> bool:
        """Return whether the kernel runs in other processes, as it does on several ranks."""
        return any(adapter.runs_elsewhere for adapter in self.discovered.adapters)

    @property
    def held_modules(self) -> list[torch.nn.Module]:
        """Return the caller's own modules, which a check must leave as it found them."""
        return [*self.modules.values(), *self.discovered.other_modules]
