"""Whether a gradient is the derivative of its own forward. This needs no reference."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import torch

from conformance.boundary import Raised
from conformance.dtypes import is_inexact, widen
from conformance.execution.function import Function, floating, promote
from conformance.facts import Fact
from conformance.oracles import allowance_terms
from conformance.oracles.differences import Differences, Forward, flat, moved
from conformance.oracles.mismatch import Mismatch, Part, Slope, unexplained
from conformance.oracles.nodes import is_stock
from conformance.oracles.numerical import VjpCheck, VjpResult, signed_direction
from conformance.oracles.problem import Problem
from conformance.oracles.steps import OnOneStair
from conformance.trees import Tensors

Resolutions = dict[str, float]  # by input, the smallest relative error that would have shown
_SHARP = 1e-6
_LONGEST_STEP = 0.25
_CONFIRMED, _COARSEST_CONFIRMED = 1 / 64, 1 / 8
_BESIDE_ZERO = 1e-15  # below any `eps`, with a square that float32 still holds


def measured_roundoff(function: Function, problem: Problem, least: float = 0.0) -> float:
    """The precision that a function really has at the problem's point."""
    watched = OnOneStair(_forward(function))
    differences = differences_of(function, problem, least, watched)
    shows_half = any(is_inexact(each) and each.itemsize < 4 for each in watched.dtypes)
    if not watched.steps:
        differences.forward = _forward(function)  # watching is slow
    direction = signed_direction(differences.point, list(problem.point.wrt), 0)
    return differences.real_roundoff(direction, shows_half)


def by_differences(
    problem: Problem, function: Function, names: Sequence[str], unit: float
) -> tuple[Resolutions, list[Mismatch]]:
    """Hold the oracle's gradients against differences of `function`, whose roundoff is `unit`."""
    outputs = [problem.truth.outputs[name] for name in problem.point.cotangents]
    if not any(each.numel() for each in outputs) or not all(o.isfinite().all() for o in outputs):
        return {}, []
    try:
        differences = differences_of(function, problem, unit)
    except Raised:  # a forward may insist on inputs that require a gradient
        return {}, []
    gradients = function.project({name: problem.true_gradients[name] for name in names})
    found = _test(problem, differences, gradients, function.seed)
    with suppress(Raised):
        if found.slopes and (real := measured_roundoff(function, problem, unit)) > differences.unit:
            resolutions, mismatches = by_differences(problem, function, names, real)
            cleared = [e for e in found.slopes if all(e.name != other.name for other in mismatches)]
            coarse = [replace(each, singularity=Fact.COARSE_FORWARD) for each in cleared]
            return resolutions, mismatches + [_of_wide_run(problem, each) for each in coarse]
    unrefuted: list[Slope] = []
    around = problem
    if (found.slopes or found.blunt) and (stair := _on_one_stair(problem, function, names, unit)):
        around, held = stair[0], _test(*stair, gradients, function.seed)
        unrefuted = [e for e in found.slopes if all(e.name != other.name for other in held.slopes)]
        found = held
    doubted = [k for k in names if k in function.constraints and k not in found.resolutions]
    doubted += [each.name for each in found.slopes if each.name in function.constraints]
    along = _along_constraints(problem, function, doubted, differences.unit) if doubted else None
    is_cleared = along is not None and not along.slopes
    mismatches = []
    for slope in found.slopes + unrefuted:
        # As projected, since a slope speaks only of the part that lies within the domain.
        got = None if problem.truth.gradients[slope.name] is None else gradients[slope.name]
        singularity = Fact.KINK if _is_kinked(around, slope) else Fact.NONE
        if slope in unrefuted:
            singularity = Fact.STAIR
        if is_cleared and slope.name in doubted:
            singularity = Fact.OFF_CONSTRAINT
        mismatch = problem.mismatch_at(slope, got)
        mismatches.append(replace(mismatch, singularity=singularity, is_of_wide_run=True))
    mismatches += [_of_wide_run(problem, each) for each in found.at_ties]
    return found.resolutions | (along.resolutions if along else {}), mismatches


def _of_wide_run(problem: Problem, slope: Slope) -> Mismatch:
    mismatch = problem.mismatch_at(slope, problem.truth.gradients[slope.name])
    return replace(mismatch, is_of_wide_run=True)


