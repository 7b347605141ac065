"""What a search may spend: work, memory and time.

Work is counted in primitives and not in seconds, so that a seed gives the same cases everywhere.
"""

import math
import sys
import time
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Protocol

import torch

from conformance.checks.case_result import CaseLog
from conformance.checks.evaluation import Evaluation
from conformance.generator.call import CallSpec, working_bytes
from conformance.generator.recipe import Choices
from conformance.profiles import Profile
from conformance.results import Finding, Result
from conformance.trees import Tensors
from conformance.trial import Trial

QUIET_SECONDS = 2.0  # after which progress is shown
_CLEAR_LINE = "\r\033[K"
_INTERCEPTED = 2  # what a primitive costs more, for each interceptor that it passes
_PER_TENSOR = 48  # primitives that it takes to draw an input and to judge its gradient
_USUAL_PASSES = 6  # that judging one case takes, and for which a profile states its primitives
_LARGE_CASES = 64  # cases at the profile's size limit, whose elements a fixed pass may spend
_FEWEST_INTERPRETED = 8  # cases, in place of a part's own least number
_ALL_SHARES = 6  # of the parts of a plan, and of what precedes it
FEWEST_CASES = 16  # of a fixed pass, whatever they cost


class TryCase(Protocol):
    def __call__(
        self, choices: Choices, limit: float | None = None, has_example_size: bool = False
    ) -> Evaluation | None:
        """Judge the plain case with these choices, and return None if that gives no new case.

        `limit` replaces the profile's limit on elements. With `has_example_size`, the extents are
        the example's, which the plain case may have shortened.
        """


