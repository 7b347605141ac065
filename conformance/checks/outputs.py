"""`forward`: whether the outputs can be compared with the oracle's at all."""

from contextlib import suppress

import torch

from conformance.boundary import Raised
from conformance.checks.case_result import (
    CaseResult,
    Failed,
    Failure,
    Reason,
    Symptom,
    Unjudged,
    result_of,
    subject,
)
from conformance.checks.context import MEDIUM, Context
from conformance.checks.evaluation import Evaluation, oracle_raising
from conformance.checks.reuse import types_of
from conformance.dtypes import is_inexact
from conformance.execution.function import floating
from conformance.facts import Fact
from conformance.generator.case import Case
from conformance.oracles.mismatch import Part
from conformance.trees import Tensors


def run(evaluation: Evaluation) -> CaseResult:
    context, case, outputs = evaluation.context, evaluation.case, evaluation.seen.answer.outputs
    operator = context.operator
    if context.is_unrepeatable and not context.has_reference:
        return Unjudged(Reason.UNREPEATABLE, is_final=True)
    try:
        expected = evaluation.problem.truth.outputs
        context.memo.keep_answer(case, evaluation.problem.truth)
    except Raised as raised:
        # The cotangents were cut to the kernel's outputs, which may be what does not fit.
        expected = outputs
        with suppress(Raised):
            expected = evaluation.problem.oracle.answer(case.inputs, {}, ()).outputs
        if not differing_shapes(outputs, expected):
            if operator.analytic and not operator.discovered.named_reference:
                raise raised.error from None  # the closed form must take its own domain
            return Failed([oracle_raising(context, case, raised)], is_final=True)
    if failures := differing_shapes(outputs, expected):
        return Failed(failures, is_final=True)
    if context.has_reference and case.call.largest <= MEDIUM:
        types = types_of(case, outputs, expected)
        if types not in context.memo.right_types:
            eager = eager_outputs(context, case)
            failures = _differing_types(outputs, eager)
            if eager and not failures:
                context.memo.right_types.add(types)
    is_declared = operator.contract or case.is_extreme or Fact.EXAMPLE in evaluation.facts
    is_other = any(Fact.WIDER_OUTPUT not in each.facts for each in failures)
    if not (is_declared or is_other) and (name := _outside_the_domain(outputs, expected)):
        claim = f"{subject((Part.OUTPUT, name))} is not finite"
        return Failed([Failure("forward", name, claim, facts=Fact.NOT_FINITE)], is_final=True)
    return result_of(failures, is_final=True)


def eager_outputs(context: Context, case: Case) -> Tensors:
    """The reference's outputs in the tested dtype; none if it does not take that dtype."""
    with suppress(Raised):
        return context.eager(case).outputs(case.inputs) if context.operator.framework else {}
    return {}


def differing_shapes(got: Tensors, expected: Tensors) -> list[Failure]:
    """The first output that differs in its presence, its kind or its shape."""
    if got.keys() != expected.keys():
        ours, theirs = (", ".join(each) or "no tensor" for each in (got, expected))
        return [_failure("output", f"The kernel returns {ours}, but the reference {theirs}")]
    for name in got:
        for aspect in (_kind, _shape):
            if (ours := aspect(got[name])) != (theirs := aspect(expected[name])):
                claim = f"{subject((Part.OUTPUT, name))} is {ours}, but the reference's is {theirs}"
                return [_failure(name, claim)]
    return []


def _differing_types(got: Tensors, eager: Tensors) -> list[Failure]:
    failures = []
    for name in (name for name in got if name in eager):
        for attribute in ("dtype", "device"):
            ours, theirs = (getattr(each[name], attribute) for each in (got, eager))
            if ours != theirs:
                shown = subject((Part.OUTPUT, name))
                claim = f"{shown} has {attribute} {ours}, the reference's {theirs}"
                is_wider = attribute == "dtype" and ours.itemsize > theirs.itemsize
                is_narrower = ours in (torch.float16, torch.bfloat16) and not is_wider
                facts = Fact.of(
                    WIDER_OUTPUT=is_wider, FITS_EXAMPLE=is_narrower, ROUNDED=is_narrower
                )
                failures.append(_failure(name, claim, facts))
    return failures


def _outside_the_domain(got: Tensors, expected: Tensors) -> str:
    """Return the first output that the oracle does not define, if there is one.

    Minus infinity is a value, as of a masked score, if the kernel has it too.
    """
    for name, each in floating(expected).items():
        if not each.is_complex() and not each.sum().isfinite():
            is_other = got[name].to(each) != each
            if (each.isnan() | each.isposinf() | (each.isinf() & is_other)).any():
                return name
    return ""


def _failure(target: str, claim: str, facts: Fact = Fact.NONE) -> Failure:
    return Failure("forward", target, claim, Symptom.STRUCTURE, facts=facts | Fact.FORWARD)


def _shape(tensor: torch.Tensor) -> str:
    return f"of shape {tuple(tensor.shape)}"


def _kind(tensor: torch.Tensor) -> str:
    return "complex" if tensor.is_complex() else "real" if is_inexact(tensor.dtype) else "integer"
