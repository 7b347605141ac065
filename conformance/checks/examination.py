"""One case, through every check."""

import math
from collections.abc import Collection
from contextlib import suppress
from inspect import signature

import torch

from conformance.checks.answers import AnswerCheck, check_real_precision
from conformance.checks.contract import breach, check_contract, holds
from conformance.checks.defects import Defect
from conformance.checks.record import MEDIUM, SMALL, Depth, Examination, Refused, doubt_guess
from conformance.checks.rig import Rig
from conformance.checks.second_order import check_second_order, note_missing_second_order
from conformance.checks.side_effects import check_uninitialised, check_writes
from conformance.checks.state import check_state
from conformance.checks.structure import check_shapes, check_types
from conformance.checks.values import Problem
from conformance.checks.witnesses import eager_outputs
from conformance.devices import raise_if_lost
from conformance.errors import UsageError, one_line
from conformance.execution.dispatch import Poison
from conformance.execution.observation import KernelRaised, Observation
from conformance.execution.program import floating
from conformance.generator.case import Case
from conformance.generator.layouts import CONTIGUOUS, EXACT, FAR, SELF_OVERLAPPING


class Examiner:
    """`settled` names the gradients that are already known to be wrong."""

    def __init__(self, rig: Rig, case: Case, depth: Depth, settled: Collection[str]) -> None:
        self.rig, self.case, self.operator, self.depth = rig, case, rig.operator, depth
        self.names = [name for name in case.wrt if name not in settled]
        self.is_example = case.outline.draw.wants_example
        self.found = Examination(case)

    def run(self) -> Examination:
        try:
            self._vet()
            if seen := self._observe():
                self.found.seen = seen
                self._examine(seen)
        except Refused as refusal:
            return Examination(self.case, refusal=str(refusal))
        except torch.OutOfMemoryError:
            return Examination(self.case, refusal="the device is out of memory")
        return self.found

    def _reference_raised(self, error: Exception) -> Exception:
        if isinstance(error, torch.OutOfMemoryError):
            raise error
        raise_if_lost(self.rig.trial.device, error)
        who = "the reference" if self.rig.has_reference else "the kernel, in a wider dtype,"
        if self.rig.has_reference and self.is_example and self.rig.is_own_dtype:
            lender = self.operator.lender
            names = ", ".join(signature(lender.implementation).parameters) if lender else ""
            takes = f" (it takes {names}, in that order)" if names else ""
            return UsageError(f"the reference raises on the example{takes}: {one_line(error)}")
        return Refused(f"{who} raises {one_line(error)}")

    def _vet(self) -> None:
        """Let the reference refuse first: it checks its indices, and a kernel may not."""
        rig = self.rig
        if not rig.has_reference or (self.operator.analytic and not self.operator.lender):
            return
        try:
            if not rig.is_calibrated:
                rig.choose_reference_precision(self.case)
            elif self.case.outline.largest <= MEDIUM:
                rig.vet(self.case)
        except Exception as error:
            raise self._reference_raised(error) from error

    def _observe(self) -> Observation | None:
        contract = self.operator.contract
        must_refuse = contract is not None and holds(contract.refuses, self.case)
        try:
            seen = self.rig.observe(self.case)
        except KernelRaised as raised:
            if must_refuse or not self._had_to_answer():
                raise Refused(str(raised)) from raised
            where = "on its own example" if self.is_example else "inside its declared domain"
            check = "forward" if raised.stage == "forward" else "gradient"
            detail = f"It raises {one_line(raised.error)}"
            if self.is_example and self._runs_untracked(raised):
                detail += " It runs if nothing requires a gradient, so mark the inputs that do."
            claim = f"The {raised.stage} fails {where}"
            self.found.defects.append(Defect(check, "", claim, "raises", detail))
            return None
        if must_refuse:
            self.found.defects.append(
                breach("", "The call is accepted, but its contract refuses it")
            )
            return None
        return seen

    def _runs_untracked(self, raised: KernelRaised) -> bool:
        with suppress(Exception):
            return raised.stage == "forward" and bool(
                self.rig.kernel(self.case).outputs(self.case.inputs)
            )
        return False

    def _had_to_answer(self) -> bool:
        example, trial = self.operator.example, self.rig.trial
        if example and (
            example[0] != trial.dtype or example[1].split(":")[0] != trial.device.split(":")[0]
        ):
            return False
        if self.is_example or self.operator.contract:
            return self.is_example or self.operator.promised
        # A stated domain promises shapes, values and options. It says nothing of strides.
        return self.operator.promised and self._is_contiguous()

    def _is_contiguous(self) -> bool:
        return all(each.name in (CONTIGUOUS, EXACT) for each in self.case.layouts.values())

    def _examine(self, seen: Observation) -> None:
        rig, case, defects = self.rig, self.case, self.found.defects
        if any(case.layouts[name].name in SELF_OVERLAPPING for name in seen.written_in_forward):
            raise Refused("the forward writes to a tensor whose entries share memory")
        if not seen.tracked and case.wrt and rig.written_gradients.issuperset(case.wrt):
            raise Refused("the backward, which writes `.grad` itself, is not reached")
        is_first = not rig.is_calibrated
        if is_first:
            rig.calibrate(case, seen)
            defects += check_real_precision(rig)
        defects += check_writes(rig, case, seen)
        is_far = any(layout.name == FAR for layout in case.layouts.values())
        size = math.inf if is_far else case.outline.largest
        if size <= MEDIUM and self._leaks_memory(seen):
            return
        if rig.is_unrepeatable:
            return
        self.found.problem = problem = self._pose(seen)
        if not problem or not AnswerCheck(rig, self.found, seen, self.depth, self.names).run(
            problem
        ):
            return
        defects += check_contract(rig, case, seen, problem)
        if seen.tracked and size <= (MEDIUM if is_first else SMALL):
            self._call_again(seen, problem, is_first)

    def _leaks_memory(self, seen: Observation) -> bool:
        if not (self.depth.state or self.depth.cost or self.rig.uses_empty):
            return False
        poison = Poison(math.nan)
        leaks = check_uninitialised(self.rig, self.case, seen, poison)
        self.found.defects += leaks
        self.found.kernel_cost = poison.cost
        self.rig.uses_empty |= poison.was_used
        return bool(leaks)

    def _call_again(self, seen: Observation, problem: Problem, is_first: bool) -> None:
        rig, case, defects = self.rig, self.case, self.found.defects
        wrong = {*case.wrt} - {*self.names} | {each.target for each in defects if each.mismatch}
        # Waiving an overwritten input waives what a second backward makes of it.
        is_spent = "mutation" in rig.trial.allow and case.inputs.keys() & seen.written_in_backward
        if self.depth.state and not is_spent:
            defects += [d for d in check_state(rig, case, seen, problem) if d.target not in wrong]
        if wrong or any(each.check not in rig.trial.allow for each in defects):
            return
        if self.operator.order < 2:
            if is_first and not self.operator.contract:
                note_missing_second_order(rig, case, seen)
        elif self._wants_second_order():
            defects += check_second_order(rig, case, seen, self.depth.samples)

    def _wants_second_order(self) -> bool:
        """It runs on contiguous copies, so a case that is there for its layout adds nothing."""
        applies = self.rig.trial.dtype in self.operator.second_order_dtypes
        is_plain = self._is_contiguous() or self.is_example
        return self.depth.second_order and applies and is_plain and not self.case.is_extreme

    def _pose(self, seen: Observation) -> Problem | None:
        rig, case = self.rig, self.case
        problem = rig.problem(case, seen.cotangents, self.depth.samples)
        outputs = seen.answer.outputs
        try:
            expected = problem.truth.outputs
        except Exception as error:
            # The cotangents were cut to the kernel's outputs, which may be what does not fit.
            try:
                expected = problem.oracle.answer(case.inputs, {}, ()).outputs
            except Exception:
                expected = outputs
            if not check_shapes(outputs, expected):
                if self.operator.analytic and not self.operator.lender:
                    raise
                raise self._reference_raised(error) from error
        defect = check_shapes(outputs, expected)
        if not defect and rig.has_reference and case.outline.largest <= MEDIUM:
            defect = check_types(outputs, eager_outputs(rig, case), bool(self.operator.lender))
        if defect:
            doubt_guess(case)
            self.found.defects.append(defect)
            return None
        is_declared = self.operator.contract or case.is_extreme or self.is_example
        if not is_declared and any(
            (
                each.isnan() | each.isposinf() | (each.isinf() & (outputs[name].to(each) != each))
            ).any()
            for name, each in floating(expected).items()
            if not each.is_complex() and not each.sum().isfinite()
        ):
            raise Refused("the forward is not finite there")
        return problem
