"""One trial from start to finish: the example, the plain case, then the plan."""

import math
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

import torch

from conformance.boundary import our_code
from conformance.checks.case_result import Reason
from conformance.checks.context import MEDIUM
from conformance.checks.cost import counted
from conformance.checks.evaluation import CheckOptions, Evaluation
from conformance.declaration.draw import DOMAIN, EXAMPLE, Guess, Kind
from conformance.devices import has_float64, is_available, was_available
from conformance.errors import DeviceLost, UsageError
from conformance.execution.child import CannotStart
from conformance.execution.footprint import footprint_of
from conformance.execution.function import floating
from conformance.execution.isolation import (
    ONE_AT_A_TIME,
    Leftovers,
)
from conformance.execution.lines import Lines
from conformance.execution.on_device import on_device
from conformance.execution.raw_access import BrokenOff, RawAccess
from conformance.execution.touched import Touched
from conformance.facts import Fact
from conformance.findings.counterexample import Counterexample
from conformance.generator import axes
from conformance.generator.case import Case
from conformance.generator.floats import EITHER_SIGN
from conformance.generator.layouts import SELF_OVERLAPPING
from conformance.generator.recipe import Choices, Recipe
from conformance.generator.sampling import patterns_of
from conformance.inference.discovery import with_backward_reads
from conformance.oracles.comparison import THOROUGH_SAMPLES
from conformance.results import Result, Verdict
from conformance.search.assumptions import constant_inputs, optional_forms, pointwise, value_limits
from conformance.search.case_runner import CaseRunner, Finished
from conformance.search.child_process import run_in_child
from conformance.search.clock import Clock
from conformance.search.explored import Explored
from conformance.search.extents import Extents
from conformance.search.failure_log import FailureLog
from conformance.search.float32_pass import with_float32
from conformance.search.guesses import withheld_guesses
from conformance.search.links import separate_extents
from conformance.search.memory import MemoryModel
from conformance.search.offers import Searched, offer_declarations
from conformance.search.plan import plan
from conformance.search.preparation import first_call, prepared, with_first_call
from conformance.search.proposal import Proposal, Stream
from conformance.search.reach import lines_of, never_run
from conformance.search.statistics import Statistics
from conformance.trial import Trial

_MOST_MEASURED = 32  # cases in which the resolution is measured, while some input has none
_AFTER_ALL_FAILED = 32  # cases that look for other faults, once every gradient is known to be wrong
_COSTLIER = 4  # times the primitives of a costly example, which a generated case may run
_COTANGENT_KINDS = (Kind.COTANGENT, Kind.COTANGENT_LAYOUT)


def run_trial(trial: Trial) -> Result:
    if trial.run:
        return trial.run(replace(trial, run=None))
    with ONE_AT_A_TIME:
        if trial.operator.runs_elsewhere:
            return _run_here(trial)
        if trial.isolate is None and trial.device == "cpu":
            trial, may_corrupt_memory = _assessed(trial)
        else:
            may_corrupt_memory = False
        return _run_isolated(trial) if trial.isolate or may_corrupt_memory else _run_here(trial)


def _assessed(trial: Trial) -> tuple[Trial, bool]:
    """Return the trial, and whether it may corrupt memory. The call is broken off before it can."""
    try:
        with our_code(), RawAccess(breaks_off=True).active():
            first = first_call(trial)
    except BrokenOff:
        return trial, True
    except torch.OutOfMemoryError:  # the search will say so
        return trial, False
    return replace(trial, first_call=first), first.may_corrupt_memory


def _run_isolated(trial: Trial) -> Result:
    if trial.operator.discovered.calls_collectives:
        why = "a child would not have its process group"
    else:
        try:
            return run_in_child(trial, _run_here)
        except CannotStart as error:
            if trial.isolate:
                raise UsageError(f"isolate=True cannot take this kernel: {error}") from error
            why = str(error)
    result = _run_here(trial)
    result.notes.append(f"The kernel ran in the caller's own process, since {why}.")
    return result


def _run_here(trial: Trial) -> Result:
    if not is_available(trial.device):
        if was_available(trial.device):
            raise DeviceLost(f"{trial.device} is unusable after an earlier error in this process")
        return _unsearched(trial, "skipped", f"There is no {trial.device} device here.")
    if trial.dtype.to_real() == torch.float64 and not has_float64(trial.device):
        return _unsearched(trial, "unsupported", f"The {trial.device} device has no float64.")
    clock = Clock(trial)
    with closing(clock), our_code(), on_device(trial.device):
        try:
            trial = with_first_call(trial)
            searched = _search(trial, clock)
        except torch.OutOfMemoryError:
            return _unsearched(trial, "unsupported", "The device is out of memory for the example.")
        clock.activity = "trying a declaration for"
        with suppress(torch.OutOfMemoryError):
            offer_declarations(trial, searched, partial(_search, clock=clock), clock)
    searched.result.seconds = clock.seconds
    return searched.result


