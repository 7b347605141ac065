"""A wrong tensor beside the whole right one. It explains a failure; it decides none."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch

from conformance.boundary import Raised
from conformance.checks.case_result import Failure
from conformance.checks.evaluation import Evaluation
from conformance.dtypes import is_inexact, roundoff, widen
from conformance.execution.function import Answer, Function
from conformance.generator.case import Case
from conformance.oracles.consistency import differences_of
from conformance.oracles.differences import Differences, flat, step_scales
from conformance.oracles.entrywise import MOST_ENTRIES, Entrywise
from conformance.oracles.mismatch import Key, Mismatch, Part, parts
from conformance.oracles.numerical import signed_direction
from conformance.oracles.problem import Problem
from conformance.trees import Tensors

_ROUNDINGS = 16  # that an entry is taken to have been through
_FINEST = 1e-4  # two tensors that agree to this share of their size are the same
_DIRECTIONS = 16


@dataclass
class Witness:
    evaluation: Evaluation
    key: Key
    answer: Answer  # the kernel's
    noise: float  # as a share of a tensor's largest entry
    known: torch.Tensor | None = None  # the truth, if the failure has come with it
    problem: Problem | None = None
    kernel: Function | None = None  # that gave the answer, and may be run again
    is_numerical: bool = False  # the truth takes differences
    _entrywise: dict[str, Entrywise] = field(default_factory=dict)

    @property
    def case(self) -> Case:
        return self.evaluation.case

    @cached_property
    def got(self) -> torch.Tensor:
        return widen(parts(self.answer)[self.key])

    @cached_property
    def truth(self) -> torch.Tensor:
        if self.known is not None:
            return self.known.to(self.got)
        assert self.problem
        part, name = self.key
        found = self.problem.truth.outputs[name] if part is Part.OUTPUT else self.gradient(name)
        return found.to(self.got)

    @cached_property
    def error(self) -> float:
        return (self.got - self.truth).abs().max().item()

    @property
    def blur(self) -> float:
        return self.noise * self.truth.abs().max().item()

    @property
    def wrong(self) -> torch.Tensor:
        return (self.got - self.truth).abs() > min(16 * self.blur, self.error / 2)

    @property
    def is_usable(self) -> bool:
        got = parts(self.answer).get(self.key)
        if got is None or not got.numel() or not is_inexact(got.dtype):
            return False
        with suppress(Raised):
            is_affordable = not self.is_numerical or got.numel() <= MOST_ENTRIES
            if is_affordable and self.truth.shape == got.shape:
                return 2 * self.blur < self.error < math.inf
        return False

    def is_like(self, other: "Witness") -> bool:
        """Whether it has all that a guess made from the other one may ask for."""
        has_inputs = set(other.case.wrt) <= set(self.case.wrt)
        return has_inputs and bool(self.kernel) >= bool(other.kernel)

    def gradient(
        self, name: str, cotangents: Tensors | None = None, inputs: Tensors | None = None
    ) -> torch.Tensor:
        """The true one, here or for other cotangents or inputs."""
        assert self.problem
        point, oracle = self.problem.point, self.problem.oracle
        if self.is_numerical:
            own = Entrywise(self.problem.model, point._replace(wrt=[name]))
            oracle, point = self._entrywise.setdefault(name, own), own.point
        elif not (cotangents or inputs):
            return self.problem.true_gradients[name]
        answer = oracle.answer(inputs or point.inputs, cotangents or point.cotangents, point.wrt)
        return self.problem.filled(answer)[name]

    def rerun(self, kernel: Function, cotangents: Tensors | None = None) -> torch.Tensor:
        """What stands in the place of `got` when this kernel gets the case."""
        case = self.case
        answer = kernel.answer(case.inputs, cotangents or case.cotangents, case.wrt)
        found = parts(answer).get(self.key)
        return torch.zeros_like(self.got) if found is None else widen(found)

    def agree(self, first: torch.Tensor | None, second: torch.Tensor | None) -> bool:
        """Up to rounding, and far more closely than the kernel agrees with the truth."""
        if first is None or second is None or first.shape != second.shape:
            return False
        first, second = first.to(self.got), second.to(self.got)
        rounding = max(16 * self.noise, _FINEST) * first.abs().max().item()
        return (first - second).abs().max().item() <= min(rounding, self.error / 16)


class Pattern(NamedTuple):
    """A guess at the form of an error. It is told only if it holds on several witnesses."""

    sentence: str
    holds: Callable[[Witness], bool | None]  # None if that witness cannot tell


def witness_of(evaluation: Evaluation, failure: Failure) -> Witness | None:
    """Of the failure's tensor in this case. None unless that is plainly wrong, and finite."""
    with suppress(Raised):
        if not evaluation.has_run or (witness := _witness(evaluation, failure)) is None:
            return None
        return witness if witness.is_usable else None
    return None


