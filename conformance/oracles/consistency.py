"""Whether a gradient is the derivative of its own forward. This needs no reference.

There are two tests. Finite differences judge the gradient wherever the function is smooth. The
gradients at neighbouring points judge it at a kink, and reveal a fault at one exact value.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from conformance.boundary import Raised
from conformance.dtypes import is_inexact, widen
from conformance.execution.function import Function, floating, promote, same_values
from conformance.facts import Fact
from conformance.oracles import allowance_terms
from conformance.oracles.choices import ChoiceRecorder, Chosen, replaying
from conformance.oracles.differences import (
    Differences,
    as_vector,
    finite_sizes,
    is_finite,
    moved,
)
from conformance.oracles.kinks import SuspectGradient
from conformance.oracles.mismatch import Mismatch, Slope, unexplained
from conformance.oracles.nodes import is_stock
from conformance.oracles.numerical import VjpCheck, VjpReport, signed_direction
from conformance.oracles.problem import Problem
from conformance.oracles.refutation import LONGEST_STEP
from conformance.trees import Tensors

Resolutions = dict[str, float]  # by input, the smallest relative error that would have shown

_SHARP = 1e-6  # a resolution as fine as this shows that no step crossed a kink
_KINK_ROUNDOFFS = 16  # a gradient that changes less between neighbours may only be rounded
_MOST_SCATTER = 1 / 4  # of the largest entry: samples that differ more have crossed the kink
_BESIDE_ZERO = 1e-15  # below any `eps`, with a square that float32 still holds
_SAME_BESIDE_ZERO = 1 / 16  # of the distance to the neighbours' slope

_CONFIRMING_MARGIN = 16  # times the uncertainty of one direction
_FINEST_CONFIRMED, _COARSEST_CONFIRMED = 1 / 64, 1 / 8


def self_consistency(problem: Problem, names: Sequence[str]) -> tuple[Resolutions, list[Mismatch]]:
    """Return what finite differences and neighbouring points show of the kernel's wide run."""
    resolutions, mismatches = by_differences(problem, problem.model, names, problem.oracle_roundoff)
    if not _has_finite_outputs(problem):
        return resolutions, mismatches
    is_smooth = (
        not mismatches
        and resolutions.keys() >= set(names)
        and min(resolutions.values(), default=0) < _SHARP
        and not has_coincidences(problem.point.inputs)
        and all(is_finite(widen(problem.true_gradients[name])) for name in names)
    )
    if is_smooth:  # its neighbours would add nothing
        return resolutions, []
    wrong = unexplained(mismatches)
    singular = {mismatch.name: mismatch for mismatch in mismatches if mismatch.singularity}
    refuted = {mismatch.name for mismatch in wrong}
    nearby = by_neighbours(problem, [name for name in names if name not in refuted])
    for mismatch in unexplained(nearby):
        numerical = singular.pop(mismatch.name, None)
        # Where both tests object to a NaN, differences have the better value.
        if numerical and numerical.singularity is Fact.KINK and not mismatch.is_finite:
            mismatch = replace(numerical, singularity=Fact.NONE)
        wrong.append(mismatch)
    explained = [mismatch for mismatch in nearby if mismatch.singularity]
    return resolutions, [*wrong, *singular.values(), *explained]


