"""One operator on one device in one dtype: the unit of work, and who gets to run it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from conformance.modes import Modes
from conformance.profiles import DEFAULT_MEMORY_BUDGET
from conformance.results import Finding, Result, Verdict, anonymous

if TYPE_CHECKING:
    import torch

    from conformance.declaration.operator import Operator
    from conformance.execution.function import Answer
    from conformance.generator.recipe import Recipe


@dataclass(frozen=True)
class Pin:
    """A known failure. Its case is rerun, and it covers the failures that have its trigger."""

    check: str
    target: str
    case_id: str
    reason: str
    control_id: str = ""  # a case without the trigger, which was right when the pin was made
    all_targets: tuple[str, ...] = ()  # those that failed the check then, if three or more did


@dataclass(frozen=True)
class FirstCall:
    """What one forward and backward of the example have shown, before the search."""

    answer: Answer | None = None  # none if it raised
    seed: int | None = None  # of its cotangents
    # The rest are as in `Discovered`.
    is_raw: bool = False
    has_raw_reference: bool = False
    has_margins: bool = False
    launches_triton: bool = False
    is_interpreted: bool = False
    has_interpreted_reference: bool = False

    @property
    def may_corrupt_memory(self) -> bool:
        return self.is_raw or self.has_raw_reference


@dataclass(frozen=True)
class Trial:
    """All that a search needs to be told."""

    operator: Operator
    device: str
    dtype: torch.dtype
    profile: str = "default"
    seed: int = 0
    allow: tuple[str, ...] = ()
    memory_budget: int = DEFAULT_MEMORY_BUDGET
    huge_offsets: bool = False
    pins: tuple[Pin, ...] = ()
    only_case: str | None = None  # a case id: run that case alone, without shrinking
    until: Callable[[Finding], bool] | None = None  # stop at the first finding that it accepts
    # Called with a case's id and description before the kernel sees it, for crash records.
    on_case: Callable[[str, str], None] | None = None
    strict: bool = False
    time_budget: float | None = None  # seconds
    is_tentative: bool = False  # it only tries a declaration, so failures are not shrunk
    isolate: bool | None = None  # None: only a kernel that may corrupt memory, on the CPU
    timeout: float | None = None  # seconds that one call may take in a child process
    first_call: FirstCall | None = None
    fatal_guesses: tuple[Recipe, ...] = ()  # the guessed cases that have killed a child
    fatal: tuple[Recipe, ...] = ()  # the cases that have killed an isolated run
    ends_at_fatal: bool = False  # the last of them ends the search
    modes: Modes = None
    example_only: bool = False
    keeps_options: bool = False  # a model passes the same ones in every step
    adds_float32: bool = True  # to a half-precision example; off if that has a trial of its own
    is_widened: bool = False  # this is the part that was added
    run: Callable[[Trial], Result] | None = None  # in place of the search, which it may repeat

    @property
    def cell(self) -> tuple[str, str, str]:
        return self.operator.name, self.device, str(self.dtype).removeprefix("torch.")

    @property
    def is_in_own_half_precision(self) -> bool:
        """Return whether the tested dtype is the example's, and is float16 or bfloat16."""
        example = self.operator.example
        return example is not None and example[0] == self.dtype and self.dtype.itemsize == 2

    @property
    def counted_as(self) -> tuple[str, str, str]:
        """Return the cell under which a test's calls are numbered. Its lambdas share one."""
        op, device, dtype = self.cell
        return anonymous(op), device, dtype

    def blank_result(self, verdict: Verdict) -> Result:
        return Result(
            *self.cell,
            verdict,
            allow=list(self.allow),
            formula=self.operator.formula,
            family=self.operator.family,
            profile=self.profile,
            seed=self.seed,
        )


Supervisor = Callable[[list[Trial]], list[Result]]

# The pytest plugin puts itself here. It then receives the trials of each `check` call, may amend
# or drop them, and runs them with `conformance.search.trials.run_trial`.
supervisor: Supervisor | None = None
