"""Forward mode against reverse mode, by the identity <cotangent, J tangent> = <gradient, tangent>.

That one number screens a case. Where it is off, bisection finds an entry of the gradient as forward
mode would give it, and that entry is judged by the gradient's own allowance.
"""

import math
from dataclasses import replace
from functools import cache

import torch

from conformance.dtypes import widen
from conformance.execution.function import Answer, Function, require_outputs
from conformance.execution.transforms import tangent_of
from conformance.generator.recipe import derive_seed
from conformance.oracles.differences import as_vector, bisect, flat, unflat
from conformance.oracles.mismatch import Mismatch
from conformance.oracles.problem import Problem
from conformance.trees import Tensors

_SCREEN = 64  # roundoffs of the terms of both sums; beyond that, the allowance decides


def named(tangents: Tensors) -> Tensors:
    """Return the tangents under the names by which a forward-mode function takes them."""
    return {tangent_of(name): tangent for name, tangent in tangents.items()}


def draw_tangents(problem: Problem, seed: int) -> Tensors:
    """Return random tangents. No entry is near zero, since bisection ends by dividing by one."""
    tangents = {}
    for name in problem.point.wrt:
        like = problem.point.inputs[name]
        generator = torch.Generator().manual_seed(derive_seed(seed, tangent_of(name)))
        values = torch.randn(flat(like).shape, generator=generator, device="cpu")
        tangents[name] = _shaped(values + values.sign() / 2, like)
    return problem.model.project(tangents)


def against_reverse(problem: Problem, function: Function, tangents: Tensors) -> Mismatch | None:
    """Return a gradient entry on which forward mode disagrees, if there is one."""
    (inputs, cotangents, _), truth = problem.point, problem.true_gradients
    if not all(truth[name].isfinite().all() for name in tangents):
        return None
    whole = torch.cat([as_vector(tangent).cpu() for tangent in tangents.values()])
    lengths = [len(flat(tangent)) for tangent in tangents.values()]

    def by_input(vector: torch.Tensor) -> Tensors:
        return dict(zip(tangents, vector.split(lengths), strict=True))

    @cache
    def residual(start: int, stop: int) -> tuple[float, float]:
        """Return the identity's error with only these entries, and the size of its terms."""
        vector = torch.zeros_like(whole)
        vector[start:stop] = whole[start:stop]
        pieces = by_input(vector).items()
        given = function.project({name: _shaped(piece, tangents[name]) for name, piece in pieces})
        outputs = function.outputs(inputs | named(given))
        require_outputs(outputs, cotangents)
        forward = [_products(cotangents[name], outputs[name]) for name in cotangents]
        reverse = [-_products(given[name], truth[name]) for name in given]
        terms = torch.cat(forward + reverse)
        return terms.sum().item(), terms.abs().sum().item()

    def is_in_lower(*halves: slice) -> bool:
        lower, upper = (residual(half.start, half.stop)[0] for half in halves)
        return not (abs(lower) < abs(upper) or math.isnan(upper))

    error, size = residual(0, len(whole))
    if abs(error) <= _SCREEN * problem.oracle_roundoff * size < math.inf or not len(whole):
        return None
    position = bisect(len(whole), is_in_lower)
    if not whole[position]:
        return None
    error, _ = residual(position, position + 1)
    unit = torch.zeros_like(whole)
    unit[position] = 1
    name, place = next((name, piece) for name, piece in by_input(unit).items() if piece.any())
    gradient = widen(truth[name])
    got = gradient + _shaped(torch.where(place > 0, error / whole[position], 0), gradient)
    mismatches = problem.assess_gradients(Answer({}, {name: got}), [name]).mismatches
    if not mismatches:
        return None
    expected = {"backward": truth[name][mismatches[0].index].item()}
    return replace(mismatches[0], expected=expected, truth=None, shares=None, bias=None)


def _shaped(vector: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Return a copy of a flat real vector, with the shape, dtype and device of `like`."""
    return unflat(vector.clone(), like).to(like)


def _products(weights: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Return the terms of a dot product, in which a weight of zero cancels even a NaN."""
    weights, values = as_vector(weights).cpu(), as_vector(values).cpu()
    return (weights * values).where(weights != 0, 0)
