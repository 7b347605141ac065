"""One operator on one device in one dtype, what is known of it, and the oracles that follow."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from conformance.checks.reuse import Memo
from conformance.declaration.draw import BORROWED, DOMAIN
from conformance.declaration.operator import Contract, Operator
from conformance.devices import has_tf32
from conformance.dtypes import TF32_ROUNDOFF, dtype_name, roundoff
from conformance.execution.function import Answer, Function
from conformance.execution.launches.unrounded import Unrounded
from conformance.execution.lines import Lines
from conformance.execution.torch_function import STYLES, Style, TorchFunction
from conformance.execution.transforms import Intercepted, LaidOut, Widened
from conformance.execution.wide_run import Promoting, Substitutes, with_constants, with_draws_in
from conformance.facts import Fact
from conformance.frameworks.adapter import adapter_of
from conformance.generator.case import Case, Origin
from conformance.modes import MODES, Modes
from conformance.oracles.problem import Problem
from conformance.oracles.rounding import Arithmetic
from conformance.oracles.sources import ClosedForm, Oracle, Point

# Above these numbers of elements, a case is left out of some and of all checks that rerun it.
SMALL, MEDIUM = 2**12, 2**20


@dataclass(frozen=True)
class Widening:
    """How a kernel or a reference is run in the widest dtype that it takes, as an oracle."""

    precision: torch.dtype = torch.float64
    real_roundoff: float = roundoff(torch.float64)  # as measured, which only a kernel's is
    promotes: bool = False  # its own float32 tensors are widened where they meet float64
    draws_narrow: bool = False  # it draws its random numbers in the tested dtype
    constants: Substitutes | None = None  # for those picked by dtype, the tested dtype's values
    keeps_layouts: bool = False  # its inputs keep their strides, so that it draws the same mask
    is_unrounded: bool = False  # it is interpreted, and computes in float64 whatever it casts to

    def apply(self, function: Function, case: Case, tested: torch.dtype) -> Widened:
        if self.keeps_layouts:
            function = LaidOut(function, case.layouts)
        if self.is_unrounded:
            dtypes = {name: tensor.dtype for name, tensor in case.inputs.items()}
            function = Unrounded(function, dtypes, tested)
        if self.promotes:
            function = Intercepted(function, Promoting)
        if self.draws_narrow:
            function = with_draws_in(function, tested.to_real())
        if self.constants:
            function = with_constants(function, self.constants)
        return Widened(function, self.precision)


@dataclass(frozen=True)
class Traits:
    """What the first accepted case has shown of the kernel."""

    is_random: bool = False
    draws_differ: bool = False  # under one seed, it draws other numbers than the reference
    is_unrepeatable: bool = False  # it draws from a generator that no seed of ours reaches
    stray_precision: torch.dtype | None = None  # a wider dtype in which it is another function
    output_roundoff: float = 0.0  # set if the outputs are narrower than the inputs
    written_gradients: frozenset[str] = frozenset()  # those that it puts in `.grad`
    unchecked_indices: tuple[int, ...] = ()  # the largest in each tensor that it holds and trusts


@dataclass(frozen=True)
class Context:
    """What all cases of one trial have in common."""

    # What was asked for
    operator: Operator
    device: str
    dtype: torch.dtype
    allow: tuple[str, ...] = ()
    strict: bool = False
    asked_modes: Modes = None
    is_widened: bool = False  # float32 is tested unasked, beside the example's half precision

    # What the search supplies
    first_answer: Answer | None = None  # of the kernel's very first call, on the example
    lines: Lines | None = None  # records which of the kernel's own lines have run
    most_primitives: float = math.inf  # in one call of a generated case that is to be judged

    # What `calibration` learns from the first case that the kernel accepts
    is_calibrated: bool = False
    style: Style = STYLES[0]
    reference_style: Style = STYLES[0]
    widening: Widening = Widening()
    reference_widening: Widening = Widening()
    traits: Traits = Traits()
    memo: Memo = field(default_factory=Memo)

    def with_style(self, **changes: bool) -> "Context":
        return replace(self, style=replace(self.style, **changes))

    def with_traits(self, **changes: Any) -> "Context":
        return replace(self, traits=replace(self.traits, **changes))

    def with_widening(self, **changes: Any) -> "Context":
        return replace(self, widening=replace(self.widening, **changes))

    def with_reference_widening(self, **changes: Any) -> "Context":
        return replace(self, reference_widening=replace(self.reference_widening, **changes))

    def with_precision(self, precision: torch.dtype) -> "Context":
        """Return this context with the kernel's wide run in another dtype."""
        return self.with_widening(precision=precision, real_roundoff=roundoff(precision))

    @property
    def oracle_rules_everywhere(self) -> bool:
        """Return whether the oracle also rules at jumps, at NaNs, and where it gives no gradient.

        A contract promises that. A user's reference is not trusted so far.
        """
        return self.operator.contract is not None

    @property
    def needs_no_calibration(self) -> bool:
        """Return whether it takes float64, and has a closed form that draws the same numbers."""
        return bool(self.operator.contract and self.operator.analytic)

    @property
    def works_in_place(self) -> bool:
        contract = self.operator.contract
        return contract is not None and contract.in_place is self.operator.implementation

    @property
    def has_reference(self) -> bool:
        return bool(self.operator.framework or self.operator.analytic)

    @property
    def has_own_closed_form(self) -> bool:
        return bool(self.operator.analytic) and not self.operator.discovered.named_reference

    @cached_property
    def modes(self) -> tuple[str, ...]:
        """Return the modes to check: those asked for, or else those that the kernel supplies."""
        asked = MODES if self.asked_modes == "all" else self.asked_modes
        modes = self.operator.discovered.supplied_modes if asked is None else asked
        return tuple(mode for mode in modes if mode not in self.operator.lacks)

    @property
    def promised_modes(self) -> tuple[str, ...]:
        """Return the modes asked for by name, if the author has given an example or a domain."""
        is_authors = self.operator.example or self.operator.promised
        return self.modes if is_authors and isinstance(self.asked_modes, tuple) else ()

    @property
    def is_own_dtype(self) -> bool:
        """Return whether the tested dtype is the example's."""
        return self.operator.example is not None and self.operator.example[0] == self.dtype

    @property
    def is_double(self) -> bool:
        return self.dtype.to_real() == torch.float64

    @property
    def has_tf32(self) -> bool:
        """Return whether products may be rounded to TF32, as the interpreter's are too."""
        return has_tf32(self.device) or self.operator.discovered.is_interpreted

    @property
    def is_narrow(self) -> bool:
        """Return whether the forward computes in a narrower dtype than its inputs have."""
        return self.widening.real_roundoff > roundoff(self.dtype)

    @property
    def autocast_dtype(self) -> torch.dtype | None:
        """Return the dtype to which autocast narrows every call, as it did in a recorded step."""
        recorded = self.operator.discovered.recorded
        return recorded.autocast if recorded and not self.is_double else None

    @cached_property
    def arithmetic(self) -> Arithmetic:
        """Return the rounding that a right kernel is allowed."""
        operator = self.operator
        contract = (operator.discovered.named_reference or operator).contract or Contract()
        # A kernel that is written for half precision has had no reason to turn TF32 off.
        may_use_tf32 = operator.tf32 or (self.is_widened and self.has_tf32)
        least, accuracy = self.traits.output_roundoff, operator.approximate or 0.0
        if may_use_tf32 and self.dtype.to_real() == torch.float32:
            least = max(least, TF32_ROUNDOFF)
        if self.autocast_dtype:
            least = max(least, roundoff(self.autocast_dtype))
        if isinstance(accuracy, torch.dtype):
            least, accuracy = max(least, roundoff(accuracy)), 0.0
        is_foreign = adapter_of(operator.framework) is not None
        return Arithmetic(
            self.dtype, least, contract.per_entry, contract.wide_range, True, accuracy, is_foreign
        )

    @cached_property
    def facts(self) -> Fact:
        """Return the facts that hold for every case."""
        operator = self.operator
        dtype, device = operator.example or (self.dtype, self.device)
        return Fact.of(
            CONTRACT=operator.contract,
            PROMISED=operator.promised,
            NAMED_REFERENCE=operator.discovered.named_reference,
            STRICT=self.strict,
            WIDENED=self.is_widened,
            RECORDED=operator.discovered.recorded,
            RAW=operator.discovered.is_raw,
            HAS_REFERENCE=self.has_reference,
            OTHER_DTYPE=dtype != self.dtype,
            OTHER_DEVICE=torch.device(device).type != torch.device(self.device).type,
            DOUBLE_EXAMPLE=self.is_own_dtype and self.is_double,
        )

    def is_surrogate(self, name: str) -> bool:
        """Return whether an input's gradient is declared not to be the derivative."""
        return self.operator.surrogate is True or name in self.operator.surrogate

    def kernel(self, case: Case) -> TorchFunction:
        """Return the kernel, bound to the options of a case."""
        return TorchFunction(self.operator.implementation, case.call, self.style, self.memo.meter)

    def wide_kernel(self, case: Case) -> Widened:
        """Return the kernel in the widest dtype that it takes."""
        return self.widening.apply(self.kernel(case), case, self.dtype)

    def eager(self, case: Case, fn: Callable[..., Any] | None = None) -> TorchFunction:
        """Return the reference, or `fn` in its place, in the dtype of its inputs."""
        fn = fn or self.operator.framework or self.operator.implementation
        return TorchFunction(fn, case.call, self.reference_style, self.memo.meter)

    def reference(self, case: Case, fn: Callable[..., Any] | None = None) -> Widened:
        """Return the reference, or `fn` in its place, in the widest dtype that it takes."""
        return self.reference_widening.apply(self.eager(case, fn), case, self.dtype)

    def problem(self, case: Case, samples: int) -> Problem:
        """Return the case's problem with the best oracle: closed form, reference or kernel."""
        if not self.has_reference:
            return self.own_problem(case, samples)
        model = self.reference(case, self.operator.rounding_model)
        oracle: Oracle = self.reference(case) if self.operator.rounding_model else model
        name = "framework"
        if closed_form := self.closed_form(case):
            oracle, name = closed_form, "analytic"
        unit = roundoff(oracle.precision)
        return Problem(oracle, name, model, self.arithmetic, _point(case), unit, samples)

    def own_problem(self, case: Case, samples: int) -> Problem:
        """Return the problem whose oracle is the kernel itself.

        That oracle runs in the widest dtype, on contiguous inputs, and gives every gradient.
        """
        model, unit = self.wide_kernel(case), self.widening.real_roundoff
        least = max(self.arithmetic.least_roundoff, unit if self.is_narrow else 0.0)
        arithmetic = replace(self.arithmetic, least_roundoff=least, is_of_reference=False)
        name = f"itself in {dtype_name(model.precision)}"
        return Problem(model, name, model, arithmetic, _point(case), unit, samples)

    def closed_form(self, case: Case) -> ClosedForm | None:
        """Return the operator's closed form, if it has one that suits this case."""
        operator, named = self.operator, self.operator.discovered.named_reference
        if not operator.analytic:
            return None
        is_large = self.device != "cpu" and case.call.largest > MEDIUM
        if is_large and operator.framework and not operator.framework_caveat:
            return None  # NumPy would take a large case off its device
        if named:  # a catalogue's was written for its own domain, not for all that is guessed
            is_its_domain = case.call.draw.taken.get(DOMAIN) == BORROWED
            if case.origin is Origin.GUESSED or not (is_its_domain or named.framework_caveat):
                return None
        return ClosedForm(operator.analytic, self.kernel(case))


def _point(case: Case) -> Point:
    return Point(case.inputs, case.cotangents, case.differentiable)
