"""Building recipes within the budgets, and handing the cases to the judge."""

from collections.abc import Set
from contextlib import suppress
from dataclasses import replace

import torch

from conformance.boundary import Stage
from conformance.checks.case_result import CaseLog, Failed, Failure, Refused
from conformance.checks.context import Context
from conformance.checks.evaluation import (
    OUT_OF_MEMORY,
    CheckOptions,
    Evaluation,
    evaluate,
    unanswered,
)
from conformance.checks.judge import judge_case
from conformance.declaration.draw import Guess, Kind, Label, OutsideDomain
from conformance.execution.isolation import Leftovers
from conformance.facts import Fact
from conformance.generator.axes import IN_FLOAT32, axis_kind
from conformance.generator.call import CallSpec, specify_call
from conformance.generator.case import Case, case_of
from conformance.generator.recipe import Choices, Recipe
from conformance.generator.vocabulary import require_known
from conformance.oracles.comparison import CONFIRMING_SAMPLES
from conformance.profiles import PROFILES
from conformance.search.clock import Clock
from conformance.search.guesses import may_be_invalid
from conformance.search.memory import MemoryModel
from conformance.search.triggers import may_crash_too
from conformance.trial import Trial

_OF_ONE_RUN = ("precision", "layout", "subset")  # they show against the kernel's own wide run
_MOST_FATAL_GUESSES = 4  # each has cost a restart of the search
_GUESSED_KINDS = (Kind.RANK, Kind.BROADCAST, Kind.OPTION, Kind.ASSUMPTION)
_FATAL = Failure("forward", "", "The kernel crashes or hangs", facts=Fact.KILLS_CHILD)
_CRASHED = Failure("forward", "", "The kernel has crashed", facts=Fact.HAS_CRASHED)


class Finished(Exception):
    """More cases would only repeat what was found."""


