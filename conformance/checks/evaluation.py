"""One case as the checks get it: the kernel's watched run, and the problem that it poses."""

import math
import sys
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property
from inspect import signature

from conformance.boundary import Raised, Stage
from conformance.checks.calibration import calibrate, fit_reference_precision, fit_style
from conformance.checks.case_result import CaseLog, Failed, Failure, Refused
from conformance.checks.context import MEDIUM, SMALL, Context
from conformance.checks.reuse import PausedRun, are_same
from conformance.declaration.draw import Kind
from conformance.errors import UsageError, one_line
from conformance.execution.dispatch import Poison
from conformance.execution.function import Answer
from conformance.execution.observation import Observation, observe
from conformance.facts import Fact
from conformance.generator.axes import ADDED_AXIS
from conformance.generator.case import Case, Origin
from conformance.generator.layouts import FAR
from conformance.oracles.choices import FreeChoices
from conformance.oracles.comparison import CONFIRMING_SAMPLES, Comparison
from conformance.oracles.mismatch import parts
from conformance.oracles.problem import Problem

OUT_OF_MEMORY = Failure("forward", "", "The device is out of memory", facts=Fact.NO_MEMORY)


@dataclass(frozen=True)
class CheckOptions:
    """How closely a case is looked at. The checks that rerun a kernel take most of the time."""

    samples: int = CONFIRMING_SAMPLES
    measure: bool = False  # find the resolution, even if the answer is plainly right
    poison: bool = True  # run again with `torch.empty` filled, which also counts the kernel's work
    state: bool = True
    second_order: bool = True
    differences: bool = True  # off where they have judged the same call in another layout
    settled: frozenset[str] = frozenset()  # gradients that are already known to be wrong


@dataclass(kw_only=True)
class Evaluation(CaseLog):
    context: Context
    options: CheckOptions
    seen: Observation
    is_first: bool = False  # the context was calibrated on this case
    opens_lines: bool = False  # it ran some of the kernel's own that no earlier case did
    poison: Poison = field(default_factory=lambda: Poison(math.nan))
    choices: FreeChoices | None = (
        None  # the kernel's arbitrary ones, if its oracle has to follow them
    )
    avoids_jumps: bool = False  # the cotangents have been taken off the entries that jump
    paused_reference: PausedRun | None = None  # its forward ran before the kernel
    right_outputs: tuple[Problem, dict[str, Comparison]] | None = None  # if all were right in it
    _reusing: Problem | None = None  # the problem whose truth did not come from a run of its own

    @property
    def case(self) -> Case:
        return self.seen.case

    @property
    def has_run(self) -> bool:
        return not (self.refusal or self.seen.raised)

    @property
    def is_compared(self) -> bool:
        """Whether the checks got as far as holding its values against an oracle."""
        return bool(self.agreement) and not self.refusal

    @property
    def names(self) -> list[str]:
        """The inputs whose gradients are to be judged."""
        return [name for name in self.case.wrt if name not in self.options.settled]

    @cached_property
    def problem(self) -> Problem:
        """Return the problem that the case poses, with its truth already set if that is known."""
        problem = self.context.problem(self.case, self.options.samples)
        if truth := self._reusable_truth():
            vars(problem)["truth"] = truth
            self._reusing = problem
        return problem

    def _reusable_truth(self) -> Answer | None:
        paused, self.paused_reference = self.paused_reference, None
        if paused:
            return paused.finish(self.case.cotangents)
        known = self.context.memo.answer_for(self.case)
        return (
            known.truth if known and are_same(known.case.cotangents, self.case.cotangents) else None
        )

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

    @property
    def size(self) -> float:
        """What a further run would cost, in elements."""
        is_far = any(layout.name == FAR for layout in self.case.layouts.values())
        return math.inf if is_far else self.case.call.largest

    @property
    def can_repeat(self) -> bool:
        """Whether several more forwards and backwards are worth their time."""
        has_answer = bool(self.seen.tracked) or not self.context.operator.order
        return has_answer and self.size <= (MEDIUM if self.is_first else SMALL)

    @property
    def is_sound(self) -> bool:
        """No check has failed so far, so a further one will not be blamed for the same fault."""
        return not self.wrong and all(each.check in self.context.allow for each in self.failures)

    @property
    def wrong(self) -> set[str]:
        """The tensors whose values are wrong, here or in an earlier case."""
        settled = self.options.settled.intersection(self.case.wrt)
        return {*settled, *(each.target for each in self.failures if each.mismatch)}


