"""From a wrong entry of a gradient to the entry of the Jacobian behind it, and its message."""

from dataclasses import dataclass

import torch

from conformance.dropin.derivative import LEAST_SCALE, DerivativeSearch
from conformance.oracles.differences import as_vector, bisect, flat, push, unflat
from conformance.oracles.mismatch import Slope, entry_of

_WORTH_SHOWING = 1 / 1024  # of the gradient's error: a smaller term does not explain it


@dataclass
class JacobianEntry:
    row: int  # in the output's flat real vector
    analytical: float
    numerical: float
    is_tolerated: bool  # by the caller's `atol` and `rtol`


def worst_entry(
    search: DerivativeSearch, slope: Slope, eps: float | None, atol: float, rtol: float
) -> JacobianEntry | None:
    """Return the entry of a slope's column that is farthest outside the caller's tolerance.

    The cotangent is bisected, with each output entry weighted by the inverse of its tolerance.
    Returns None if the column has no finite differences. With no `eps`, the step is derived.
    """
    numerical = _column(search, slope, eps)
    if numerical is None:
        return None
    function, like = search.function, search.cotangents[search.output]
    function.place(function.point)
    outputs = function.call()
    tolerance = (atol + rtol * numerical.abs()).clamp_min(1e-12)  # it is divided by
    weights = as_vector(like).sign() * tolerance.min() / tolerance

    def analytical(cotangent: torch.Tensor) -> float:
        cotangents = {search.output: unflat(cotangent, like).to(like.dtype)}
        return flat(function.backward(outputs, cotangents)[slope.name])[slope.position].item()

    def gap(rows: slice) -> float:
        cotangent = torch.zeros_like(weights)
        cotangent[rows] = weights[rows]
        expected = (cotangent @ numerical).item()
        return abs(analytical(cotangent) - expected)

    row = bisect(len(weights), lambda lower, upper: not gap(lower) <= gap(upper))
    cotangent = torch.zeros_like(weights)
    cotangent[row] = 1
    got, expected = analytical(cotangent), numerical[row].item()
    return JacobianEntry(row, got, expected, abs(got - expected) <= tolerance[row].item())


def _column(search: DerivativeSearch, slope: Slope, eps: float | None) -> torch.Tensor | None:
    """Return the numerical derivative of each output entry by the slope's input entry."""
    for least in (LEAST_SCALE, 0.0):
        direction, length = push(search.point[slope.name], slope.position, least)
        direction[slope.position] = 1
        step = eps or search.differences.step * length
        column = search.differences.quotients({slope.name: direction}, step)
        if column is not None and column.isfinite().all():
            return column
    return None


def describe(search: DerivativeSearch, slope: Slope, entry: JacobianEntry | None) -> str:
    """Return a mismatch's message. It starts as torch's does, for callers that match on it."""
    output, got = search.output, search.gradients[slope.name][slope.position].item()
    place = _place(slope.name, search.point[slope.name], slope.position)
    lines = [
        f"Jacobian mismatch for {output} with respect to {slope.name},",
        f"at {place}, under a random grad_output:",
        f"  analytical {got:.12g}   numerical {slope.value:.12g}"
        f"   allowed error {slope.allowed:.2g}",
    ]
    if slope.is_shared or slope.singularity:
        lines.append("It is tied with other entries, and the sum of their gradients is wrong.")
    if slope.factor is not None:
        lines.append(f"The whole gradient is about {slope.factor:.10g} times the numerical one.")
    negligible = _WORTH_SHOWING * abs(got - slope.value)
    if entry and not abs(entry.analytical - entry.numerical) <= negligible:
        lines += [
            f"Its worst term comes from {_place(output, search.cotangents[output], entry.row)}:",
            f"  analytical {entry.analytical:.12g}   numerical {entry.numerical:.12g}",
        ]
    return "\n".join(lines)


def _place(name: str, like: torch.Tensor, position: int) -> str:
    entry = f"entry {list(entry_of(position, like))} of {name}"
    if not like.is_complex():
        return entry
    return f"the {'imaginary' if position % 2 else 'real'} part of {entry}"
