"""The `second_order` check: the first-order checks, applied to the kernel's own backward."""

from dataclasses import replace

from conformance.checks.calculus import self_consistency
from conformance.checks.defects import Defect
from conformance.checks.rig import Rig
from conformance.checks.values import Problem
from conformance.declaration.specs import Floats
from conformance.dtypes import roundoff
from conformance.errors import one_line
from conformance.execution.observation import Observation
from conformance.execution.program import Derivative, gradient_of
from conformance.generator.axes import cotangent_of
from conformance.generator.case import Case
from conformance.generator.floats import NORMAL, Source, make_floats
from conformance.generator.recipe import derive_seed
from conformance.oracles.sources import Autograd
from conformance.trees import Tensors


def _outer_cotangents(case: Case) -> Tensors:
    cotangents = {}
    for name in case.wrt:
        like, seed = case.inputs[name], derive_seed(case.recipe.seed, gradient_of(name))
        source = Source(like.shape, seed, str(like.device))
        cotangents[name] = make_floats(Floats(), NORMAL, like.dtype, source).to(like.device)
    return cotangents


def _second_problem(rig: Rig, case: Case, seen: Observation, samples: int) -> Problem:
    derivative = Derivative(rig.kernel(case), list(seen.cotangents), case.wrt)
    model = Autograd(derivative, rig.kernel_precision)
    inner = {cotangent_of(name): each for name, each in seen.cotangents.items()}
    outer = {gradient_of(name): each for name, each in _outer_cotangents(case).items()}
    first = rig.own_problem(case, seen.cotangents, samples)
    # An output that the kernel narrows by design rounds the cotangent on its way in.
    outputs = first.model.outputs(case.inputs)
    narrowed = [roundoff(outputs[name].dtype) for name in seen.cotangents]
    least = max([first.arithmetic.least_roundoff, *narrowed])
    return replace(
        first,
        oracle=model,
        model=model,
        arithmetic=replace(
            first.arithmetic, least_roundoff=least, per_entry=False, wide_range=False
        ),
        inputs=case.inputs | inner,
        cotangents=outer,
        wrt=[*case.wrt, *inner],
        oracle_roundoff=max([first.oracle_roundoff, *narrowed]),
    )


def note_missing_second_order(rig: Rig, case: Case, seen: Observation) -> None:
    try:
        problem = _second_problem(rig, case, seen, 0)
        exists = any(each is not None for each in problem.truth.gradients.values())
    except Exception:
        exists = False
    if not exists:
        rig.note("There is no second derivative. None was asked for; `order=2` would ask.")


def check_second_order(rig: Rig, case: Case, seen: Observation, samples: int) -> list[Defect]:
    try:
        problem = _second_problem(rig, case, seen, samples)
        got = problem.model.program.answer(problem.inputs, problem.cotangents, problem.wrt)
        problem.truth  # noqa: B018
    except Exception as error:
        if rig.operator.promised or case.outline.draw.wants_example:
            claim = f"The double backward raises {one_line(error)}"
            cotangents = seen.cotangents, _outer_cotangents(case)
            return [Defect("second_order", "", claim, "raises", second_cotangents=cotangents)]
        rig.note(f"The double backward refuses some inputs: {one_line(error)}")
        return []
    mismatches = self_consistency(problem, problem.wrt)[1]
    if not mismatches and not rig.is_random:
        mismatches = problem.judge_gradients(got, problem.wrt).mismatches
    if (
        any(each.sides or not each.is_finite for each in mismatches)
        and problem.neighbourhood.has_jump
    ):
        return []  # the gradient jumps here, so there is no second derivative
    if mismatches and all(each is None for each in got.gradients.values()):
        mismatches = mismatches[:1]  # there is no second derivative at all
    defects = []
    for mismatch in mismatches:
        shown = f"`{mismatch.name}`" if mismatch.name in case.inputs else mismatch.name
        is_zero = mismatch.got is None or not mismatch.got.any()
        claim = f"The second derivative by {shown} is {'silently zero' if is_zero else 'wrong'}"
        cotangents = seen.cotangents, _outer_cotangents(case)
        defects.append(
            Defect("second_order", mismatch.name, claim, "second_order", "", mismatch, cotangents)
        )
    return defects