def evaluate(context: Context, case: Case, options: CheckOptions) -> Evaluation:
    """Run the kernel once. The first case that it accepts also calibrates the context."""
    operator, was_calibrated = context.operator, context.is_calibrated
    if _loses_an_index(context, case):
        claim = "an index that the kernel holds, and does not check, may be out of range"
        return unanswered(context, case, options, Failure("forward", "", claim, facts=Fact.UNSAFE))
    paused = None
    try:
        # Let the reference refuse first: it checks its indices, and a kernel may not.
        if context.has_reference and (operator.discovered.named_reference or not operator.analytic):
            if not was_calibrated:
                context = fit_reference_precision(context, case)
            elif case.call.largest <= MEDIUM:
                paused = _start_reference(context, case)
    except Raised as raised:
        return unanswered(context, case, options, oracle_raising(context, case, raised))
    # A debugger or a coverage run keeps the judged call, and a device's backward its own thread.
    is_traced = context.lines and was_calibrated and not sys.gettrace() and context.device == "cpu"
    if was_calibrated:
        with context.lines.tracing() if context.lines and is_traced else nullcontext():
            seen = observe(context.kernel(case), case)
    else:
        context, seen = fit_style(context, case)
        context = context if seen.raised else calibrate(context, seen)
    if context.lines and not is_traced:
        with context.lines.tracing():
            observe(context.kernel(case), case)
    # Nobody has promised that the kernel takes an option's guessed value, or another range.
    promise = Fact.of(PROMISED=case.call.draw.guessed_options or case.leaves_range)
    facts = (context.facts & ~promise) | Fact.of(
        EXAMPLE=case.origin is Origin.EXAMPLE,
        GUESSED=case.call.guesses,
        OTHER_RANK=case.call.draw.has_other_rank,
        OUT_OF_RANGE=case.leaves_range,
        UNSEEN_ZERO=case.has_unseen_zeros,
        STRIDED=not seen.case.is_contiguous,
    )
    is_first = context.is_calibrated and not was_calibrated
    return Evaluation(
        facts,
        context=context,
        options=options,
        seen=seen,
        is_first=is_first,
        paused_reference=paused,
    )


def _start_reference(context: Context, case: Case) -> PausedRun | None:
    """Run the reference's forward, and return that run if its backward will give the truth."""
    if context.memo.answer_for(case):
        return None  # it has taken these inputs before
    reference = context.reference(case)
    if not context.uses_closed_form(case):
        with suppress(Raised):  # it refuses the case only if it also raises with no graph
            return PausedRun(reference, case)
    reference.outputs(case.inputs)
    return None


def unanswered(context: Context, case: Case, options: CheckOptions, why: Failure) -> Evaluation:
    """Return the evaluation of a case that has no answer. The policy says if it is a refusal."""
    seen = Observation(case, Raised(Stage.FORWARD, RuntimeError(why.claim)))
    evaluation = Evaluation(context.facts, context=context, options=options, seen=seen)
    match evaluation.rule_on(Failed([why])):
        case Refused() as refusal:
            evaluation.refusal = refusal
        case Failed(failures):
            evaluation.failures += failures
    return evaluation


def _loses_an_index(context: Context, case: Case) -> bool:
    draw = case.call.draw
    return any(
        int(draw.taken[name]) <= index < int(axis.plain)
        for index in context.unchecked_indices
        for name, axis in draw.axes.items()
        if axis.kind == Kind.EXTENT and not name.startswith(ADDED_AXIS)
    )


def oracle_raising(context: Context, case: Case, raised: Raised) -> Failure:
    """Return why the case has no oracle. Raises UsageError if it is the example."""
    if context.has_reference and case.origin is Origin.EXAMPLE and context.is_own_dtype:
        named = context.operator.discovered.named_reference
        names = ", ".join(signature(named.implementation).parameters) if named else ""
        takes = f" (it takes {names}, in that order)" if names else ""
        message = f"the reference raises on the example{takes}: {one_line(raised.error)}"
        raise UsageError(message) from raised.error
    who = "the reference" if context.has_reference else "the kernel, in a wider dtype,"
    claim = f"{who} raises {one_line(raised.error)}"
    return Failure("forward", "", claim, facts=Fact.ORACLE_RAISES)