def by_differences(
    problem: Problem, function: Function, names: Sequence[str], unit: float
) -> tuple[Resolutions, list[Mismatch]]:
    """Return how the oracle's gradients fit differences of `function`, whose roundoff is `unit`.

    A refuted gradient is tested again in each way that might clear it: at the roundoff that the
    function really has, with a quantiser's roundings held, and along its input's constraint.
    """
    outputs = [problem.truth.outputs[name] for name in problem.point.cotangents]
    if not any(output.numel() for output in outputs) or not _has_finite_outputs(problem):
        return {}, []
    try:
        differences = differences_of(function, problem, unit)
    except Raised:  # a forward may insist on inputs that require a gradient
        return {}, []
    gradients = function.project({name: problem.true_gradients[name] for name in names})
    result = VjpCheck(differences, gradients, problem.allowance).run(function.seed)

    with suppress(Raised):
        real_unit = measured_roundoff(function, problem, unit) if result.slopes else 0.0
        if real_unit > differences.unit:
            resolutions, mismatches = by_differences(problem, function, names, real_unit)
            cleared = _cleared(result.slopes, mismatches, Fact.COARSE_FORWARD)
            return resolutions, mismatches + [_wide_mismatch(problem, slope) for slope in cleared]

    held_problem, stepped = problem, []
    if (result.slopes or result.blunt) and (
        held := with_roundings_held(problem, function, names, unit)
    ):
        (held_problem, held_differences), suspects = held, result.slopes
        result = VjpCheck(held_differences, gradients, held_problem.allowance).run(function.seed)
        stepped = _cleared(suspects, result.slopes, Fact.STAIR)

    constraints = function.constraints
    doubted = [name for name in names if name in constraints and name not in result.resolutions]
    doubted += [slope.name for slope in result.slopes if slope.name in constraints]
    along = _along_constraints(problem, function, doubted, differences.unit) if doubted else None

    mismatches = []
    for slope in result.slopes + stepped:
        singularity = slope.singularity or Fact.of(KINK=is_on_kink(held_problem, slope))
        if along and not along.slopes and slope.name in doubted:
            singularity = Fact.OFF_CONSTRAINT
        # A slope speaks only of the part of the gradient that lies within the domain.
        got = None if problem.truth.gradients[slope.name] is None else gradients[slope.name]
        mismatch = problem.mismatch_at(slope, got)
        mismatches.append(replace(mismatch, singularity=singularity, is_of_wide_run=True))
    mismatches += [_wide_mismatch(problem, slope) for slope in result.at_ties]
    return result.resolutions | (along.resolutions if along else {}), mismatches


def by_neighbours(problem: Problem, names: Sequence[str]) -> list[Mismatch]:
    """Return where the oracle's own gradients are not ones that the points around them support."""
    return [_wide_mismatch(problem, slope) for slope in departures(problem, names)]


def departures(problem: Problem, names: Sequence[str]) -> list[Slope]:
    """Return an entry of each gradient that differs from a neighbour's, marked if that is valid."""
    neighbourhood, allowance = problem.neighbourhood, problem.allowance
    slopes, allowed = [], {}
    for name in names:
        got = as_vector(problem.true_gradients[name])
        if not len(got) or neighbourhood.one_neighbour is None:
            continue
        (nearby,) = neighbourhood.rows([neighbourhood.one_neighbour], name)
        peak = finite_sizes(nearby).max().item()
        limit = _kink_threshold(problem) * peak + allowance.zero_slope(name)
        differs = ~((got - nearby).abs() <= limit) & nearby.isfinite()
        if not differs.any():
            continue
        scatter = allowance.scatter(name).nan_to_num(0, 0).clamp_max(_MOST_SCATTER * peak)
        allowed[name] = scatter + limit
        slope = SuspectGradient(neighbourhood, name, got, allowed[name]).unsupported_entry(differs)
        if not slope.singularity and _bends_beside_zero(problem, slope, got[slope.position].item()):
            del allowed[name]
            slope = replace(slope, singularity=Fact.BENT_AT_ZERO)
        slopes.append(slope)
    if allowed and all(slope.singularity for slope in slopes):
        if unshared := problem.unshared(problem.true_gradients, names, allowed):
            slopes.append(unshared)
    return slopes


