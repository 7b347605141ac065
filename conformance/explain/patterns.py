"""Recognising the pattern of an error, which often names its cause.

Each function here yields guesses from the smallest case. A guess is then tested in other cases.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import permutations, product

import torch

from conformance.boundary import Raised
from conformance.dtypes import widen
from conformance.execution.isolation import seed_generators
from conformance.explain import terms
from conformance.explain.wrong_tensor import ErrorPattern, WrongTensor
from conformance.generator import axes
from conformance.trees import Tensors

PATTERNLESS = ("memory", "precision")  # checks whose errors follow no formula
_FEWEST_CASES = 2  # in which a pattern must hold
_MOST_INPUTS = 3  # that are named in a sentence, or tried for a swap
_MOST_COTANGENT_ENTRIES = 40  # each costs a call
_MOST_PAIRS = 12  # of inputs that may have been mixed up
_RESEEDINGS = 4
_SMALLEST_BLOCK = 4  # block sizes are taken to be multiples of this
_NEAR_ONE = 0.01  # a factor so near is shown as "1 + ..."
_NEARLY_REAL = 1e-6  # a factor's imaginary part is left out below this share


def rounded(value: complex, digits: int = 4) -> str:
    """Return a real or complex number as a message shows it."""
    value = complex(value)
    real = f"{value.real:.{digits}g}"
    return f"({real}{value.imag:+.{digits}g}j)" if value.imag else real


def describe_pattern(tensors: Sequence[WrongTensor]) -> str:
    """Return the sentence of the first pattern that holds in several cases and fails in none."""
    tensors = [wrong for wrong in tensors if wrong.can_test_patterns_of(tensors[0])]
    if len(tensors) < _FEWEST_CASES:
        return ""
    for guesses in _guesses(tensors):
        with suppress(Raised):
            for pattern in guesses:
                if _is_confirmed(pattern, tensors):
                    return pattern.sentence
    return ""


def _is_confirmed(pattern: ErrorPattern, tensors: Sequence[WrongTensor]) -> bool:
    confirmations = 0
    for wrong in tensors:
        holds = pattern.holds(wrong)
        if holds is False:
            return False
        if holds:
            confirmations += 1
    return confirmations >= _FEWEST_CASES


def _guesses(tensors: Sequence[WrongTensor]) -> Iterator[Iterator[ErrorPattern]]:
    """Yield the guesses of each kind: the most specific first, and those that cost calls late."""
    first = tensors[0]
    has_oracle = first.is_gradient and first.problem is not None
    can_rerun = has_oracle and first.kernel is not None
    yield _constant_factor(tensors)
    yield _transposition()
    if has_oracle:
        yield _mixed_up_gradients(first)
        yield _missing_conjugate(first)
        yield _misread_cotangents(first)
        yield _ignored_options(first)
        yield _mixed_up_inputs(first)
    if can_rerun:
        yield _random_backward()
    yield _tail_block(first)
    if can_rerun:
        yield terms.of_backward(first)
        yield terms.of_forward(first)
    yield _factor_of_shapes(tensors)
    yield _edges(first)
    if can_rerun:
        yield _lost_contributions()


# Factors


def _constant_factor(tensors: Sequence[WrongTensor]) -> Iterator[ErrorPattern]:
    first, if_zero = tensors[0], "It is all zero."
    if first.is_gradient and axes.USED in first.case.effective:
        outputs = ", ".join(f"`{name}`" for name in first.case.cotangents)
        if_zero = f"It drops the cotangent of {outputs}."
    yield ErrorPattern(if_zero, lambda wrong: not wrong.got.any())
    yield ErrorPattern("It has the wrong sign.", lambda wrong: wrong.equals(-wrong.truth))
    if factor := _factor_of(first):
        shown = _factor_text(factor)
        if len({wrong.case.describe() for wrong in tensors}) > 1:
            shown = f"a constant factor, {shown}"
        sentence = f"It is the true value times {shown}."
        yield ErrorPattern(sentence, lambda wrong: wrong.equals(factor * wrong.truth))


def _factor_of_shapes(tensors: Sequence[WrongTensor]) -> Iterator[ErrorPattern]:
    """Yield a pattern if cases of equal shapes share a factor, and other shapes have others."""
    factors_by_shapes: dict[str, set[str]] = {}
    for wrong in tensors:
        if (factor := _factor_of(wrong)) is None:
            return
        inputs = list(wrong.case.inputs.items())[:_MOST_INPUTS]
        shapes = "; ".join(f"{name} {tuple(tensor.shape)}" for name, tensor in inputs)
        factors_by_shapes.setdefault(shapes, set()).add(_factor_text(factor))
    is_consistent = all(len(factors) == 1 for factors in factors_by_shapes.values())
    if is_consistent and 1 < len(factors_by_shapes) < len(tensors):
        one, other, *_ = [f"{min(texts)} at {key}" for key, texts in factors_by_shapes.items()]
        sentence = "It is the true value times a factor that depends on the shapes"
        yield ErrorPattern(f"{sentence}: {one}, and {other}.", lambda _: True)


def _factor_of(wrong: WrongTensor) -> complex | None:
    """Return the number by which the truth must be multiplied to give the tensor, if any."""
    truth, got = wrong.truth.flatten(), wrong.got.flatten()
    factor = (torch.vdot(truth, got) / truth.norm() ** 2).item()
    return factor if wrong.agree(got, factor * truth) else None


def _factor_text(factor: complex) -> str:
    if abs(factor - 1) < _NEAR_ONE:
        return f"1 + {rounded(factor - 1, 2)}".replace("+ -", "- ")
    return rounded(factor if abs(factor.imag) > _NEARLY_REAL * abs(factor) else factor.real, 3)


# The right tensor in another order, and the right gradient of another call


def _transposition() -> Iterator[ErrorPattern]:
    def holds(wrong: WrongTensor) -> bool:
        return wrong.got.ndim >= 2 and wrong.equals(wrong.truth.mT.reshape(wrong.got.shape))

    yield ErrorPattern("It holds the transpose of the true value.", holds)


def _mixed_up_gradients(first: WrongTensor) -> Iterator[ErrorPattern]:
    def holds(relation: Callable[..., bool], other: str, wrong: WrongTensor) -> bool | None:
        theirs = wrong.answer.gradients.get(other)
        if theirs is None or theirs.shape != wrong.got.shape:
            return None
        return relation(wrong, theirs.to(wrong.got), wrong.true_gradient(other).to(wrong.got))

    def is_theirs(wrong: WrongTensor, _: torch.Tensor, truth: torch.Tensor) -> bool:
        return wrong.equals(truth)

    def is_swapped(wrong: WrongTensor, got: torch.Tensor, truth: torch.Tensor) -> bool:
        return wrong.equals(truth) and wrong.agree(got, wrong.truth)

    def has_right_sum(wrong: WrongTensor, got: torch.Tensor, truth: torch.Tensor) -> bool:
        are_opposite = wrong.agree(-truth, wrong.truth)  # as for `a - b`, whatever is wrong
        return not are_opposite and wrong.equals(wrong.truth + truth - got)

    sentences = {
        is_swapped: "It is the gradient of `{}`: the two are swapped.",
        is_theirs: "It equals the true gradient of `{}`.",
        has_right_sum: "The gradient of `{}` has the opposite error: the sum of the two is right.",
    }
    others = [name for name in first.case.wrt if name != first.name]
    same_shape = [name for name in others if first.case.inputs[name].shape == first.got.shape]
    for (relation, sentence), other in product(sentences.items(), same_shape[:_MOST_INPUTS]):
        yield ErrorPattern(sentence.format(other), partial(holds, relation, other))


def _mixed_up_inputs(first: WrongTensor) -> Iterator[ErrorPattern]:
    def is_for(sources: dict[str, str], wrong: WrongTensor) -> bool | None:
        inputs, saved = wrong.case.inputs, _may_be_saved(wrong)
        if not all(_can_stand_in(saved, source, name) for name, source in sources.items()):
            return None
        misread = inputs | {name: saved[source] for name, source in sources.items()}
        return wrong.equals(wrong.true_gradient(wrong.name, inputs=misread))

    inputs, saved = first.case.inputs, _may_be_saved(first)
    pairs = [*permutations(inputs, 2), *product(sorted(saved.keys() - inputs.keys()), inputs)]
    pairs = [pair for pair in pairs if _can_stand_in(saved, *pair)][:_MOST_PAIRS]
    sentence = "It is what the right formula gives with"
    for position, (one, other) in enumerate(pairs):
        claim = f"{sentence} `{one}` in place of `{other}`."
        yield ErrorPattern(claim, partial(is_for, {other: one}))
        if (other, one) in pairs[:position]:  # each has now been tried in place of the other
            claim = f"{sentence} `{other}` and `{one}` exchanged."
            yield ErrorPattern(claim, partial(is_for, {one: other, other: one}))


def _may_be_saved(wrong: WrongTensor) -> Tensors:
    """Return the outputs and the inputs, which a backward may take for one another."""
    return wrong.evaluation.seen.answer.outputs | wrong.case.inputs


def _can_stand_in(tensors: Tensors, source: str, name: str) -> bool:
    """Return whether one tensor has the form of another. A constant one would prove nothing."""
    one, other = tensors.get(source), tensors.get(name)
    if one is None or other is None or (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    return one.is_floating_point() and bool((one != one.flatten()[:1]).any())


def _missing_conjugate(first: WrongTensor) -> Iterator[ErrorPattern]:
    def is_for_conjugated_inputs(wrong: WrongTensor) -> bool:
        inputs = {name: tensor.conj().resolve_conj() for name, tensor in wrong.case.inputs.items()}
        return wrong.equals(wrong.true_gradient(wrong.name, inputs=inputs))

    if first.truth.is_complex():
        yield ErrorPattern("It lacks a conjugate.", lambda wrong: wrong.equals(wrong.truth.conj()))
        yield ErrorPattern("It lacks a conjugate.", is_for_conjugated_inputs)


def _misread_cotangents(first: WrongTensor) -> Iterator[ErrorPattern]:
    def is_for(misread: Callable[[str, torch.Tensor], torch.Tensor], wrong: WrongTensor) -> bool:
        cotangents = {name: misread(name, tensor) for name, tensor in wrong.case.cotangents.items()}
        return wrong.equals(wrong.true_gradient(wrong.name, cotangents))

    def as_ones(_: str, cotangent: torch.Tensor) -> torch.Tensor:
        return torch.ones_like(cotangent)

    def as_first_entry(_: str, cotangent: torch.Tensor) -> torch.Tensor:
        return cotangent.flatten()[:1].expand(cotangent.numel()).view(cotangent.shape)

    def dropping(dropped: str, name: str, cotangent: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(cotangent) if name == dropped else cotangent

    yield ErrorPattern("It ignores the cotangent.", partial(is_for, as_ones))
    sentence = "It uses the first entry of the cotangent for all."
    yield ErrorPattern(sentence, partial(is_for, as_first_entry))
    if len(first.answer.outputs) > 1:
        for output in first.case.cotangents:
            sentence = f"It drops the cotangent of `{output}`."
            yield ErrorPattern(sentence, partial(is_for, partial(dropping, output)))


def _ignored_options(first: WrongTensor) -> Iterator[ErrorPattern]:
    def is_for(option: str, usual: object, wrong: WrongTensor) -> bool:
        call = replace(wrong.case.call, template=wrong.case.call.template | {option: usual})
        problem = wrong.evaluation.context.problem(replace(wrong.case, call=call), 0)
        return wrong.equals(problem.truth.gradients.get(wrong.name))

    for name, usual in first.case.call.draw.guessed_options.items():
        if name in first.case.call.template:
            sentence = f"It is the gradient for {name}={usual!r}: the backward ignores `{name}`."
            yield ErrorPattern(sentence, partial(is_for, name, usual))


def _random_backward() -> Iterator[ErrorPattern]:
    def gradient_under(seed: int, wrong: WrongTensor) -> torch.Tensor:
        """Return the gradient when the generators are seeded between forward and backward."""
        kernel, case = wrong.kernel, wrong.case
        assert kernel
        outputs, pullback = kernel.vjp(kernel.copies(case.inputs), case.wrt)
        seed_generators(seed, kernel.device)
        cotangents = {
            name: cotangent.to(outputs[name], copy=True)
            for name, cotangent in case.cotangents.items()
        }
        gradient = pullback(cotangents)[wrong.name]
        return torch.zeros_like(wrong.got) if gradient is None else widen(gradient)

    def depends_on_seed(wrong: WrongTensor) -> bool:
        """Return whether the seed moves it by much of the error, as random rounding would not."""
        gradient = gradient_under(0, wrong)
        others = (gradient_under(seed, wrong) for seed in range(1, 1 + _RESEEDINGS))
        differs = any((other - gradient).abs().max() > wrong.error / 4 for other in others)
        return differs and wrong.agree(gradient, gradient_under(0, wrong))

    evidence = "After one and the same forward, it changes with the state of the generator."
    yield ErrorPattern(f"The backward draws random numbers. {evidence}", depends_on_seed)


def _lost_contributions() -> Iterator[ErrorPattern]:
    def holds(wrong: WrongTensor) -> bool | None:
        cotangents = wrong.case.cotangents
        entries = sum(cotangent.numel() for cotangent in cotangents.values())
        if entries > _MOST_COTANGENT_ENTRIES:
            return None
        used = {output: _used_entries(wrong, output) for output in cotangents}
        return wrong.equals(wrong.true_gradient(wrong.name, used))

    sentence = "Contributions are lost: certain entries of the cotangent never reach it."
    yield ErrorPattern(sentence, holds)


def _used_entries(wrong: WrongTensor, output: str) -> torch.Tensor:
    """Return an output's cotangent, with zeros for the entries that the kernel ignores."""
    assert wrong.kernel
    cotangents = wrong.case.cotangents
    used = cotangents[output].flatten().clone()
    for position in range(len(used)):
        one_hot: Tensors = {name: like.new_zeros(like.shape) for name, like in cotangents.items()}
        one_hot[output].view(-1)[position] = 1
        if not wrong.rerun(wrong.kernel, one_hot).any():
            used[position] = 0
    return used.view(cotangents[output].shape)


