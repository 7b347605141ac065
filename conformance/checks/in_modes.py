"""The checks that run the kernel in another mode, and hold it to the plain run of the same case."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from conformance.boundary import Raised, Stage
from conformance.checks.case_result import Failure, Symptom, failure_of, output_subject
from conformance.checks.context import MEDIUM
from conformance.checks.evaluation import Evaluation, departure, filled_parts
from conformance.checks.repeats import other_case, shapes_of
from conformance.devices import kind_of
from conformance.dtypes import roundoff
from conformance.errors import one_line
from conformance.execution.dispatch import Interceptor, is_plain, tensors_in
from conformance.execution.fakes import FakeComparison
from conformance.execution.function import Answer
from conformance.execution.graph import running_node
from conformance.execution.observation import Observation, rerun
from conformance.execution.torch_function import TorchFunction
from conformance.execution.wrapping import (
    checkpointed,
    compiled,
    compiling_apart,
    in_a_batch,
    per_sample,
    under_autocast,
)
from conformance.facts import Fact
from conformance.generator import axes
from conformance.generator.case import Case
from conformance.oracles.choices import FreeChoices
from conformance.oracles.distribution import Draws, draw_differently
from conformance.oracles.mismatch import Mismatch, Part
from conformance.oracles.problem import Problem
from conformance.trees import Tensors, leaves

_BATCH_SIZE = 3  # under `vmap`
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution")
_ADVICE = "It then differentiates other values than the forward gave. Use `torch.amp.custom_bwd`."


def check_checkpoint(evaluation: Evaluation) -> list[Failure]:
    """Check that the answer is the same when the forward is run again for the backward."""
    if not is_due(evaluation, "checkpoint"):
        return []
    seen, slots = evaluation.seen, evaluation.case.call.slots
    if seen.freed or any(slots[name].role == "argument" for name in _overwritten(seen)):
        evaluation.unreached.append("`checkpoint` where the forward overwrites its input")
        return []
    for is_reentrant in (False, True) if seen.tracked else (False,):
        fn = checkpointed(evaluation.context.operator.implementation, is_reentrant)
        function = in_place_of_kernel(evaluation, fn, uses_backward=is_reentrant)
        circumstance = f"under a checkpoint with use_reentrant={is_reentrant}"
        if failures := _compare_with_plain(evaluation, function, circumstance):
            return failures
    return []


def check_compile(evaluation: Evaluation) -> list[Failure]:
    """Check that inductor gives the same answer, with dynamic shapes."""
    if not is_due(evaluation, "compile"):
        return []
    memo = evaluation.context.memo
    with compiling_apart():
        if memo.compiled_kernel is None:
            memo.compiled_kernel = compiled(evaluation.context.operator.implementation)
        function = in_place_of_kernel(evaluation, memo.compiled_kernel)
        return _compare_with_plain(evaluation, function, "under `torch.compile`")


def check_fake(evaluation: Evaluation) -> list[Failure]:
    """Check that each custom operator that runs does what its fake kernel and its schema say."""
    context = evaluation.context
    if "fake" not in context.modes or evaluation.size > MEDIUM:
        return []
    is_promised = "fake" in context.promised_modes
    comparison = FakeComparison(needs_fake=is_promised)
    rerun(evaluation.kernel(), evaluation.case, mode=comparison)
    if comparison.compared and not comparison.errors:
        evaluation.modes.append("fake")
    failures = [Failure("fake", name, claim) for name, claim in comparison.faults.items()]
    for name, error in comparison.errors.items():
        claim, detail = f"The fake kernel of `{name}` raises", f"It raises {one_line(error)}"
        facts = Fact.FAKE_RAISES | Fact.of(MODE_PROMISED=is_promised)
        raised = Raised(Stage.FORWARD, error)
        failures.append(Failure("fake", name, claim, detail=detail, facts=facts, raised=raised))
    return failures


def check_vmap(evaluation: Evaluation) -> list[Failure]:
    """Check that, as one member of a batch, a call gives what it gives alone."""
    if not is_due(evaluation, "vmap"):
        return []
    case, choices, seen = evaluation.case, evaluation.case.recipe.choices, evaluation.seen
    arguments = axes.batchable(case.call)
    batched = list(axes.subsets(arguments).get(str(choices.get(axes.BATCHED)), arguments))
    # Torch cannot write a batch into a tensor that has none.
    batched += [name for name in _overwritten(seen) if name in arguments]
    members = _other_members(evaluation, batched) if batched else None
    if members is None:
        return []
    others = _by_leaf(case, {name: [member[name] for member in members] for name in batched})
    axis = axes.BATCH_POSITIONS.get(str(choices.get(axes.BATCH_AXIS)), 0)
    if any(case.call.slots[name].spec.layouts is not None for name in batched):
        axis = 0  # on any other, each member would have strides that its domain rules out
    position = _BATCH_SIZE - 1 if case.recipe.seed % 2 else 0
    fn = evaluation.context.operator.implementation
    if axes.MAPPED not in choices:
        function = in_place_of_kernel(evaluation, in_a_batch(fn, others, axis, position))
        return _compare_with_plain(evaluation, function, "under `vmap`")
    names = [name for name in evaluation.names if name in arguments]
    if evaluation.context.traits.is_random or not (names and seen.tracked):
        return []
    function = in_place_of_kernel(evaluation, per_sample(fn, others, axis, position))
    return _compare_with_plain(evaluation, function, "as a per-sample gradient", names=names)


def _overwritten(seen: Observation) -> list[str]:
    """Return the inputs that the forward writes to, even an empty one, where no value changes."""
    return [*seen.written_in_forward, *seen.returned]


def _other_members(evaluation: Evaluation, batched: list[str]) -> list[Tensors] | None:
    """Return the inputs of the rest of a batch, or None if a loop over them would not work."""
    case, members = evaluation.case, []
    for number in range(1, _BATCH_SIZE):
        other = other_case(case, number).inputs
        inputs = case.inputs | {name: other[name] for name in batched}
        try:
            answer = evaluation.kernel().answer(inputs, case.cotangents, case.wrt)
        except Raised:
            return None
        if shapes_of(answer.outputs) != shapes_of(evaluation.seen.answer.outputs):
            return None
        # A NaN in one member would rightly reach the gradient of an input that all of them share.
        gradients = [gradient for gradient in answer.gradients.values() if gradient is not None]
        if not all(gradient.isfinite().all() for gradient in gradients):
            return None
        members.append(inputs)
    return members


def is_due(evaluation: Evaluation, mode: str) -> bool:
    """Return whether the case names this mode, and has been right without it."""
    return evaluation.case.mode == mode and evaluation.is_sound


def _by_leaf(case: Case, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return values that are keyed by input, keyed by its name among the call's leaves."""
    keywords = case.call.arguments(case.inputs)
    positional = [keywords.pop(name) for name in case.call.operator.positional]
    by_identity = {id(case.inputs[name]): value for name, value in values.items()}
    named = leaves((positional, keywords))
    return {name: by_identity[id(leaf)] for name, leaf in named if id(leaf) in by_identity}


