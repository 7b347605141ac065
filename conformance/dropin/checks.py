"""What torch's gradcheck asks of a backward, as checks. The claims keep torch's opening words."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from conformance.boundary import Raised
from conformance.checks.case_result import CaseLog, CaseResult, Failed, Failure, Passed
from conformance.dropin.derivative import DerivativeSearch
from conformance.dropin.jacobian import Limits, describe, worst_entry
from conformance.dropin.subject import Subject
from conformance.dtypes import SINGLE_ROUNDOFF, roundoff
from conformance.execution.function import snapshot
from conformance.facts import Fact
from conformance.oracles.differences import flat
from conformance.oracles.mismatch import Slope, index_of
from conformance.trees import Tensors

_ROWS = 16  # of the Jacobian, to tell a backward that is not repeatable from a reordered sum


@dataclass(frozen=True)
class Options:
    limits: Limits
    is_lenient: bool  # the caller named a tolerance
    nondet_tol: float
    check_undefined_grad: bool
    check_grad_dtypes: bool


@dataclass(kw_only=True)
class OutputCase(CaseLog):
    """Some outputs of the subject, with their graph, and a cotangent for each."""

    subject: Subject
    options: Options
    outputs: Tensors
    cotangents: Tensors
    seed: int = 0

    def backward(self, cotangents: Tensors) -> Tensors:
        return self.subject.backward(self.outputs, snapshot(cotangents))

    @cached_property
    def gradients(self) -> Tensors:
        return snapshot(self.backward(self.cotangents))


def _failed(claim: str, facts: Fact = Fact.NONE, raised: Raised | None = None) -> Failed:
    return Failed([Failure("gradient", "", claim, facts=facts, raised=raised)], is_final=True)


def _finite(case: OutputCase) -> CaseResult:
    for name, output in case.outputs.items():
        values = output.detach()
        if not math.isfinite(flat(values).sum()) and (broken := ~values.isfinite()).any():
            index = index_of(int(broken.flatten().nonzero()[0]), values.shape)
            entry = f"its entry {list(index)} is {values[index].item()}"
            return _failed(f"Jacobian mismatch for {name}: {entry}, which has no derivative.")
    return Passed()


def _attributes(case: OutputCase) -> CaseResult:
    for name, gradient in case.gradients.items():
        like = case.subject.point[name]
        if case.options.check_grad_dtypes and gradient.dtype != like.dtype:
            return _failed(f"Gradient has dtype mismatch: {gradient.dtype} for {name}")
        for word, attribute in (("layout", "layout"), ("type", "dtype"), ("device", "device")):
            got, wanted = getattr(gradient, attribute), getattr(like, attribute)
            if got != wanted:
                return _failed(f"grad is incorrect {word} ({got} is not {wanted}) for {name}")
    return Passed()


def _repeatable(case: OutputCase) -> CaseResult:
    """`nondet_tol` bounds an entry of the Jacobian, of which a dense cotangent adds up many."""
    first, again, allowed = case.gradients, case.backward(case.cotangents), case.options.nondet_tol
    if all(torch.equal(first[name], again[name]) for name in first):
        return Passed()
    ((output, cotangent),) = case.cotangents.items()
    peak = max(each.abs().nan_to_num(0, 0, 0).sum().item() for each in first.values())
    dense = allowed * cotangent.abs().sum().item() + 64 * roundoff(cotangent.dtype) * peak
    runs = [(first, snapshot(again), dense)]
    for position in range(0, cotangent.numel(), -(-cotangent.numel() // _ROWS)):
        row = cotangent.new_zeros(cotangent.shape)
        row.view(-1)[position] = 1
        first, again = (snapshot(case.backward({output: row})) for _ in range(2))
        runs.append((first, again, allowed))
    for first, again, limit in runs:
        for name in first:
            if ((gaps := (first[name] - again[name]).abs()) > limit).any():
                return _failed(
                    "Backward is not reentrant: run twice on the same input and grad_output, its "
                    f"gradients of {name} differ by {gaps.nan_to_num(0).max().item():.3g}. "
                    f"The tolerance for nondeterminism was {allowed}."
                )
    return Passed()


def _derivative(case: OutputCase) -> CaseResult:
    search = DerivativeSearch(case.subject, case.cotangents, case.gradients, case.allows)
    slope, facts = search.run(case.seed, search.differences.unit), Fact.NONE
    if slope and search.differences.unit < SINGLE_ROUNDOFF and search.is_float32(slope.name):
        coarser = search.run(case.seed, SINGLE_ROUNDOFF)
        slope, facts = coarser or slope, Fact.of(FLOAT32_VALUES=True, FITS_FLOAT32=not coarser)
    if search.unverified and (not slope or Fact.FITS_FLOAT32 in facts):
        return _failed(
            f"Jacobian mismatch for {search.output} with respect to {search.unverified} "
            "cannot be ruled out: finite differences resolve no slope there. The function is "
            "random, or jumps at these inputs, or its dtype is too coarse for it."
        )
    return _mismatch(case, search, slope, facts) if slope else Passed()


def _mismatch(case: OutputCase, search: DerivativeSearch, slope: Slope, facts: Fact) -> Failed:
    limits, is_lenient = case.options.limits, case.options.is_lenient
    entry = worst_entry(search, slope, limits)
    if is_lenient and entry and not entry.is_tolerated and limits.eps:
        # The caller's step may be far too short for this dtype.
        entry = worst_entry(search, slope, replace(limits, eps=None))
    is_tolerated = is_lenient and entry and entry.is_tolerated and Fact.FITS_FLOAT32 not in facts
    claim = describe(search, slope, entry)
    if not case.outputs[search.output].requires_grad:
        expected = "Numerical gradient for function expected to be zero"
        claim = f"{expected}, since no output requires a gradient.\n{claim}"
    return _failed(claim, facts | Fact.of(WITHIN_TOLERANCE=is_tolerated))


def _nonzero(gradients: Tensors) -> str | None:
    return next((name for name, each in gradients.items() if each.count_nonzero()), None)


def _zero_cotangents(case: OutputCase) -> CaseResult:
    if name := _nonzero(case.backward(case.cotangents)):
        cause = f"with zeros for it, {name} has a gradient"
        return _failed(f"backward not multiplied by grad_output: {cause}")
    return Passed()


class _Undefined(torch.autograd.Function):
    """The identity, whose backward hands on no cotangent."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> None:
        return None


def _undefined_cotangents(case: OutputCase) -> CaseResult:
    """All of the outputs without a cotangent, and then each alone."""
    names, advice = list(case.outputs), "Pass check_undefined_grad=False to leave this out."
    groups = [names, *([each] for each in names if len(names) > 1)]
    for absent in groups if case.options.check_undefined_grad else ():
        outputs = case.subject.call()
        cut = {k: _Undefined.apply(outputs[k]) if k in absent else outputs[k] for k in names}
        zeros = {k: v if k in absent else v.clone() for k, v in case.cotangents.items()}
        try:
            name = _nonzero(case.subject.backward(cut, zeros))
        except Raised as raised:
            if not isinstance(raised.error, RuntimeError):  # torch lets the others through
                raise
            claim = f"Expected backward function to handle undefined output grads. {advice}"
            return _failed(claim, raised=raised)
        if name:
            return _failed(
                "Expected all input grads to be undefined or zero when all output grads are "
                f"undefined or zero, but {name} has a gradient. {advice}"
            )
    return Passed()


OF_EACH_OUTPUT = (_finite, _attributes, _repeatable, _derivative)
OF_THE_CALL = (_zero_cotangents, _undefined_cotangents)
