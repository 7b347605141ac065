"""One case as the checks get it: the kernel's watched run, and the problem that it poses."""

import math
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from inspect import signature
from typing import Any

import torch

from conformance.boundary import Raised, Stage, users_code
from conformance.checks.calibration import calibrate, fit_reference_precision, fit_style
from conformance.checks.case_result import CaseLog, Failure
from conformance.checks.context import MEDIUM, SMALL, Context
from conformance.checks.reuse import PausedRun, are_same
from conformance.declaration.draw import Kind
from conformance.errors import UsageError, one_line
from conformance.execution.dispatch import Poison
from conformance.execution.function import Answer
from conformance.execution.observation import Observation, observe, place_inputs
from conformance.execution.torch_function import TorchFunction
from conformance.facts import Fact
from conformance.generator.axes import ADDED_AXIS
from conformance.generator.case import Case, Origin
from conformance.generator.layouts import FAR
from conformance.oracles.choices import FreeChoices
from conformance.oracles.comparison import CONFIRMING_SAMPLES, Comparison
from conformance.oracles.mismatch import Key, Mismatch, parts
from conformance.oracles.problem import Problem

OUT_OF_MEMORY = Failure("forward", "", "The device is out of memory", facts=Fact.NO_MEMORY)


@dataclass(frozen=True)
class CheckOptions:
    """How closely a case is looked at. The checks that rerun a kernel take most of the time."""

    samples: int = CONFIRMING_SAMPLES
    measure: bool = False  # find the resolution, even if the answer is plainly right
    poison: bool = True  # run again with `torch.empty` filled, which also counts the kernel's work
    state: bool = True  # make repeated and interleaved calls
    second_order: bool = True
    differences: bool = True  # take finite differences; off if another layout has had them
    by_parts: bool = False  # leave those out if the parts of the graph are seen to be right
    is_one_run: bool = False  # only see whether the kernel raises, and what it does to memory
    settled: frozenset[str] = frozenset()  # gradients that are already known to be wrong


