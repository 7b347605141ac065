"""What one trial learns about its kernel from the first case, and the oracles that follow."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from conformance.checks.calculus import measured_roundoff
from conformance.checks.record import MEDIUM
from conformance.checks.values import Problem
from conformance.declaration.draw import BORROWED, DOMAIN
from conformance.declaration.operator import Contract
from conformance.devices import raise_if_lost
from conformance.dtypes import dtype_name, roundoff, widen
from conformance.execution.isolation import generator_state
from conformance.execution.observation import KernelRaised, Observation, observe
from conformance.execution.program import STYLES, Program, Run, Style, floating
from conformance.generator.case import Case
from conformance.oracles.rounding import Arithmetic
from conformance.oracles.sources import Autograd, ClosedForm, Oracle
from conformance.trees import Tensors
from conformance.trial import Trial

TF32_ROUNDOFF = 2.0**-11


class Rig:
    def __init__(self, trial: Trial) -> None:
        self.trial, self.operator = trial, trial.operator
        self.notes = {text: text for text in self.operator.notes}
        self.has_reference = bool(self.operator.framework or self.operator.analytic)
        contract = (self.operator.lender or self.operator).contract or Contract()
        is_tf32 = self.operator.tf32 and trial.dtype.to_real() == torch.float32
        self.arithmetic = Arithmetic(
            trial.dtype, TF32_ROUNDOFF if is_tf32 else 0.0, contract.per_entry, contract.wide_range
        )
        self.is_calibrated = False
        self.is_random = False
        self.is_unrepeatable = False  # it draws from a generator that no seed of ours reaches
        self.written_gradients: set[str] = set()
        self.uses_empty = False  # then every case looks for uninitialised memory
        self.style: Style | None = None
        self.reference_style = STYLES[0]
        self.vets_on_cpu = False
        # The widest precision that each takes, and the roundoff that the kernel really has in it.
        self.reference_precision = self.kernel_precision = torch.float64
        self.kernel_roundoff = roundoff(torch.float64)

    def note(self, text: str) -> None:
        """Of notes that differ only in the error they quote after a colon, the first is kept."""
        self.notes.setdefault(text.partition(": ")[0], text)

    @property
    def is_own_dtype(self) -> bool:
        return self.operator.example is not None and self.operator.example[0] == self.trial.dtype

    def kernel(self, case: Case) -> Program:
        return Program(self.operator.implementation, case.outline, self.style or STYLES[0])

    def wide_kernel(self, case: Case) -> Autograd:
        return Autograd(self.kernel(case), self.kernel_precision)

    def reference(self, case: Case, function: Callable[..., Any] | None = None) -> Autograd:
        function = function or self.operator.framework or self.operator.implementation
        program = Program(function, case.outline, self.reference_style)
        return Autograd(program, self.reference_precision)

    def observe(self, case: Case) -> Observation:
        errors = []
        for style in [self.style] if self.style else STYLES:
            try:
                seen = observe(Program(self.operator.implementation, case.outline, style), case)
            except KernelRaised as raised:
                if isinstance(raised.error, torch.OutOfMemoryError):
                    raise raised.error from None
                raise_if_lost(self.trial.device, raised.error)
                errors.append(raised)
            else:
                self.style = style
                return seen
        raise errors[0]

    def problem(self, case: Case, cotangents: Tensors, samples: int) -> Problem:
        if not self.has_reference:
            return self.own_problem(case, cotangents, samples)
        model = self.reference(case, self.operator.rounding_model)
        oracle: Oracle = self.reference(case) if self.operator.rounding_model else model
        name = "framework"
        if self.operator.analytic and self._suits_closed_form(case):
            oracle, name = ClosedForm(self.operator.analytic, self.kernel(case)), "analytic"
        point = case.inputs, cotangents, case.differentiable
        unit = roundoff(oracle.precision)
        return Problem(oracle, name, model, self.arithmetic, *point, unit, samples)

    def _suits_closed_form(self, case: Case) -> bool:
        """A borrowed one was written for its own domain, not for all that an example suggests."""
        operator, lender = self.operator, self.operator.lender
        is_large = self.trial.device != "cpu" and case.outline.largest > MEDIUM
        if is_large and operator.framework and not operator.framework_caveat:
            return False  # NumPy would take a large case off its device
        is_borrowed = case.outline.draw.taken.get(DOMAIN) == BORROWED
        return not lender or (not case.is_guess and (is_borrowed or bool(lender.framework_caveat)))

    def own_problem(self, case: Case, cotangents: Tensors, samples: int) -> Problem:
        """The kernel as its own oracle: widest precision, plain layouts, every gradient."""
        model, name = self.wide_kernel(case), f"itself in {dtype_name(self.kernel_precision)}"
        arithmetic = replace(self.arithmetic, trusted=False)
        point = case.inputs, cotangents, case.differentiable
        return Problem(model, name, model, arithmetic, *point, self.kernel_roundoff, samples)

    def precisions(self) -> Iterator[torch.dtype]:
        own = self.trial.dtype.to_real()
        yield from (
            each for each in (torch.float64, torch.float32) if roundoff(each) < roundoff(own)
        )
        yield own

    def choose_reference_precision(self, case: Case) -> None:
        """Raises what the reference raises in the tested dtype, if it takes no precision at all."""
        for precision in self.precisions():
            self.reference_precision = precision
            try:
                self.reference(case).outputs(case.inputs)
            except Exception:
                if precision == self.trial.dtype.to_real():
                    raise
            else:
                break
        if self.trial.device != "cpu" and self.operator.example:
            self.vets_on_cpu = True
            try:
                self.vet(case)
            except Exception:  # the reference is tied to its device
                self.vets_on_cpu = False

    def vet(self, case: Case) -> None:
        """Raises if the reference does. What raises on the CPU may cost a GPU its context."""
        inputs = {k: v.cpu() if self.vets_on_cpu else v for k, v in case.inputs.items()}
        self.reference(case).outputs(inputs)

    def calibrate(self, case: Case, seen: Observation) -> None:
        self.is_calibrated = True
        assert self.style
        if self.operator.contract:
            self.style = self.reference_style = replace(self.style, writes_grad=False)
        if self.operator.analytic and self.operator.contract:
            return  # its author promises float64, and a closed form that draws the same numbers
        self.written_gradients = seen.written_gradients
        units = [roundoff(seen.answer.outputs[name].dtype) for name in seen.cotangents]
        if not self.operator.contract and min(units, default=0) > self.arithmetic.roundoff:
            self.arithmetic = replace(self.arithmetic, least_roundoff=min(units))
            self.note("Outputs narrower than the inputs, as under autocast, set the precision.")
        # On plain copies, since `seen` may be wrong for its layout.
        self.is_random, plain = self._draws(self.kernel(case), case)
        plain = plain or seen.answer.outputs
        self.is_random |= any(
            isinstance(v, torch.Generator) for v in case.outline.template.values()
        )
        if self.operator.framework:
            self._fit_reference(case, seen, plain)
        repeats = (self._draws(self.kernel(case), case)[1] for _ in range(3))
        if not self.has_reference and not any(not r or _resembles(r, plain) for r in repeats):
            self.is_unrepeatable = True
            self.note(
                "The forward differs from call to call under one seed, so nothing can be "
                "compared. Draw random numbers from torch's generator, or take a seed argument."
            )
        self._choose_kernel_precision(case, seen, plain)

    def _draws(self, program: Program, case: Case) -> tuple[bool, Tensors]:
        """Whether a forward draws from the seeded generators, and its outputs."""
        run = Run(program, {name: each.clone() for name, each in case.inputs.items()}, case.wrt)
        with program.installed(run.arguments), suppress(Exception):
            before = generator_state(self.trial.device)
            outputs = {name: each.detach() for name, each in run.forward().items()}
            return generator_state(self.trial.device) != before, outputs
        return False, {}

    def _choose_kernel_precision(self, case: Case, seen: Observation, plain: Tensors) -> None:
        for precision in self.precisions():
            self.kernel_precision, self.kernel_roundoff = precision, roundoff(precision)
            problem = self.own_problem(case, seen.cotangents, 0)
            try:
                # Some kernels take any dtype and read its bits as float32.
                if _resembles(problem.truth.outputs, plain):
                    break
            except Exception as error:
                raise_if_lost(self.trial.device, error)
        else:
            return
        if any(each.numel() for each in seen.cotangents.values()) and case.differentiable:
            with suppress(Exception):  # a forward may insist on inputs that require a gradient
                self.kernel_roundoff = measured_roundoff(
                    problem.model, problem, self.kernel_roundoff
                )

    def _fit_reference(self, case: Case, seen: Observation, plain: Tensors) -> None:
        reference = self.reference(case)
        is_random = self.is_random or self._draws(reference.program, case)[0]
        if is_random and not _resembles(reference.outputs(case.inputs), plain):
            self.has_reference = False
            self.note(
                "The kernel draws other random numbers than the reference, "
                "so it is checked against its own forward instead."
            )
            return
        for style in STYLES:
            self.reference_style = style
            try:
                self.reference(case).answer(case.inputs, seen.cotangents, case.differentiable)
            except Exception:
                self.reference_style = STYLES[0]
            else:
                return


def _resembles(first: Tensors, second: Tensors) -> bool:
    """The same function, to the precision of the coarsest dtype and with room to spare."""
    for name, tensor in floating(second).items():
        if name not in first or first[name].shape != tensor.shape:
            return False
        finite = tensor.isfinite()
        wide, other = (widen(t).where(finite, 0).nan_to_num(0, 0, 0) for t in (tensor, first[name]))
        if (wide - other).norm() > wide.norm() / 4 + 1e-3:
            return False
    return True
