"""Finding the one term that a backward gets wrong, by changing one primitive at a time.

`of_backward` scales each operand of each sum in the backward, to see whether that cures it.
`of_forward` needs no sight of the backward. It holds each value of the forward still, which takes
the term that flows through it out of the slope, and compares that term with the error.
"""

from collections.abc import Iterator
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
from conformance.explain.location import running_line
from conformance.explain.wrong_tensor import ErrorPattern, WrongTensor
from conformance.oracles.differences import flat, moved
from conformance.oracles.numerical import signed_direction
from conformance.trees import Tensors

_SUM_SYMBOLS = {"add": "+", "add_": "+=", "sub": "-", "sub_": "-=", "rsub": "-"}
_MOST_SUMS, _MOST_VALUES = 12, 32  # that are tried; each costs a call or two
_MOST_NAMES = 4  # of values, in one sentence
_STEP = 2.0**-23  # of one-sided differences in float64
_CLOSE = 1e-4  # the relative difference within which two numbers count as equal
# By how many times the term the truth exceeds the kernel's answer.
_MISTAKES = {1: "A term is missing", 2: "A term has the wrong sign", -1: "A term is counted twice"}


class _Sum(NamedTuple):
    """An addition or subtraction on one of the backward's own lines."""

    primitive: str
    line: str
    has_constant: bool  # one operand is a Python number