@dataclass(kw_only=True)
class Evaluation(CaseLog):
    """The kernel's run on one case, with all that the checks have found in it so far."""

    context: Context
    options: CheckOptions
    seen: Observation
    is_first: bool = False  # the context was calibrated on this case
    has_second_order: bool = False  # its double backward was judged
    opens_lines: bool = False  # it ran some line of the kernel's that no earlier case did
    passes: float = 0.0  # of the kernel and its reference, that judging it has taken
    kernel_calls: int = 0  # likewise
    steps: float = 0  # of Triton's interpreter, likewise
    paused_reference: PausedRun | None = None  # its forward ran before the kernel

    # What one check leaves for those after it
    poison: Poison = field(default_factory=lambda: Poison(math.nan))  # with its count of the work
    choices: FreeChoices | None = None  # the kernel's arbitrary ones, if the oracle follows them
    avoids_jumps: bool = False  # the cotangents have been taken off the entries that jump
    right_outputs: tuple[Problem, dict[str, Comparison]] | None = None  # if all were right in it
    _reusing: Problem | None = None  # the problem whose truth did not come from a run of its own

    @property
    def case(self) -> Case:
        return self.seen.case

    @property
    def has_run(self) -> bool:
        return not (self.refusal or self.seen.raised)

    @property
    def is_example(self) -> bool:
        return Fact.EXAMPLE in self.facts

    @property
    def is_compared(self) -> bool:
        """Return whether the checks got as far as holding its values against an oracle."""
        return bool(self.agreement) and not self.refusal

    @cached_property
    def is_differentiable(self) -> bool:
        """Return whether gradients are due, which `order=0` or a contract may deny."""
        operator = self.context.operator
        promise = operator.contract.differentiable if operator.contract else True
        return bool(operator.order and holds(promise, self.case))

    @property
    def names(self) -> list[str]:
        """Return the inputs whose gradients are to be judged."""
        return [name for name in self.case.wrt if name not in self.options.settled]

    @property
    def size(self) -> float:
        """Return what a further run would cost, in elements."""
        is_far = any(layout.name == FAR for layout in self.case.layouts.values())
        return math.inf if is_far else self.case.call.largest

    @property
    def can_repeat(self) -> bool:
        """Return whether several more forwards and backwards are worth their time."""
        has_answer = bool(self.seen.tracked) or not self.context.operator.order
        return has_answer and self.size <= (MEDIUM if self.is_first else SMALL)

    @property
    def is_sound(self) -> bool:
        """Return whether nothing has failed so far for which a later check might be blamed."""
        allow = self.context.allow
        return not self.wrong and all(failure.check in allow for failure in self.failures)

    @property
    def wrong(self) -> set[str]:
        """Return the tensors whose values are wrong, here or in an earlier case."""
        settled = self.options.settled.intersection(self.case.wrt)
        return {*settled, *(failure.target for failure in self.failures if failure.mismatch)}

    def kernel(self) -> TorchFunction:
        return self.context.kernel(self.case)

    def own_problem(self) -> Problem:
        """Return a new problem whose oracle is the kernel itself."""
        return self.context.own_problem(self.case, self.options.samples)

    @cached_property
    def problem(self) -> Problem:
        """Return the problem that the case poses, with its truth already set if that is known."""
        problem = self.context.problem(self.case, self.options.samples)
        if truth := self._reusable_truth():
            vars(problem)["truth"] = truth
            self._reusing = problem
        return problem

    def renew_truth(self) -> bool:
        """Replace a reused truth if a fresh run gives another, and return whether it did.

        No failure may rest on reuse. A backward that draws random numbers, or keeps state outside
        its graph, can be disturbed by the kernel's run between its forward and itself.
        """
        if self.problem is not self._reusing:
            return False
        fresh = self.context.problem(self.case, self.options.samples)
        if are_same(parts(fresh.truth), parts(self.problem.truth)):
            return False
        self.problem = fresh
        self.context.memo.keep_answer(self.case, fresh.truth)
        return True

    def _reusable_truth(self) -> Answer | None:
        paused, self.paused_reference = self.paused_reference, None
        if paused:
            return paused.finish(self.case.cotangents)
        known = self.context.memo.answer_for(self.case)
        if known and are_same(known.case.cotangents, self.case.cotangents):
            return known.truth
        return None


def evaluate(context: Context, case: Case, options: CheckOptions) -> Evaluation:
    """Run the kernel once. The first case that it accepts also calibrates the context."""
    was_calibrated, paused = context.is_calibrated, None
    if _loses_an_index(context, case):
        claim = "an index that the kernel holds, and does not check, may be out of range"
        return unanswered(context, case, options, Failure("forward", "", claim, facts=Fact.UNSAFE))
    try:
        # A reference checks its indices, and a kernel may not, so the reference may refuse first.
        # An operator with a closed form of its own has a domain that needs no such guard.
        if context.has_reference and not context.has_own_closed_form:
            if not was_calibrated:
                context = fit_reference_precision(context, case)
            elif case.call.largest <= MEDIUM:
                paused = _start_reference(context, case)
    except Raised as raised:
        return unanswered(context, case, options, failure_of_oracle(context, case, raised))
    context, seen = _run_kernel(context, case)
    return Evaluation(
        _facts_of(context, case, seen),
        context=context,
        options=options,
        seen=seen,
        is_first=context.is_calibrated and not was_calibrated,
        paused_reference=paused,
    )


def unanswered(context: Context, case: Case, options: CheckOptions, why: Failure) -> Evaluation:
    """Return the evaluation of a case that has no answer. The policy says if it is a refusal."""
    seen = Observation(case, Raised(Stage.FORWARD, RuntimeError(why.claim)))
    evaluation = Evaluation(context.facts, context=context, options=options, seen=seen)
    evaluation.record([why])
    return evaluation


