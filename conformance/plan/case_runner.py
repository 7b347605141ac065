"""Building cases within the limits of a trial, and handing them to the judge."""

from collections.abc import Set
from contextlib import suppress
from dataclasses import replace

import torch

from conformance.boundary import Stage
from conformance.checks.case_result import CaseLog, Failure, Refused
from conformance.checks.context import Context
from conformance.checks.evaluation import (
    OUT_OF_MEMORY,
    CheckOptions,
    Evaluation,
    evaluate,
    unanswered,
)
from conformance.checks.judge import judge_case
from conformance.checks.reuse import UNSEEN_BY_ORACLE
from conformance.declaration.draw import Guess, Kind, Label, OutsideDomain
from conformance.declaration.operator import Operator
from conformance.execution.isolation import StackedActivations
from conformance.execution.launches import launch_log
from conformance.facts import Fact
from conformance.generator.axes import IN_FLOAT32, axis_kind, require_known
from conformance.generator.call import CallSpec, specify_call
from conformance.generator.case import Case, case_of
from conformance.generator.layouts import SELF_OVERLAPPING
from conformance.generator.recipe import Choices, Recipe
from conformance.oracles.comparison import CONFIRMING_SAMPLES
from conformance.plan.budget import Clock, MemoryModel
from conformance.plan.triggers import may_crash_too
from conformance.profiles import PROFILES
from conformance.trial import Trial

_MOST_FATAL_GUESSES = 4  # each has cost a restart of the search
_GUESSED_KINDS = (Kind.RANK, Kind.BROADCAST, Kind.OPTION, Kind.ASSUMPTION)
_FATAL = Failure("forward", "", "The kernel crashes or hangs", facts=Fact.KILLS_CHILD)
_CRASHED = Failure("forward", "", "The kernel has crashed", facts=Fact.HAS_CRASHED)
# A reference that takes such a call shows it to be valid. Torch broadcasts almost anything, so
# its taking a broadcast shows nothing about compiled code.
_SHOWN_BY_A_REFERENCE = frozenset({Guess.RANK, Guess.EMPTY_BATCH, Guess.APART})


class Finished(Exception):
    """Ends a search, since more cases would only repeat what was found."""


