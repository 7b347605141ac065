"""The declaration of one operator, with its oracles and its promises."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal

import torch

from conformance.declaration.discovered import Discovered
from conformance.declaration.domain import DomainFunction
from conformance.dtypes import ALL

# It takes the call's arguments, with float64 or complex128 arrays for tensors. It returns the
# outputs, and a function from their cotangents (one per floating output) to the gradients by name.
# A module arrives as itself, with float64 parameters; its gradient is a dict by parameter name.
Analytic = Callable[..., tuple[Any, Callable[..., Mapping[str, Any]]]]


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