def _unsearched(trial: Trial, verdict: Verdict, why: str) -> Result:
    return replace(trial.blank_result(verdict), notes=[why])


def _search(trial: Trial, clock: Clock) -> Searched:
    return with_float32(trial, partial(_search_one_dtype, clock=clock), clock)


def _search_one_dtype(trial: Trial, clock: Clock) -> Searched:
    leftovers = Leftovers(trial.operator.held_modules)
    with prepared(trial) as (trial, first):
        search = Search(trial, first, clock)
        search.runner.leftovers = leftovers
        result, context = search.run(), search.runner.context
        takes_wider = context.is_calibrated and context.kernel_precision != trial.dtype
        return Searched(result, search.failures.candidates, takes_wider)


class Search:
    def __init__(self, trial: Trial, first: Touched, clock: Clock) -> None:
        self.trial, self.runner = trial, CaseRunner(trial, clock)
        self._outputs = outputs = {name: each.detach() for name, each in first.outputs.items()}
        lines = lines_of(trial.operator) if trial.operator.example and not trial.only_case else None
        self.runner.context = replace(self.runner.context, lines=lines)
        if not trial.only_case:
            self.runner.withheld = withheld_guesses(trial.operator)
        self.explored = Explored()
        self.runner.log.unreached += [
            f"the gradient through `{name}`, which is marked non-differentiable"
            for name in sorted(first.marked & floating(outputs).keys())
        ]
        self.runner.log.unreached += [
            *(
                f"other values and the gradient of `{name}`, a {type(each).__name__} that was "
                "passed on as a constant"
                for name, each in trial.operator.discovered.opaque.items()
            ),
            *(f"`{name}`, a subclass whose values cannot be read" for name in first.opaque_outputs),
        ]
        self.result = trial.blank_result("inconclusive")
        self.statistics = Statistics(self.result)
        self.failures = FailureLog(self.runner, self.result)
        # The plain case, from which all others depart.
        self.base = Recipe.seeded(trial.seed, self.runner.constant_choices)
        self._signed: set[str] = set()  # the positive inputs that took other values too
        self.extents = Extents([])
        self._tried: set[object] = set()
        self._differenced: set[object] = set()  # the calls that were judged, layouts apart

    def run(self) -> Result:
        gap = ""
        try:
            if self.trial.only_case:
                self._replay(self.runner.stored(self.trial.only_case))
            else:
                self.failures.known.replay(self.result)
                self._search()
        except Finished:
            pass
        except torch.OutOfMemoryError:  # while a case was examined, which may have been wrong
            gap = "The device ran out of memory between cases, and the search ended there."
        for case_id, refusal in self.runner.unbuilt.items():
            self.statistics.count_unbuilt(case_id, refusal)
        if self.runner.clock.has_cut:
            self.runner.log.unreached.append(
                f"the cases after the first {self.result.tried}, "
                f"as the time budget of {self.trial.time_budget:.3g} s ran out"
            )
        if (lines := self.runner.context.lines) and not self.trial.example_only:
            self._note_reach(lines)
        needs_example = bool(self.trial.operator.example and not self.trial.only_case)
        return self.statistics.finish(self.runner.context, self.runner.log, needs_example, gap)

    def _note_reach(self, lines: Lines) -> None:
        operator, unreached = self.trial.operator, self.runner.log.unreached
        if operator.discovered.unvaried:
            unreached.append(
                f"other values of {', '.join(f'`{e}`' for e in operator.discovered.unvaried)}"
            )
        call = self.runner.specify(self.base)
        for name, slot in call.slots.items() if call and self.result.judged else ():
            if EITHER_SIGN in patterns_of(slot.spec) and name not in self._signed:
                unreached.append(f"negative values of `{name}`, as no case with them was taken")
        if guesses := ", ".join(each for each in Guess if each in self.runner.left_out):
            self.runner.log.allows(self.runner.context.facts | Fact.NOT_MADE, guesses)
        unreached += never_run(operator, lines)
        if not operator.promised and DOMAIN not in self.base.choices and self.result.judged:
            self.result.domain = self.explored.text(self.runner, self.extents, self.base)

    def _replay(self, recipe: Recipe) -> None:
        if case := self.runner.build(recipe, math.inf):
            evaluation = self.runner.run(case, CheckOptions(THOROUGH_SAMPLES, measure=True))
            self.statistics.count(evaluation)
            for failure in evaluation.failures:
                self.failures.record(Counterexample(evaluation, failure))

    def _search(self) -> None:
        runner = self.runner
        example = self._try_example() if self.trial.operator.example else None
        self.failures.example = example
        if example and self.trial.example_only:
            if example.keys & self.failures.known.keys:  # its trigger shows in generated cases
                self._fit_base(example)
            self._record(example)
            return
        wrong = self.failures.of_example
        runner.suspects = frozenset(target for check, target in wrong if check == "gradient")
        self._fit_base(example)
        # A large example cannot be shrunk, so smaller cases get to show its failures first.
        is_late = example and example.is_compared and example.size > runner.element_limit
        if example and not is_late:
            self._record(example)
            if example.refusal or example.unjudged is Reason.UNREPEATABLE:
                return
        self._explore(example)
        if example and is_late:
            self._record(example)
        call = runner.specify(self.base)
        domains = call.draw.axes.get(DOMAIN) if call else None
        for label in domains.others if domains else ():
            self.base = Recipe.seeded(self.trial.seed, {**runner.constant_choices, DOMAIN: label})
            self._fit_base(None)
            self._explore(example)

    def _try_example(self) -> Evaluation | None:
        runner = self.runner
        case = runner.build(self.base.choosing(EXAMPLE), math.inf)
        if case:
            runner.memory = MemoryModel.of(case.call, self._outputs)
            self._measure_footprint(case, with_backward=False)
            first = self.trial.first_call
            if first and first.seed == case.recipe.seed and runner.context.is_own_dtype:
                runner.context = replace(runner.context, first_answer=first.answer)
        if (case := runner.build(self.base.choosing(EXAMPLE), math.inf)) is None:
            return None
        # The resolution is as well measured on the small cases to come.
        is_measured = case.call.largest <= MEDIUM or not runner.profile.shrinks_example
        uncalibrated = runner.context
        example = runner.run(case, CheckOptions(measure=is_measured))
        self._measure_footprint(case, with_backward=example.has_run)
        if example.has_run:
            operator = with_backward_reads(self.trial.operator, case)
            self.trial = runner.trial = replace(self.trial, operator=operator)
            runner.context = replace(runner.context, operator=operator)
        most = max(runner.profile.primitives // 10, _COSTLIER * counted(example.poison.cost))
        runner.context = replace(runner.context, most_primitives=most)
        if assumed := constant_inputs(runner, example):
            self.base = self.base.choosing(assumed)
            if case := runner.build(self.base.choosing(EXAMPLE), math.inf):
                # Some checks run only on the case that calibrates.
                operator = self.trial.operator
                runner.context = replace(uncalibrated, operator=operator)
                example = runner.run(case, CheckOptions(measure=is_measured))
                runner.context = replace(runner.context, most_primitives=most)
        return example

    def _measure_footprint(self, example: Case, with_backward: bool) -> None:
        runner = self.runner
        if runner.memory.need(example.call) <= self.trial.memory_budget:
            kernel = runner.context.kernel(example)
            found = footprint_of(kernel, example.inputs, example.wrt, with_backward)
            runner.memory = runner.memory.with_peak(example.call, found.peak)

    def _fit_base(self, example: Evaluation | None) -> None:
        """Learn the plain case from the example."""
        runner, assumed = self.runner, self.base
        call = runner.specify(assumed)
        is_learnt = call and example and example.is_compared
        if call and is_learnt:
            runner.element_limit = max(runner.element_limit, call.largest)
            assumed = assumed.choosing(separate_extents(runner, assumed))
            call, runner.base = runner.specify(assumed), assumed.choices
        self.extents = Extents(list(call.draw.axes.values()) if call else [])
        if example and is_learnt:
            self.base = self.extents.learn(runner, assumed, example)
            plain = runner.probe(self.base)
            if limits := value_limits(runner, self.base, plain):
                self.extents = Extents(list(self.extents.axes.values()))
                self.base = self.extents.learn(runner, assumed.choosing(limits), example)
            else:
                self.base = self.base.choosing(pointwise(plain))
            self.base = self.base.choosing(optional_forms(runner, self.base))
        runner.base = self.base.choices
        if call := runner.specify(self.base):
            runner.element_limit = max(runner.profile.elements, 2 * call.largest)

    def _explore(self, example: Evaluation | None) -> None:
        ran = [each for each in (example, self._try({})) if each and each.has_run]
        while self.runner.probes:
            self._record(self.runner.probes.pop(0))
        stream = plan(self.runner, self.failures, self.extents, self.base, ran)
        evaluation, left = None, _AFTER_ALL_FAILED
        while left and (proposal := _next(stream, evaluation)) and not self.runner.clock.is_over():
            if evaluation := self._try(*proposal):
                inputs = evaluation.case.differentiable
                left -= bool(inputs) and self.runner.settled.issuperset(inputs)

    def _try(
        self, choices: Choices, limit: float | None = None, is_of_example_size: bool = False
    ) -> Evaluation | None:
        """Judge the plain case with these choices, unless that is a case already tried."""
        base = self.base.without(*self.extents.axes) if is_of_example_size else self.base
        limit = 4 * self.runner.profile.elements if is_of_example_size else limit
        recipe = Recipe.seeded(self.trial.seed, {**base.choices, **choices})
        case = self.runner.build(recipe, limit)
        if case is None or (self.result.tried and self.runner.clock.is_over()):
            return None
        if axes.ALIASING in case.effective and (
            self.failures.reported or self.failures.known.keys or self.trial.operator.surrogate
        ):
            return None  # what is known of one input would show again in the other
        # Whether a choice for the cotangents takes effect shows only after the forward.
        late = {k: v for k, v in choices.items() if axes.axis_kind({}, k) in _COTANGENT_KINDS}
        identity = frozenset((case.effective | late).items())
        if identity in self._tried:
            return None
        self._tried.add(identity)
        call, options = _without_layouts(case, late), self._options(case, choices)
        is_new = options.measure or call not in self._differenced
        evaluation = self.runner.run(case, replace(options, differences=is_new))
        if evaluation.is_judged and case.wrt == case.differentiable:
            self._differenced.add(call)
        self._record(evaluation)
        return evaluation

    def _options(self, case: Case, choices: Choices) -> CheckOptions:
        coverage, profile = self.statistics.coverage, self.runner.profile
        if case.mode:  # the same case without it gets the checks that rerun the kernel
            return CheckOptions(poison=False, state=False, second_order=False)
        kinds = {axes.axis_kind(case.call.draw.axes, name) for name in choices}
        is_sampled = not choices or case.recipe.seed % profile.rerun_every == 0
        is_full = is_sampled or (
            profile.reruns_options
            and (bool(kinds & {Kind.OPTION, Kind.SUBSET}) or axes.USED in choices)
        )
        # A contract covers every dtype, and the formula shows best in the widest.
        is_wide = not self.trial.operator.contract or self.trial.dtype == torch.float64
        is_resolved = coverage.is_resolved(self.runner.settled)
        lacks_resolution = not is_resolved and len(self._tried) <= _MOST_MEASURED
        return CheckOptions(
            measure=lacks_resolution or (not choices and case.call.largest <= MEDIUM),
            poison=is_full or Kind.EXTENT in kinds,
            state=is_full,
            second_order=is_sampled or is_wide and (profile.reruns_options or Kind.VALUES in kinds),
        )

    def _record(self, evaluation: Evaluation) -> None:
        self.statistics.count(evaluation)
        self.explored.add(evaluation)
        for name in evaluation.case.leaves_range if not evaluation.refusal else ():
            if (evaluation.case.inputs[name].real < 0).any():
                self._signed.add(name)
        self.failures.add(evaluation, self.extents, self.base)
        if evaluation.case.recipe.without(*EXAMPLE).choices.items() <= self.base.choices.items():
            self.failures.untriggered |= evaluation.keys
            if any(each.check == "forward" or not each.target for each in self.result.findings):
                raise Finished  # it raises or is another function, and needs no trigger for that


def _without_layouts(case: Case, late: Choices) -> object:
    """What is left of a case in the kernel's wide run, which is contiguous and has no subset."""
    kept = set()
    for name, label in {**case.effective, **late}.items():
        kind = axes.axis_kind(case.call.draw.axes, name)
        makes_ties = kind == Kind.LAYOUT and label in SELF_OVERLAPPING
        if makes_ties or kind not in (Kind.LAYOUT, Kind.COTANGENT_LAYOUT, Kind.SUBSET, Kind.MODE):
            kept.add((name, label))
    return frozenset(kept)


def _next(stream: Stream[None], evaluation: Evaluation | None) -> Proposal | None:
    with suppress(StopIteration):
        return stream.send(evaluation)
    return None
