"""Making an oracle repeat the arbitrary choices of the kernel's primitives.

Rounding turns near scores into ties, and a top-k may then select others than a wider run does. An
eigenvector may point either way. Each choice is followed at the primitive that makes it, so that
nothing else in the kernel can hide behind it.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from conformance.boundary import Raised
from conformance.execution.dispatch import Interceptor, tensors_in
from conformance.execution.transforms import Intercepted, Widened
from conformance.oracles import allowance_terms
from conformance.oracles.primitives import FREE_SIGNS, SELECTING
from conformance.oracles.problem import Problem


@dataclass(frozen=True)
class FreeChoices:
    """What one run has chosen, each in the order of its primitives."""

    indices: list[torch.Tensor]
    vectors: list[torch.Tensor]

    @classmethod
    def of(cls, run: Callable[[], object]) -> "FreeChoices | None":
        """Return the choices that `run` makes, or None if it makes none."""
        recording = _Recording()
        with suppress(Raised), recording.active():
            run()
        choices = recording.choices
        return choices if choices.indices or choices.vectors else None

    def followed_in(self, problem: Problem) -> Problem:
        """Return the problem with an oracle that makes these choices wherever they are valid."""
        model = problem.model
        assert isinstance(model, Widened)
        slack = allowance_terms.ENTRY_FLOOR * problem.arithmetic.roundoff
        slack += problem.is_own * allowance_terms.HIDDEN_ROUNDINGS * problem.arithmetic.sum_roundoff
        following = Intercepted(model.function, partial(_Following, self, slack))
        model = Widened(following, model.precision)
        return replace(problem, oracle=model, model=model)


def _indices(name: str, args: Any, result: Any) -> torch.Tensor | None:
    if name not in SELECTING or not (args[0].is_floating_point() and args[0].numel() > 1):
        return None
    return next((each for each in tensors_in(result) if each.dtype == torch.long), None)


def _vectors(name: str, result: Any) -> torch.Tensor | None:
    vectors = result[FREE_SIGNS[name][0]] if name in FREE_SIGNS else None
    return vectors if vectors is not None and vectors.numel() else None


class _Recording(Interceptor):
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


class _Following(Interceptor):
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
        rows = [*scores.shape]
        rows[dim] = -1
        ours, theirs = own.reshape(rows), given.to(own.device).reshape(rows)
        best, selected = scores.gather(dim, ours), scores.gather(dim, theirs)
        is_tied = torch.isclose(selected, best, self._slack, 0).all(dim, keepdim=True)
        indices = theirs.where(is_tied, ours)
        for each in tensors_in(result):
            each.copy_((indices if each is own else scores.gather(dim, indices)).view(each.shape))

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
