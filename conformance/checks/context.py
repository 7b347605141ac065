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
from conformance.dtypes import dtype_name, roundoff
from conformance.execution.function import Answer, Function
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

TF32_ROUNDOFF = 2.0**-11
# Elements above which a case is there for its size, and the checks that rerun it are left out.
SMALL, MEDIUM = 2**12, 2**20


@dataclass(frozen=True)
class Context:
    operator: Operator
    device: str
    dtype: torch.dtype
    allow: tuple[str, ...] = ()
    strict: bool = False
    asked_modes: Modes = None
    is_widened: bool = False  # float32 is tested unasked, beside the example's half precision
    memo: Memo = field(default_factory=Memo)
    first_answer: Answer | None = None  # of the kernel's very first call, on the example
    lines: Lines | None = None  # notes which of the kernel's own have run
    most_primitives: float = math.inf  # in one call of a generated case that is to be judged

    # The first case that the kernel accepts sets the rest, in `calibration`.
    is_calibrated: bool = False
    style: Style = STYLES[0]
    reference_style: Style = STYLES[0]
    # The widest precision that each takes, and the roundoff that the kernel really has in it.
    reference_precision: torch.dtype = torch.float64
    kernel_precision: torch.dtype = torch.float64
    kernel_roundoff: float = roundoff(torch.float64)
    kernel_promotes: bool = False  # its own float32 tensors are widened where they meet float64
    stray_precision: torch.dtype | None = None  # a wider one, in which it gives something else
    output_roundoff: float = 0.0  # set if the outputs are narrower than the inputs
    # What each picks in the tested dtype, for the guards that it picks in its widest.
    kernel_constants: Substitutes | None = None
    reference_constants: Substitutes | None = None
    # Whether each draws random numbers in the tested dtype, as its wide run then must.
    kernel_draws_narrow: bool = False
    reference_draws_narrow: bool = False
    is_random: bool = False
    draws_differ: bool = False  # from the reference's, under one seed
    is_unrepeatable: bool = False  # it draws from a generator that no seed of ours reaches
    written_gradients: frozenset[str] = frozenset()  # those that the kernel puts in `.grad`
    unchecked_indices: tuple[int, ...] = ()  # the largest in each tensor that it holds and trusts
    keeps_layouts: bool = False  # in its wide run, so that it draws the same mask

    @property
    def has_reference(self) -> bool:
        return bool(self.operator.framework or self.operator.analytic)

    @cached_property
    def modes(self) -> tuple[str, ...]:
        asked = MODES if self.asked_modes == "all" else self.asked_modes
        modes = self.operator.discovered.supplied_modes if asked is None else asked
        return tuple(each for each in modes if each not in self.operator.lacks)

    @property
    def promised_modes(self) -> tuple[str, ...]:
        """Those asked for by name, of an example or of a domain that its author promises."""
        is_owned = self.operator.example or self.operator.promised
        return self.modes if is_owned and isinstance(self.asked_modes, tuple) else ()

    @property
    def is_own_dtype(self) -> bool:
        return self.operator.example is not None and self.operator.example[0] == self.dtype

    @property
    def is_double(self) -> bool:
        return self.dtype.to_real() == torch.float64

    @property
    def is_narrow(self) -> bool:
        """Whether the forward computes in a narrower dtype than its inputs have."""
        return self.kernel_roundoff > roundoff(self.dtype)

    @cached_property
    def arithmetic(self) -> Arithmetic:
        contract = (
            self.operator.discovered.named_reference or self.operator
        ).contract or Contract()
        # A kernel that is written for half precision has had no reason to turn TF32 off.
        may_use_tf32 = self.operator.tf32 or (self.is_widened and has_tf32(self.device))
        is_tf32 = may_use_tf32 and self.dtype.to_real() == torch.float32
        least = max(TF32_ROUNDOFF if is_tf32 else 0.0, self.output_roundoff)
        accuracy = self.operator.approximate or 0.0
        if (
            self.operator.discovered.recorded
            and self.operator.discovered.recorded.autocast
            and not self.is_double
        ):
            least = max(least, roundoff(self.operator.discovered.recorded.autocast))
        if isinstance(accuracy, torch.dtype):
            least, accuracy = max(least, roundoff(accuracy)), 0.0
        is_foreign = adapter_of(self.operator.framework) is not None
        return Arithmetic(
            self.dtype, least, contract.per_entry, contract.wide_range, True, accuracy, is_foreign
        )

    @cached_property
    def facts(self) -> Fact:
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
        return self.operator.surrogate is True or name in self.operator.surrogate

    def kernel(self, case: Case) -> TorchFunction:
        return TorchFunction(self.operator.implementation, case.call, self.style)

    def wide_kernel(self, case: Case) -> Widened:
        kernel: Function = (
            LaidOut(self.kernel(case), case.layouts) if self.keeps_layouts else self.kernel(case)
        )
        if self.kernel_promotes:
            kernel = Intercepted(kernel, Promoting)
        if self.kernel_draws_narrow:
            kernel = with_draws_in(kernel, self.dtype.to_real())
        return _widened(kernel, self.kernel_precision, self.kernel_constants)

    def eager(self, case: Case, fn: Callable[..., Any] | None = None) -> TorchFunction:
        """The reference, in the dtype of its inputs."""
        fn = fn or self.operator.framework or self.operator.implementation
        return TorchFunction(fn, case.call, self.reference_style)

    def reference(self, case: Case, fn: Callable[..., Any] | None = None) -> Widened:
        eager: Function = self.eager(case, fn)
        if self.reference_draws_narrow:
            eager = with_draws_in(eager, self.dtype.to_real())
        return _widened(eager, self.reference_precision, self.reference_constants)

    def problem(self, case: Case, samples: int) -> Problem:
        if not self.has_reference:
            return self.own_problem(case, samples)
        model = self.reference(case, self.operator.rounding_model)
        oracle: Oracle = self.reference(case) if self.operator.rounding_model else model
        name = "framework"
        if self.operator.analytic and self.uses_closed_form(case):
            oracle, name = ClosedForm(self.operator.analytic, self.kernel(case)), "analytic"
        unit = roundoff(oracle.precision)
        return Problem(oracle, name, model, self.arithmetic, _point(case), unit, samples)

    def own_problem(self, case: Case, samples: int) -> Problem:
        """The kernel as its own oracle: widest precision, plain layouts, every gradient."""
        model, name = self.wide_kernel(case), f"itself in {dtype_name(self.kernel_precision)}"
        least = max(self.arithmetic.least_roundoff, self.kernel_roundoff if self.is_narrow else 0.0)
        arithmetic = replace(self.arithmetic, least_roundoff=least, trusted=False)
        return Problem(model, name, model, arithmetic, _point(case), self.kernel_roundoff, samples)

    def uses_closed_form(self, case: Case) -> bool:
        """A catalogue's was written for its own domain, not for all that an example suggests."""
        operator, named = self.operator, self.operator.discovered.named_reference
        if not operator.analytic:
            return False
        is_large = self.device != "cpu" and case.call.largest > MEDIUM
        if is_large and operator.framework and not operator.framework_caveat:
            return False  # NumPy would take a large case off its device
        if not named:
            return True
        is_its_own = case.call.draw.taken.get(DOMAIN) == BORROWED
        return case.origin is not Origin.GUESSED and (is_its_own or bool(named.framework_caveat))


def _widened(function: Function, precision: torch.dtype, constants: Substitutes | None) -> Widened:
    return Widened(with_constants(function, constants) if constants else function, precision)


def _point(case: Case) -> Point:
    return Point(case.inputs, case.cotangents, case.differentiable)
