"""One case, through every check."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace

import torch

from conformance.checks.attribution import attribute
from conformance.checks.calculus import self_consistency
from conformance.checks.contract import breach, check_contract, holds
from conformance.checks.defects import Defect, Mismatch
from conformance.checks.rig import Rig
from conformance.checks.second_order import check_second_order, note_missing_second_order
from conformance.checks.side_effects import check_uninitialised, check_writes
from conformance.checks.state import check_state
from conformance.checks.structure import check_shapes, check_types
from conformance.checks.values import Judgement, Problem
from conformance.checks.witnesses import eager_outputs, framework_agrees, numerical_agrees
from conformance.devices import raise_if_lost
from conformance.dtypes import roundoff
from conformance.errors import UsageError, one_line
from conformance.execution.dispatch import Cost, Poison
from conformance.execution.observation import KernelRaised, Observation
from conformance.execution.program import floating
from conformance.generator.case import Case
from conformance.generator.layouts import CONTIGUOUS, EXACT, FAR, SELF_OVERLAPPING
from conformance.oracles.comparison import CONFIRMING_SAMPLES

# Elements above which a case is there for its size, and the checks that rerun it are left out.
_SMALL, _MEDIUM = 2**12, 2**20
_SINGLE = roundoff(torch.float32)


class Refused(Exception):
    """The case lies outside what the kernel or its reference takes."""


@dataclass
class Examination:
    case: Case
    seen: Observation | None = None
    problem: Problem | None = None
    defects: list[Defect] = field(default_factory=list)
    refusal: str = ""
    is_judged: bool = False
    share: float = 0.0
    resolution: float | None = None
    agreement: dict[str, bool] = field(default_factory=dict)  # by oracle
    kernel_cost: Cost = field(default_factory=Cost)

    @property
    def is_clean(self) -> bool:
        return not self.refusal and not self.defects


@dataclass(frozen=True)
class Depth:
    """How closely a case is looked at."""

    samples: int = CONFIRMING_SAMPLES
    measure: bool = False  # find the resolution, even if the answer is plainly right
    cost: bool = False  # count the kernel's work
    state: bool = True
    second_order: bool = True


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
        return self.found

    def _reference_raised(self, error: Exception) -> Exception:
        raise_if_lost(self.rig.trial.device, error)
        who = "the reference" if self.rig.has_reference else "the kernel, in a wider dtype,"
        if self.rig.has_reference and self.is_example and self.rig.is_own_dtype:
            return UsageError(f"the reference raises on the example: {one_line(error)}")
        return Refused(f"{who} raises {one_line(error)}")

    def _vet(self) -> None:
        """Let the reference refuse first: it checks its indices, and a kernel may not."""
        rig = self.rig
        if not rig.has_reference or (self.operator.analytic and not self.operator.lender):
            return
        try:
            if not rig.is_calibrated:
                rig.choose_reference_precision(self.case)
            elif self.case.outline.largest <= _MEDIUM:
                rig.reference(self.case).outputs(self.case.inputs)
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
            claim = f"The {raised.stage} fails {where}"
            self.found.defects.append(Defect(check, "", claim, "raises", detail))
            return None
        if must_refuse:
            self.found.defects.append(
                breach("", "The call is accepted, but its contract refuses it")
            )
            return None
        return seen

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
        if case.wrt != case.differentiable and not seen.tracked and not self.operator.contract:
            raise Refused("no output takes a gradient, so a backward would raise")
        is_first = not rig.is_calibrated
        if is_first:
            rig.calibrate(case, seen)
            defects += self._check_float64()
        size = case.outline.largest
        is_far = any(layout.name == FAR for layout in case.layouts.values())
        defects += check_writes(rig, case, seen)
        if (
            size <= _MEDIUM
            and not is_far
            and (self.depth.state or rig.uses_empty or self.depth.cost)
        ):
            poison = Poison(math.nan)
            defects += (leaks := check_uninitialised(rig, case, seen, poison))
            self.found.kernel_cost = poison.cost
            rig.uses_empty |= poison.was_used
            if leaks:
                return
        self.found.problem = problem = self._pose(seen)
        if problem is None or not self._check_values(seen, problem):
            return
        defects += check_contract(rig, case, seen, problem)
        if (size > _SMALL and not (is_first and size <= _MEDIUM)) or is_far or not seen.tracked:
            return
        if self.depth.state:
            wrong = {*case.wrt} - {*self.names} | {
                each.target for each in defects if each.scenario == "once"
            }
            defects += [d for d in check_state(rig, case, seen, problem) if d.target not in wrong]
        is_right = not defects and len(self.names) == len(case.wrt)
        if self.operator.order < 2:
            if is_first and is_right and not self.operator.contract:
                note_missing_second_order(rig, case, seen)
        elif is_right and self._wants_second_order():
            defects += check_second_order(rig, case, seen, self.depth.samples)

    def _wants_second_order(self) -> bool:
        """It runs on contiguous copies, so a case that is there for its layout would add nothing."""
        applies = (
            self.depth.second_order and self.rig.trial.dtype in self.operator.second_order_dtypes
        )
        return applies and not self.case.is_extreme and (self._is_contiguous() or self.is_example)

    def _check_float64(self) -> list[Defect]:
        """With no reference, only the measured precision shows float32 arithmetic in float64."""
        rig = self.rig
        if rig.has_reference or rig.kernel_roundoff <= roundoff(rig.trial.dtype):
            return []
        rig.arithmetic = replace(rig.arithmetic, least_roundoff=rig.kernel_roundoff)
        claim = "The forward computes in a narrower dtype than that of its inputs"
        if rig.is_own_dtype and rig.trial.dtype.to_real() == torch.float64:
            return [Defect("precision", "output", claim, "coarse")]
        rig.note(f"{claim}, and is judged at the precision that it has.")
        return []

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
        if not defect and rig.has_reference and case.outline.largest <= _MEDIUM:
            defect = check_types(outputs, eager_outputs(rig, case))
        if defect:
            self._doubt_guess()
            self.found.defects.append(defect)
            return None
        is_declared = self.operator.contract or case.is_extreme or self.is_example
        if not is_declared and any(
            (each.isnan() | (each.isinf() & (outputs[name] != each))).any() or each.isposinf().any()
            for name, each in floating(expected).items()
            if not each.is_complex()
        ):
            raise Refused("the forward is not finite there")
        return problem

    def _doubt_guess(self) -> None:
        if self.case.is_guess:
            raise Refused(
                "the forward differs from the reference on a kind of call not shown to it"
            )

    def _check_values(self, seen: Observation, problem: Problem) -> bool:
        """False if the forward leaves nothing more to judge."""
        rig, found = self.rig, self.found
        forward = problem.judge_outputs(seen.answer.outputs, self.operator.contract is not None)
        if forward.mismatches and rig.is_random:
            raise Refused("the kernel draws other random numbers in another layout or dtype")
        backward, resolution = Judgement(), None
        is_waived = {"forward", "precision"} & set(rig.trial.allow)
        can_go_on = not forward.is_excused and (not forward.mismatches or is_waived)
        differentiable = holds(getattr(self.operator.contract, "differentiable", True), self.case)
        mismatches = forward.mismatches
        if can_go_on and seen.cotangents and differentiable:
            own: list[Mismatch] = []
            if not rig.has_reference:
                resolution, own = self_consistency(problem, self.names)
            names = [name for name in self.names if all(each.name != name for each in own)]
            backward = problem.judge_gradients(seen.answer, names, self.depth.measure)
            mismatches = mismatches + own + backward.mismatches
            if not rig.has_reference:
                found.agreement |= {"numerical": not own} if resolution or own else {}
                backward.is_judged &= resolution is not None
        if mismatches and (lowered := self._in_single_precision(seen, problem)) is not None:
            return lowered
        defects = [attribute(rig, self.case, seen, problem, each) for each in mismatches]
        if any(each.check == "forward" for each in defects):
            self._doubt_guess()
        found.defects += defects
        found.agreement[problem.oracle_name] = not mismatches
        if not mismatches:
            found.is_judged = backward.is_judged or (not differentiable and forward.is_judged)
            found.share = max(forward.share, backward.share)
            if backward.resolution and backward.is_judged:
                found.resolution = max(backward.resolution, resolution or 0)
            if can_go_on and not backward.is_excused and self.case.outline.largest <= _MEDIUM:
                self._hear_witnesses(seen, problem)
        return bool(can_go_on)

    def _in_single_precision(self, seen: Observation, problem: Problem) -> bool | None:
        """Deal with a float64 answer that would be right in float32. None if this is not one."""
        rig = self.rig
        if problem.arithmetic.roundoff >= _SINGLE:
            return None
        single = problem.at_roundoff(_SINGLE)
        if (
            single.judge_outputs(seen.answer.outputs).mismatches
            or single.judge_gradients(seen.answer, self.names).mismatches
            or (not rig.has_reference and self_consistency(single, self.names)[1])
        ):
            return None
        if not self.operator.contract and not rig.is_own_dtype and self.operator.example:
            rig.note(
                "The kernel computes float64 inputs in float32, and is judged at that precision."
            )
            rig.arithmetic = single.arithmetic
            return self._check_values(seen, single)
        if self._is_another_approximation(seen, problem):
            rig.note(
                "The kernel and the reference differ as two approximations do, by less than "
                "float32 resolves. The kernel's gradient fits its own forward in float64."
            )
            return self._check_values(seen, single)
        mismatches = (
            problem.judge_outputs(seen.answer.outputs).mismatches
            or problem.judge_gradients(seen.answer, self.names).mismatches
            or self_consistency(problem, self.names)[1]
        )
        for mismatch in mismatches:
            defect = attribute(rig, self.case, seen, problem, mismatch)
            if defect.check in ("forward", "gradient"):
                defect.check = "contract" if self.operator.contract else "precision"
                defect.detail = "It is accurate to float32, not to float64."
            self.found.defects.append(defect)
        return False

    def _is_another_approximation(self, seen: Observation, problem: Problem) -> bool:
        """As with a constant cut to ten digits, or a reference's shortcut for large inputs."""
        rig = self.rig
        if self.operator.contract or not rig.has_reference or rig.kernel_roundoff >= _SINGLE:
            return False
        own = rig.own_problem(self.case, seen.cotangents, self.depth.samples)
        differs = problem.judge_outputs(seen.answer.outputs).mismatches
        return bool(differs) and not self_consistency(own, self.names)[1]

    def _hear_witnesses(self, seen: Observation, problem: Problem) -> None:
        """The kernel agrees with the ruling oracle. Ask the others, and name any odd one out."""
        rig, case, agreement = self.rig, self.case, self.found.agreement
        if self.operator.analytic and self.operator.framework:
            agreement["framework"] = framework_agrees(rig, case, problem)
        is_double = rig.trial.dtype.to_real() == torch.float64
        is_due = self.depth.measure or (
            self.operator.contract and is_double and self.depth.second_order
        )
        if not (rig.has_reference and is_due and self.found.is_judged) or case.is_extreme:
            return
        agrees, mismatches = numerical_agrees(rig, case, problem, self.names)
        if agrees is not None:
            agreement["numerical"] = agrees
        if mismatches and self.operator.contract and not agreement.get("framework"):
            self.found.defects += [attribute(rig, case, seen, problem, m) for m in mismatches]
        elif mismatches:
            rig.note(
                f"Finite differences are the odd one out for `{mismatches[0].name}`: "
                "the reference's gradient is taken for a surrogate by design."
            )
