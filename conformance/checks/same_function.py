"""Two experiments on whether a callable is still the same function when its call changes.

One gives the kernel a wider dtype, and the other gives the reference another rank.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import torch

from conformance.boundary import Raised
from conformance.checks.calibration import resembles
from conformance.checks.case_result import Failure, output_subject
from conformance.checks.context import Context
from conformance.checks.evaluation import Evaluation
from conformance.checks.outputs import differing_shapes
from conformance.declaration.draw import EXAMPLE, Kind, OutsideDomain
from conformance.dtypes import dtype_name, roundoff
from conformance.execution.function import promote
from conformance.facts import Fact
from conformance.generator.call import specify_call
from conformance.generator.case import Case
from conformance.generator.recipe import Recipe
from conformance.oracles.allowance import as_wide_float
from conformance.oracles.choices import FreeChoices
from conformance.oracles.distribution import Draws, draw_differently
from conformance.oracles.problem import Problem
from conformance.trees import Tensors


def check_other_dtype(evaluation: Evaluation) -> Iterator[Failure]:
    """Yield a failure if the kernel is another function in a wider dtype that it takes.

    Calibration has then set that dtype aside as an oracle, which must not hide the difference.
    """
    context, wide = evaluation.context, evaluation.context.traits.stray_precision
    if wide is None or not (evaluation.is_sound and evaluation.can_repeat):
        return
    problem = context.with_precision(wide).own_problem(evaluation.case, evaluation.options.samples)
    if name := _differing_output(evaluation, problem):
        dtypes = f"in {dtype_name(wide)} than in {dtype_name(context.dtype.to_real())}"
        claim = f"{output_subject(name)} is another function {dtypes}"
        facts = Fact.of(READS_BITS=_reads_bits(evaluation, wide))
        yield Failure("forward", name, claim, facts=facts)


def _differing_output(evaluation: Evaluation, problem: Problem) -> str:
    """Return an output in which neither rounding nor chance explains the difference."""
    traits, inputs = evaluation.context.traits, evaluation.case.inputs
    kernel, outputs = evaluation.kernel(), evaluation.seen.answer.outputs
    if failures := differing_shapes(outputs, problem.truth.outputs):
        return failures[0].target
    if choices := FreeChoices.of(partial(kernel.outputs, inputs)):
        problem = choices.followed_in(problem)
    wrong = problem.assess_outputs(outputs).wrong
    if not wrong:
        return ""
    functions, name = (kernel, problem.model), wrong[0].name
    has_other_draws = draw_differently(functions, inputs)
    if not (has_other_draws or traits.is_random or traits.is_unrepeatable):
        return name
    samples = Draws(functions, inputs, outputs)
    if samples.are_constant([name]):
        is_chance = has_other_draws  # it sets a seed of its own
    else:  # distributions take hundreds of calls, so only some cases compare them
        allowed = dict.fromkeys(outputs, 2 * max(mismatch.allowed for mismatch in wrong))
        is_chance = not (evaluation.options.state and samples.difference(allowed))
    return "" if is_chance and evaluation.allows(Fact.OTHER_DRAWS) else name


def _reads_bits(evaluation: Evaluation, wide: torch.dtype) -> bool:
    """Return whether the kernel gives the same answer from wide tensors with the same bytes."""
    inputs, expected = evaluation.case.inputs, evaluation.seen.answer.outputs
    same_bytes = {name: torch.zeros_like(like) for name, like in promote(inputs, wide).items()}
    for name, values in inputs.items():
        _start_as(same_bytes[name], values).copy_(values)
    outputs = evaluation.kernel()(same_bytes)
    if differing_shapes(outputs, expected):
        return False
    as_written = {name: _start_as(outputs[name].contiguous(), expected[name]) for name in outputs}
    return resembles(outputs, expected) or resembles(as_written, expected)


def _start_as(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Return the start of a tensor's memory, read in the dtype and shape of a narrower one."""
    if tensor.itemsize <= like.itemsize:
        return tensor
    return tensor.view(-1).view(like.dtype)[: like.numel()].view(like.shape)


def differs_at_this_rank(context: Context, case: Case) -> bool:
    """Return whether the reference is another function at this case's rank or broadcast.

    `F.rms_norm` treats an added axis as a batch, so it says what a kernel should give there.
    `F.cross_entropy` moves its class axis instead, and says nothing. The experiment asks the
    reference alone: it gets the same values at the example's rank, and must give the same outputs.
    """
    if not context.operator.framework:
        return False
    reference = context.reference(case)
    with suppress(Raised, OutsideDomain):
        outputs = reference.outputs(case.inputs)
        for inputs, index in _at_examples_rank(context, case):
            with suppress(Raised):
                if _agree(outputs, index, reference.outputs(inputs), reference.precision):
                    return False
    return True


def _at_examples_rank(context: Context, case: Case) -> Iterator[tuple[Tensors, tuple[int, ...]]]:
    """Yield inputs of the example's ranks, each with the index of the outputs they should give."""
    broadcasts = [name for name, axis in case.call.draw.axes.items() if axis.kind == Kind.BROADCAST]
    unbroadcast, example = (
        specify_call(context.operator, recipe, context.dtype, context.device).slots
        for recipe in (case.recipe.without(*broadcasts), Recipe(0, EXAMPLE))
    )
    inputs = dict(case.inputs)
    for name in inputs.keys() & unbroadcast.keys():
        with suppress(RuntimeError):  # a catalogue's domain may draw other extents then
            inputs[name] = inputs[name].expand(unbroadcast[name].shape).contiguous()
    added = {
        name: tensor.ndim - len(example[name].shape) if name in example else 0
        for name, tensor in inputs.items()
    }
    # The added axes join the first one, which also suits a loss that averages over its batch.
    yield {name: _without_added(tensor, added[name]) for name, tensor in inputs.items()}, ()
    # The first axis need not be a batch, as in a product of two batches of matrices.
    if all(0 not in tensor.shape[: max(added[name], 0)] for name, tensor in inputs.items()):
        last_members = {name: tensor[(-1,) * added[name]] for name, tensor in inputs.items()}
        yield last_members, (-1,) * max(added.values())


def _without_added(tensor: torch.Tensor, added: int) -> torch.Tensor:
    """Return a tensor with its added leading axes flattened, or its missing ones put back."""
    return tensor.flatten(0, added) if added > 0 else tensor[(None,) * -added]


def _agree(whole: Tensors, index: tuple[int, ...], part: Tensors, precision: torch.dtype) -> bool:
    """Return whether the whole outputs, at that index, hold the part's values in the same order."""
    if whole.keys() != part.keys():
        return False
    for name in part:
        if whole[name].ndim < len(index) or 0 in whole[name].shape[: len(index)]:
            return False
        got = as_wide_float(whole[name][index]).flatten()
        expected = as_wide_float(part[name]).flatten()
        if got.shape != expected.shape:
            return False
        # A reference may compute in float32 whatever it is given, so a quarter of the digits do.
        allowed = roundoff(precision) ** (1 / 4) * expected.nan_to_num(0, 0, 0).norm()
        if (got - expected).nan_to_num(0, 0, 0).norm() > allowed:
            return False
    return True
