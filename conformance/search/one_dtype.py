"""The search in one dtype: the example, the plain case, and then the plan."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch

from conformance.checks.accepts import counted
from conformance.checks.case_result import Reason
from conformance.checks.context import MEDIUM
from conformance.checks.evaluation import CheckOptions, Evaluation
from conformance.declaration.draw import DOMAIN, EXAMPLE, Guess, Kind
from conformance.declaration.operator import Operator
from conformance.execution.function import floating
from conformance.execution.graph import nodes_behind
from conformance.execution.isolation import StackedActivations
from conformance.execution.launches.launch_log import (
    Specialisations,
    keeping_specialisations,
    launching,
)
from conformance.execution.lines import Lines
from conformance.execution.touched import Touched, footprint_of
from conformance.explain.counterexample import Counterexample
from conformance.explain.failure_log import FailureLog
from conformance.explain.offers import Searched
from conformance.facts import Fact
from conformance.generator import axes
from conformance.generator.case import Case
from conformance.generator.floats import EITHER_SIGN
from conformance.generator.layouts import FAR, MISALIGNED
from conformance.generator.recipe import Choices, Recipe
from conformance.generator.sampling import patterns_of
from conformance.inference.discovery import with_backward_reads
from conformance.oracles.comparison import THOROUGH_SAMPLES
from conformance.plan.budget import Clock, MemoryModel
from conformance.plan.case_runner import CaseRunner, Finished, seen_by_oracle, withheld_guesses
from conformance.plan.extents import Extents, SearchSpace
from conformance.plan.learn_extents import Probes
from conformance.plan.order import Plan
from conformance.plan.plain_case import constant_inputs, learn_space
from conformance.plan.reach import lines_of, never_run
from conformance.plan.triggers import departures_of
from conformance.results import Result
from conformance.search.explored import Explored
from conformance.search.preparation import prepared
from conformance.search.statistics import Statistics
from conformance.search.triton_notes import describe_launches
from conformance.trial import Trial

_MOST_MEASURED = 32  # cases in which the resolution is measured, while some input has none
_AFTER_ALL_FAILED = 32  # cases that look for other faults, once every gradient is known to be wrong
_COSTLIER = 4  # times the primitives of a costly example, which a generated case may run
_KEPT_FOR_FLOAT32 = 3  # specialisations
_LONGEST_CALL = 8  # times the interpreter's steps that a call is planned to take
_LARGE_GRAPH = 40  # nodes; it is mostly judged by its parts
_FEWER_DIFFERENCES = 4  # times fewer of its cases get differences than get the `state` check
_OUT_OF_MEMORY = "The device ran out of memory between cases, and the search ended there."


class _PlanEnded(Exception):
    """Ends the plan of one domain early."""


def may_add_float32(trial: Trial) -> bool:
    """Return whether a search in float32 is to follow this one, if the kernel takes that."""
    operator, first = trial.operator, trial.first_call
    # With no reference, the interpreter's wide run has put the formula to a sharper test.
    is_covered = first and first.is_interpreted and not (operator.framework or operator.analytic)
    return trial.is_in_own_half_precision and trial.adds_float32 and not is_covered


def search_one_dtype(trial: Trial, clock: Clock) -> Searched:
    """Return the result of a search in the trial's dtype alone."""
    stacked = StackedActivations(trial.operator.held_modules)
    with prepared(trial) as (trial, touched):
        runner = CaseRunner(trial, clock)
        runner.stacked = stacked
        search = Search(runner, touched)
        result, context = search.run(), runner.context
        takes_wider = context.is_calibrated and context.widening.precision != trial.dtype
        return Searched(result, search.failures.candidates, takes_wider)


