"""One trial from start to finish: the example, the fixed pass, growth, then the random pass."""

import math
import time
from contextlib import nullcontext

import torch

from conformance.checks.record import MEDIUM, Depth, Examination
from conformance.declaration.draw import DOMAIN, EXAMPLE
from conformance.devices import is_available, was_available, watching
from conformance.errors import DeviceLost
from conformance.execution.isolation import gradients_kept, isolated, without_tf32
from conformance.generator import axes
from conformance.generator.case import Case
from conformance.generator.layouts import FAR, find_layout
from conformance.generator.recipe import Choices, Recipe
from conformance.generator.strategy import draw_choices
from conformance.oracles.comparison import THOROUGH_SAMPLES
from conformance.profiles import DEFAULT_MEMORY_BUDGET
from conformance.results import Result
from conformance.search.assumptions import constant_inputs, pointwise, value_limits
from conformance.search.bench import Bench
from conformance.search.docket import Docket, Finished
from conformance.search.extents import Extents
from conformance.search.growth import grow
from conformance.search.plan import Plan
from conformance.search.shrink import Failure
from conformance.search.tally import Tally, blank_result
from conformance.trial import Trial

_RANDOM_ELEMENTS = 2**14
_FEWEST_CASES = 16


def run_trial(trial: Trial) -> Result:
    if not is_available(trial.device):
        if was_available(trial.device):
            raise DeviceLost(f"{trial.device} is unusable after an earlier error in this process")
        result = blank_result(trial, "skipped")
        result.notes.append(f"There is no {trial.device} device here.")
        return result
    started, operator = time.perf_counter(), trial.operator
    # A user's kernel runs under the user's settings. A contract promises full precision.
    precision = without_tf32(trial.device) if operator.contract else nullcontext()
    with (
        watching(trial.device),
        isolated(trial.device, operator.held_modules),
        precision,
        gradients_kept(operator.captured),
    ):
        result = Search(trial).run()
    result.seconds = time.perf_counter() - started
    return result


