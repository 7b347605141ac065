"""Trying recipes: building them within the budgets, and examining them."""

from conformance.checks.examination import Examiner
from conformance.checks.record import Depth, Examination
from conformance.checks.rig import Rig
from conformance.declaration.draw import OutsideDomain
from conformance.generator.case import Case
from conformance.generator.outline import Outline, outline_call
from conformance.generator.recipe import Recipe
from conformance.oracles.comparison import CONFIRMING_SAMPLES
from conformance.profiles import PROFILES
from conformance.trial import Trial


class Bench:
    def __init__(self, trial: Trial) -> None:
        self.trial, self.rig, self.profile = trial, Rig(trial), PROFILES[trial.profile]
        self.element_limit = self.profile.elements
        self.settled: set[str] = set()  # gradients already reported as wrong
        self.reported: set[tuple[str, str]] = set()  # by check and target
        self.plain_defects: set[tuple[str, str]] = set()  # those that need no trigger

    def outline(self, recipe: Recipe) -> Outline | None:
        try:
            return outline_call(self.trial.operator, recipe, self.trial.dtype, self.trial.device)
        except OutsideDomain:
            return None

    def build(self, recipe: Recipe, limit: float | None = None) -> Case | None:
        """None if the recipe makes no valid call, or one above the element limit or the budget."""
        outline = self.outline(recipe)
        if outline is None or outline.largest > (limit or self.element_limit):
            return None
        if outline.working_bytes > self.trial.memory_budget:
            budget = f"{self.trial.memory_budget / 2**20:,.0f} MiB"
            self.rig.note(f"Inputs that would need more than the budget of {budget} were left out.")
            return None
        try:
            return Case(outline)
        except OutsideDomain:
            return None

    def examine(self, case: Case, depth: Depth) -> Examination:
        if self.trial.on_case:
            self.trial.on_case(case.recipe.id, case.describe())
        return Examiner(self.rig, case, depth, self.settled).run()

    def attempt(
        self, recipe: Recipe, samples: int = CONFIRMING_SAMPLES, limit: float | None = None
    ) -> Examination | None:
        case = self.build(recipe, limit)
        return self.examine(case, Depth(samples)) if case else None
