"""Recognising the form of an error, which often names its cause."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch

from conformance.boundary import Raised
from conformance.dtypes import widen
from conformance.execution.isolation import seed_generators
from conformance.findings import terms
from conformance.findings.witness import Pattern, Witness
from conformance.generator import axes
from conformance.oracles.mismatch import Mismatch, Part
from conformance.trees import Tensors

FORMLESS = ("memory", "precision")  # checks whose errors follow no formula
_FEWEST_WITNESSES = 2
_MOST_COTANGENT_ENTRIES = 40  # each costs a call
_RESEEDINGS = 4


def number(value: complex, digits: int = 4) -> str:
    value = complex(value)
    real = f"{value.real:.{digits}g}"
    return f"({real}{value.imag:+.{digits}g}j)" if value.imag else real


def describe_entry(mismatch: Mismatch) -> str:
    """What the entry at fault shows alone, or nothing."""
    if mismatch.got is not None and not mismatch.is_finite:
        return "It is NaN." if widen(mismatch.got)[mismatch.index].isnan() else "It is infinite."
    if mismatch.got is None or not mismatch.sides:
        return ""
    low, high = mismatch.sides
    if mismatch.is_shared:
        return "Tied entries must share one gradient, but their shares do not add up to it."
    if high - low > 1e-3 * abs(high):
        return f"The point is a kink, with slopes from {number(low)} to {number(high)}."
    return f"At the points around this one it is {number(high)}."


def describe_form(witnesses: Sequence[Witness]) -> str:
    """The first pattern that holds on several of them and fails on none, or nothing."""
    witnesses = [each for each in witnesses if each.is_like(witnesses[0])]
    for guess in _guesses(witnesses) if len(witnesses) >= _FEWEST_WITNESSES else ():
        with suppress(Raised):
            for pattern in guess(witnesses[0]):
                if _is_confirmed(pattern, witnesses):
                    return pattern.sentence
    return ""


def _is_confirmed(pattern: Pattern, witnesses: Sequence[Witness]) -> bool:
    count = 0
    for each in witnesses:
        if (holds := pattern.holds(each)) is False:
            return False
        count += bool(holds)
    return count >= _FEWEST_WITNESSES


def _guesses(witnesses: Sequence[Witness]) -> Iterator[Callable[[Witness], Iterator[Pattern]]]:
    """The most telling first, and those that call the kernel last."""
    first = witnesses[0]
    is_gradient = first.key[0] is Part.GRADIENT and first.problem
    yield partial(_constant_factor, witnesses)
    if is_gradient:
        yield from (_other_tensors, _other_cotangents, _other_options)
    if is_gradient and first.kernel:
        yield _random_backward
    yield _blocks
    if is_gradient and first.kernel:
        yield from (terms.of_backward, terms.of_forward)
    yield from (partial(_varying_factor, witnesses), _edges)
    if is_gradient and first.kernel:
        yield _lost_contributions


def _factor_of(witness: Witness) -> complex | None:
    truth, got = witness.truth.flatten(), witness.got.flatten()
    factor = (torch.vdot(truth, got) / truth.norm() ** 2).item()
    return factor if witness.agree(got, factor * truth) else None


def _constant_factor(witnesses: Sequence[Witness], first: Witness) -> Iterator[Pattern]:
    is_alone = first.key[0] is Part.GRADIENT and axes.USED in first.case.effective
    used = ", ".join(f"`{each}`" for each in first.case.cotangents)
    zero = f"It drops the cotangent of {used}." if is_alone else "It is all zero."
    yield Pattern(zero, lambda w: not w.got.any())
    yield Pattern("It has the wrong sign.", lambda w: w.agree(w.got, -w.truth))
    if factor := _factor_of(first):
        is_constant = len({each.case.describe() for each in witnesses}) > 1
        words = "a constant factor, " * is_constant + _shown(factor)
        yield Pattern(
            f"It is the true value times {words}.", lambda w: w.agree(w.got, factor * w.truth)
        )


def _varying_factor(witnesses: Sequence[Witness], first: Witness) -> Iterator[Pattern]:
    factors = [_factor_of(each) for each in witnesses]
    if None in factors:
        return
    by_shape: dict[str, set[str]] = {}
    for each, factor in zip(witnesses, factors, strict=True):
        shapes = "; ".join(f"{k} {tuple(v.shape)}" for k, v in list(each.case.inputs.items())[:3])
        by_shape.setdefault(shapes, set()).add(_shown(factor or 0))
    how = "changes from case to case"
    if all(len(each) == 1 for each in by_shape.values()) and 1 < len(by_shape) < len(witnesses):
        listed = [f"{min(each)} at {shapes}" for shapes, each in by_shape.items()]
        how = f"depends on the shapes: {', and '.join(listed[:2])}"
    elif any(each.truth.count_nonzero() < 3 for each in witnesses):
        return  # any one number is a multiple of another
    yield Pattern(f"It is the true value times a factor that {how}.", lambda _: True)


def _shown(factor: complex) -> str:
    if abs(factor - 1) < 0.01:
        return f"1 + {number(factor - 1, 2)}".replace("+ -", "- ")
    return number(factor if abs(factor.imag) > 1e-6 * abs(factor) else factor.real, 3)


def _other_tensors(first: Witness) -> Iterator[Pattern]:
    name = first.key[1]

    def is_gradient_of(other: str, witness: Witness) -> bool | None:
        if witness.case.inputs[other].shape != witness.got.shape:
            return None
        return witness.agree(witness.got, witness.gradient(other))

    def is_swapped(other: str, witness: Witness) -> bool | None:
        theirs = witness.answer.gradients.get(other)
        return witness.agree(theirs, witness.truth) and is_gradient_of(other, witness)

    def is_transposed(witness: Witness) -> bool:
        truth = witness.truth
        return truth.ndim >= 2 and witness.agree(witness.got, truth.mT.reshape(truth.shape))

    alike = [
        k for k in first.case.wrt if k != name and first.case.inputs[k].shape == first.got.shape
    ]
    for other in alike[:3]:
        sentence = f"It is the gradient of `{other}`"
        yield Pattern(f"{sentence}: the two are swapped.", partial(is_swapped, other))
        yield Pattern(f"{sentence}.", partial(is_gradient_of, other))
    yield Pattern(
        f"It holds the values of `{name}` itself.", lambda w: w.agree(w.got, w.case.inputs[name])
    )
    yield Pattern("Its entries are in transposed order.", is_transposed)
    if first.truth.is_complex():
        yield Pattern("It lacks a conjugate.", lambda w: w.agree(w.got, w.truth.conj()))
        yield Pattern("It lacks a conjugate.", _is_of_conjugates)


def _is_of_conjugates(witness: Witness) -> bool:
    inputs = {name: each.conj().resolve_conj() for name, each in witness.case.inputs.items()}
    return witness.agree(witness.got, witness.gradient(witness.key[1], inputs=inputs))


def _other_cotangents(first: Witness) -> Iterator[Pattern]:
    def is_for(change: Callable[[str, torch.Tensor], torch.Tensor], witness: Witness) -> bool:
        cotangents = {name: change(name, each) for name, each in witness.case.cotangents.items()}
        return witness.agree(witness.got, witness.gradient(witness.key[1], cotangents))

    def first_entry(_: str, each: torch.Tensor) -> torch.Tensor:
        return each.flatten()[:1].expand(each.numel()).view(each.shape)

    def without(output: str, name: str, each: torch.Tensor) -> torch.Tensor:
        return each * (name != output)

    yield Pattern("It ignores the cotangent.", partial(is_for, lambda _, e: torch.ones_like(e)))
    yield Pattern("It uses the first entry of the cotangent for all.", partial(is_for, first_entry))
    for output in first.case.cotangents if len(first.answer.outputs) > 1 else ():
        sentence = f"It drops the cotangent of `{output}`."
        yield Pattern(sentence, partial(is_for, partial(without, output)))


def _other_options(first: Witness) -> Iterator[Pattern]:
    def is_for(name: str, usual: object, witness: Witness) -> bool:
        case, context = witness.case, witness.evaluation.context
        other = replace(case, call=replace(case.call, template=case.call.template | {name: usual}))
        gradients = context.problem(other, 0).truth.gradients
        return witness.agree(witness.got, gradients.get(witness.key[1]))

    for name, usual in first.case.call.draw.guessed_options.items():
        if name in first.case.call.template:
            sentence = f"It is the gradient for {name}={usual!r}: the backward ignores `{name}`."
            yield Pattern(sentence, partial(is_for, name, usual))


def _random_backward(first: Witness) -> Iterator[Pattern]:
    def after_seeding(witness: Witness, seed: int) -> torch.Tensor:
        kernel, case = witness.kernel, witness.case
        assert kernel
        outputs, pullback = kernel.vjp(kernel.copies(case.inputs), case.wrt)
        seed_generators(seed, kernel.device)
        found = pullback({k: v.to(outputs[k], copy=True) for k, v in case.cotangents.items()})
        got = found[witness.key[1]]
        return torch.zeros_like(witness.got) if got is None else widen(got)

    def draws(witness: Witness) -> bool:
        """By enough to account for the error, as a stochastic rounding would not."""
        one = after_seeding(witness, 0)
        others = (after_seeding(witness, 1 + each) for each in range(_RESEEDINGS))
        differs = any((each - one).abs().max() > witness.error / 4 for each in others)
        return differs and witness.agree(one, after_seeding(witness, 0))

    advice = "After one and the same forward, it changes with the state of the generator."
    yield Pattern(f"The backward draws random numbers. {advice}", draws)


def _wrong_slices(witness: Witness, axis: int) -> list[int]:
    slices = witness.wrong.movedim(axis, 0).reshape(witness.got.shape[axis], -1)
    return slices.any(1).nonzero().flatten().tolist()


def _blocks(first: Witness) -> Iterator[Pattern]:
    def lies_in(axis: int, start: int, stop: int, witness: Witness) -> bool | None:
        if witness.got.shape != first.got.shape:
            return None  # a longer axis has its last block elsewhere
        is_inside = all(start <= each < stop for each in _wrong_slices(witness, axis))
        return is_inside and not (zeros and witness.got[witness.wrong].any())

    zeros = "" if first.got[first.wrong].any() else " The wrong entries are zero."
    for axis, extent in enumerate(first.got.shape):
        start, *_, last = 2 * _wrong_slices(first, axis)
        if start >= 4 and start % 4 == 0 and last == extent - 1 and extent - start <= start:
            where = f"entries from {start} on, along axis {axis}.{zeros}"
            holds = partial(lies_in, axis, start, extent)
            yield Pattern(f"Only the tail block is wrong: {where}", holds)
        if start == 0 and last + 1 < extent and last >= 15 and (last + 1) % 16 == 0:
            where = f"entries from {last + 1} on, along axis {axis}.{zeros}"
            yield Pattern(
                f"Only the last block is right: {where}", partial(lies_in, axis, 0, last + 1)
            )


def _edges(first: Witness) -> Iterator[Pattern]:
    def lies_at(axis: int, end: int, witness: Witness) -> bool | None:
        if witness.got.ndim != first.got.ndim or (extent := witness.got.shape[axis]) < 3:
            return None
        return _wrong_slices(witness, axis) == [end % extent]

    for axis in range(first.got.ndim):
        for word, end in (("first", 0), ("last", -1)):
            sentence = f"Only the {word} entries along axis {axis} are wrong."
            yield Pattern(sentence, partial(lies_at, axis, end))
    yield Pattern("Where it is wrong, it is zero.", lambda w: not w.got[w.wrong].any())
    yield Pattern(
        "One entry is wrong.",
        lambda w: bool(w.wrong.sum() == 1) if w.truth.count_nonzero() > 2 else None,
    )


def _lost_contributions(first: Witness) -> Iterator[Pattern]:
    def holds(witness: Witness) -> bool | None:
        cotangents = witness.case.cotangents
        is_alike = witness.got.shape == first.got.shape
        if not is_alike or sum(e.numel() for e in cotangents.values()) > _MOST_COTANGENT_ENTRIES:
            return None
        heeded = {name: _heeded(witness, name) for name in cotangents}
        return witness.agree(witness.got, witness.gradient(witness.key[1], heeded))

    sentence = "Contributions are lost: certain entries of the cotangent never reach it."
    yield Pattern(sentence, holds)


def _heeded(witness: Witness, output: str) -> torch.Tensor:
    """The output's cotangent, with zeros for the entries that the kernel's gradient ignores."""
    assert witness.kernel
    heeded = witness.case.cotangents[output].flatten().clone()
    for position in range(len(heeded)):
        alone: Tensors = {k: v.new_zeros(v.shape) for k, v in witness.case.cotangents.items()}
        alone[output].view(-1)[position] = 1
        heeded[position] *= bool(witness.rerun(witness.kernel, alone).any())
    return heeded.view(witness.case.cotangents[output].shape)