class Search:
    def __init__(self, trial: Trial) -> None:
        self.trial, self.bench = trial, Bench(trial)
        self.tally = Tally(self.bench.rig)
        self.base = Recipe.seeded(trial.seed, {})
        self.extents = Extents([])
        self.outputs: list[str] = []
        self._tried: set[object] = set()
        self.docket = Docket(self.bench, self.tally.result)

    def run(self) -> Result:
        try:
            if self.trial.only_case:
                self._replay(Recipe.from_id(self.trial.only_case))
            else:
                self.docket.check_pins()
                self._search()
        except Finished:
            pass
        return self.tally.finish()

    def _replay(self, recipe: Recipe) -> None:
        if found := self.bench.attempt(recipe, THOROUGH_SAMPLES, limit=math.inf):
            self.tally.count(found)
            for defect in found.defects:
                self.docket.record(Failure(found, defect))

    def _try_example(self) -> Examination | None:
        bench = self.bench
        case = bench.build(self.base.choosing(EXAMPLE), math.inf)
        if case is None:
            return None
        # The resolution is as well measured on the small cases to come.
        depth = Depth(measure=case.outline.largest <= MEDIUM or not bench.profile.shrinks_example)
        example = bench.examine(case, depth)
        if assumed := constant_inputs(bench, example):
            self.base = self.base.choosing(assumed)
            if case := bench.build(self.base.choosing(EXAMPLE), math.inf):
                example = bench.examine(case, depth)
        return example

    def _search(self) -> None:
        example = self._try_example() if self.trial.operator.example else None
        self.docket.example_keys = example.keys if example else None
        self._fit_base(example)
        # A large example cannot be shrunk, so smaller cases get to show its defects first.
        is_late = (
            example and example.problem and example.case.outline.largest > self.bench.element_limit
        )
        if example and not is_late:
            self._digest(example)
            if example.refusal or self.bench.rig.is_unrepeatable:
                return
        self._explore(example, self._try({}))
        if example and is_late:
            self._digest(example)
        outline = self.bench.outline(self.base)
        domains = outline.draw.axes.get(DOMAIN) if outline else None
        for label in domains.others if domains else ():
            self.base = Recipe.seeded(self.trial.seed, {DOMAIN: label})
            self._fit_base(None)
            self._explore(example, self._try({}))

    def _fit_base(self, example: Examination | None) -> None:
        """Learn from the example the plain case that all others depart from."""
        bench, assumed = self.bench, self.base
        outline = bench.outline(assumed)
        self.extents = Extents(list(outline.draw.axes.values()) if outline else [])
        if outline and example and example.problem:
            bench.element_limit = max(bench.element_limit, outline.largest)
            self.base = self.extents.learn(bench, assumed, example)
            plain = bench.attempt(self.base)
            if example.is_clean and (limits := value_limits(bench, self.base, plain)):
                self.extents = Extents(list(self.extents.axes.values()))
                self.base = self.extents.learn(bench, assumed.choosing(limits), example)
            else:
                self.base = self.base.choosing(pointwise(plain))
        if outline := bench.outline(self.base):
            bench.element_limit = max(bench.profile.elements, 2 * outline.largest)

    def _explore(self, *first: Examination | None) -> None:
        bench, profile = self.bench, self.bench.profile
        self.outputs = next((list(f.seen.cotangents) for f in first if f and f.seen), ["output"])
        plan = Plan(bench, self.extents, self.base, self.outputs)
        # Extents that cannot shrink, such as a module's, make every case costly.
        affordable = max(_FEWEST_CASES, 64 * profile.elements // bench.element_limit)
        is_costly = bench.element_limit > profile.elements and affordable < profile.fixed_cases
        if is_costly:
            bench.rig.note(
                f"The inputs cannot be made small, so only {affordable} variations were tried."
            )
        left = affordable if is_costly else profile.fixed_cases
        refused: list[Choices] = []
        for choices in plan.fixed_pass():
            if any(each.items() <= choices.items() for each in refused):
                continue
            if found := self._try(choices):
                left -= 1
                if found.refusal.startswith("the backward"):
                    # A backward that mixes up two axes raises, until they are equally long.
                    self._try({**self.extents.equalised(), **choices})
                refused += [choices] if found.refusal and plan.is_structural(choices) else []
            if not left:
                break
        reached = {
            name: grow(bench, self.extents, name, self._try, self.base.choices)
            for name in self.extents.axes
            if name not in self.extents.frozen
        }
        if self.trial.huge_offsets:
            self._spread_far()
        limit = max(_RANDOM_ELEMENTS, profile.elements // 16)
        for drawn in draw_choices(list(plan.axes.values()), profile.random_cases, self.base.seed):
            choices, longest = {}, max(profile.long_extents)
            for name, label in drawn.items():
                if plan.axes[name].kind != "extent":
                    choices[name] = label
                    continue
                extent = min(int(label), longest, max(reached.get(name, 0), 33))
                choices |= self.extents.resized(name, extent)
                longest = min(longest, 129 if extent < 32 else 33)  # one long axis at a time
            self._try(choices, limit)

    def _spread_far(self) -> None:
        """Offsets past 2**31, in one input at a time."""
        outline, budget = self.bench.outline(self.base), self.trial.memory_budget
        for name, slot in outline.slots.items() if outline else ():
            size = find_layout(FAR, slot.shape, slot.dtype).storage_size(slot.shape)
            if budget == DEFAULT_MEMORY_BUDGET or size * slot.dtype.itemsize <= budget:
                self._try({axes.layout_axis(name): FAR})
            else:
                self.bench.rig.note("Offsets past 2**31 need more than the memory budget.")

    def _try(self, choices: Choices, limit: float | None = None) -> Examination | None:
        """Examine the base with these choices, unless that is a case already tried."""
        recipe = Recipe.seeded(self.trial.seed, {**self.base.choices, **choices})
        case = self.bench.build(recipe, limit)
        if case is None:
            return None
        late = {k: v for k, v in choices.items() if "cotangent" in axes.axis_kind({}, k)}
        identity = frozenset((case.effective | late).items())
        if identity in self._tried:
            return None
        self._tried.add(identity)
        found = self.bench.examine(case, self._depth(case, choices))
        self._digest(found)
        return found

    def _depth(self, case: Case, choices: Choices) -> Depth:
        """The checks that rerun a kernel take most of the time, so only some cases get them."""
        result, profile = self.tally.result, self.bench.profile
        kinds = {axes.axis_kind(case.outline.draw.axes, name) for name in choices}
        is_sampled = not choices or case.recipe.seed % profile.rerun_every == 0
        is_full = is_sampled or (profile.reruns_options and bool(kinds & {"option", "subset"}))
        # A contract covers every dtype, and the formula shows best in the widest.
        is_wide = not self.trial.operator.contract or self.trial.dtype == torch.float64
        is_measured = case.outline.largest > MEDIUM and result.resolution is not None
        return Depth(
            measure=(not choices and not is_measured)
            or (result.resolution is None and result.tried < 12),
            cost="extent" in kinds,
            state=is_full,
            second_order=is_sampled or (is_wide and (profile.reruns_options or "values" in kinds)),
        )

    def _digest(self, found: Examination) -> None:
        self.tally.count(found)
        self.docket.hear(found, self.extents, self.base)
        if found.case.recipe.without(*EXAMPLE).choices.items() <= self.base.choices.items():
            self.bench.plain_defects |= found.keys
            findings = self.tally.result.findings
            if any(each.check == "forward" or not each.target for each in findings):
                raise Finished  # it raises or is another function, and needs no trigger for that
