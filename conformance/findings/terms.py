"""Finding the one term that a backward gets wrong, by changing one primitive at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from conformance.dtypes import is_inexact, widen
from conformance.execution.dispatch import (
    Interceptor,
    decomposition_of,
    is_mutating,
    is_plain,
    tensors_in,
)
from conformance.execution.function import Function, Pullback, promote, require_outputs
from conformance.execution.transforms import Transformed
from conformance.findings.location import running_line
from conformance.findings.witness import Pattern, Witness
from conformance.oracles.differences import flat, moved
from conformance.oracles.numerical import signed_direction
from conformance.trees import Tensors

_SUMS = {"add": "+", "add_": "+=", "sub": "-", "sub_": "-=", "rsub": "-"}
_MOST_SUMS, _MOST_VALUES = 12, 32  # each costs a call or two
_STEP = 2.0**-23  # of one-sided differences in float64
_CLOSE = 1e-4
# By how many times the term the truth exceeds the kernel's answer.
_SLIPS = {1: "A term is missing", 2: "A term has the wrong sign", -1: "A term is counted twice"}


class _Sums(Interceptor):
    """Lists the sums that a backward's own lines take, and scales an operand of one."""

    def __init__(self, number: int = -1, side: int = 0, factor: float = 1.0) -> None:
        super().__init__()
        self.found: list[tuple[str, str, bool]] = []  # primitive, line, and if it adds a number
        self._number, self._side, self._factor = number, side, factor

    def intercept(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        is_sum = name in _SUMS and any(is_inexact(each.dtype) for each in tensors_in(args))
        if is_sum and (line := running_line()):
            if len(self.found) == self._number:
                args = list(args)
                if self._side == 0 and is_mutating(primitive):
                    self.run(args[0].mul_, self._factor)
                else:
                    args[self._side] = self.run(lambda: args[self._side] * self._factor)
            self.found.append((name, line, not torch.is_tensor(args[1])))
        return self.run(primitive, *args, **kwargs)


class _InBackward(Transformed):
    def __init__(self, function: Function, mode: Interceptor) -> None:
        super().__init__(function)
        self._mode = mode

    def vjp(self, inputs: Tensors, wrt: Any, seed: int | None = None) -> tuple[Tensors, Pullback]:
        outputs, pullback = self.function.vjp(inputs, wrt, seed)
        pullback.scopes += (self._mode.active,)
        return outputs, pullback


def of_backward(first: Witness) -> Iterator[Pattern]:
    """An operand of one of its sums, which has the wrong sign or weight, or should not be there."""

    def with_sums(witness: Witness, sums: _Sums) -> torch.Tensor:
        assert witness.kernel
        return witness.rerun(_InBackward(witness.kernel, sums))

    def cures(number: int, side: int, factor: float, witness: Witness) -> bool | None:
        got = with_sums(witness, sums := _Sums(number, side, factor))
        return witness.agree(got, witness.truth) if sums.found == listed.found else None

    with_sums(first, listed := _Sums())
    # The last are the outermost, whose terms a reader knows as such.
    for number, (name, line, has_constant) in reversed(list(enumerate(listed.found))[-_MOST_SUMS:]):
        for side in (1, 0):
            rest = with_sums(first, _Sums(number, side, 0.0))
            term = first.got - rest
            fitted = ((flat(term) @ flat(first.truth - rest)) / flat(term).square().sum()).item()
            if not first.agree(rest + fitted * term, first.truth):
                continue
            factor = float(f"{round(fitted, 6):.6g}")
            which = "right" if side != (name == "rsub") else "left"
            if has_constant:  # `3 + x` arrives as `x + 3`
                which = "constant" if side else "tensor"
            operand = f"the {which} operand of a `{_SUMS[name]}` at {line}"
            cure = f"A term has the wrong coefficient: multiplying {operand} by {factor:.4g}"
            if abs(factor + 1) < _CLOSE:
                cure = f"A term has the wrong sign: negating {operand}"
            elif abs(factor) < _CLOSE:
                cure = f"It has a term too many: leaving out {operand}"
            sentence = f"{cure} makes it right."
            yield Pattern(sentence, partial(cures, number, side, factor))


class _Value(NamedTuple):
    """A tensor that a forward computes, or that it hands to a primitive of several operands."""

    name: str
    line: str
    is_operand: bool


class _Values(Interceptor):
    """Lists the values of a forward, and holds one where it was, so that nothing flows through."""

    def __init__(self, opens: bool, number: int = -1, held: torch.Tensor | None = None) -> None:
        super().__init__()
        self.found: list[_Value] = []
        self.tensors: list[torch.Tensor] = []
        self._opens, self._number, self._held = opens, number, held
        self._inside = ""  # the fused primitive whose decomposition is running

    def intercept(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        is_simple = torch.Tag.pointwise in primitive.tags and torch.Tag.core in primitive.tags
        steps = None if is_simple or is_mutating(primitive) else decomposition_of(primitive)
        if primitive.is_view:
            return self.run(primitive, *args, **kwargs)
        if self._opens and not self._inside:
            return (
                self._open(name, steps, args, kwargs)
                if steps
                else self.run(primitive, *args, **kwargs)
            )
        title = f"`{name.strip('_')}`" + f" inside `{self._inside}`" * bool(self._inside)
        places = [i for i, each in enumerate(args) if _is_floating(each)]
        args = list(args)
        for place in places[is_mutating(primitive) :] if len(places) > 1 else ():
            operand = f"operand {place + 1} of {title}"
            if self._note(operand, args[place], is_operand=True):
                args[place] = self._held
        result = self.run(primitive, *args, **kwargs)
        for each in filter(_is_floating, tensors_in(result)):
            if self._note(title, each, is_operand=False):
                self.run(each.copy_, self._held)
        return result

    def _open(self, name: str, steps: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self._inside = name.strip("_")
        try:
            with self:
                return self.run(steps, *args, **kwargs)
        finally:
            self._inside = ""

    def _note(self, name: str, tensor: torch.Tensor, is_operand: bool) -> bool:
        """Whether it is the one to hold."""
        self.found.append(_Value(name, running_line(), is_operand))
        self.tensors.append(tensor.clone())
        return len(self.found) - 1 == self._number


def _is_floating(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and is_plain(value) and is_inexact(value.dtype)


@dataclass
class _Slopes:
    """Of the forward along one direction: how much of the slope flows through each value."""

    witness: Witness
    opens: bool  # it looks inside fused primitives, and nowhere else

    def __post_init__(self) -> None:
        witness, name = self.witness, self.witness.key[1]
        assert witness.problem
        self._function = witness.problem.model
        point = promote(witness.case.inputs, self._function.precision)
        direction = signed_direction(point, [name], witness.case.recipe.seed % 2**16)
        self._ahead = moved(point, direction, _STEP)
        self.centre, self.moved = _Values(self.opens), _Values(self.opens)
        self._level(point, self.centre)
        self._free = self._level(self._ahead, self.moved)
        self._gap = (flat(witness.truth - witness.got) @ direction[name]).item()

    def _level(self, inputs: Tensors, mode: _Values) -> float:
        inputs, cotangents = self._function.copies(inputs), self.witness.case.cotangents
        with mode.active():
            outputs = self._function(inputs)
        require_outputs(outputs, cotangents)
        pairs = ((widen(outputs[name]), each) for name, each in cotangents.items())
        return sum((flat(output) @ flat(each.to(output))).item() for output, each in pairs)

    def moving(self) -> list[int]:
        pairs = enumerate(zip(self.centre.tensors, self.moved.tensors, strict=False))
        return [i for i, (a, b) in pairs if a.shape == b.shape and not torch.equal(a, b)]

    def slip(self, number: int) -> int | None:
        """The key in `_SLIPS` that accounts for the whole error with this value's term."""
        held = _Values(self.opens, number, self.centre.tensors[number])
        term = (self._free - self._level(self._ahead, held)) / _STEP
        return next(
            (k for k in _SLIPS if abs(k * term - self._gap) < _CLOSE * abs(self._gap)), None
        )


def of_forward(first: Witness) -> Iterator[Pattern]:
    """A path through the forward whose share of the chain rule is missing, negated or doubled."""
    assert first.problem
    if first.problem.oracle_roundoff > _STEP**2:
        return
    is_own = first.problem.is_own

    def holds(known: _Slopes, number: int, slip: int, witness: Witness) -> bool | None:
        slopes = known if witness is first else _Slopes(witness, known.opens)
        return slopes.slip(number) == slip if slopes.centre.found == known.centre.found else None

    for opens in (False, True):
        slopes = _Slopes(first, opens)
        values = slopes.centre.found
        numbers = sorted(slopes.moving(), key=lambda each: values[each].is_operand)
        slips = {each: slopes.slip(each) for each in numbers[:_MOST_VALUES]}
        for slip, claim in _SLIPS.items():
            chain = [each for each in slips if slips[each] == slip]
            chain = [each for each in chain if not values[each].is_operand] or chain[:1]
            if chain:
                names = list(dict.fromkeys(values[each].name for each in chain))[:4]
                where = f", at {line}" if (line := values[chain[0]].line) else ""
                sentence = f"{claim}: the one that flows through {' and '.join(names)}"
                sentence += f" in the {'forward' if is_own else 'reference'}{where}."
                yield Pattern(sentence, partial(holds, slopes, chain[0], slip))
