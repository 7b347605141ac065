"""A wrong tensor beside the whole right one. This explains a failure, and never decides one."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

import torch

from conformance.boundary import Raised
from conformance.checks.case_result import Failure
from conformance.checks.evaluation import Evaluation
from conformance.dtypes import is_inexact, roundoff, widen
from conformance.execution.function import Answer, Function
from conformance.explain.counterexample import Counterexample
from conformance.generator.case import Case
from conformance.oracles.consistency import differences_of
from conformance.oracles.differences import Differences, flat, step_scales
from conformance.oracles.mismatch import Key, Mismatch, Part, parts
from conformance.oracles.numerical import signed_direction
from conformance.oracles.problem import Problem
from conformance.oracles.sources import MOST_ENTRIES, Entrywise
from conformance.trees import Tensors

_ROUNDINGS = 16  # that an entry is taken to have been through
_MARGIN = 16  # the factor by which a difference must stand clear of the noise, or of the error
_FINEST = 1e-4  # two tensors that agree to this share of their size are the same
_DIRECTIONS = 16  # along which the error of a large gradient is estimated
_WORST_SLOPE_ERROR = 1e-3  # relative; a less certain slope is not shown


@dataclass
class WrongTensor:
    """One output or gradient of one case, with the means to compute what it should have been."""

    evaluation: Evaluation
    key: Key
    answer: Answer  # the kernel's
    noise: float  # the rounding to expect, as a share of the largest entry
    problem: Problem | None = None
    known_truth: torch.Tensor | None = None  # set if the failure has come with it
    kernel: Function | None = None  # set if it gave the answer, and may be run again
    is_numerical: bool = False  # the truth comes from finite differences
    _entrywise: dict[str, Entrywise] = field(default_factory=dict)

    @property
    def case(self) -> Case:
        return self.evaluation.case

    @property
    def name(self) -> str:
        return self.key[1]

    @property
    def is_gradient(self) -> bool:
        return self.key[0] is Part.GRADIENT

    @cached_property
    def got(self) -> torch.Tensor:
        return widen(parts(self.answer)[self.key])

    @cached_property
    def truth(self) -> torch.Tensor:
        if self.known_truth is not None:
            return self.known_truth.to(self.got)
        assert self.problem
        if self.is_gradient:
            return self.true_gradient(self.name).to(self.got)
        return self.problem.truth.outputs[self.name].to(self.got)

    @cached_property
    def error(self) -> float:
        """Return the largest error of any entry."""
        return (self.got - self.truth).abs().max().item()

    @property
    def absolute_noise(self) -> float:
        return self.noise * self.truth.abs().max().item()

    @property
    def wrong_entries(self) -> torch.Tensor:
        """Return a mask of the entries whose error is more than noise."""
        return (self.got - self.truth).abs() > min(_MARGIN * self.absolute_noise, self.error / 2)

    @property
    def is_usable(self) -> bool:
        """Return whether the truth is affordable, and the error is finite and above the noise."""
        got = parts(self.answer).get(self.key)
        if got is None or not got.numel() or not is_inexact(got.dtype):
            return False
        if self.is_numerical and got.numel() > MOST_ENTRIES:
            return False
        return self.truth.shape == got.shape and 2 * self.absolute_noise < self.error < math.inf

    def can_test_patterns_of(self, other: "WrongTensor") -> bool:
        """Return whether this has the gradients and the kernel that the other's patterns need."""
        has_gradients = set(other.case.wrt) <= set(self.case.wrt)
        return has_gradients and (self.kernel is not None or other.kernel is None)

    def true_gradient(
        self, name: str, cotangents: Tensors | None = None, inputs: Tensors | None = None
    ) -> torch.Tensor:
        """Return the true gradient of an input, in this case or with other cotangents or inputs."""
        assert self.problem
        point, oracle = self.problem.point, self.problem.oracle
        if self.is_numerical:
            entrywise = Entrywise(self.problem.model, point._replace(wrt=[name]))
            oracle, point = self._entrywise.setdefault(name, entrywise), entrywise.point
        elif not (cotangents or inputs):
            return self.problem.true_gradients[name]
        answer = oracle.answer(inputs or point.inputs, cotangents or point.cotangents, point.wrt)
        return self.problem.filled(answer)[name]

    def rerun(self, kernel: Function, cotangents: Tensors | None = None) -> torch.Tensor:
        """Return the tensor that this kernel gives in place of `got`."""
        case = self.case
        answer = kernel.answer(case.inputs, cotangents or case.cotangents, case.wrt)
        tensor = parts(answer).get(self.key)
        return torch.zeros_like(self.got) if tensor is None else widen(tensor)

    def agree(self, first: torch.Tensor | None, second: torch.Tensor | None) -> bool:
        """Return whether two tensors differ only by rounding, and by far less than the error."""
        if first is None or second is None or first.shape != second.shape:
            return False
        first, second = first.to(self.got), second.to(self.got)
        rounding = max(_MARGIN * self.noise, _FINEST) * first.abs().max().item()
        return (first - second).abs().max().item() <= min(rounding, self.error / _MARGIN)

    def equals(self, tensor: torch.Tensor | None) -> bool:
        """Return whether what the kernel gave agrees with this tensor."""
        return self.agree(self.got, tensor)