class CaseRunner:
    def __init__(self, trial: Trial, clock: Clock | None = None) -> None:
        self.clock = clock or Clock(trial)
        self.trial, self.profile = trial, PROFILES[trial.profile]
        self.profile = self.profile.lighter() if trial.is_widened else self.profile
        # Every case id of the trial holds these, so that a replay finds its way back here.
        self.constant_choices: Choices = IN_FLOAT32 if trial.is_widened else {}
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
        self.settled: frozenset[str] = frozenset()  # gradients already reported as wrong
        self.suspects: frozenset[str] = frozenset()  # those wrong in the example, not yet reported
        self.probes: list[Evaluation] = []  # refused or wrong, and not yet on the record
        self.unbuilt: dict[str, Refused] = {}  # the cases that the device had no room for, by id
        self.withheld: frozenset[Guess] = frozenset()  # calls that guess these are not built
        self.left_out: set[Guess] = set()  # those of them that the search has asked for
        self.memory, self.leftovers = MemoryModel(), Leftovers(())
        self.base: Choices = {}  # those of the plain case
        self.lengths: set[tuple[str, Label]] = set()  # each length that an axis has had
        self._uses_empty = False  # then every case looks for uninitialised memory

    def specify(self, recipe: Recipe) -> CallSpec | None:
        try:
            return specify_call(self.trial.operator, recipe, self.trial.dtype, self.trial.device)
        except OutsideDomain:
            return None

    def stored(self, case_id: str) -> Recipe:
        recipe = Recipe.from_id(case_id)
        require_known(recipe, self.specify, self.trial.operator.name)
        return recipe

    def build(self, recipe: Recipe, limit: float | None = None) -> Case | None:
        """None if the recipe makes no valid call, or one above the element limit or the budget."""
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
            if isinstance(refusal := self.log.rule_on(Failed([OUT_OF_MEMORY])), Refused):
                self.unbuilt[recipe.id] = refusal
            return None

    def admit(self, case: Case) -> Failure | None:
        """Note that the kernel is about to get this case, or say why it must not."""
        trial, draw, choices = self.trial, case.call.draw, case.recipe.choices
        self.clock.tick()
        self.lengths |= draw.taken.items()
        for fatal in trial.fatal:
            if trial.ends_at_fatal and case.recipe == trial.fatal[-1]:
                raise Finished
            departures = fatal.choices.items() - self.base.items()
            if case.recipe == fatal or (departures and departures <= choices.items()):
                return _CRASHED
        if any(may_crash_too(case, each) for each in trial.pins if each.check == "crash"):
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
                for name, label in recipe.choices.items() - self.base.items()
                if label == 0 or axis_kind(call.draw.axes, name) in _GUESSED_KINDS
            }
            if case.recipe == recipe or (guessed and guessed <= case.recipe.choices.items()):
                return True
        return len(fatal) >= _MOST_FATAL_GUESSES

    def judge(self, case: Case, options: CheckOptions) -> Evaluation:
        """Off the record."""
        if obstacle := self.admit(case):
            return unanswered(self.context, case, options, obstacle)
        evaluation = judge_case(self.context, case, options)
        raised = evaluation.seen.raised
        if raised and raised.stage is Stage.BACKWARD and self.leftovers.clear():
            again = judge_case(self.context, case, options)
            if again.seen.raised or again.allows(Fact.AFTER_STACKING):
                return again
        return evaluation

    def run(self, case: Case, options: CheckOptions) -> Evaluation:
        settled, lines = options.settled | self.settled, self.context.lines
        options = replace(options, poison=options.poison or self._uses_empty, settled=settled)
        before = lines.count if lines else 0
        evaluation = self.judge(case, options)
        evaluation.opens_lines = lines is not None and lines.count > before
        if evaluation.context.is_calibrated:
            self.context = evaluation.context
        self._uses_empty |= evaluation.poison.was_used
        for topic, text in evaluation.notes.items():
            self.log.note(text, topic)
        self.log.unreached += [e for e in evaluation.unreached if e not in self.log.unreached]
        return evaluation

    def attempt(
        self, recipe: Recipe, samples: int = CONFIRMING_SAMPLES, limit: float | None = None
    ) -> Evaluation | None:
        case = self.build(recipe, limit)
        return self.run(case, CheckOptions(samples)) if case else None

    def watch(self, recipe: Recipe) -> Evaluation | None:
        """One run of the kernel, to which no check is applied."""
        if self.clock.is_over() or (case := self.build(recipe)) is None or self.admit(case):
            return None
        with suppress(torch.OutOfMemoryError):
            evaluation = evaluate(replace(self.context, lines=None), case, CheckOptions())
            return evaluation if evaluation.has_run else None
        return None

    def attempt_for(
        self,
        failure: Failure,
        recipe: Recipe,
        alike: Set[str] = frozenset(),
        limit: float | None = None,
    ) -> Evaluation | None:
        """An attempt that looks only for this failure, and for the same in the targets `alike`."""
        if self.clock.is_over() or (case := self.build(recipe, limit)) is None:
            return None
        mismatch, options = failure.mismatch, CheckOptions()
        if failure.problem and mismatch and failure.check not in ("state", "memory"):
            others = set() if mismatch.sides else set(case.wrt) - {failure.target, *alike}
            options = CheckOptions(poison=False, state=False, settled=frozenset(others))
            options = replace(options, differences=failure.check not in _OF_ONE_RUN)
        return self.run(case, options)

    def probe(self, recipe: Recipe, limit: float | None = None) -> Evaluation | None:
        """An attempt to learn what the kernel takes. What it does there still counts."""
        case = None if self.clock.is_over() else self.build(recipe, limit)
        evaluation = self.run(case, CheckOptions(settled=self.suspects)) if case else None
        if evaluation and not evaluation.is_clean:
            self.probes.append(evaluation)
        return evaluation

    def excuses(self, failure: Failure) -> bool:
        """Whether the policy does, given the facts that other cases have added to it."""
        return self.log.excuse(failure.having(self.context.facts)) is not None