def _along_constraints(
    problem: Problem, function: Function, names: Sequence[str], unit: float
) -> VjpResult:
    """The same test, with each step brought back onto the constraints of these inputs."""
    point = promote(problem.point.inputs, function.precision)
    retractions = {name: function.constraints[name].retract for name in names}
    gradients, offsets = {}, {}
    for name, retract in retractions.items():
        centre, pullback = torch.func.vjp(retract, widen(point[name]))[:2]
        (gradients[name],) = pullback(problem.true_gradients[name].to(centre))
        offsets[name] = (point[name] - centre).nan_to_num(0)  # it is there only up to rounding

    def forward(tensors: Tensors) -> Tensors:
        retracted = {
            k: (each(widen(tensors[k])) + offsets[k]).to(point[k])
            for k, each in retractions.items()
        }
        return function(function.project(tensors | retracted))

    differences = Differences(forward, point, problem.point.cotangents, unit)
    return _test(problem, differences, gradients, function.seed)


def confirmed_share(problem: Problem, name: str, got: torch.Tensor) -> float | None:
    """To what share of itself differences confirm a gradient that the tolerance dwarfs.

    The tolerance allows for cancellation out of sight, which need not have happened.
    """
    try:
        differences = differences_of(problem.model, problem, problem.oracle_roundoff)
    except Raised:
        return None
    direction = signed_direction(differences.point, [name], problem.model.seed)
    terms = flat(widen(problem.model.project({name: got})[name])) * direction[name]
    # A gradient that is small beside the output needs a longer step, to rise above its rounding.
    for step in (differences.step, 8 * differences.step):
        slope = differences.slope(direction, step)
        doubt = (
            abs(slope.value - terms.sum().item()) + allowance_terms.DIFFERENCE_ERRORS * slope.error
        )
        size = min(abs(slope.value), terms.norm().item())
        if 16 * doubt < _COARSEST_CONFIRMED * size:
            return max(16 * doubt / size, _CONFIRMED)
    return None


def by_neighbours(problem: Problem, names: Sequence[str]) -> list[Mismatch]:
    """The oracle's own gradient must be one that the points around it support.

    This sees what differences cannot: a bad choice at a kink, or a fault at one exact value.
    """
    allowance, mismatches, allowed = problem.allowance, [], {}
    for name in names:
        floor = allowance.unsampled((Part.GRADIENT, name)).around_zero / 16
        got = flat(widen(problem.true_gradients[name]))
        if doubt := problem.neighbourhood.doubt(name, got, _coarse(problem), floor, allowance):
            wrong, allowed[name] = doubt
            slope = problem.neighbourhood.unsupported(name, got, wrong, allowed[name], None)
            value = got[slope.position].item()
            if not slope.singularity and _bends_beside_zero(problem, slope, value):
                del allowed[name]
                slope = replace(slope, singularity=Fact.BENT_AT_ZERO)
            mismatches.append(_of_wide_run(problem, slope))
    if allowed and not unexplained(mismatches):
        mismatches += problem.unshared(problem.true_gradients, names, allowed)
    return [replace(each, is_of_wide_run=True) for each in mismatches]


def _bends_beside_zero(problem: Problem, slope: Slope, got: float) -> bool:
    """A formula with a tiny `eps` has another slope at zero than at its nearest neighbours.

    Only autograd's own gradient is trusted for that. A hand-written backward may have an `eps`
    that its forward lacks, and would bend alike.
    """
    inputs, cotangents, wrt = problem.point
    if flat(widen(inputs[slope.name]))[slope.position] != 0:
        return False
    wide = promote(inputs, problem.oracle.precision)
    direction = signed_direction(wide, list(wrt), 0)  # so that no two zeros stay equal
    with suppress(Raised):
        for step in (_BESIDE_ZERO, -_BESIDE_ZERO):
            nudged = moved(wide, direction, step)
            nudged |= {name: nudged[name].where(wide[name] == 0, wide[name]) for name in wrt}
            nearer = problem.filled(problem.oracle.answer(nudged, cotangents, wrt))[slope.name]
            change = flat(widen(nearer))[slope.position].item() - got
            if not abs(change) < abs(slope.value - got) / 16:
                return False
        return is_stock(problem.model, problem.point)
    return False