class ErrorPattern(NamedTuple):
    """A guess at the pattern of an error. It is told only if it holds in several cases."""

    sentence: str
    holds: Callable[[WrongTensor], bool | None]  # None if that case cannot tell


def wrong_tensor_in(evaluation: Evaluation, failure: Failure) -> WrongTensor | None:
    """Return the tensor that a failure names, as it is in this case, if it is plainly wrong."""
    with suppress(Raised):
        wrong = _candidate(evaluation, failure) if evaluation.has_run else None
        if wrong and wrong.is_usable:
            return wrong
    return None


def _candidate(evaluation: Evaluation, failure: Failure) -> WrongTensor | None:
    """Return the failure's tensor from the run that shows its error most sharply."""
    mismatch, case, context = failure.mismatch, evaluation.case, evaluation.context
    assert mismatch
    noise = _ROUNDINGS * context.arithmetic.roundoff
    if failure.problem is None:
        return _beside_its_checks_truth(evaluation, failure, noise)
    problem = evaluation.problem
    if failure.problem.is_own and not problem.is_own:
        problem = context.own_problem(case, 0)
    tensor_of = partial(WrongTensor, evaluation, (mismatch.part, mismatch.name), problem=problem)
    if mismatch.is_of_wide_run:
        if mismatch.sides or not case.cotangents:
            return None
        noise = problem.oracle_roundoff**0.5
        return tensor_of(problem.truth, noise, kernel=problem.model, is_numerical=True)
    if failure.check != "gradient" or problem.is_own:
        return tensor_of(evaluation.seen.answer, noise)
    kernel = context.wide_kernel(case)  # a wrong formula is wrong in every dtype
    coarsest = max(
        context.widening.real_roundoff, problem.oracle_roundoff, roundoff(kernel.precision)
    )
    answer = kernel.answer(case.inputs, case.cotangents, case.wrt)
    return tensor_of(answer, _ROUNDINGS * coarsest, kernel=kernel)


def _beside_its_checks_truth(
    evaluation: Evaluation, failure: Failure, noise: float
) -> WrongTensor | None:
    """Return the tensor of a failure whose check has an oracle of its own, as `state` has."""
    here = Counterexample.find(evaluation, failure.key)
    mismatch = here.failure.mismatch if here else None
    if mismatch is None or mismatch.got is None or mismatch.truth is None:
        return None
    tensors = {mismatch.name: mismatch.got}
    answer = Answer(tensors, {}) if mismatch.part is Part.OUTPUT else Answer({}, {**tensors})
    key = mismatch.part, mismatch.name
    return WrongTensor(evaluation, key, answer, noise, known_truth=mismatch.truth)


def relative_error(evaluation: Evaluation, failure: Failure) -> str:
    """Return the norm of the error over that of the truth, as text, or "" if there is none."""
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
        elif wrong := wrong_tensor_in(evaluation, failure):
            truth = failure.problem.model.project({mismatch.name: wrong.truth})[mismatch.name]
    if truth is None:
        return ""
    truth = truth.to(got)
    ratio = (got - truth)[truth.isfinite()].norm() / truth[truth.isfinite()].norm()
    return f"{ratio.item():.2g}" if 0 < ratio < torch.inf else ""


def _estimated_error(problem: Problem, name: str, got: torch.Tensor) -> str:
    """Return a relative error from a few slopes, as a whole gradient takes two calls an entry."""
    differences = differences_of(problem.model, problem, problem.oracle_roundoff)
    claimed, true = slopes(differences, name, got, _DIRECTIONS)
    ratio = ((claimed - true).norm() / true.norm()).item()
    return f"about {float(f'{ratio:.1g}'):g}" if differences.unit**0.5 < ratio < math.inf else ""


def slopes(
    differences: Differences, name: str, got: torch.Tensor, count: int
) -> tuple[torch.Tensor, ...]:
    """Return the slopes that a flat gradient claims along some directions, and the true ones."""
    least_scale = step_scales(differences.point[name]).median().item()
    pairs = []
    for seed in range(count):
        direction = signed_direction(differences.point, [name], seed, least_scale)
        if slope := differences.quotient(direction, differences.step):  # 0 outside the domain
            pairs.append(((got @ direction[name]).item(), slope))
    return torch.tensor(pairs, dtype=torch.float64, device="cpu").reshape(-1, 2).unbind(1)


def other_oracles_values(evaluation: Evaluation, mismatch: Mismatch) -> dict[str, complex]:
    """Return the worst entry of a gradient according to the oracles that did not judge it."""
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
    point, components = differences.point[name], []
    length = abs(point[mismatch.index].item()) or 1.0
    units = (1, 1j) if point.is_complex() else (1,)
    for unit in units:
        direction = torch.zeros_like(widen(point))
        direction[mismatch.index] = direction.new_tensor(unit * length)
        slope = differences.slope({name: flat(direction)}, differences.step)
        is_certain = slope.error <= _WORST_SLOPE_ERROR * max(abs(slope.value), length)
        if not (math.isfinite(length) and is_certain):
            return values
        components.append(unit * slope.value / length)
    return values | {"numerical": sum(components)}
