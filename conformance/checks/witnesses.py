"""The oracles that do not rule, but whose agreement is reported."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from conformance.checks.calculus import by_differences
from conformance.checks.defects import Mismatch
from conformance.checks.rig import Rig
from conformance.checks.structure import check_shapes
from conformance.checks.values import Problem
from conformance.dtypes import widen
from conformance.errors import one_line
from conformance.execution.program import Answer
from conformance.generator.case import Case
from conformance.oracles.allowance import parts
from conformance.oracles.differences import Differences, flat
from conformance.oracles.sources import promote
from conformance.trees import Tensors


def eager_outputs(rig: Rig, case: Case) -> Tensors:
    """The reference's outputs in the tested dtype; none if it does not take that dtype."""
    try:
        return rig.reference(case).program.outputs(case.inputs) if rig.operator.framework else {}
    except Exception:
        return {}


def framework_agrees(rig: Rig, case: Case, problem: Problem) -> bool:
    caveat = rig.operator.framework_caveat
    try:
        answer = rig.reference(case).answer(case.inputs, problem.cotangents, problem.wrt)
    except Exception as error:
        rig.note(f"torch is the odd one out. {caveat or f'It raises: {one_line(error)}'}")
        return False
    names = [name for name in problem.wrt if answer.gradients[name] is not None]
    # Nothing hangs on a witness's word, so a gross difference needs no closer look.
    agrees = not (
        check_shapes(answer.outputs, problem.truth.outputs)
        or (caveat and _differs_grossly(answer, problem.truth))
        or (forward := problem.judge_outputs(answer.outputs)).mismatches
        or (not forward.is_excused and problem.judge_gradients(answer, names).mismatches)
    )
    if not agrees:
        rig.note(f"torch is the odd one out. {caveat or f'First in: {case.describe()}'}")
    return agrees


def _differs_grossly(answer: Answer, truth: Answer) -> bool:
    theirs = parts(answer)
    return any(
        (theirs[key].to(each) - each).abs().max() > 2**-20 * (1 + each.abs().max())
        for key, each in parts(truth).items()
        if key in theirs and each.numel() and each.dtype.to_real() == torch.float64
    )


def numerical_agrees(
    rig: Rig, case: Case, problem: Problem, names: Sequence[str]
) -> tuple[bool | None, list[Mismatch]]:
    """Whether the ruling gradient is the derivative of the forward. None if nothing resolves."""
    function = rig.wide_kernel(case) if rig.operator.contract else rig.reference(case)
    try:
        resolution, mismatches = by_differences(problem, function, problem.truth, names, 0.0)
    except Exception:  # torch is no oracle on every input that the closed form takes
        return None, []
    mismatches = [replace(each, is_of_wide_run=True) for each in mismatches if not each.is_kinked]
    return (not mismatches if resolution or mismatches else None), mismatches


def relative_error(problem: Problem, answer: Answer) -> float | None:
    """The worst gradient error, relative to the largest entry of its tensor."""
    errors = []
    for name, got in problem.filled(answer).items():
        truth = problem.true_gradients[name]
        if truth.numel() and (peak := truth.abs().max().item()) > 0:
            errors.append((widen(got) - truth).abs().max().item() / peak)
    return max(errors, default=None)


def eager_error(rig: Rig, case: Case, problem: Problem) -> float | None:
    if not rig.operator.framework or not rig.has_reference:
        return None
    try:
        program = rig.reference(case).program
        return relative_error(problem, program.answer(case.inputs, problem.cotangents, case.wrt))
    except Exception:
        return None


def other_opinions(
    rig: Rig, case: Case, problem: Problem, mismatch: Mismatch
) -> dict[str, complex]:
    """What the remaining oracles say of the entry at fault."""
    opinions: dict[str, complex] = {}
    name, index = mismatch.name, mismatch.index
    if mismatch.part != "gradient" or name not in problem.wrt or not rig.has_reference:
        return opinions
    reference = rig.reference(case)
    try:
        if rig.operator.analytic and rig.operator.framework:
            answer = reference.answer(case.inputs, problem.cotangents, problem.wrt)
            opinions["framework"] = problem.filled(answer)[name][index].item()
        differences = Differences(
            reference.consume, promote(case.inputs, reference.precision), problem.cotangents, 0.0
        )
    except Exception:
        return opinions
    point = differences.point[name]
    slopes = []
    for unit in (1, 1j) if point.is_complex() else (1,):
        direction = torch.zeros_like(widen(point))
        length = abs(point[index].item()) or 1.0
        direction[index] = direction.new_tensor(unit * length)
        estimate = differences.slope({name: flat(direction)}, differences.step)
        if not math.isfinite(length) or not estimate.error <= 1e-3 * max(
            abs(estimate.value), length
        ):
            return opinions
        slopes.append(unit * estimate.value / length)
    return opinions | {"numerical": sum(slopes)}