def failure_of_oracle(context: Context, case: Case, raised: Raised) -> Failure:
    """Return the failure of a case on which the source of the right answer has raised.

    The policy makes a refusal of it. But if the user's reference raises on the example itself, in
    the example's dtype, then the call of `check` is mistaken, and this raises UsageError.
    """
    if context.has_reference and case.origin is Origin.EXAMPLE and context.is_own_dtype:
        named = context.operator.discovered.named_reference
        names = ", ".join(signature(named.implementation).parameters) if named else ""
        takes = f" (it takes {names}, in that order)" if names else ""
        message = f"the reference raises on the example{takes}: {one_line(raised.error)}"
        raise UsageError(message) from raised.error
    who = "the reference" if context.has_reference else "the kernel, in a wider dtype,"
    claim = f"{who} raises {one_line(raised.error)}"
    return Failure("forward", "", claim, facts=Fact.ORACLE_RAISES, is_final=True)


def holds(promise: bool | None | Callable[..., Any], case: Case) -> bool | None:
    """Return a promise's value in a case. A predicate sees the tensors as the kernel gets them."""
    if not callable(promise):
        return promise
    arguments = case.call.arguments(place_inputs(case))
    with users_code(Stage.DECLARATION):
        value = promise(**arguments)
        return None if value is None else bool(value)


def filled_parts(problem: Problem, answer: Answer) -> dict[Key, torch.Tensor]:
    """Return an answer's outputs and gradients, with zeros for a missing gradient."""
    return parts(Answer(answer.outputs, {**problem.filled(answer)}))


def departure(
    problem: Problem,
    key: Key,
    got: torch.Tensor,
    expected: torch.Tensor,
    label: str,
    comparison: Comparison | None = None,
) -> Mismatch | None:
    """Return how one run of the kernel departs from another, if by more than the allowance.

    `label` names the run that gave `expected`, and `comparison` takes the place of the problem's.
    """
    comparison = comparison or problem.compare(key, got, expected)
    if not comparison.is_wrong:
        return None
    mismatch = problem.mismatch(key, got, expected, comparison)
    return replace(mismatch, expected={label: expected[mismatch.index].item()})


def _loses_an_index(context: Context, case: Case) -> bool:
    """Return whether the case has shortened an axis past an index that the kernel trusts."""
    draw = case.call.draw
    return any(
        int(draw.taken[name]) <= index < int(axis.plain)
        for index in context.traits.unchecked_indices
        for name, axis in draw.axes.items()
        if axis.kind == Kind.EXTENT and not name.startswith(ADDED_AXIS)
    )


def _start_reference(context: Context, case: Case) -> PausedRun | None:
    """Run the reference's forward, and return that run if its backward will give the truth."""
    if context.memo.answer_for(case):
        return None  # it has taken these inputs before
    reference = context.reference(case)
    if not context.closed_form(case):
        with suppress(Raised):  # it refuses the case only if it also raises with no graph
            return PausedRun(reference, case)
    reference.outputs(case.inputs)
    return None


def _run_kernel(context: Context, case: Case) -> tuple[Context, Observation]:
    """Return the context, calibrated if possible, and the run that is to be judged."""
    lines = context.lines
    if not context.is_calibrated:
        context, seen = fit_style(context, case)
        context = context if seen.raised else calibrate(context, seen)
    elif lines and context.device == "cpu" and not sys.gettrace():
        with lines.tracing():
            return context, observe(context.kernel(case), case)
    else:
        seen = observe(context.kernel(case), case)
    # Tracing would hide the judged run from a debugger, or move a device's backward to this thread.
    if lines:
        with lines.tracing():
            observe(context.kernel(case), case)
    return context, seen


def _facts_of(context: Context, case: Case, seen: Observation) -> Fact:
    """Return the facts that hold for every failure of a case."""
    facts = context.facts
    if case.call.draw.guessed_options or case.leaves_range:
        facts &= ~Fact.PROMISED  # nobody has promised a guessed option, or another range
    return facts | Fact.of(
        EXAMPLE=case.origin is Origin.EXAMPLE,
        GUESSED=case.call.guesses,
        OTHER_RANK=case.call.draw.has_other_rank,
        OUT_OF_RANGE=case.leaves_range,
        UNSEEN_ZERO=case.has_unseen_zeros,
        STRIDED=not seen.case.is_contiguous,
    )
