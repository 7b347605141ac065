"""Making one run repeat the discrete choices of another, each at the primitive that makes it.

Rounding turns near scores into ties, and a top-k may then select others than a wider run does. An
eigenvector may point either way. An oracle follows the kernel in such `FreeChoices`, but only where
they are valid, so that nothing else in the kernel can hide behind them.

To finite differences, a quantiser's fine steps look like a ramp or like noise. `HeldRoundings`
keeps each rounding at the value that it had at the point itself.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from conformance.boundary import Raised
from conformance.dtypes import is_float8, is_inexact
from conformance.execution.dispatch import Interceptor, tensors_in
from conformance.execution.function import Function
from conformance.execution.transforms import Intercepted, Widened
from conformance.oracles import allowance_terms
from conformance.oracles.differences import Forward
from conformance.oracles.primitives import FREE_SIGNS, SELECTING, STEPPING
from conformance.oracles.problem import Problem
from conformance.trees import Tensors


@dataclass(frozen=True)
class FreeChoices:
    """The indices and the vectors that one run has chosen, in the order of its primitives."""

    indices: list[torch.Tensor]
    vectors: list[torch.Tensor]

    @classmethod
    def of(cls, run: Callable[[], object]) -> "FreeChoices | None":
        """Return the choices that `run` makes, or None if it makes none."""
        recording = _ChoiceRecorder()
        with suppress(Raised), recording.active():
            run()
        choices = recording.choices
        return choices if choices.indices or choices.vectors else None

    def followed_in(self, problem: Problem) -> Problem:
        """Return the problem with an oracle that makes these choices wherever they are valid."""
        model = problem.model
        assert isinstance(model, Widened)
        slack = allowance_terms.ENTRY_FLOOR * problem.arithmetic.roundoff
        if problem.is_own:
            slack += allowance_terms.HIDDEN_ROUNDINGS * problem.arithmetic.sum_roundoff
        following = Intercepted(model.function, partial(_ChoiceFollower, self, slack))
        model = Widened(following, model.precision)
        return replace(problem, oracle=model, model=model)


def _indices(name: str, args: Any, result: Any) -> torch.Tensor | None:
    """Return the indices by which a primitive has selected among real scores, if it has."""
    if name not in SELECTING or not (args[0].is_floating_point() and args[0].numel() > 1):
        return None
    return next((output for output in tensors_in(result) if output.dtype == torch.long), None)


def _vectors(name: str, result: Any) -> torch.Tensor | None:
    """Return the columns of arbitrary sign that a factorisation has given, if it has."""
    vectors = result[FREE_SIGNS[name][0]] if name in FREE_SIGNS else None
    return vectors if vectors is not None and vectors.numel() else None


class _ChoiceRecorder(Interceptor):
    def __init__(self) -> None:
        super().__init__()
        self.choices = FreeChoices([], [])

    def intercept(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        result = self.run(primitive, *args, **kwargs)
        if (indices := _indices(name, args, result)) is not None:
            self.choices.indices.append(indices.clone())
        if (vectors := _vectors(name, result)) is not None:
            self.choices.vectors.append(vectors.clone())
        return result


class _ChoiceFollower(Interceptor):
    is_counting = False

    def __init__(self, choices: FreeChoices, slack: float) -> None:
        super().__init__()
        self._indices, self._vectors = iter(choices.indices), iter(choices.vectors)
        self._slack = slack

    def intercept(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        result = self.run(primitive, *args, **kwargs)
        if (indices := _indices(name, args, result)) is not None:
            position, usual = SELECTING[name]
            dim = args[position] if position < len(args) else kwargs.get("dim", usual)
            self._select(args[0], dim, indices, result)
        if (vectors := _vectors(name, result)) is not None:
            rows = FREE_SIGNS[name][1]
            self._turn(vectors, None if rows is None else result[rows])
        return result

    def _select(
        self, scores: torch.Tensor, dim: int | None, own: torch.Tensor, result: Any
    ) -> None:
        """Take the given indices in each row where they select the same scores, up to the slack."""
        given = next(self._indices, None)
        if given is None or given.shape != own.shape or not own.numel():
            return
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

    def _turn(self, columns: torch.Tensor, rows: torch.Tensor | None) -> None:
        """Point each column as the given one points. The product with `rows` stays the same."""
        given = next(self._vectors, None)
        if given is None or given.shape != columns.shape:
            return
        signs = (columns.conj() * given.to(columns)).sum(-2, keepdim=True).sgn()
        signs = signs.where(signs.abs() > 0, 1)
        columns.mul_(signs)
        if rows is not None:
            shared = min(columns.shape[-1], rows.shape[-2])
            rows[..., :shared, :].mul_(signs[..., :shared].mH)


class HeldRoundings:
    """A forward in which each rounding to whole numbers gives what it gave in the first call."""

    def __init__(self, forward: Forward) -> None:
        self._forward, self._is_first = forward, True
        self.roundings: list[torch.Tensor] = []  # their results in the first call
        self.has_held = False  # one of them would have changed in the latest call
        self.dtypes: set[torch.dtype] = set()  # of all that the latest call computed

    def __call__(self, inputs: Tensors) -> Tensors:
        holder = _RoundingHolder(self.roundings, self._is_first)
        self._is_first, self.dtypes = False, holder.dtypes
        with holder.active():
            outputs = self._forward(inputs)
        self.has_held = holder.has_held
        return outputs

    def held_in(self, function: Function) -> Function:
        """Return another function that makes the same roundings, held at the same values."""
        return Intercepted(function, partial(_RoundingHolder, self.roundings, False))


class _RoundingHolder(Interceptor):
    """An interceptor that fills a list with the results of roundings, or else replays it."""

    stays_local = True

    def __init__(self, roundings: list[torch.Tensor], is_recording: bool) -> None:
        super().__init__()
        self._roundings, self._is_recording = roundings, is_recording
        self._pending = iter(roundings)
        self.has_held = False

    def intercept(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        result = self.run(primitive, *args, **kwargs)
        if not _quantises(name, args, kwargs, result):
            return result
        if self._is_recording:
            self._roundings.append(result.clone())
            return result
        held = next(self._pending, None)
        if held is not None and held.shape == result.shape:
            self.has_held |= not torch.equal(result, held)
            result.copy_(held)
        return result


def _quantises(name: str, args: Any, kwargs: dict[str, Any], result: Any) -> bool:
    """Return whether a primitive has rounded to whole numbers or to float8."""
    if name != "_to_copy" or not torch.is_tensor(args[0]):  # torch may also cast a plain number
        return name.rstrip("_") in STEPPING or bool(kwargs.get("rounding_mode"))
    # Autograd takes a cast to float8 for the identity, but does not see one inside a Function.
    if is_float8(result.dtype):
        return not torch.is_grad_enabled()
    return is_inexact(args[0].dtype) and not is_inexact(result.dtype)