def _witness(evaluation: Evaluation, failure: Failure) -> Witness | None:
    mismatch, case, context = failure.mismatch, evaluation.case, evaluation.context
    assert mismatch
    key, noise = (mismatch.part, mismatch.name), _ROUNDINGS * context.arithmetic.roundoff
    if failure.problem is None:  # the check has an oracle of its own
        same = next((e.mismatch for e in evaluation.failures if e.key == failure.key), None)
        if same is None or same.got is None or same.truth is None:
            return None
        tensors = {same.name: same.got}
        answer = Answer(tensors, {}) if same.part is Part.OUTPUT else Answer({}, {**tensors})
        return Witness(evaluation, (same.part, same.name), answer, noise, same.truth)
    is_reposed = failure.problem.is_own and not evaluation.problem.is_own
    problem = context.own_problem(case, 0) if is_reposed else evaluation.problem
    if mismatch.is_of_wide_run:
        noise = problem.oracle_roundoff**0.5
        if mismatch.sides or not case.cotangents:
            return None
        return Witness(evaluation, key, problem.truth, noise, None, problem, problem.model, True)
    if failure.check != "gradient" or problem.is_own:
        return Witness(evaluation, key, evaluation.seen.answer, noise, None, problem)
    kernel = context.wide_kernel(case)  # where a formula shows most sharply
    coarser = max(context.kernel_roundoff, problem.oracle_roundoff, roundoff(kernel.precision))
    answer = kernel.answer(case.inputs, case.cotangents, case.wrt)
    return Witness(evaluation, key, answer, _ROUNDINGS * coarser, None, problem, kernel)


def relative_error(evaluation: Evaluation, failure: Failure) -> str:
    """The norm of the error over that of the truth, or nothing if that is no finite number."""
    mismatch = failure.mismatch
    if mismatch is None or mismatch.got is None or mismatch.sides:
        return ""
    got, truth = widen(mismatch.got), mismatch.truth
    if not is_inexact(got.dtype) or not mismatch.is_finite:
        return ""
    if truth is None and failure.problem:
        if got.numel() > MOST_ENTRIES:
            with suppress(Raised):
                return _estimated_error(failure.problem, mismatch.name, flat(got))
        elif witness := witness_of(evaluation, failure):
            truth = failure.problem.model.project({mismatch.name: witness.truth})[mismatch.name]
    if truth is None:
        return ""
    truth = truth.to(got)
    ratio = (got - truth)[truth.isfinite()].norm() / truth[truth.isfinite()].norm()
    return f"{ratio.item():.2g}" if ratio.isfinite() else ""


def _estimated_error(problem: Problem, name: str, got: torch.Tensor) -> str:
    """From a few slopes, since a whole true gradient takes two calls an entry."""
    around = differences_of(problem.model, problem, problem.oracle_roundoff)
    inputs = around.point
    least, errors, truths = step_scales(inputs[name]).median().item(), [], []
    for seed in range(_DIRECTIONS):
        direction = signed_direction(inputs, [name], seed, least)
        if slope := around.quotient(direction, around.step):  # it is 0 outside the domain
            truths.append(slope)
            errors.append((got @ direction[name]).item() - slope)
    ratio = math.hypot(*errors) / math.hypot(*truths) if truths else 0.0
    return f"about {float(f'{ratio:.1g}'):g}" if around.unit**0.5 < ratio < math.inf else ""


def second_opinions(evaluation: Evaluation, mismatch: Mismatch) -> dict[str, complex]:
    """What the oracles that do not rule say of the entry at fault."""
    context, problem, name = evaluation.context, evaluation.problem, mismatch.name
    values: dict[str, complex] = {}
    if mismatch.part is Part.OUTPUT:
        return values
    reference, (inputs, cotangents, _) = context.reference(evaluation.case), problem.point
    try:
        if context.operator.analytic and context.operator.framework:
            gradients = problem.filled(reference.answer(*problem.point))
            values["framework"] = gradients[name][mismatch.index].item()
        differences = Differences(reference, reference.copies(inputs), cotangents, 0.0)
    except Raised:
        return values
    point, slopes = differences.point[name], []
    length = abs(point[mismatch.index].item()) or 1.0
    for unit in (1, 1j) if point.is_complex() else (1,):
        direction = torch.zeros_like(widen(point))
        direction[mismatch.index] = direction.new_tensor(unit * length)
        slope = differences.slope({name: flat(direction)}, differences.step)
        if not math.isfinite(length) or not slope.error <= 1e-3 * max(abs(slope.value), length):
            return values
        slopes.append(unit * slope.value / length)
    return values | {"numerical": sum(slopes)}
