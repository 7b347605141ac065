"""Whether a gradient is the derivative of its own forward. This needs no reference."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from conformance.checks.defects import Mismatch
from conformance.checks.values import Problem, per_real
from conformance.dtypes import widen
from conformance.execution.program import Answer
from conformance.oracles.allowance import FIRST_SAMPLES
from conformance.oracles.differences import Differences, flat, step_scales
from conformance.oracles.numerical import Auditor, Discrepancy, Slack, signed_direction
from conformance.oracles.sources import Autograd, promote
from conformance.trees import Tensors

Verdict = tuple[float | None, list[Mismatch]]  # the resolution, if anything could be resolved


def measured_roundoff(function: Autograd, problem: Problem, least: float = 0.0) -> float:
    """The precision that a function really has at the problem's point."""
    differences = _differences(function, problem, least)
    return differences.real_roundoff(signed_direction(differences.point, list(problem.wrt), 0))


def by_differences(
    problem: Problem, function: Autograd, answer: Answer, names: Sequence[str], unit: float
) -> Verdict:
    """Hold these gradients against finite differences of `function`, whose roundoff is `unit`."""
    outputs = [problem.truth.outputs[name] for name in problem.cotangents]
    if not any(each.numel() for each in outputs) or not all(o.isfinite().all() for o in outputs):
        return None, []
    filled = problem.filled(answer)
    gradients = _symmetrised(function, {name: filled[name] for name in names})
    try:
        differences = _differences(function, problem, unit)
    except Exception:  # a forward may insist on inputs that require a gradient
        return None, []
    slack = _slack(problem, gradients, differences.unit)
    audit = Auditor(differences, gradients, slack).run(function.program.outline.recipe.seed)
    if (
        audit.discrepancies
        and (real := measured_roundoff(function, problem, unit)) > differences.unit
    ):
        return by_differences(problem, function, answer, names, real)
    return audit.resolution, [
        Mismatch(
            "gradient",
            each.name,
            answer.gradients[each.name],
            problem.entry(each.name, each.position),
            {
                "numerical": problem.with_part(
                    each.name, filled[each.name], each.position, each.slope
                )
            },
            each.allowed,
            is_kinked=_is_kinked(problem, each.name, filled[each.name]),
            bias=None if each.factor is None else each.factor - 1,
            tolerated_bias=abs(each.allowed / each.slope) if each.slope else 0.0,
        )
        for each in audit.discrepancies
        if not _is_on_a_stair(differences, each, answer.gradients[each.name])
    ]


def _is_kinked(problem: Problem, name: str, gradient: torch.Tensor) -> bool:
    """Some kinks look smooth along every line through them, as a median of ties does.

    There the gradient differs from its neighbours', and `by_neighbours` is the judge.
    """
    nearby = problem.neighbourhood.gradients(name)
    if not nearby.isfinite().all():
        return False
    change = (nearby - flat(widen(gradient))).abs().max()
    return not change <= _coarse(problem) * nearby.abs().max()


def _is_on_a_stair(
    differences: Differences, found: Discrepancy, gradient: torch.Tensor | None
) -> bool:
    """A zero gradient is right on a fine staircase, which long steps take for a ramp."""
    point = differences.point[found.name]
    if gradient is None or flat(gradient)[found.position] or point.dtype.to_real() != torch.float64:
        return False
    scales = step_scales(point)
    push = torch.zeros_like(scales)
    push[found.position] = scales[found.position]
    changes = [differences.change({found.name: push}, step) for step in (2**-16, -(2**-16))]
    return any(each is not None and not each.any() for each in changes)


def _coarse(problem: Problem) -> float:
    """A relative change in a gradient that a hair's breadth cannot make, unless across a kink."""
    return max(problem.oracle_roundoff**0.25, 16 * problem.arithmetic.roundoff)


