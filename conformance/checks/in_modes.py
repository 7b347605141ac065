"""What the checks of the modes share. A case names its mode, and has first been run plainly."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from conformance.boundary import Raised
from conformance.checks.case_result import CaseResult, Failed, Failure, Symptom, result_of, subject
from conformance.checks.evaluation import Evaluation
from conformance.errors import one_line
from conformance.execution.function import Answer
from conformance.execution.observation import rerun
from conformance.execution.torch_function import TorchFunction
from conformance.execution.wrapping import Wrapping
from conformance.facts import Fact
from conformance.generator.case import Case
from conformance.oracles.mismatch import Mismatch, Part, parts
from conformance.oracles.problem import Problem


def is_due(evaluation: Evaluation, mode: str) -> bool:
    """A mode is not blamed for what is wrong without it."""
    return evaluation.case.mode == mode and evaluation.is_sound


def by_position(case: Case, values: Mapping[str, Any]) -> dict[int, Any]:
    """Values by the name of an argument, as `execution.wrapping` wants them."""
    keywords = case.call.arguments(case.inputs)
    positional = [keywords.pop(name) for name in case.call.operator.positional]
    names = {id(case.inputs[name]): name for name in values}
    leaves = enumerate(tree_leaves((positional, keywords)))
    return {at: values[names[id(each)]] for at, each in leaves if id(each) in names}


def facts_of_mode(evaluation: Evaluation, mode: str) -> Fact:
    """Return whether the mode was asked for by name, or not at all."""
    context = evaluation.context
    is_unasked = context.asked_modes is None and mode not in context.modes
    return Fact.of(MODE_PROMISED=mode in context.promised_modes, MODE_UNASKED=is_unasked)


def raising(
    evaluation: Evaluation, mode: str, raised: Raised, wrapping: Wrapping | None = None
) -> Failed:
    facts = Fact.MODE_RAISES | facts_of_mode(evaluation, mode)
    claim, detail = f"The kernel raises under `{mode}`", f"It raises {one_line(raised.error)}"
    symptom = Symptom.RAISES if wrapping else Symptom.OTHER
    return Failed(
        [Failure(mode, "", claim, symptom, detail, facts=facts, raised=raised, wrapping=wrapping)]
    )


def wrapped(evaluation: Evaluation, wrapping: Wrapping, fn: Any = None) -> TorchFunction:
    """`fn` is the kernel in this wrapping, if that has been made already."""
    context = evaluation.context
    fn = fn or wrapping.wrapper(context.operator.implementation, *wrapping.options)
    style = replace(context.style, backward=context.style.backward or wrapping.uses_backward)
    return TorchFunction(fn, evaluation.case.call, style)


def compare_with_plain(
    evaluation: Evaluation,
    wrapping: Wrapping,
    circumstance: str,
    *,
    function: TorchFunction | None = None,
    problem: Problem | None = None,
    names: list[str] | None = None,
) -> CaseResult:
    """A coarser `problem` also lets dtypes differ. `names` are the gradients that are due."""
    mode, plain = evaluation.case.mode, evaluation.seen.answer
    try:
        answer = rerun(function or wrapped(evaluation, wrapping), evaluation.case)
    except Raised as raised:
        return raising(evaluation, mode, raised, wrapping)
    evaluation.modes.append(mode)
    if mode == "vmap":  # a batch is made of copies, so the call's own tensors are not updated
        answer.outputs |= {k: v for k, v in plain.outputs.items() if k in evaluation.case.inputs}
    for name, expected in plain.outputs.items():
        got, wanted = _form(answer.outputs.get(name), not problem), _form(expected, not problem)
        if got != wanted:
            claim = f"{subject((Part.OUTPUT, name))} is {got} {circumstance}, and not {wanted}"
            return Failed([Failure(mode, name, claim)])
    due = evaluation.names if names is None else names
    answer.gradients = {name: answer.gradients.get(name) for name in due}
    return result_of(
        [
            Failure(
                mode,
                each.name,
                f"{subject((each.part, each.name))} is wrong {circumstance}",
                Symptom.VALUE,
                facts=each.singularity,
                mismatch=each,
                wrapping=wrapping,
            )
            for each in _departures(answer, plain, problem or evaluation.problem)
        ]
    )


def _form(tensor: torch.Tensor | None, with_dtype: bool) -> str:
    if tensor is None:
        return "missing"
    return f"of shape {tuple(tensor.shape)}" + f" in {tensor.dtype}" * with_dtype


def _departures(answer: Answer, plain: Answer, problem: Problem) -> Iterator[Mismatch]:
    """From the plain answer and from the oracle: at a kink, a mode may take the other side."""
    expected = parts(Answer(plain.outputs, {**problem.filled(plain)}))
    got = parts(Answer(answer.outputs, {**problem.filled(answer)}))
    has_other_output = False
    for key in (each for each in got if each in expected):
        part, name = key
        if has_other_output and part is Part.GRADIENT:
            return
        if not (comparison := problem.compare(key, got[key], expected[key])).is_wrong:
            continue
        if part is Part.OUTPUT:
            has_other_output, assessment = True, problem.assess_outputs({name: got[key]})
        else:
            assessment = problem.assess_gradients(answer, [name])
        if assessment.mismatches:
            mismatch = problem.mismatch(key, got[key], expected[key], comparison)
            plainly = {"plain call": expected[key][mismatch.index].item()}
            singularity = assessment.mismatches[0].singularity
            yield replace(mismatch, expected=plainly, singularity=singularity)