def self_consistency(problem: Problem, names: Sequence[str]) -> tuple[Resolutions, list[Mismatch]]:
    """Both tests, for a problem whose oracle is the kernel itself."""
    resolutions, mismatches = by_differences(problem, problem.model, names, problem.oracle_roundoff)
    if not all(problem.truth.outputs[name].isfinite().all() for name in problem.point.cotangents):
        return resolutions, mismatches
    is_sharp = not any(each.singularity is not Fact.COARSE_FORWARD for each in mismatches)
    is_sharp &= all(resolutions.get(name, 1) < _SHARP for name in names)
    if is_sharp and all(problem.true_gradients[name].isfinite().all() for name in names):
        if not has_coincidences(problem.point.inputs):
            return resolutions, []  # the point is smooth, so its neighbours would add nothing
    wrong = unexplained(mismatches)
    singular = {each.name: each for each in mismatches if each.singularity}
    nearby = by_neighbours(problem, [k for k in names if all(w.name != k for w in wrong)])
    for each in unexplained(nearby):
        # Where both tests object to a NaN, differences have the better value.
        other = singular.pop(each.name, None)
        is_better = other and other.singularity is Fact.KINK and not each.is_finite
        wrong.append(replace(other, singularity=Fact.NONE) if other and is_better else each)
    return resolutions, [*wrong, *singular.values(), *(e for e in nearby if e.singularity)]


def _is_kinked(problem: Problem, slope: Slope) -> bool:
    """Return whether the refuted entry, or one that is tied with it, lies on a kink.

    Some kinks look smooth along every line through them, as a median of ties does. There the
    gradient differs from its neighbours', and `by_neighbours` is the judge.
    """
    name = slope.name
    nearby = problem.neighbourhood.gradients(
        name, 4 if has_coincidences(problem.point.inputs) else 1
    )
    if not nearby.isfinite().all():
        return False
    change = (nearby - flat(widen(problem.true_gradients[name]))).abs().amax(0)
    # A factor refutes the whole tensor, and a NaN may have spread from another entry.
    if slope.factor is None and change[slope.position].isfinite():
        sizes = flat(widen(problem.point.inputs[name])).abs().to(change.device)
        change = change[(sizes == sizes[slope.position]) | sizes.isnan()]
    return not change.max() <= _coarse(problem) * nearby.abs().max()


def has_coincidences(inputs: Tensors) -> bool:
    """Zeros, whole numbers and equal magnitudes are what puts a point on a kink."""
    sizes = torch.cat([flat(widen(each)).abs().cpu() for each in floating(inputs).values()])
    return bool((sizes == sizes.round()).any()) or len(sizes.unique()) < len(sizes)


def _coarse(problem: Problem) -> float:
    """A relative change that the gradient cannot make between neighbours, unless across a kink."""
    arithmetic = problem.arithmetic
    return max(problem.oracle_roundoff**0.25, 16 * arithmetic.roundoff, 2 * arithmetic.accuracy)


def _on_one_stair(
    problem: Problem, function: Function, names: Sequence[str], unit: float
) -> tuple[Problem, Differences] | None:
    """Both, with a quantiser's steps held. None if there are no steps in reach.

    A rounding sample or a neighbour that left the stair would take it for noise or for a kink.
    """
    forward = OnOneStair(_forward(function))
    with suppress(Raised):
        held = differences_of(function, problem, unit, forward)
        if forward.steps:
            held.change(signed_direction(held.point, list(names), 0), _LONGEST_STEP)
        if forward.has_held:
            model = forward.holding(problem.model)
            return replace(problem, oracle=model, model=model), held
    return None


def _test(problem: Problem, differences: Differences, gradients: Tensors, seed: int) -> VjpResult:
    unit, accuracy = problem.arithmetic.roundoff, problem.arithmetic.accuracy
    return VjpCheck(differences, gradients, problem.allowance, unit, accuracy).run(seed)


def _forward(function: Function) -> Forward:
    return lambda tensors: function(function.project(tensors))


def differences_of(
    function: Function, problem: Problem, unit: float, forward: Forward | None = None
) -> Differences:
    inputs = promote(problem.point.inputs, function.precision)
    centre = problem.truth.outputs if function is problem.oracle and not forward else None
    return Differences(
        forward or _forward(function), inputs, problem.point.cotangents, unit, centre
    )
