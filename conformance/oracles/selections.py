"""Rounding turns near scores into ties, and a top-k may then select others than a wider run."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from conformance.boundary import Raised
from conformance.execution.dispatch import Interceptor, tensors_in
from conformance.execution.transforms import Intercepted
from conformance.oracles import margins
from conformance.oracles.primitives import SELECTING
from conformance.oracles.problem import Problem


def _indices(name: str, args: Any, result: Any) -> torch.Tensor | None:
    if name not in SELECTING or not (args[0].is_floating_point() and args[0].numel() > 1):
        return None
    return next((each for each in tensors_in(result) if each.dtype == torch.long), None)


class _Recording(Interceptor):
    def __init__(self) -> None:
        super().__init__()
        self.selections: list[torch.Tensor] = []

    def intercept(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        result = self.run(primitive, *args, **kwargs)
        if (indices := _indices(name, args, result)) is not None:
            self.selections.append(indices.clone())
        return result


class _Following(Interceptor):
    """Takes the given indices in each row where they select its own scores, up to `slack`."""

    is_counting = False

    def __init__(self, selections: list[torch.Tensor], slack: float) -> None:
        super().__init__()
        self._pending, self._slack = iter(selections), slack

    def intercept(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        result = self.run(primitive, *args, **kwargs)
        own = _indices(name, args, result)
        given = None if own is None else next(self._pending, None)
        if own is None or given is None or given.shape != own.shape or not own.numel():
            return result
        position, usual = SELECTING[name]
        dim = args[position] if position < len(args) else kwargs.get("dim", usual)
        scores, dim = (args[0].flatten(), 0) if dim is None else (args[0], dim)
        if given.max() >= scores.shape[dim]:
            return result
        rows = [*scores.shape]
        rows[dim] = -1
        ours, theirs = own.reshape(rows), given.to(own.device).reshape(rows)
        best, selected = scores.gather(dim, ours), scores.gather(dim, theirs)
        is_tied = torch.isclose(selected, best, self._slack, 0).all(dim, keepdim=True)
        indices = theirs.where(is_tied, ours)
        for each in tensors_in(result):
            each.copy_((indices if each is own else scores.gather(dim, indices)).view(each.shape))
        return result


def with_selections_of(run: Callable[[], object], problem: Problem) -> Problem | None:
    """The problem, with ties broken as `run` breaks them. None if it selects nothing."""
    if problem.oracle is not problem.model:
        return None
    recording = _Recording()
    with suppress(Raised), recording.active():
        run()
    if not recording.selections:
        return None
    slack = margins.ENTRY_FLOOR * problem.arithmetic.roundoff
    slack += problem.is_own * margins.HIDDEN_ROUNDINGS * problem.arithmetic.sum_roundoff
    model = Intercepted(problem.model, partial(_Following, recording.selections, slack))
    return replace(problem, oracle=model, model=model)
