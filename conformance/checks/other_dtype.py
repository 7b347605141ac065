"""`forward`: whether the kernel is the same function in a wider dtype that it takes.

Calibration has then set that dtype aside as an oracle, which must not hide the difference.
"""

from dataclasses import replace
from functools import partial

import torch

from conformance.checks.calibration import resembles
from conformance.checks.case_result import CaseResult, Failed, Failure, Passed, subject
from conformance.checks.evaluation import Evaluation
from conformance.checks.outputs import differing_shapes
from conformance.dtypes import dtype_name, roundoff
from conformance.execution.function import promote
from conformance.facts import Fact
from conformance.oracles.choices import FreeChoices
from conformance.oracles.distribution import Draws, draw_differently
from conformance.oracles.mismatch import Part
from conformance.oracles.problem import Problem


def run(evaluation: Evaluation) -> CaseResult:
    context, case = evaluation.context, evaluation.case
    wide = context.stray_precision
    if wide is None or not (evaluation.is_sound and evaluation.can_repeat):
        return Passed()
    stray = replace(context, kernel_precision=wide, kernel_roundoff=roundoff(wide))
    problem = stray.own_problem(case, evaluation.options.samples)
    if not (name := _differing_output(evaluation, problem)):
        return Passed()
    dtypes = f"in {dtype_name(wide)} than in {dtype_name(context.dtype.to_real())}"
    claim = f"{subject((Part.OUTPUT, name))} is another function {dtypes}"
    facts = Fact.of(READS_BITS=_reads_bits(evaluation, wide))
    return Failed([Failure("forward", name, claim, facts=facts)])


def _differing_output(evaluation: Evaluation, problem: Problem) -> str:
    """Return an output in which neither rounding nor chance explains the difference."""
    context, case, outputs = evaluation.context, evaluation.case, evaluation.seen.answer.outputs
    kernel = context.kernel(case)
    if failures := differing_shapes(outputs, problem.truth.outputs):
        return failures[0].target
    if choices := FreeChoices.of(partial(kernel.outputs, case.inputs)):
        problem = choices.followed_in(problem)
    if not (wrong := problem.assess_outputs(outputs).wrong):
        return ""
    functions, name = (kernel, problem.model), wrong[0].name
    has_other_draws = draw_differently(functions, case.inputs)
    if not (has_other_draws or context.is_random or context.is_unrepeatable):
        return name
    samples = Draws(functions, case.inputs, outputs)
    if samples.are_constant([name]):
        is_chance = has_other_draws  # it sets a seed of its own
    else:  # distributions take hundreds of calls, so only some cases compare them
        allowed = dict.fromkeys(outputs, 2 * max(each.allowed for each in wrong))
        is_chance = not (evaluation.options.state and samples.difference(allowed))
    return "" if is_chance and evaluation.allows(Fact.OTHER_DRAWS) else name


def _reads_bits(evaluation: Evaluation, wide: torch.dtype) -> bool:
    """Return whether it gives the same answer from wide tensors that hold the same bytes."""
    case, plain = evaluation.case, evaluation.seen.answer.outputs
    disguised = {k: torch.zeros_like(v) for k, v in promote(case.inputs, wide).items()}
    for name, each in case.inputs.items():
        _start_as(disguised[name], each).copy_(each)
    outputs = evaluation.context.kernel(case)(disguised)
    if differing_shapes(outputs, plain):
        return False
    as_written = {k: _start_as(v.contiguous(), plain[k]) for k, v in outputs.items()}
    return resembles(outputs, plain) or resembles(as_written, plain)


def _start_as(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Return the start of a tensor's memory, read in the dtype and shape of a narrower one."""
    if tensor.itemsize <= like.itemsize:
        return tensor
    return tensor.view(-1).view(like.dtype)[: like.numel()].view(like.shape)
