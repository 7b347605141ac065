"""Making one run repeat the discrete choices of another, each at the primitive that makes it.

One run records its choices on a tape, and the other replays them. This serves twice:

- Rounding turns near scores into ties, and a top-k may then select others than a wider run does.
  An eigenvector may point either way. An oracle follows the kernel in such `FreeChoices`, but only
  where they are valid, so that nothing else in the kernel can hide behind them.
- To finite differences, a quantiser's fine steps look like a ramp or like noise. So each of its
  roundings is held at the value that it has at the point itself.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import Any

import torch

from conformance.boundary import Raised
from conformance.dtypes import is_float8, is_inexact
from conformance.execution.dispatch import Interceptor, tensors_in
from conformance.execution.function import Function
from conformance.execution.transforms import Intercepted, Widened
from conformance.oracles import allowance_terms
from conformance.oracles.primitives import FREE_SIGNS, SELECTING, STEPPING
from conformance.oracles.problem import Problem


class Chosen(Enum):
    """The kinds of result that a primitive chooses."""

    INDICES = auto()  # by which it selects among real scores
    VECTORS = auto()  # the columns of a factorisation, each of arbitrary sign
    ROUNDED = auto()  # to whole numbers or to float8
    DRAWN = auto()  # random numbers


Tape = dict[Chosen, list[torch.Tensor]]  # for each kind, in the order of the primitives


class ChoiceRecorder(Interceptor):
    """An interceptor that puts the choices of these kinds on its tape."""

    def __init__(self, *kinds: Chosen) -> None:
        super().__init__()
        self.tape: Tape = {kind: [] for kind in kinds}
        self.stays_local = Chosen.ROUNDED in kinds  # each rank rounds values of its own

    def intercept(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        result = self.run(primitive, *args, **kwargs)
        for kind, chosen in _choices_in(primitive, name, args, kwargs, result):
            if kind in self.tape:
                self.tape[kind].append(chosen.clone())
        return result


def replaying(function: Function, tape: Tape, slack: float = 0.0) -> Function:
    """Return a function that makes the tape's choices. Scores within `slack` count as tied."""
    return Intercepted(function, partial(_Replayer, tape, slack))


@dataclass(frozen=True)
class FreeChoices:
    """The indices and the vectors that one run has chosen."""

    tape: Tape

    @classmethod
    def of(cls, run: Callable[[], object]) -> "FreeChoices | None":
        """Return the choices that `run` makes, or None if it makes none."""
        recorder = ChoiceRecorder(Chosen.INDICES, Chosen.VECTORS)
        with suppress(Raised), recorder.active():
            run()
        return cls(recorder.tape) if any(recorder.tape.values()) else None

    def followed_in(self, problem: Problem) -> Problem:
        """Return the problem with an oracle that makes these choices wherever they are valid."""
        model = problem.model
        assert isinstance(model, Widened)
        slack = allowance_terms.ENTRY_FLOOR * problem.arithmetic.roundoff
        if problem.is_own:
            slack += allowance_terms.HIDDEN_ROUNDINGS * problem.arithmetic.sum_roundoff
        model = Widened(replaying(model.function, self.tape, slack), model.precision)
        return replace(problem, oracle=model, model=model)


class _Replayer(Interceptor):
    is_counting = False

    def __init__(self, tape: Tape, slack: float) -> None:
        super().__init__()
        self._pending = {kind: iter(choices) for kind, choices in tape.items()}
        self._slack, self.stays_local = slack, Chosen.ROUNDED in tape

    def intercept(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        result = self.run(primitive, *args, **kwargs)
        for kind, own in _choices_in(primitive, name, args, kwargs, result):
            given = next(self._pending[kind], None) if kind in self._pending else None
            if given is None or given.shape != own.shape or not own.numel():
                continue
            if kind is Chosen.INDICES:
                position, usual = SELECTING[name]
                dim = args[position] if position < len(args) else kwargs.get("dim", usual)
                self._select(args[0], dim, own, given, result)
            elif kind is Chosen.VECTORS:
                rows = FREE_SIGNS[name][1]
                _turn(own, given, None if rows is None else result[rows])
            else:
                own.copy_(given)
        return result

    def _select(
        self,
        scores: torch.Tensor,
        dim: int | None,
        own: torch.Tensor,
        given: torch.Tensor,
        result: Any,
    ) -> None:
        """Take the given indices in each row where they select the same scores, up to the slack."""
        scores, dim = (scores.flatten(), 0) if dim is None else (scores, dim)
        if given.max() >= scores.shape[dim]:
            return
        shape = [*scores.shape]
        shape[dim] = -1
        ours, theirs = own.reshape(shape), given.to(own.device).reshape(shape)
        best, selected = scores.gather(dim, ours), scores.gather(dim, theirs)
        is_tied = torch.isclose(selected, best, self._slack, 0).all(dim, keepdim=True)
        indices = theirs.where(is_tied, ours)
        for output in tensors_in(result):
            chosen = indices if output is own else scores.gather(dim, indices)
            output.copy_(chosen.view(output.shape))


def _turn(columns: torch.Tensor, given: torch.Tensor, rows: torch.Tensor | None) -> None:
    """Point each column as the given one points. The product with `rows` stays the same."""
    signs = (columns.conj() * given.to(columns)).sum(-2, keepdim=True).sgn()
    signs = signs.where(signs.abs() > 0, 1)
    columns.mul_(signs)
    if rows is not None:
        shared = min(columns.shape[-1], rows.shape[-2])
        rows[..., :shared, :].mul_(signs[..., :shared].mH)


def _choices_in(
    primitive: Any, name: str, args: Any, kwargs: dict[str, Any], result: Any
) -> Iterator[tuple[Chosen, torch.Tensor]]:
    """Yield each result that a primitive has chosen, with its kind."""
    if name in SELECTING and args[0].is_floating_point() and args[0].numel() > 1:
        for output in tensors_in(result):
            if output.dtype == torch.long:
                yield Chosen.INDICES, output
    elif name in FREE_SIGNS and result[FREE_SIGNS[name][0]].numel():
        yield Chosen.VECTORS, result[FREE_SIGNS[name][0]]
    elif _quantises(name, args, kwargs, result):
        yield Chosen.ROUNDED, result
    elif torch.Tag.nondeterministic_seeded in primitive.tags:
        yield from ((Chosen.DRAWN, drawn) for drawn in tensors_in(result))


def _quantises(name: str, args: Any, kwargs: dict[str, Any], result: Any) -> bool:
    """Return whether a primitive has rounded to whole numbers or to float8."""
    if name != "_to_copy" or not torch.is_tensor(args[0]):  # torch may also cast a plain number
        return name.rstrip("_") in STEPPING or bool(kwargs.get("rounding_mode"))
    # Autograd takes a cast to float8 for the identity, but does not see one inside a Function.
    if is_float8(result.dtype):
        return not torch.is_grad_enabled()
    return is_inexact(args[0].dtype) and not is_inexact(result.dtype)
