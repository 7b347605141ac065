"""The checks on values: `forward`, `gradient`, `precision`, `layout` and `subset`."""

from dataclasses import dataclass, field, replace

import torch

from conformance.checks.attribution import attribute
from conformance.checks.calculus import self_consistency
from conformance.checks.contract import holds
from conformance.checks.defects import Defect, Mismatch
from conformance.checks.record import MEDIUM, Depth, Examination, Refused, doubt_guess
from conformance.checks.rig import Rig
from conformance.checks.values import Judgement, Problem
from conformance.checks.witnesses import framework_agrees, numerical_agrees
from conformance.dtypes import SINGLE_ROUNDOFF, roundoff
from conformance.execution.observation import Observation
from conformance.execution.program import Answer
from conformance.oracles.comparison import Comparison


def check_real_precision(rig: Rig) -> list[Defect]:
    """With no reference, only the measured precision shows arithmetic narrower than the inputs."""
    if rig.has_reference or rig.kernel_roundoff <= roundoff(rig.trial.dtype):
        return []
    rig.arithmetic = replace(rig.arithmetic, least_roundoff=rig.kernel_roundoff)
    claim = "The forward computes in a narrower dtype than that of its inputs"
    if rig.is_own_dtype and rig.trial.dtype.to_real() == torch.float64:
        return [Defect("precision", "output", claim, "coarse")]
    rig.note(f"{claim}, and is judged at the precision that it has.")
    return []


def _lost_to_overflow(problem: Problem, answer: Answer, names: list[str]) -> list[Mismatch]:
    """NaN gradients under a finite forward, which the kernel's own wider run does not have.

    The allowance excuses the overflows of its model, and here the model is the kernel. Only
    float16 is so narrow that an honest formula leaves its range.
    """
    if problem.arithmetic.dtype == torch.float16:
        return []
    mismatches = []
    for name in names:
        got, truth = answer.gradients[name], problem.true_gradients[name]
        if got is None or not got.isnan().any() or not truth.abs().max() < 2.0**64:
            continue
        if all(each.isfinite().all() for each in answer.outputs.values()):
            shares = torch.where(got.isnan(), torch.inf, 0.0)
            comparison = Comparison(torch.inf, True, None, torch.zeros_like(shares), shares)
            mismatches.append(problem.mismatch("gradient", name, got, comparison))
    return mismatches


@dataclass
class _Ruling:
    forward: Judgement
    backward: Judgement = field(default_factory=Judgement)
    own: list[Mismatch] = field(default_factory=list)  # against the kernel's own forward
    own_resolution: float | None = None
    can_go_on: bool = True  # false if the forward leaves nothing more to judge

    @property
    def mismatches(self) -> list[Mismatch]:
        return self.forward.mismatches + self.own + self.backward.mismatches