class Search:
    """Runs the cases of one trial, and records each of them in its result."""

    def __init__(self, runner: CaseRunner, touched: Touched) -> None:
        self._runner, trial = runner, runner.trial
        self._outputs = {name: output.detach() for name, output in touched.outputs.items()}
        nodes = len(list(nodes_behind(touched.outputs.values())))
        # A call that is repeated alone would have no margins around what it allocates.
        self._has_large_graph = nodes >= _LARGE_GRAPH and not trial.operator.discovered.is_raw
        if not trial.only_case:
            runner.withheld = withheld_guesses(trial.operator)
            if trial.operator.example:
                runner.context = replace(runner.context, lines=lines_of(trial.operator))
        runner.log.unreached += _out_of_reach(trial.operator, touched)
        self._result = trial.blank_result("inconclusive")
        runner.clock.begin(self._result)
        self._statistics, self._explored = Statistics(self._result), Explored()
        self.failures = FailureLog(runner, self._result)
        self._space = SearchSpace(runner, Extents([]), runner.recipe({}))
        self._signed: set[str] = set()  # the positive inputs that took other values too
        self._tried: set[object] = set()
        self._differenced: set[object] = set()  # the wide runs that differences have judged
        self._cases_after_all_failed = 0
        self._put_off: list[Callable[[], object]] = []  # the cases that may lose the device
        # Explaining a failure must not starve the search. The interpreter compiles nothing for it.
        most = math.inf if runner.is_interpreted else runner.profile.specialisations
        self._for_explaining = Specialisations(most)

    def run(self) -> Result:
        """Return the result of the whole search, or of the one stored case that is asked for."""
        runner, trial, why_broken_off = self._runner, self._runner.trial, ""
        try:
            if trial.only_case:
                self._replay(runner.stored(trial.only_case))
            else:
                self.failures.known.replay(self._result)
                with keeping_specialisations(_KEPT_FOR_FLOAT32 * may_add_float32(trial)):
                    self._search()
        except Finished:
            pass
        except torch.OutOfMemoryError:  # perhaps while a wrong answer was being shrunk
            why_broken_off = _OUT_OF_MEMORY
        for case_id, refusal in runner.unbuilt.items():
            self._statistics.count_unbuilt(case_id, refusal)
        if runner.clock.has_cut:
            runner.log.unreached.append(
                f"the cases after the first {self._result.tried}, "
                f"as the time budget of {trial.time_budget:.3g} s ran out"
            )
        if runner.context.lines and not trial.example_only:
            self._note_reach(runner.context.lines)
        needs_example = bool(trial.operator.example and not trial.only_case)
        why_idle = describe_launches(trial, self._result, runner.log)
        gap = why_broken_off or why_idle
        return self._statistics.finish(runner.context, runner.log, needs_example, gap)

    def _replay(self, recipe: Recipe) -> None:
        if case := self._runner.build(recipe, math.inf):
            evaluation = self._runner.run(case, CheckOptions(THOROUGH_SAMPLES, measure=True))
            self._statistics.count(evaluation)
            for failure in evaluation.failures:
                self.failures.record(Counterexample(evaluation, failure))

    def _search(self) -> None:
        """Judge the example, the cases around it, and last those that may lose the device."""
        example = self._run_example() if self._runner.trial.operator.example else None
        # The interpreter gives up a generated case that is far slower than planned.
        steps = example.seen.triton.steps if example else math.inf
        most_steps = _LONGEST_CALL * max(self._runner.profile.interpreter_steps, steps)
        with launching(most_steps=most_steps):
            # On a device, one specialisation is kept for the cases that are put off.
            with keeping_specialisations(int(self._runner.trial.device != "cpu")):
                self._search_around(example)
            for try_case in self._put_off:
                try_case()

    def _search_around(self, example: Evaluation | None) -> None:
        """Learn the plain case, record the example, and run the plan on each domain."""
        runner, self.failures.example = self._runner, example
        probes = Probes(runner, example)
        if example and runner.trial.example_only:
            if example.keys & self.failures.known.keys:  # its trigger shows in generated cases
                self._space = learn_space(probes, self._space.plain, example)
            self._record(example)
            return
        self._space = learn_space(probes, self._space.plain, example)
        # A large example cannot be shrunk, so smaller cases get to show its failures first.
        is_late = example and example.is_compared and example.size > runner.element_limit
        if example and not is_late:
            self._record(example)
            if example.refusal or example.unjudged is Reason.UNREPEATABLE:
                return
        self._run_plan(example, probes.unrecorded)
        if example and is_late:
            self._record(example)
        call = runner.specify(self._space.plain)
        if call and DOMAIN in call.draw.axes:
            for label in call.draw.axes[DOMAIN].others:
                self._space = learn_space(probes, runner.recipe({DOMAIN: label}), None)
                self._run_plan(example, [])

    def _run_example(self) -> Evaluation | None:
        """Judge the user's own call, which also calibrates the context and the cost of a case."""
        runner, recipe = self._runner, self._space.plain.choosing(EXAMPLE)
        if case := runner.build(recipe, math.inf):
            runner.memory = MemoryModel.of(case.call, self._outputs)
            self._measure_footprint(case, with_backward=False)
            first = runner.trial.first_call
            if first and first.seed == recipe.seed and runner.context.is_own_dtype:
                runner.context = replace(runner.context, first_answer=first.answer)
        if (case := runner.build(recipe, math.inf)) is None:  # it may not fit after all
            return None
        # The resolution is as well measured on the small cases to come.
        is_measured = case.call.largest <= MEDIUM or not runner.profile.shrinks_example
        options, uncalibrated = CheckOptions(measure=is_measured), runner.context
        example = runner.run(case, options)
        self._measure_footprint(case, with_backward=example.has_run)
        operator = runner.trial.operator
        if example.has_run:
            operator = with_backward_reads(operator, case)
            runner.trial = replace(runner.trial, operator=operator)
        most = max(runner.profile.primitives // 10, _COSTLIER * counted(example.poison.cost))
        if constants := constant_inputs(runner, example):
            self._space = replace(self._space, plain=self._space.plain.choosing(constants))
            if case := runner.build(recipe.choosing(constants), math.inf):
                # Some checks run only on the case that calibrates.
                runner.context = replace(uncalibrated, operator=operator)
                example = runner.run(case, options)
        runner.context = replace(runner.context, operator=operator, most_primitives=most)
        return example

    def _measure_footprint(self, example: Case, with_backward: bool) -> None:
        runner = self._runner
        if runner.memory.need(example.call) <= runner.trial.memory_budget:
            kernel = runner.context.kernel(example)
            footprint = footprint_of(kernel, example.inputs, example.wrt, with_backward)
            runner.memory = runner.memory.with_peak(example.call, footprint.peak)

    def _run_plan(self, example: Evaluation | None, unrecorded: list[Evaluation]) -> None:
        accepted = [case for case in (example, self._try({})) if case and case.has_run]
        while unrecorded:
            self._record(unrecorded.pop(0))
        self._cases_after_all_failed = 0
        with suppress(_PlanEnded):
            Plan(self._space, self._try_planned, self.failures.is_triggered_in, accepted).run()

    def _try_planned(
        self, choices: Choices, limit: float | None = None, has_example_size: bool = False
    ) -> Evaluation | None:
        """Try a case of the plan, and end that if the time is up or all is known to be wrong."""
        if self._runner.clock.is_over():
            raise _PlanEnded
        if self._runner.trial.device != "cpu" and {MISALIGNED, FAR} & {*choices.values()}:
            self._put_off.append(partial(self._try_in, self._space, choices, limit))
            return None
        evaluation = self._try(choices, limit, has_example_size)
        inputs = evaluation.case.differentiable if evaluation else ()
        if inputs and self._runner.settled.issuperset(inputs):
            self._cases_after_all_failed += 1
        if self._cases_after_all_failed == _AFTER_ALL_FAILED:
            raise _PlanEnded
        return evaluation

    def _try_in(self, space: SearchSpace, choices: Choices, limit: float | None) -> None:
        self._space = space
        self._try(choices, limit)

    def _try(
        self, choices: Choices, limit: float | None = None, has_example_size: bool = False
    ) -> Evaluation | None:
        """Judge and record the plain case with these choices, unless that case has been tried."""
        runner, plain = self._runner, self._space.plain
        if has_example_size:
            plain, limit = self._space.at_example_size, 4 * runner.profile.elements
        case = runner.build(runner.recipe({**plain.choices, **choices}), limit)
        if case is None or (self._result.tried and runner.clock.is_over()):
            return None
        if runner.trial.keeps_options and case.call.draw.guessed_options:
            return None
        has_wrong_input = self.failures.reported or self.failures.known.keys
        if axes.ALIASING in case.effective and (has_wrong_input or runner.trial.operator.surrogate):
            return None  # what is known of one input would show again in the other
        departures = departures_of(case)
        if frozenset(departures.items()) in self._tried:
            return None
        self._tried.add(frozenset(departures.items()))
        # Cases that differ only in layout or subset share a wide run, and so its differences.
        wide_run = frozenset(seen_by_oracle(departures).items())
        options = self._options(case, choices)
        is_new = options.measure or wide_run not in self._differenced
        evaluation = runner.run(case, replace(options, differences=is_new))
        if evaluation.is_judged and case.wrt == case.differentiable:
            self._differenced.add(wide_run)
        self._record(evaluation)
        return evaluation

    def _options(self, case: Case, choices: Choices) -> CheckOptions:
        """Return which of the checks that rerun the kernel this case is worth."""
        runner, profile = self._runner, self._runner.profile
        if case.mode:  # the same case without it gets them
            return CheckOptions(poison=False, state=False, second_order=False)
        kinds = {axes.axis_kind(case.call.draw.axes, name) for name in choices}
        # The case's own seed decides whether it is sampled, whatever came before it.
        draw = Recipe.seeded(runner.trial.seed, case.recipe.choices).seed if choices else 0
        is_sampled = draw % profile.rerun_every == 0
        may_take_another_path = bool(kinds & {Kind.OPTION, Kind.SUBSET}) or axes.USED in choices
        is_full = is_sampled or (profile.reruns_options and may_take_another_path)
        # A contract covers every dtype, and the formula shows best in the widest.
        is_widest = not runner.trial.operator.contract or runner.trial.dtype == torch.float64
        may_be_another_formula = profile.reruns_options or Kind.VALUES in kinds
        is_resolved = self._statistics.coverage.is_resolved(runner.settled)
        lacks_resolution = not is_resolved and len(self._tried) <= _MOST_MEASURED
        is_measured = lacks_resolution or (not choices and case.call.largest <= MEDIUM)
        # A stock operator may itself be wrong under an option, or where all inputs are special.
        is_single = Kind.VALUES in kinds and len(case.differentiable) == 1
        is_special = (
            is_single or axes.values_axis(axes.EVERY_INPUT) in choices or Kind.OPTION in kinds
        )
        gets_differences = draw % (_FEWER_DIFFERENCES * profile.rerun_every) == 0
        return CheckOptions(
            measure=is_measured,
            by_parts=self._has_large_graph and not (is_measured or is_special or gets_differences),
            poison=is_full or Kind.EXTENT in kinds,
            state=is_full,
            second_order=is_sampled or (is_widest and may_be_another_formula),
        )

    def _record(self, evaluation: Evaluation) -> None:
        """Count a case and report its failures. Raise `Finished` if more would add nothing."""
        case, findings = evaluation.case, self._result.findings
        self._statistics.count(evaluation)
        self._explored.add(evaluation)
        if not evaluation.refusal:
            self._signed |= {
                name for name in case.leaves_range if (case.inputs[name].real < 0).any()
            }
        with launching(specialisations=self._for_explaining):
            self.failures.add(evaluation, self._space)
        if case.recipe.without(*EXAMPLE).choices.items() <= self._space.plain.choices.items():
            self.failures.untriggered |= evaluation.keys
            if any(finding.check == "forward" or not finding.target for finding in findings):
                raise Finished  # it raises or is another function, and needs no trigger for that

    def _note_reach(self, lines: Lines) -> None:
        """List in the result what the search did not reach, and the domain that it did."""
        runner, plain = self._runner, self._space.plain
        operator, unreached = runner.trial.operator, runner.log.unreached
        if unvaried := ", ".join(f"`{name}`" for name in operator.discovered.unvaried):
            unreached.append(f"other values of {unvaried}")
        if self._result.judged and (call := runner.specify(plain)):
            unreached += [
                f"negative values of `{name}`, as no case with them was taken"
                for name, slot in call.slots.items()
                if EITHER_SIGN in patterns_of(slot.spec) and name not in self._signed
            ]
        if guesses := ", ".join(guess for guess in Guess if guess in runner.left_out):
            runner.log.allows(runner.context.facts | Fact.NOT_MADE, guesses)
        unreached += never_run(operator, lines)
        if not operator.promised and DOMAIN not in plain.choices and self._result.judged:
            self._result.domain = self._explored.text(self._space)


def _out_of_reach(operator: Operator, touched: Touched) -> Iterator[str]:
    """Yield what no case can check, as the first call has shown."""
    for name in sorted(touched.marked & floating(touched.outputs).keys()):
        yield f"the gradient through `{name}`, which is marked non-differentiable"
    for name, tensor in operator.discovered.opaque.items():
        kind = type(tensor).__name__
        how = f"a {kind} that was passed on as a constant"
        yield f"other values and the gradient of `{name}`, {how}"
    for name in touched.opaque_outputs:
        yield f"`{name}`, a subclass whose values cannot be read"
