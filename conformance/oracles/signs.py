"""An eigenvector may point either way, and a kernel's own wider run may pick the other."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import torch

from conformance.boundary import Raised
from conformance.execution.dispatch import Interceptor
from conformance.execution.function import Function, Pullback, floating, require_outputs
from conformance.execution.transforms import Transformed
from conformance.oracles.primitives import FREE_SIGNS
from conformance.oracles.problem import Problem
from conformance.trees import Tensors


class _Signed(Transformed):
    def __init__(self, function: Function, signs: Tensors) -> None:
        super().__init__(function)
        self._signs = signs

    def vjp(
        self, inputs: Tensors, wrt: Sequence[str], seed: int | None = None
    ) -> tuple[Tensors, Pullback]:
        outputs, pullback = self.function.vjp(inputs, wrt, seed)
        require_outputs(outputs, self._signs)
        pullback.outputs = outputs | {k: outputs[k] * v for k, v in self._signs.items()}
        return pullback.outputs, pullback


def with_signs_of(outputs: Tensors, problem: Problem) -> Problem:
    """The problem, with the vectors of a factorisation pointing as they do in these outputs."""
    if not problem.is_own or not (signs := signs_of(outputs, problem)):
        return problem
    model = _Signed(problem.model, signs)
    return replace(problem, oracle=model, model=model)


def signs_of(outputs: Tensors, problem: Problem) -> Tensors:
    """The factors that turn the oracle's vectors into these, for the outputs that need any."""
    truth = problem.truth.outputs
    found = {k: _signs(v, truth[k]) for k, v in floating(outputs).items()}
    if not (signs := {name: each for name, each in found.items() if each is not None}):
        return {}
    watcher = Interceptor()
    with suppress(Raised), watcher.active():
        problem.model.outputs(problem.point.inputs)
    return {} if FREE_SIGNS.isdisjoint(watcher.primitives) else signs


def _signs(got: torch.Tensor, truth: torch.Tensor) -> torch.Tensor | None:
    """Those of the rows, or of the columns, if they explain a gross difference."""
    got = got.to(truth)
    if not got.ndim or not (gap := (got - truth).norm()) > truth.norm() / 256:
        return None
    for axis in (-1, -2)[: got.ndim]:
        signs = (truth.conj() * got).sum(axis, keepdim=True).sgn()
        if (got - truth * signs).norm() < gap / 16:
            return signs.expand(got.shape)
    return None