def confirmed_share(problem: Problem, name: str, got: torch.Tensor) -> float | None:
    """Return the share of itself to which differences confirm a gradient, or None if to none.

    This serves a gradient that its allowance dwarfs. The allowance covers cancellation that no
    sample can see, which need not have happened.
    """
    try:
        differences = differences_of(problem.model, problem, problem.oracle_roundoff)
    except Raised:
        return None
    direction = signed_direction(differences.point, [name], problem.model.seed)
    terms = as_vector(problem.model.project({name: got})[name]) * direction[name]
    # A gradient that is small beside the output needs a longer step, to rise above its rounding.
    for step in (differences.step, 8 * differences.step):
        slope = differences.slope(direction, step)
        gap = abs(slope.value - terms.sum().item())
        uncertainty = _CONFIRMING_MARGIN * (gap + allowance_terms.DIFFERENCE_ERRORS * slope.error)
        size = min(abs(slope.value), terms.norm().item())
        if uncertainty < _COARSEST_CONFIRMED * size:
            return max(uncertainty / size, _FINEST_CONFIRMED)
    return None


def measured_roundoff(function: Function, problem: Problem, least: float = 0.0) -> float:
    """Return the roundoff that a function really has at the problem's point."""
    recorder = _record_roundings(function, problem.point.inputs)
    shows_half = any(is_inexact(dtype) and dtype.itemsize <= 2 for dtype in recorder.dtypes)
    if recorder.tape[Chosen.ROUNDED]:  # a quantiser's steps are no rounding error
        function = replaying(function, recorder.tape)
    differences = differences_of(function, problem, least)
    direction = signed_direction(differences.point, list(problem.point.wrt), 0)
    return differences.real_roundoff(direction, shows_half)


def differences_of(function: Function, problem: Problem, unit: float) -> Differences:
    """Return the differences of a function at a problem's point."""

    def forward(tensors: Tensors) -> Tensors:
        return function(function.project(tensors))

    inputs = promote(problem.point.inputs, function.precision)
    centre = problem.truth.outputs if function is problem.oracle else None
    return Differences(forward, inputs, problem.point.cotangents, unit, centre)


def has_coincidences(inputs: Tensors) -> bool:
    """Return whether there are whole numbers or equal magnitudes, which put a point on a kink."""
    vectors = [as_vector(tensor).numpy(force=True) for tensor in floating(inputs).values()]
    sizes = np.abs(np.concatenate(vectors))
    if (sizes == np.rint(sizes)).any():
        return True
    sizes.sort()
    return bool((sizes[1:] == sizes[:-1]).any())


def _record_roundings(function: Function, inputs: Tensors) -> ChoiceRecorder:
    """Return a recorder that has watched one forward for the roundings of a quantiser."""
    recorder, copies = ChoiceRecorder(Chosen.ROUNDED), function.project(function.copies(inputs))
    with recorder.active():
        function(copies)
    return recorder


def _has_finite_outputs(problem: Problem) -> bool:
    return all(is_finite(widen(problem.truth.outputs[name])) for name in problem.point.cotangents)


def _cleared(suspects: list[Slope], left: Sequence[Slope | Mismatch], why: Fact) -> list[Slope]:
    """Return the suspects whose gradient a second test no longer refutes, marked with `why`."""
    refuted = {refutation.name for refutation in left}
    return [replace(slope, singularity=why) for slope in suspects if slope.name not in refuted]


def _wide_mismatch(problem: Problem, slope: Slope) -> Mismatch:
    """Return the mismatch between a slope and the gradient of the kernel's own wide run."""
    mismatch = problem.mismatch_at(slope, problem.truth.gradients[slope.name])
    return replace(mismatch, is_of_wide_run=True)


def with_roundings_held(
    problem: Problem, function: Function, names: Sequence[str], unit: float
) -> tuple[Problem, Differences] | None:
    """Return the problem and its differences with a quantiser's roundings held at their values.

    Returns None if no step changes a rounding. The problem is held too, or its rounding samples
    and its neighbours would take the quantiser for noise or for a kink.
    """
    point = promote(problem.point.inputs, function.precision)
    with suppress(Raised):
        tape = _record_roundings(function, point).tape
        if not tape[Chosen.ROUNDED]:
            return None
        stepped = moved(point, signed_direction(point, list(names), 0), LONGEST_STEP)
        there = _record_roundings(function, stepped).tape
        if not all(map(same_values, tape[Chosen.ROUNDED], there[Chosen.ROUNDED])):
            model = replaying(problem.model, tape)
            differences = differences_of(replaying(function, tape), problem, unit)
            return replace(problem, oracle=model, model=model), differences
    return None


