"""From a wrong entry of a gradient to the entry of the Jacobian behind it."""

from dataclasses import dataclass

import torch

from conformance.dropin.derivative import LEAST_SCALE, DerivativeSearch
from conformance.dtypes import widen
from conformance.oracles.differences import flat, step_scales, unflat
from conformance.oracles.mismatch import Slope, index_of


@dataclass(frozen=True)
class Limits:
    """The caller's `eps`, `atol` and `rtol`."""

    eps: float | None  # None leaves the step to the oracle
    atol: float
    rtol: float

    def around(self, numerical: torch.Tensor) -> torch.Tensor:
        return self.atol + self.rtol * numerical.abs()


@dataclass
class JacobianEntry:
    row: int  # in the output's flat real vector
    analytical: float
    numerical: float
    is_tolerated: bool


def worst_entry(search: DerivativeSearch, found: Slope, limits: Limits) -> JacobianEntry | None:
    """Bisect the cotangent, weighting each output entry by the inverse of its tolerance."""
    numerical = _column(search, found, limits.eps)
    if numerical is None:
        return None
    subject, like = search.subject, search.cotangents[search.output]
    subject.place(subject.point)
    outputs = subject.call()
    allowed = limits.around(numerical).clamp_min(1e-12)
    weights = flat(widen(like)).sign() * allowed.min() / allowed

    def analytical(cotangent: torch.Tensor) -> float:
        gradients = subject.backward(
            outputs, {search.output: unflat(cotangent, like).to(like.dtype)}
        )
        return flat(gradients[found.name])[found.position].item()

    def gap(low: int, high: int) -> float:
        part = torch.zeros_like(weights)
        part[low:high] = weights[low:high]
        expected = (part @ numerical).item()
        return abs(analytical(part) - expected)

    low, high = 0, len(weights)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if gap(low, middle) <= gap(middle, high) else (low, middle)
    row = torch.zeros_like(weights)
    row[low] = 1
    got, expected = analytical(row), numerical[low].item()
    return JacobianEntry(low, got, expected, abs(got - expected) <= allowed[low].item())


def _column(search: DerivativeSearch, found: Slope, eps: float | None) -> torch.Tensor | None:
    differences = search.differences
    for least in (LEAST_SCALE, 0.0):
        push = step_scales(search.point[found.name], least)
        step = eps or differences.step * push[found.position].item()
        push.zero_()[found.position] = 1
        ahead, behind = (differences.change({found.name: push}, way * step) for way in (1, -1))
        if ahead is not None and behind is not None and (ahead - behind).isfinite().all():
            return (ahead - behind) / (2 * step)
    return None


def describe(search: DerivativeSearch, found: Slope, entry: JacobianEntry | None) -> str:
    """It starts as torch's message does, for the callers that match on it."""
    output, gradient = search.output, search.gradients[found.name]
    got = flat(gradient)[found.position].item()
    lines = [
        f"Jacobian mismatch for {output} with respect to {found.name},",
        f"at {_place(found.name, gradient, found.position)}, under a random grad_output:",
        f"  analytical {got:.12g}   numerical {found.value:.12g}"
        f"   allowed error {found.allowed:.2g}",
    ]
    if found.factor is not None:
        lines.append(f"The whole gradient is about {found.factor:.10g} times the numerical one.")
    if entry and not abs(entry.analytical - entry.numerical) <= abs(got - found.value) / 1024:
        lines += [
            f"Its worst term comes from {_place(output, search.cotangents[output], entry.row)}:",
            f"  analytical {entry.analytical:.12g}   numerical {entry.numerical:.12g}",
        ]
    return "\n".join(lines)


def _place(name: str, like: torch.Tensor, position: int) -> str:
    if not like.is_complex():
        return f"entry {list(index_of(position, like.shape))} of {name}"
    part = "imaginary" if position % 2 else "real"
    return f"the {part} part of entry {list(index_of(position // 2, like.shape))} of {name}"
