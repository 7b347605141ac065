"""One operator, declared once."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any, Literal

import torch

from conformance.declaration.domain import DomainFunction
from conformance.declaration.specs import Spec
from conformance.dtypes import ALL

# Takes the call's arguments with float64 or complex128 arrays for tensors, and returns the outputs
# and a function from their cotangents (one per floating output) to the gradients by argument name.
# A module arrives as itself, with float64 parameters; its gradient is a dict by parameter name.
Analytic = Callable[..., tuple[Any, Callable[..., Mapping[str, Any]]]]


@dataclass(frozen=True, kw_only=True)
class Contract:
    """Promises beyond values. A predicate receives the call's arguments by name.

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
class Recorded:
    """The circumstances of a call that a training step made."""

    cotangents: Mapping[str, torch.Tensor] = field(default_factory=dict)  # by output
    autocast: torch.dtype | None = None  # around the forward alone, as in training


@dataclass(frozen=True)
class Operator:
    name: str
    implementation: Callable[..., Any]
    _: KW_ONLY
    domain: DomainFunction
    framework: Callable[..., Any] | None = None  # the same function in stock torch
    analytic: Analytic | None = None
    contract: Contract | None = None
    dtypes: tuple[torch.dtype, ...] = ALL
    order: int = 1
    second_order_dtypes: tuple[torch.dtype, ...] = ALL  # where `order=2` applies
    formula: str = ""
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
    bystanders: tuple[torch.nn.Module, ...] = ()  # other modules of the caller's that get to run
    captured: tuple[torch.Tensor, ...] = ()  # the caller's, whose values and `.grad` are put back
    tf32: bool = False  # float32 products are rounded to TF32 by design
    # The catalogue operator whose oracles, and promises of accuracy, this one borrows.
    lender: "Operator | None" = None
    notes: tuple[str, ...] = ()
    # Inputs whose gradient is by design not the derivative, or outputs that carry none; or all.
    surrogate: tuple[str, ...] | Literal[True] = ()
    # The relative accuracy that a solver claims, or the dtype that the kernel rounds to.
    approximate: float | torch.dtype | None = None

    lacks: tuple[str, ...] = ()  # the modes that it is never run in

    # The rest is what `check` knows of an example. Its `Domain` may describe parameters too.
    parameter_specs: Mapping[str, Spec] = field(default_factory=dict)
    # Parameters and state that the call reaches through no module.
    free_tensors: Mapping[str, torch.Tensor] = field(default_factory=dict)
    generators: tuple[tuple[dict[Any, Any], Any], ...] = ()  # its modules' own: a table and a key
    unshared: frozenset[str] = frozenset()  # parameters and buffers that the reference does not use
    unvaried: tuple[str, ...] = ()  # options that are left alone, or have no value to guess
    updated: tuple[str, ...] = ()  # inputs that count as outputs too, as the call leaves them
    differentiable_outputs: frozenset[str] = frozenset()  # they get a cotangent even if detached
    supplied_modes: tuple[str, ...] = ()  # those for which it has a rule of its own
    # It takes raw pointers, or calls a primitive that does not check its arguments.
    is_raw: bool = False
    has_raw_reference: bool = False  # then the reference cannot say which calls are valid
    has_margins: bool = False  # what it allocates gets them, so that a stray store does no harm
    calls_collectives: bool = False  # in a group of one, which no child process would have
    # Tensors of a subclass whose values cannot be varied, by name. The call gets them as they are.
    opaque: Mapping[str, torch.Tensor] = field(default_factory=dict)
    # For each argument of another subclass, what makes such a tensor from plain values.
    wraps: Mapping[str, Callable[[torch.Tensor], torch.Tensor]] = field(default_factory=dict)
    drops_tangents: bool = False
    takes_func_transforms: bool = True
    redeclare: "partial[Operator] | None" = None  # with other arguments of `check`
    adapters: tuple[Any, ...] = ()  # `frameworks.adapter.Adapter`s that the kernel is, or calls
    recorded: "Recorded | None" = None  # set if the example is a call that a step made

    @property
    def runs_elsewhere(self) -> bool:
        return any(each.runs_elsewhere for each in self.adapters)

    @property
    def held_modules(self) -> list[torch.nn.Module]:
        """The caller's own modules, which a check must leave as it found them."""
        return [*self.modules.values(), *self.bystanders]