class AnswerCheck:
    """Fills in an examination. `names` are the gradients to judge."""

    def __init__(
        self, rig: Rig, found: Examination, seen: Observation, depth: Depth, names: list[str]
    ) -> None:
        self.rig, self.found, self.seen, self.depth, self.names = rig, found, seen, depth, names
        self.case, self.contract = found.case, rig.operator.contract
        self.is_differentiable = not self.contract or holds(self.contract.differentiable, self.case)

    def run(self, problem: Problem) -> bool:
        """False if the forward leaves nothing more to judge."""
        ruling = self._rule(problem)
        suits_single = False
        if ruling.mismatches and problem.arithmetic.roundoff < SINGLE_ROUNDOFF:
            single = problem.at_roundoff(SINGLE_ROUNDOFF)
            lenient = self._rule(single)
            suits_single = not lenient.mismatches
            if suits_single and self._single_is_enough(ruling, single):
                problem, ruling = single, lenient
        self.found.agreement[problem.oracle_name] = not ruling.mismatches
        if ruling.own or ruling.own_resolution:
            self.found.agreement["numerical"] = not ruling.own
        if ruling.mismatches:
            self._blame(problem, ruling.mismatches, suits_single)
        else:
            self._credit(problem, ruling)
        return ruling.can_go_on

    def _rule(self, problem: Problem) -> _Ruling:
        rig, answer = self.rig, self.seen.answer
        ruling = _Ruling(problem.judge_outputs(answer.outputs, self.contract is not None))
        if ruling.forward.mismatches and rig.is_random:
            raise Refused("the kernel draws other random numbers in another layout or dtype")
        is_waived = bool({"forward", "precision"} & set(rig.trial.allow))
        ruling.can_go_on = not ruling.forward.is_excused and (
            not ruling.forward.mismatches or is_waived
        )
        if ruling.can_go_on and self.seen.cotangents and self.is_differentiable:
            if not rig.has_reference:
                ruling.own_resolution, ruling.own = self_consistency(problem, self.names)
            names = [name for name in self.names if all(each.name != name for each in ruling.own)]
            ruling.backward = problem.judge_gradients(answer, names, self.depth.measure)
            if not rig.has_reference and not ruling.backward.mismatches:
                ruling.backward.mismatches += _lost_to_overflow(problem, answer, names)
            ruling.backward.is_judged &= rig.has_reference or ruling.own_resolution is not None
        return ruling

    def _single_is_enough(self, ruling: _Ruling, single: Problem) -> bool:
        """Whether a float64 answer may be only as good as a float32 one."""
        rig = self.rig
        if self.contract or not rig.operator.example:
            return False
        if not rig.is_own_dtype:
            rig.note("The kernel computes float64 in float32, and is judged at that precision.")
            rig.arithmetic = replace(rig.arithmetic, least_roundoff=SINGLE_ROUNDOFF)
            return True
        # As with a constant cut to ten digits, or a reference's shortcut for large inputs.
        if (
            rig.has_reference
            and rig.kernel_roundoff < SINGLE_ROUNDOFF
            and ruling.forward.mismatches
        ):
            own = rig.own_problem(self.case, single.cotangents, single.samples)
            if not self_consistency(own, self.names)[1]:
                rig.note(
                    "The kernel and the reference differ as two approximations do, by less than "
                    "float32 resolves. The kernel's gradient fits its own forward in float64."
                )
                return True
        return False

    def _blame(self, problem: Problem, mismatches: list[Mismatch], suits_single: bool) -> None:
        defects = [attribute(self.rig, self.case, self.seen, problem, each) for each in mismatches]
        for defect in defects:
            if suits_single and defect.check in ("forward", "gradient"):
                defect.check = "contract" if self.contract else "precision"
                defect.detail = "It is accurate to float32, not to float64."
        if any(each.check == "forward" for each in defects):
            doubt_guess(self.case)
        if self.case.is_guess and problem.neighbourhood.has_jump:
            raise Refused("the point is on the edge of the function's domain")
        self.found.defects += defects

    def _credit(self, problem: Problem, ruling: _Ruling) -> None:
        found, forward, backward = self.found, ruling.forward, ruling.backward
        found.is_judged = backward.is_judged if self.is_differentiable else forward.is_judged
        found.share = max(forward.share, backward.share)
        if backward.resolution and backward.is_judged:
            found.resolution = max(backward.resolution, ruling.own_resolution or 0)
        if ruling.can_go_on and not backward.is_excused and self.case.outline.largest <= MEDIUM:
            self._hear_witnesses(problem)

    def _hear_witnesses(self, problem: Problem) -> None:
        """The kernel agrees with the ruling oracle. Ask the others, and name any odd one out."""
        rig, case, agreement = self.rig, self.case, self.found.agreement
        if rig.operator.analytic and rig.operator.framework and rig.has_reference:
            agreement["framework"] = framework_agrees(rig, case, problem)
        is_double = rig.trial.dtype.to_real() == torch.float64
        is_due = self.depth.measure or (self.contract and is_double and self.depth.second_order)
        is_gradient = self.is_differentiable and self.found.is_judged
        if not (rig.has_reference and is_due and is_gradient) or case.is_extreme:
            return
        agrees, mismatches = numerical_agrees(rig, case, problem, self.names)
        if agrees is not None:
            agreement["numerical"] = agrees
        if mismatches and self.contract and not agreement.get("framework"):
            self._blame(problem, mismatches, suits_single=False)
        elif mismatches:
            rig.note(
                f"Finite differences are the odd one out for `{mismatches[0].name}`: "
                "the reference's gradient is taken for a surrogate by design."
            )
