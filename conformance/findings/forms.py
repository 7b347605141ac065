"""Recognising the form of an error, which often names its cause."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import torch

from conformance.boundary import Raised
from conformance.dtypes import widen
from conformance.oracles.mismatch import Mismatch, Part
from conformance.oracles.problem import Problem


def number(value: complex, digits: int = 4) -> str:
    value = complex(value)
    real = f"{value.real:.{digits}g}"
    return f"({real}{value.imag:+.{digits}g}j)" if value.imag else real


class Form(NamedTuple):
    text: str = ""  # a sentence, or nothing
    is_positional: bool = False  # it speaks of particular entries, and so only of its own case


def describe_form(mismatch: Mismatch, problem: Problem | None) -> Form:
    return next(_forms(mismatch, problem), Form())


def _forms(mismatch: Mismatch, problem: Problem | None) -> Iterator[Form]:
    if mismatch.got is None:
        return
    got = widen(mismatch.got)
    if not got[mismatch.index].isfinite():
        yield Form("It is NaN." if got[mismatch.index].isnan() else "It is infinite.", True)
    if mismatch.sides:
        low, high = mismatch.sides
        if mismatch.is_shared:
            yield Form(
                "Tied entries must share one gradient, but their shares do not add up to it."
            )
        if high - low > 1e-3 * abs(high):
            yield Form(
                f"The point is a kink, with slopes from {number(low)} to {number(high)}.", True
            )
        yield Form(f"At the points around this one it is {number(high)}.", True)
    if not got.any() and got.numel() > 1:
        yield Form("It is all zero.")
    if mismatch.bias is not None:
        yield Form(_factor(1 + mismatch.bias))
    if (
        mismatch.truth is None
        or mismatch.shares is None
        or not got.is_floating_point() | got.is_complex()
    ):
        return
    truth = mismatch.truth.to(got)
    error = (got - truth).norm()

    def matches(other: torch.Tensor | None) -> bool:
        return (
            other is not None
            and other.shape == got.shape
            and bool((got - other).norm() < error / 16)
        )

    if problem and mismatch.part is Part.GRADIENT:
        for sentence, alternative in _alternatives(problem, mismatch.name):
            if matches(alternative):
                yield Form(sentence)
    factor = torch.vdot(truth.flatten(), got.flatten()) / truth.norm() ** 2
    is_rounding = problem is not None and abs(factor - 1) < 12 * problem.arithmetic.roundoff
    if truth.count_nonzero() > 1 and not is_rounding and matches(factor * truth):
        yield Form(_factor(factor.item()))
    yield from _regions(mismatch.shares > 1, truth != 0)


def _factor(factor: complex) -> str:
    if abs(factor + 1) < 0.02:
        return "It has the wrong sign."
    if abs(factor - 1) < 0.01:
        near_one = f"1 + {number(factor - 1, 2)}".replace("+ -", "- ")
        return f"It is the true value times a constant factor, {near_one}."
    return f"It is the true value times a constant factor, {number(factor, 3)}."


def _alternatives(problem: Problem, name: str) -> Iterator[tuple[str, torch.Tensor | None]]:
    """What some common slips would have given."""
    truth = problem.true_gradients[name]
    for other, gradient in problem.true_gradients.items():
        if other != name:
            yield f"It is the gradient of `{other}`: the two are swapped.", gradient
    yield f"It holds the values of `{name}` itself.", problem.point.inputs[name]
    if truth.ndim >= 2 and min(truth.shape[-2:]) > 1:
        yield "Its entries are in transposed order.", truth.mT.reshape(truth.shape)
    inputs, cotangents, wrt = problem.point
    slips = {
        "It ignores the cotangent.": (
            inputs,
            {k: torch.ones_like(v) for k, v in cotangents.items()},
        ),
        "It uses the first entry of the cotangent for all.": (
            inputs,
            {k: v.flatten()[:1].expand(v.numel()).view(v.shape) for k, v in cotangents.items()},
        ),
    }
    if len(cotangents) > 1:
        for output in cotangents:
            rest = {k: v for k, v in cotangents.items() if k != output}
            slips[f"It drops the cotangent of `{output}`."] = inputs, rest
    if truth.is_complex():
        yield "It lacks a conjugate.", truth.conj()
        conjugated = {k: v.conj().resolve_conj() for k, v in inputs.items()}
        slips = {"It lacks a conjugate.": (conjugated, cotangents), **slips}
    for sentence, point in slips.items():
        with suppress(Raised):
            yield sentence, problem.oracle.answer(*point, wrt).gradients[name]


def _regions(wrong: torch.Tensor, nonzero: torch.Tensor) -> Iterator[Form]:
    for axis, extent in enumerate(wrong.shape):
        slices = wrong.movedim(axis, 0).reshape(extent, -1).any(1).nonzero()
        if not len(slices):
            return
        first, last = int(slices[0]), int(slices[-1])
        if first >= 4 and first % 4 == 0 and last == extent - 1 and extent - first <= first:
            where = f"entries from {first} on, along axis {axis}"
            yield Form(f"Only the tail block is wrong: {where}.", True)
        if first == 0 and last + 1 < extent and last >= 15 and (last + 1) % 16 == 0:
            where = f"entries from {last + 1} on, along axis {axis}"
            yield Form(f"Only the last block is right: {where}.", True)
    if wrong.sum() == 1 and nonzero.sum() > 2:
        yield Form("One entry is wrong.")
