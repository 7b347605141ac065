"""What is asked of one case's examination, and what it yields."""

from dataclasses import dataclass, field

from conformance.checks.defects import Defect
from conformance.checks.values import Problem
from conformance.execution.dispatch import Cost
from conformance.execution.observation import Observation
from conformance.generator.case import Case
from conformance.oracles.comparison import CONFIRMING_SAMPLES

# Elements above which a case is there for its size, and the checks that rerun it are left out.
SMALL, MEDIUM = 2**12, 2**20


class Refused(Exception):
    """The case lies outside what the kernel or its reference takes."""


def doubt_guess(case: Case) -> None:
    """Call when the forward is wrong. On a kind of call that was only a guess, it may be."""
    if case.is_guess:
        raise Refused("the forward differs from the reference on a kind of call not shown to it")


@dataclass(frozen=True)
class Depth:
    """How closely a case is looked at."""

    samples: int = CONFIRMING_SAMPLES
    measure: bool = False  # find the resolution, even if the answer is plainly right
    cost: bool = False  # count the kernel's work
    state: bool = True
    second_order: bool = True


@dataclass
class Examination:
    case: Case
    seen: Observation | None = None
    problem: Problem | None = None
    defects: list[Defect] = field(default_factory=list)
    refusal: str = ""
    is_judged: bool = False
    share: float = 0.0
    resolution: float | None = None
    agreement: dict[str, bool] = field(default_factory=dict)  # by oracle
    kernel_cost: Cost = field(default_factory=Cost)

    @property
    def is_clean(self) -> bool:
        return not self.refusal and not self.defects

    @property
    def keys(self) -> set[tuple[str, str]]:
        return {defect.key for defect in self.defects}