# Where the wrong entries lie


def _wrong_indices(wrong: WrongTensor, axis: int) -> list[int]:
    """Return the indices along an axis at which some entry is wrong."""
    slices = wrong.wrong_entries.movedim(axis, 0).reshape(wrong.got.shape[axis], -1)
    return slices.any(1).nonzero().flatten().tolist()


def _is_zero_where_wrong(wrong: WrongTensor) -> bool:
    return not wrong.got[wrong.wrong_entries].any()


def _tail_block(first: WrongTensor) -> Iterator[ErrorPattern]:
    is_zero = _is_zero_where_wrong(first)

    def starts_at(axis: int, start: int, wrong: WrongTensor) -> bool | None:
        if wrong.got.ndim != first.got.ndim:
            return None
        if wrong.got.shape != first.got.shape:  # its last block lies elsewhere
            last = wrong.got.shape[axis] - 1
            is_one_entry = _wrong_indices(wrong, axis) == [last] and last % _SMALLEST_BLOCK
            return False if is_one_entry else None
        is_in_tail = min(_wrong_indices(wrong, axis)) >= start
        return is_in_tail and (not is_zero or _is_zero_where_wrong(wrong))

    zeros = " The wrong entries are zero." if is_zero else ""
    for axis, extent in enumerate(first.got.shape):
        indices = _wrong_indices(first, axis)
        start, reaches_end = indices[0], indices[-1] == extent - 1
        if reaches_end and start % _SMALLEST_BLOCK == 0 and start >= extent / 2:
            sentence = f"Only the tail block is wrong: entries from {start} on, along axis {axis}."
            yield ErrorPattern(sentence + zeros, partial(starts_at, axis, start))


def _edges(first: WrongTensor) -> Iterator[ErrorPattern]:
    def lies_at(axis: int, edge: int, wrong: WrongTensor) -> bool | None:
        if wrong.got.ndim != first.got.ndim or wrong.got.shape[axis] <= 2:
            return None  # every entry of so short an axis is at an edge
        return _wrong_indices(wrong, axis) == [edge % wrong.got.shape[axis]]

    for axis in range(first.got.ndim):
        for word, edge in (("first", 0), ("last", -1)):
            sentence = f"Only the {word} entries along axis {axis} are wrong."
            yield ErrorPattern(sentence, partial(lies_at, axis, edge))
    yield ErrorPattern("Where it is wrong, it is zero.", _is_zero_where_wrong)