class _SumScaler(Interceptor):
    """An interceptor that lists a backward's sums, and can scale one operand of one of them."""

    def __init__(self, position: int | None = None, operand: int = 0, factor: float = 1.0) -> None:
        super().__init__()
        self.sums: list[_Sum] = []
        self._position, self._operand, self._factor = position, operand, factor

    def intercept(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        is_sum = name in _SUM_SYMBOLS and any(is_inexact(arg.dtype) for arg in tensors_in(args))
        if is_sum and (line := running_line()):
            if len(self.sums) == self._position:
                args = list(args)
                if self._operand == 0 and is_mutating(primitive):
                    self.run(args[0].mul_, self._factor)
                else:
                    args[self._operand] = self.run(lambda: args[self._operand] * self._factor)
            self.sums.append(_Sum(name, line, has_constant=not torch.is_tensor(args[1])))
        return self.run(primitive, *args, **kwargs)


class _InterceptedInBackward(Transformed):
    """A function whose backward, but not its forward, runs under an interceptor."""

    def __init__(self, function: Function, interceptor: Interceptor) -> None:
        super().__init__(function)
        self._interceptor = interceptor

    def vjp(self, inputs: Tensors, wrt: Any, seed: int | None = None) -> tuple[Tensors, Pullback]:
        outputs, pullback = self.function.vjp(inputs, wrt, seed)
        pullback.scopes += (self._interceptor.active,)
        return outputs, pullback


def of_backward(first: WrongTensor) -> Iterator[ErrorPattern]:
    """Yield a pattern for each operand of a sum that some other coefficient would cure."""

    def gradient_under(scaler: _SumScaler, wrong: WrongTensor) -> torch.Tensor:
        assert wrong.kernel
        return wrong.rerun(_InterceptedInBackward(wrong.kernel, scaler))

    def cures(position: int, operand: int, factor: float, wrong: WrongTensor) -> bool | None:
        scaler = _SumScaler(position, operand, factor)
        gradient = gradient_under(scaler, wrong)
        return wrong.agree(gradient, wrong.truth) if scaler.sums == unscaled.sums else None

    unscaled = _SumScaler()
    gradient_under(unscaled, first)
    # The last sums are the outermost, whose terms a reader knows as such.
    for position in reversed(range(len(unscaled.sums))[-_MOST_SUMS:]):
        for operand in (1, 0):
            rest = gradient_under(_SumScaler(position, operand, 0.0), first)
            term = first.got - rest
            best_fit = ((flat(term) @ flat(first.truth - rest)) / flat(term).square().sum()).item()
            if first.agree(rest + best_fit * term, first.truth):
                factor = float(f"{round(best_fit, 6):.6g}")
                sentence = _describe_cure(unscaled.sums[position], operand, factor)
                yield ErrorPattern(sentence, partial(cures, position, operand, factor))


def _describe_cure(at: _Sum, operand: int, factor: float) -> str:
    if at.has_constant:  # `3 + x` arrives as `x + 3`
        sides = "tensor", "constant"
    else:
        sides = ("right", "left") if at.primitive == "rsub" else ("left", "right")
    term = f"the {sides[operand]} operand of a `{_SUM_SYMBOLS[at.primitive]}` at {at.line}"
    if abs(factor + 1) < _CLOSE:
        return f"A term has the wrong sign: negating {term} makes it right."
    if abs(factor) < _CLOSE:
        return f"It has a term too many: leaving out {term} makes it right."
    return f"A term has the wrong coefficient: multiplying {term} by {factor:.4g} makes it right."


class _ForwardValue(NamedTuple):
    """A tensor that a forward computes, or that it hands to a primitive of several operands."""

    title: str
    line: str
    is_operand: bool


class _ValueHolder(Interceptor):
    """An interceptor that lists the values of a forward, and can put `held` in place of one.

    With `decomposes`, it lists only the values inside fused primitives, such as `silu`.
    """

    def __init__(
        self, decomposes: bool, position: int | None = None, held: torch.Tensor | None = None
    ) -> None:
        super().__init__()
        self.values: list[_ForwardValue] = []
        self.tensors: list[torch.Tensor] = []
        self._decomposes, self._position, self._held = decomposes, position, held
        self._inside = ""  # the fused primitive whose decomposition is running

    def intercept(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if primitive.is_view:
            return self.run(primitive, *args, **kwargs)
        if self._decomposes and not self._inside:
            return self._run_decomposed(primitive, name, args, kwargs)
        title = f"`{name.strip('_')}`"
        if self._inside:
            title += f" inside `{self._inside}`"
        args = list(args)
        for index in _holdable_operands(primitive, args):
            if self._add_value(f"operand {index + 1} of {title}", args[index], is_operand=True):
                args[index] = self._held
        result = self.run(primitive, *args, **kwargs)
        for tensor in filter(_is_floating, tensors_in(result)):
            if self._add_value(title, tensor, is_operand=False):
                self.run(tensor.copy_, self._held)
        return result

    def _run_decomposed(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run a fused primitive by its steps, which are intercepted in turn. Run others plainly."""
        is_simple = torch.Tag.pointwise in primitive.tags and torch.Tag.core in primitive.tags
        steps = None if is_simple or is_mutating(primitive) else decomposition_of(primitive)
        if not steps:
            return self.run(primitive, *args, **kwargs)
        self._inside = name.strip("_")
        try:
            with self:
                return self.run(steps, *args, **kwargs)
        finally:
            self._inside = ""

    def _add_value(self, title: str, tensor: torch.Tensor, is_operand: bool) -> bool:
        """Add a value to the list, and return whether it is the one to hold."""
        self.values.append(_ForwardValue(title, running_line(), is_operand))
        self.tensors.append(tensor.clone())
        return len(self.values) - 1 == self._position


def _holdable_operands(primitive: Any, args: list[Any]) -> list[int]:
    """Return the positions of the floating operands that are only read, if there are several."""
    positions = [index for index, arg in enumerate(args) if _is_floating(arg)]
    if len(positions) <= 1:
        return []  # holding the result does the same
    return positions[1:] if is_mutating(primitive) else positions


def _is_floating(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and is_plain(value) and is_inexact(value.dtype)


class _ForwardTerms:
    """The slope of a forward along one direction, split by the values through which it flows."""

    def __init__(self, wrong: WrongTensor, decomposes: bool) -> None:
        assert wrong.problem
        self.decomposes = decomposes
        self._function, self._cotangents = wrong.problem.model, wrong.case.cotangents
        point = promote(wrong.case.inputs, self._function.precision)
        direction = signed_direction(point, [wrong.name], wrong.case.recipe.seed % 2**16)
        self._moved_point = moved(point, direction, _STEP)
        self._before, self._after = _ValueHolder(decomposes), _ValueHolder(decomposes)
        self._weighted_output(point, self._before)
        self._moved_output = self._weighted_output(self._moved_point, self._after)
        self._slope_error = (flat(wrong.truth - wrong.got) @ direction[wrong.name]).item()
        self.values = self._before.values

    def _weighted_output(self, inputs: Tensors, holder: _ValueHolder) -> float:
        """Return the inner product of the outputs with their cotangents."""
        inputs = self._function.copies(inputs)
        with holder.active():
            outputs = self._function(inputs)
        require_outputs(outputs, self._cotangents)
        pairs = ((widen(outputs[name]), weight) for name, weight in self._cotangents.items())
        return sum((flat(output) @ flat(weight.to(output))).item() for output, weight in pairs)

    def moving(self) -> list[int]:
        """Return the positions of the values that change along the direction."""
        pairs = zip(self._before.tensors, self._after.tensors, strict=False)
        return [
            position
            for position, (before, after) in enumerate(pairs)
            if before.shape == after.shape and not torch.equal(before, after)
        ]

    def mistake_at(self, position: int) -> int | None:
        """Return the key of `_MISTAKES` by which this value's term is the whole error, if any."""
        holder = _ValueHolder(self.decomposes, position, self._before.tensors[position])
        term = (self._moved_output - self._weighted_output(self._moved_point, holder)) / _STEP
        for multiple in _MISTAKES:
            if abs(multiple * term - self._slope_error) < _CLOSE * abs(self._slope_error):
                return multiple
        return None


def of_forward(first: WrongTensor) -> Iterator[ErrorPattern]:
    """Yield a pattern for each path through the forward whose term is lost, negated or doubled."""
    assert first.problem
    if first.problem.oracle_roundoff > _STEP**2:
        return
    if first.agree(first.truth, first.truth - first.got):
        return  # beside a gradient that is all but zero, every path would seem to be missing
    function = "forward" if first.problem.is_own else "reference"

    def holds(known: _ForwardTerms, position: int, mistake: int, wrong: WrongTensor) -> bool | None:
        terms = known if wrong is first else _ForwardTerms(wrong, known.decomposes)
        return terms.mistake_at(position) == mistake if terms.values == known.values else None

    for decomposes in (False, True):
        terms = _ForwardTerms(first, decomposes)
        values = terms.values
        results_first = sorted(terms.moving(), key=lambda position: values[position].is_operand)
        mistakes = {at: terms.mistake_at(at) for at in results_first[:_MOST_VALUES]}
        for mistake, claim in _MISTAKES.items():
            path = [position for position in mistakes if mistakes[position] == mistake]
            # An operand is named only where no result lies on the path.
            path = [position for position in path if not values[position].is_operand] or path[:1]
            if path:
                titles = list(dict.fromkeys(values[position].title for position in path))
                through = f"{' and '.join(titles[:_MOST_NAMES])} in the {function}"
                if line := values[path[0]].line:
                    through += f", at {line}"
                sentence = f"{claim}: the one that flows through {through}."
                yield ErrorPattern(sentence, partial(holds, terms, path[0], mistake))