def _along_constraints(
    problem: Problem, function: Function, names: Sequence[str], unit: float
) -> VjpReport:
    """Return what differences show if each step is brought back onto these inputs' constraints."""
    point = promote(problem.point.inputs, function.precision)
    retractions = {name: function.constraints[name].retract for name in names}
    gradients, offsets = {}, {}
    for name, retract in retractions.items():
        centre, pullback = torch.func.vjp(retract, widen(point[name]))[:2]
        (gradients[name],) = pullback(problem.true_gradients[name].to(centre))
        # The point meets its constraint only up to rounding.
        offsets[name] = (point[name] - centre).nan_to_num(0)

    def forward(tensors: Tensors) -> Tensors:
        retracted = {
            name: (retract(widen(tensors[name])) + offsets[name]).to(point[name])
            for name, retract in retractions.items()
        }
        return function(function.project(tensors | retracted))

    differences = Differences(forward, point, problem.point.cotangents, unit)
    return VjpCheck(differences, gradients, problem.allowance).run(function.seed)


def _kink_threshold(problem: Problem) -> float:
    """Return a relative change that a gradient makes between neighbours only across a kink."""
    rounding = _KINK_ROUNDOFFS * problem.arithmetic.roundoff
    return max(problem.oracle_roundoff**0.25, rounding, 2 * problem.arithmetic.accuracy)


def is_on_kink(problem: Problem, slope: Slope) -> bool:
    """Return whether the refuted entry, or one that is tied with it, lies on a kink.

    Some kinks look smooth along every line through them, as a median of ties does. There the
    gradient differs from its neighbours', and `by_neighbours` is the judge.
    """
    pairs = 4 if has_coincidences(problem.point.inputs) else 1
    nearby = problem.neighbourhood.gradients(slope.name, pairs)
    if not nearby.isfinite().all():
        return False
    change = (nearby - as_vector(problem.true_gradients[slope.name])).abs().amax(0)
    # A factor refutes the whole tensor, and a NaN may have spread from another entry.
    if slope.factor is None and change[slope.position].isfinite():
        sizes = as_vector(problem.point.inputs[slope.name]).abs().to(change.device)
        change = change[(sizes == sizes[slope.position]) | sizes.isnan()]
    return not change.max() <= _kink_threshold(problem) * nearby.abs().max()


def _bends_beside_zero(problem: Problem, slope: Slope, got: float) -> bool:
    """Return whether a tiny `eps` gives the function another slope at zero than at its neighbours.

    The gradient must then be the same at points far nearer still. Only autograd's own is trusted
    for that: a hand-written backward may have an `eps` that its forward lacks, and bend alike.
    """
    inputs, cotangents, wrt = problem.point
    if as_vector(inputs[slope.name])[slope.position] != 0:
        return False
    wide = promote(inputs, problem.oracle.precision)
    direction = signed_direction(wide, list(wrt), 0)  # so that no two zeros stay equal
    with suppress(Raised):
        for step in (_BESIDE_ZERO, -_BESIDE_ZERO):
            nudged = moved(wide, direction, step)
            nudged |= {name: nudged[name].where(wide[name] == 0, wide[name]) for name in wrt}
            nearer = problem.filled(problem.oracle.answer(nudged, cotangents, wrt))[slope.name]
            change = as_vector(nearer)[slope.position].item() - got
            if not abs(change) < _SAME_BESIDE_ZERO * abs(slope.value - got):
                return False
        return is_stock(problem.model, problem.point)
    return False