class CostBudget:
    """The primitives that a plan may run. Each part of the plan gets a share of them."""

    def __init__(self, profile: Profile, log: CaseLog, plain: Evaluation | None) -> None:
        """Take the cost of one call from the plain case. Without one, nothing is charged."""
        self._profile, self._log = profile, log
        self._plain_primitives = plain.poison.cost.calls if plain else 0
        self._counts = [self._plain_primitives]
        self._weight = 1
        self._is_interpreted = bool(plain and plain.seen.triton.is_interpreted)
        # With no reference, nearly all calls are wide runs, which pass through these.
        if plain and not (context := plain.context).has_reference:
            layers = (
                context.widening.promotes,
                context.widening.draws_narrow,
                context.widening.constants,
            )
            self._weight += _INTERCEPTED * len([layer for layer in layers if layer])

    def limit(
        self, try_case: TryCase, share: float, least: int, what: str, is_for_launches: bool = False
    ) -> TryCase:
        """Return `try_case` for a part of the plan, which stops when its share is spent.

        It tries `least` cases in any event, unless they use up its share of interpreted steps.
        `what` names those that the result says are left out.
        """
        left = share * self._profile.primitives
        steps_left = share / _ALL_SHARES * self._profile.interpreted_work
        unreached = f"further {what}, as each call runs so many primitives; `deep` has more room"
        if self._is_interpreted:
            least = least if is_for_launches else min(least, _FEWEST_INTERPRETED)
            unreached = f"further {what}, as the interpreter is slow; `deep` has more room"

        def limited(
            choices: Choices, limit: float | None = None, has_example_size: bool = False
        ) -> Evaluation | None:
            nonlocal left, steps_left, least
            if (left < 0 and least <= 0) or steps_left < 0:
                if unreached not in self._log.unreached:
                    self._log.unreached.append(unreached)
                return None
            if evaluation := try_case(choices, limit, has_example_size):
                left -= self._cost_of(evaluation)
                steps_left -= evaluation.steps
                least -= 1
            return evaluation

        return limited

    def _cost_of(self, evaluation: Evaluation) -> float:
        """Return the primitives of all the calls that a case has taken, as the meter counted."""
        if self._is_interpreted:  # calls are the budget, whatever each runs
            each = _ALL_SHARES * self._profile.primitives / self._profile.interpreted_calls
            return each * evaluation.kernel_calls
        # A solver's count varies with the values, and only some cases are counted.
        primitives = evaluation.poison.cost.calls
        if primitives:
            self._counts.append(primitives)
        if not (self._plain_primitives and evaluation.has_run):
            return 0
        return (
            self._weight * (primitives or fmean(self._counts)) * evaluation.passes / _USUAL_PASSES
        )

    def fixed_cases(self, tensors: int, element_limit: int) -> tuple[int, str]:
        """Return how many cases the fixed pass can afford, and why it is not more."""
        profile, primitives = self._profile, self._plain_primitives
        by_size = profile.fixed_cases
        if element_limit > profile.elements:
            by_size = _LARGE_CASES * profile.elements // element_limit
        by_work = profile.primitives // max(self._weight * primitives, 1)
        cases, why = min(
            (profile.primitives // (_PER_TENSOR * tensors), f"the call has {tensors} tensors"),
            (by_size, "the inputs cannot be made small"),
            (by_work, f"one call runs {primitives:,} primitives"),
        )
        return min(max(cases, FEWEST_CASES), profile.fixed_cases), why


@dataclass(frozen=True)
class MemoryModel:
    """The memory that a case will need, foreseen from what the example took."""

    inputs: dict[str, tuple[int, ...]] = field(default_factory=dict)  # the example's shapes
    outputs: tuple[tuple[torch.Size, torch.dtype], ...] = ()
    factor: float = 1.0  # by which its intermediates exceed the copies of either

    @classmethod
    def of(cls, example: CallSpec, outputs: Tensors) -> "MemoryModel":
        inputs = {name: slot.shape for name, slot in example.slots.items()}
        return cls(inputs, tuple((output.shape, output.dtype) for output in outputs.values()))

    def with_peak(self, example: CallSpec, peak: int) -> "MemoryModel":
        """Return the model scaled to the bytes that the example took in the tested dtype."""
        in_float64 = peak * torch.float64.itemsize / example.draw.dtype.to_real().itemsize
        return replace(self, factor=self.factor * max(1.0, in_float64 / max(self.need(example), 1)))

    def need(self, call: CallSpec) -> float:
        """Return the bytes for a call. An output's axis follows the inputs' axes of its length."""
        grown: dict[int, int] = {}  # by the extent in the example
        for name in self.inputs.keys() & call.slots.keys():
            pairs = zip(self.inputs[name][::-1], call.slots[name].shape[::-1], strict=False)
            for was, now in pairs:
                grown[was] = max(now, grown.get(was, 0))
        outputs = sum(
            working_bytes(_elements(shape, grown), dtype) for shape, dtype in self.outputs
        )
        return self.factor * max(call.working_bytes, outputs)


def _elements(shape: torch.Size, grown: dict[int, int]) -> int:
    """Return the size of an output. Of its axes of one length, only the first is taken to grow."""
    elements = 1
    for axis, extent in enumerate(shape):
        now = grown.get(extent, extent)
        elements *= min(extent, now) if extent in shape[:axis] else now
    return elements


class Clock:
    """The time that a trial may take, and its progress, which a terminal shows."""

    def __init__(self, trial: Trial) -> None:
        self._title, self._budget = " ".join(trial.cell), trial.time_budget or math.inf
        self._started, self._cases, self._is_shown = time.perf_counter(), 0, False
        self._unshown: list[str] = []
        self.activity = "checking"
        self.results: list[Result] = []  # of its searches so far, for when one is cut off
        self.has_cut = False  # something was left out for want of time

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    def is_over(self) -> bool:
        """Return whether the time is up. The caller then leaves work out, so this is recorded."""
        self.has_cut = self.seconds > self._budget
        return self.has_cut

    def begin(self, result: Result) -> None:
        """Note the result that a search is about to fill in, unless it only tries a declaration."""
        if self.activity == "checking":
            self.results.append(result)

    def count_case(self) -> None:
        self._cases += 1
        self._show()

    def announce(self, finding: Finding) -> None:
        """Show a finding before the search ends, if progress is being shown."""
        if self.activity == "checking":
            self._unshown.append(f"found in {self._title}, {finding.check}: {finding.message}\n")
            self._show()

    def close(self) -> None:
        if self._is_shown:
            print(end=_CLEAR_LINE, file=sys.stderr, flush=True)

    def _show(self) -> None:
        if self.seconds > QUIET_SECONDS and sys.stderr and sys.stderr.isatty():
            line = f"{self.activity} {self._title}: case {self._cases}, {self.seconds:.0f} s"
            print(_CLEAR_LINE, *self._unshown, line, sep="", end="", file=sys.stderr, flush=True)
            self._is_shown, self._unshown = True, []