def by_neighbours(problem: Problem, names: Sequence[str]) -> list[Mismatch]:
    """The oracle's own gradient must be one that the points around it support.

    This sees what differences cannot: a bad choice at a kink, or a fault at one exact value.
    """
    neighbour = problem.neighbourhood.one_neighbour
    if neighbour is None:
        return []
    own, nearby = problem.true_gradients, problem.filled(neighbour)
    mismatches, allowed = [], {}
    for name in names:
        got, other = widen(own[name]), widen(nearby[name])
        if not got.numel():
            continue
        peak = other.abs().nan_to_num(0, 0, 0).max().item()
        slack = (
            _coarse(problem) * peak + problem.leeway.blind_spots("gradient", name).around_zero / 16
        )
        wrong = ~((got - other).abs() <= slack) & other.isfinite()
        if not wrong.any():
            continue
        allowed[name] = _scatter(problem, name).nan_to_num(0, 0).clamp_max(peak / 4) + slack
        found = problem.neighbourhood.unsupported(
            name, flat(got), per_real(wrong, got), per_real(allowed[name], got), None
        )
        if found:
            mismatches.append(problem.pointed(name, problem.truth.gradients[name], found))
    return mismatches or (problem.unshared(own, names, allowed) if allowed else [])


def self_consistency(problem: Problem, names: Sequence[str]) -> Verdict:
    """Both tests, for a problem whose oracle is the kernel itself."""
    unit = problem.oracle_roundoff
    resolution, mismatches = by_differences(problem, problem.model, problem.truth, names, unit)
    kinked = {each.name: each for each in mismatches if each.is_kinked}
    mismatches = [each for each in mismatches if not each.is_kinked]
    cleared = [name for name in names if all(each.name != name for each in mismatches)]
    if all(problem.truth.outputs[name].isfinite().all() for name in problem.cotangents):
        # Where both tests object, differences have the better value, unless the point is a kink.
        mismatches += [
            kinked[each.name] if each.name in kinked and not each.is_finite else each
            for each in by_neighbours(problem, cleared)
        ]
    return resolution, [replace(each, is_of_wide_run=True) for each in mismatches]


def _differences(function: Autograd, problem: Problem, unit: float) -> Differences:
    point = promote(problem.inputs, function.precision)

    def forward(tensors: Tensors) -> Tensors:
        return function.consume(_symmetrised(function, tensors))

    return Differences(forward, point, problem.cotangents, unit)


def _symmetrised(function: Autograd, tensors: Tensors) -> Tensors:
    """A function of a symmetric matrix has a derivative only along symmetric directions."""
    slots = function.program.outline.slots
    symmetric = [
        k for k, v in slots.items() if k in tensors and getattr(v.spec, "symmetric", False)
    ]
    return tensors | {name: (tensors[name] + tensors[name].mH) / 2 for name in symmetric}


def _scatter(problem: Problem, name: str) -> torch.Tensor:
    """How far rounded samples differ among themselves: the point's own answer is on trial."""
    spread = problem.allowance.spread(("gradient", name), FIRST_SAMPLES)
    if spread is None or not spread.slopes:
        return torch.zeros_like(problem.inputs[name].real, dtype=torch.float64)
    mean = (spread.total / len(spread.slopes)).abs()
    variance = (spread.typical.square() - mean.square()).nan_to_num(math.inf, math.inf)
    return 16 * variance.clamp_min(0).sqrt()


def _slack(problem: Problem, gradients: Tensors, unit: float) -> Slack:
    def along(name: str, direction: torch.Tensor) -> float:
        gradient = flat(widen(gradients[name])).nan_to_num(0, 0, 0)
        blind = problem.leeway.blind_spots("gradient", name)
        is_noise = 0 < gradient.abs().max() <= blind.around_zero / 16
        each = per_real(_scatter(problem, name), gradients[name])
        each = each + (blind.around_zero / 16 if is_noise else blind.absolute / 32)
        slack = torch.linalg.vector_norm((each * direction).nan_to_num(0, math.inf)).item()
        spread = problem.allowance.spread(("gradient", name), FIRST_SAMPLES)
        if spread and len(spread.slopes) > 1:
            slack += (
                8 * torch.stack(spread.slopes).std().item() * abs((gradient @ direction).item())
            )
        return slack

    def output_noise() -> Tensors:
        noise = {}
        for name in problem.cotangents:
            output = widen(problem.truth.outputs[name]).to(problem.cotangents[name].device)
            spread = problem.allowance.spread(("output", name), FIRST_SAMPLES)
            fits = spread is not None and spread.centre.shape == output.shape
            typical = spread.typical if spread and fits else torch.zeros_like(output)
            noise[name] = (typical * (4 * unit / problem.arithmetic.roundoff)).to(output)
        return noise

    return Slack(problem.arithmetic.roundoff, along, output_noise)