def _facts_of_mode(evaluation: Evaluation, mode: str) -> Fact:
    """Return whether the mode was asked for by name, or not at all."""
    context = evaluation.context
    is_unasked = context.asked_modes is None and mode not in context.modes
    return Fact.of(MODE_PROMISED=mode in context.promised_modes, MODE_UNASKED=is_unasked)


def raising_in_mode(evaluation: Evaluation, raised: Raised) -> Failure:
    """Return the failure of a kernel that raises in the case's mode."""
    mode = evaluation.case.mode
    facts = Fact.MODE_RAISES | _facts_of_mode(evaluation, mode)
    claim, detail = f"The kernel raises under `{mode}`", f"It raises {one_line(raised.error)}"
    return Failure(mode, "", claim, Symptom.RAISES, detail, facts=facts, raised=raised)


def in_place_of_kernel(
    evaluation: Evaluation, fn: Callable[..., Any], uses_backward: bool = False
) -> TorchFunction:
    """Return a wrapper of the kernel, bound to the case's options and driven as the kernel is."""
    style = evaluation.context.style
    style = replace(style, backward=style.backward or uses_backward)
    return TorchFunction(fn, evaluation.case.call, style)


def _compare_with_plain(
    evaluation: Evaluation,
    function: TorchFunction,
    circumstance: str,
    problem: Problem | None = None,
    names: list[str] | None = None,
) -> list[Failure]:
    """Run the wrapped kernel, and return a failure for each way in which its answer differs.

    A coarser `problem` also lets dtypes differ. `names` narrows the gradients that are compared.
    """
    case, plain = evaluation.case, evaluation.seen.answer
    try:
        answer = rerun(function, case)
    except Raised as raised:
        return [raising_in_mode(evaluation, raised)]
    evaluation.modes.append(case.mode)
    for name, output in plain.outputs.items():
        # A batch is made of copies, so the call's own tensors are not updated.
        if case.mode == "vmap" and name in case.inputs:
            answer.outputs[name] = output
        got = _describe(answer.outputs.get(name), with_dtype=problem is None)
        expected = _describe(output, with_dtype=problem is None)
        if got != expected:
            claim = f"{output_subject(name)} is {got} {circumstance}, and not {expected}"
            return [Failure(case.mode, name, claim)]
    due = evaluation.names if names is None else names
    answer.gradients = {name: answer.gradients.get(name) for name in due}
    mismatches = _departures(answer, plain, problem or evaluation.problem)
    predicate = f"is wrong {circumstance}"
    return [failure_of(case.mode, wrong, predicate, Symptom.VALUE) for wrong in mismatches]


