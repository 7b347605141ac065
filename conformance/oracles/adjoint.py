"""Forward mode against reverse mode: <cotangent, J tangent> is <gradient, tangent>.

One number screens a case. Where it is off, bisection finds an entry of the gradient as forward mode
would give it, and that entry is judged by the gradient's own tolerance.
"""

import math
from dataclasses import replace

import torch

from conformance.dtypes import widen
from conformance.execution.forward_mode import tangent_of
from conformance.execution.function import Answer, Function, require_outputs
from conformance.generator.recipe import derive_seed
from conformance.oracles.differences import flat
from conformance.oracles.mismatch import Mismatch
from conformance.oracles.problem import Problem
from conformance.trees import Tensors

_SCREEN = 64  # roundoffs of the terms of both sums; the tolerance has the last word


def named(tangents: Tensors) -> Tensors:
    return {tangent_of(name): each for name, each in tangents.items()}


def draw_tangents(problem: Problem, seed: int) -> Tensors:
    """No entry is near zero, since bisection ends by dividing by one."""
    tangents = {}
    for name in problem.point.wrt:
        like, generator = problem.point.inputs[name], torch.Generator()
        generator.manual_seed(derive_seed(seed, tangent_of(name)))
        values = torch.randn(flat(like).shape, generator=generator, device="cpu")
        tangents[name] = _shaped(values + values.sign() / 2, like)
    return problem.model.project(tangents)


def _shaped(vector: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    values = torch.view_as_complex(vector.view(-1, 2).clone()) if like.is_complex() else vector
    return values.view(like.shape).to(like, copy=True)


def against_reverse(
    problem: Problem, function: Function, tangents: Tensors
) -> tuple[Mismatch, Tensors] | None:
    """An entry of the gradient on which `function` disagrees, and a unit tangent that shows it."""
    (inputs, cotangents, _), truth = problem.point, problem.true_gradients
    if not all(truth[name].isfinite().all() for name in tangents):
        return None
    whole = torch.cat([flat(widen(each)).cpu() for each in tangents.values()])
    sizes = [len(flat(each)) for each in tangents.values()]

    def direction(vector: torch.Tensor) -> Tensors:
        pairs = zip(tangents.items(), vector.split(sizes), strict=True)
        return function.project({name: _shaped(part, like) for (name, like), part in pairs})

    def residual(low: int, high: int) -> tuple[float, float]:
        """With only these entries of the tangents; and the size of its terms."""
        vector = torch.zeros_like(whole)
        vector[low:high] = whole[low:high]
        outputs = function.outputs(inputs | named(given := direction(vector)))
        require_outputs(outputs, cotangents)
        terms = [_terms(each, outputs[name]) for name, each in cotangents.items()]
        terms += [-_terms(each, truth[name]) for name, each in given.items()]
        return float(torch.cat(terms).sum()), float(torch.cat(terms).abs().sum())

    low, high = 0, len(whole)
    error, scale = residual(low, high)
    if abs(error) <= _SCREEN * problem.oracle_roundoff * scale < math.inf or not high:
        return None
    while high - low > 1:
        middle = (low + high) // 2
        errors = [residual(*each)[0] for each in ((low, middle), (middle, high))]
        is_lower = not abs(errors[0]) < abs(errors[1]) and not math.isnan(errors[1])
        low, high, error = (low, middle, errors[0]) if is_lower else (middle, high, errors[1])
    if not whole[low]:
        return None
    unit = torch.zeros_like(whole).index_fill(0, torch.tensor(low, device="cpu"), 1)
    name, place = next((k, v) for k, v in zip(tangents, unit.split(sizes), strict=True) if v.any())
    got = widen(truth[name]) + _shaped(
        torch.where(place > 0, error / whole[low], 0), widen(truth[name])
    )
    for mismatch in problem.assess_gradients(Answer({}, {name: got}), [name]).mismatches[:1]:
        expected = {"backward": truth[name][mismatch.index].item()}
        return replace(mismatch, expected=expected, truth=None, shares=None, bias=None), direction(
            unit
        )
    return None


def _terms(weights: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """An entry that has no weight may be anything."""
    first, second = flat(widen(weights)).cpu(), flat(widen(values)).cpu()
    return (first * second).where(first != 0, 0)
