"""Judging the rest of a case in which some entries of the outputs jump."""

from collections.abc import Sequence
from dataclasses import replace

from conformance.boundary import Raised
from conformance.checks.evaluation import Evaluation
from conformance.execution.observation import rerun
from conformance.generator.axes import cotangent_of
from conformance.generator.layouts import layout_of
from conformance.oracles.mismatch import Mismatch, Part


def step_around_jumps(evaluation: Evaluation, doubted: Sequence[Mismatch]) -> bool:
    """Run the case again with no cotangent where an output jumps, and return whether that worked.

    No gradient then passes through a jump, so none can be excused by one.
    """
    case, problem = evaluation.case, evaluation.problem
    jumps = problem.neighbourhood.jumps_behind(is_finite=False)
    if not jumps and all(each.part is Part.GRADIENT for each in doubted):
        return False
    cotangents = {k: v for k, v in case.cotangents.items() if k not in jumps}
    # A NaN survives a cotangent of zero, so only leaving the whole output out can clear it.
    if not cotangents or all(each.is_finite for each in doubted):
        for name, where in jumps.items():
            cotangent = case.cotangents[name]
            cotangents[name] = cotangent.masked_fill(where.to(cotangent.device), 0)
    if not any(each.any() for each in cotangents.values()):
        return False
    layouts = {cotangent_of(name): layout_of(case.cotangents[name]) for name in jumps}
    case = replace(case, cotangents=cotangents, layouts=case.layouts | layouts)
    try:
        answer = rerun(evaluation.context.kernel(case), case)
    except Raised:  # a backward may insist on a cotangent for every output
        return False
    evaluation.seen = replace(evaluation.seen, case=case, answer=answer)
    evaluation.problem = replace(problem, point=problem.point._replace(cotangents=cotangents))
    evaluation.avoids_jumps = True
    return True