def _describe(output: torch.Tensor | None, with_dtype: bool) -> str:
    if output is None:
        return "missing"
    shape = f"of shape {tuple(output.shape)}"
    return f"{shape} in {output.dtype}" if with_dtype else shape


def _departures(answer: Answer, plain: Answer, problem: Problem) -> Iterator[Mismatch]:
    """Yield the tensors that depart both from the plain answer and from the oracle.

    The first alone is no fault, since at a kink a mode may take the other side.
    """
    expected, has_other_output = filled_parts(problem, plain), False
    for key, got in filled_parts(problem, answer).items():
        part, name = key
        if has_other_output and part is Part.GRADIENT:
            return
        if key not in expected:
            continue
        mismatch = departure(problem, key, got, expected[key], "plain call")
        if mismatch is None:
            continue
        if part is Part.OUTPUT:
            has_other_output, assessment = True, problem.assess_outputs({name: got})
        else:
            assessment = problem.assess_gradients(answer, [name])
        if assessment.mismatches:
            yield replace(mismatch, singularity=assessment.mismatches[0].singularity)


def check_autocast(evaluation: Evaluation) -> list[Failure]:
    """Check that the answer is right to bfloat16's precision, and recomputed in no other.

    The backward runs outside autocast, as it does in training.
    """
    if not is_due(evaluation, "autocast"):
        return []
    context = evaluation.context
    fn = under_autocast(context.operator.implementation, kind_of(context.device))
    function = in_place_of_kernel(evaluation, fn)
    least = max(roundoff(torch.bfloat16), evaluation.problem.arithmetic.least_roundoff)
    problem = evaluation.problem.at_roundoff(least)
    if failures := _compare_with_plain(evaluation, function, "under autocast", problem=problem):
        return _with_its_choices(evaluation, function, problem, failures)
    recomputation = _Recomputation()
    with suppress(Raised):
        rerun(function, evaluation.case, mode=recomputation)
    if not (product := recomputation.product):
        return []
    claim = f"The backward repeats in float32 the `{product}` that autocast has narrowed"
    facts = Fact.RECOMPUTED | _facts_of_mode(evaluation, "autocast")
    return [Failure("autocast", "recomputation", claim, detail=_ADVICE, facts=facts)]


def _with_its_choices(
    evaluation: Evaluation, function: TorchFunction, problem: Problem, failures: list[Failure]
) -> list[Failure]:
    """Return the failures, given that bfloat16 may select other scores and draw other numbers."""
    mismatches = [failure.mismatch for failure in failures if failure.mismatch]
    if not mismatches:
        return failures
    case = evaluation.case
    run = partial(rerun, function, case)
    if problem.oracle is problem.model and (choices := FreeChoices.of(run)):
        problem = choices.followed_in(problem)
        followed = _compare_with_plain(evaluation, function, "under autocast", problem=problem)
        if not followed and evaluation.allows(Fact.FREE_CHOICE):
            return []
    functions = function, evaluation.kernel()
    may_be_chance = evaluation.context.traits.is_random and mismatches[0].part is Part.OUTPUT
    if may_be_chance and draw_differently(functions, case.inputs):
        samples = Draws(functions, case.inputs, evaluation.seen.answer.outputs)
        largest = max(mismatch.allowed for mismatch in mismatches)
        allowed = dict.fromkeys(problem.truth.outputs, 2 * largest)
        is_constant = any(samples.are_constant([mismatch.name]) for mismatch in mismatches)
        if not (is_constant or samples.difference(allowed)):
            return [failure.having(Fact.OTHER_DRAWS) for failure in failures]
    return failures


class _Recomputation(Interceptor):
    """An interceptor that finds a float32 product in the backward that was bfloat16 before."""

    is_counting = False

    def __init__(self) -> None:
        super().__init__()
        self.product = ""  # the name of its primitive, once one is found
        self._narrowed: list[tuple[str, list[torch.Tensor]]] = []  # the forward's, with operands

    def intercept(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name in _PRODUCTS:
            self._note(name, [operand for operand in tensors_in(args) if is_plain(operand)])
        return self.run(primitive, *args, **kwargs)

    def _note(self, name: str, operands: list[torch.Tensor]) -> None:
        real = [operand for operand in operands if not operand.is_complex()]
        if not operands or any(len(operand.unique()) <= 1 for operand in real):
            return  # a constant operand might equal another by chance
        is_backward = running_node() is not None
        if not is_backward and operands[0].dtype == torch.bfloat16:
            self._narrowed.append((name, [operand.clone() for operand in operands]))
        elif is_backward and operands[0].dtype == torch.float32:
            rounded = [operand.bfloat16() for operand in operands]
            for earlier_name, earlier in self._narrowed:
                if earlier_name == name and all(map(torch.equal, earlier, rounded)):
                    self.product = name