class CaseRunner:
    """Every case of a search, and every experiment on a failure, is built and run here."""

    def __init__(self, trial: Trial, clock: Clock | None = None) -> None:
        self.trial, self.clock = trial, clock or Clock(trial)
        profile = PROFILES[trial.profile]
        self.is_interpreted = trial.operator.discovered.is_interpreted
        profile = profile.interpreted() if self.is_interpreted else profile
        self.profile = profile.lighter() if trial.is_widened else profile
        self.context = Context(
            trial.operator,
            trial.device,
            trial.dtype,
            trial.allow,
            trial.strict,
            trial.modes,
            trial.is_widened,
        )
        # The notes of every case, and the rules that applied across cases.
        self.log = CaseLog(notes={text: text for text in trial.operator.notes})
        self.element_limit = self.profile.elements
        self.memory, self.stacked = MemoryModel(), StackedActivations(())
        self.withheld: frozenset[Guess] = frozenset()  # calls that guess these are not built
        self.plain_choices: Choices = {}

        # What the cases so far have shown
        self.settled: frozenset[str] = frozenset()  # gradients already reported as wrong
        self.unbuilt: dict[str, Refused] = {}  # the cases that the device had no room for, by id
        self.left_out: set[Guess] = set()  # the withheld guesses that the search has asked for
        self.choices_seen: set[tuple[str, Label]] = set()
        self.config_count = 1  # the most that one of Triton's autotuners has had
        self.steps_for_experiments = self.profile.interpreted_work / 2  # that are left
        self._uses_empty = False  # then every case looks for uninitialised memory

    def recipe(self, choices: Choices) -> Recipe:
        """Return a recipe of this trial.

        Cases that differ only in what no oracle sees get the same values, and share its answer.
        """
        if self.trial.is_widened:  # so that a replay finds its way back to this pass
            choices = {**IN_FLOAT32, **choices}
        return Recipe(Recipe.seeded(self.trial.seed, seen_by_oracle(choices)).seed, choices)

    def stored(self, case_id: str) -> Recipe:
        """Return the recipe of a case id. Raise UsageError if it names an unknown choice."""
        recipe = Recipe.from_id(case_id)
        require_known(recipe, self.specify, self.trial.operator.name)
        return recipe

    def specify(self, recipe: Recipe) -> CallSpec | None:
        """Return the call without its tensors, or None if it lies outside the domain."""
        try:
            return specify_call(self.trial.operator, recipe, self.trial.dtype, self.trial.device)
        except OutsideDomain:
            return None

    def build(self, recipe: Recipe, limit: float | None = None) -> Case | None:
        """Return the case, or None if it is invalid, withheld or too large."""
        call = self.specify(recipe)
        if call is None or call.largest > (limit or self.element_limit):
            return None
        if unwanted := call.guesses & self.withheld:
            self.left_out |= unwanted
            return None
        if self.memory.need(call) > self.trial.memory_budget:
            budget = f"{self.trial.memory_budget / 2**20:,.0f} MiB"
            self.log.note(f"Cases that would need more than the budget of {budget} were left out.")
            return None
        try:
            return case_of(call)
        except OutsideDomain:
            return None
        except torch.OutOfMemoryError:
            self.log.record([OUT_OF_MEMORY])
            if refusal := self.log.refusal:
                self.unbuilt[recipe.id] = refusal
            return None

    def admit(self, case: Case) -> Failure | None:
        """Return why the kernel must not get this case, or record that it is about to."""
        trial = self.trial
        self.clock.count_case()
        self.choices_seen |= case.call.draw.taken.items()
        for fatal in trial.fatal:
            if trial.ends_at_fatal and case.recipe == trial.fatal[-1]:
                raise Finished
            if _repeats(case, fatal, fatal.choices.items() - self.plain_choices.items()):
                return _CRASHED
        if any(may_crash_too(case, pin) for pin in trial.pins if pin.check == "crash"):
            return _CRASHED
        if self._repeats_fatal_guess(case):
            return _FATAL
        if trial.on_case:
            trial.on_case(case.recipe.id, case.describe())
        return None

    def _repeats_fatal_guess(self, case: Case) -> bool:
        """Return whether a child has died on this guess, or on too many to risk a further one."""
        fatal, call = self.trial.fatal_guesses, case.call
        if not (fatal and may_be_invalid(call)):
            return False
        for recipe in fatal:
            guessed = {
                (name, label)
                for name, label in recipe.choices.items() - self.plain_choices.items()
                if label == 0 or axis_kind(call.draw.axes, name) in _GUESSED_KINDS
            }
            if _repeats(case, recipe, guessed):
                return True
        return len(fatal) >= _MOST_FATAL_GUESSES

    def judge(self, case: Case, options: CheckOptions) -> Evaluation:
        """Return what the checks make of a case, and let the search learn nothing from it."""
        if obstacle := self.admit(case):
            return unanswered(self.context, case, options, obstacle)
        evaluation = judge_case(self.context, case, options)
        raised = evaluation.seen.raised
        if raised and raised.stage is Stage.BACKWARD and self.stacked.clear():
            again = judge_case(self.context, case, options)
            if again.seen.raised or again.allows(Fact.AFTER_STACKING):
                return again
        return evaluation

    def run(self, case: Case, options: CheckOptions) -> Evaluation:
        """Judge a case, and keep its calibration and its notes for the rest of the search."""
        settled, lines = options.settled | self.settled, self.context.lines
        options = replace(options, poison=options.poison or self._uses_empty, settled=settled)
        meter = self.context.memo.meter
        lines_before, passes_before = lines.count if lines else 0, meter.passes
        calls_before, steps_before = meter.kernel_calls, launch_log.state.steps_done
        evaluation = self.judge(case, options)
        evaluation.passes = meter.passes - passes_before
        evaluation.kernel_calls = meter.kernel_calls - calls_before
        evaluation.steps = launch_log.state.steps_done - steps_before
        self.config_count = max(self.config_count, evaluation.seen.triton.config_count)
        evaluation.opens_lines = lines is not None and lines.count > lines_before
        if evaluation.is_first:
            self.context = evaluation.context
        self._uses_empty |= evaluation.poison.was_used
        for topic, text in evaluation.notes.items():
            self.log.note(text, topic)
        unreached = self.log.unreached
        unreached += [text for text in evaluation.unreached if text not in unreached]
        return evaluation

    def attempt(
        self, recipe: Recipe, samples: int = CONFIRMING_SAMPLES, limit: float | None = None
    ) -> Evaluation | None:
        """Build a case and run every check on it. Return None if it cannot be built."""
        case = self.build(recipe, limit)
        return self.run(case, CheckOptions(samples)) if case else None

    def watch(self, recipe: Recipe) -> Evaluation | None:
        """Return one run of the kernel with no check applied, or None if it gives no answer."""
        if self.clock.is_over() or (case := self.build(recipe)) is None or self.admit(case):
            return None
        with suppress(torch.OutOfMemoryError):
            evaluation = evaluate(replace(self.context, lines=None), case, CheckOptions())
            return evaluation if evaluation.has_run else None
        return None

    def excuses(self, failure: Failure) -> bool:
        """Return whether the policy excuses a failure, given the facts that other cases added."""
        return self.log.excuse(failure.having(self.context.facts)) is not None


def seen_by_oracle(choices: Choices) -> Choices:
    """Return the choices that still show in a run that is contiguous and gives every gradient."""
    seen = {}
    for name, label in choices.items():
        kind = axis_kind({}, name)
        makes_ties = kind == Kind.LAYOUT and label in SELF_OVERLAPPING
        if makes_ties or kind not in UNSEEN_BY_ORACLE:
            seen[name] = label
    return seen


def _repeats(case: Case, fatal: Recipe, departures: Set[tuple[str, Label]]) -> bool:
    """Return whether the case is the fatal one, or makes all of these choices of it."""
    return case.recipe == fatal or (bool(departures) and departures <= case.recipe.choices.items())


def withheld_guesses(operator: Operator) -> frozenset[Guess]:
    """Return the kinds of guessed call that a search does not give this kernel."""
    if not operator.example:
        return frozenset()
    if operator.promised:
        return frozenset({Guess.INVENTED})
    if operator.discovered.recorded:
        return frozenset(Guess)
    if is_unguarded(operator):
        return frozenset(Guess)
    return frozenset(Guess) - _SHOWN_BY_A_REFERENCE if operator.discovered.is_raw else frozenset()


def is_unguarded(operator: Operator) -> bool:
    """Return whether the kernel is raw, and has no reference that raises on an invalid call."""
    has_reference = bool(operator.framework or operator.analytic)
    is_guarded = has_reference and not operator.discovered.has_raw_reference
    return operator.discovered.is_raw and not is_guarded


def may_be_invalid(call: CallSpec) -> bool:
    """Return whether the call has a shape or an option that is of our own choosing."""
    return bool(call.guesses or call.draw.guessed_options)
