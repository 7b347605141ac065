"""What the engine asks of Triton's launches, and what it learns from them."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

_ELEMENTS_OF_A_STEP = 8192  # so many take about as long as the step's own Python


class Uninterpretable(RuntimeError):
    """The interpreter cannot run a launch, which says nothing about the kernel."""


class OverBudget(RuntimeError):
    """A launch would need more specialisations, or more interpreted steps, than it may."""


class Hazard(NamedTuple):
    """A memory access that is wrong, whatever values it happens to give."""

    kind: str  # "load", "store", "atomic", "race" or "update"
    kernel: str
    line: str
    claim: str
    detail: str

    @property
    def target(self) -> str:
        return f"{self.kind} in {self.kernel}"


class RoundingSample(NamedTuple):
    """One sample of rounding errors, for a launch that computes in float64."""

    key: int
    roundoff: float  # the most that a right kernel may round by
    gain: float


@dataclass
class Launch:
    """One interpreted launch. The active interceptors adjust it before it runs."""

    kernel: str
    tensors: list[torch.Tensor]
    # With this, nothing is rounded. It gives the dtype that a float64 tensor stands for.
    nominal_dtype: Callable[[torch.Tensor], torch.dtype] | None = None
    noise: RoundingSample | None = None
    undefined: Callable[[str], float] | None = None  # by line: a masked lane without `other`

    most_steps: float = math.inf

    # What the run has shown
    steps: float = 0  # programs, loads, stores and products, which make up most of its time
    elements: int = 0  # in all of those
    first_nan_load: str = ""  # these two lines are looked for only with `undefined`
    partial_store: str = ""  # it stores into a tensor that still holds NaN afterwards

    def count_step(self, elements: int) -> None:
        self.steps += 1 + elements / _ELEMENTS_OF_A_STEP
        self.elements += elements
        if self.steps > self.most_steps:
            raise OverBudget(f"`{self.kernel}` would take the interpreter too long")


class Geometry(NamedTuple):
    """How one launch divides its work."""

    kernel: str
    programs: int
    constants: dict[str, int]  # those of its compile-time arguments that may be block sizes


@dataclass
class LaunchLog:
    """The launches of one run of a kernel."""

    launches: list[Geometry] = field(default_factory=list)
    is_interpreted: bool = False
    steps: float = 0
    hazards: list[Hazard] = field(default_factory=list)
    has_forward_hazard: bool = False
    config_count: int = 1  # the most configs that one autotuner has had to choose from
    configs: dict[str, str] = field(default_factory=dict)  # those that were taken, by kernel
    refusal: Exception | None = None  # our own, of a launch; the kernel's code may have caught it
    # By storage, each argument that the latest launch has both read and written, with the line.
    last_updates: dict[int, tuple[str, str]] = field(default_factory=dict)

    def add_hazard(self, hazard: Hazard) -> None:
        """Keep a hazard, unless its kernel has one of that kind already."""
        if not self.hazard_of(hazard.target):
            self.hazards.append(hazard)

    def hazard_of(self, target: str) -> Hazard | None:
        """Return the hazard that a failure with this target reports, if it reports one."""
        return next((hazard for hazard in self.hazards if hazard.target == target), None)


class Specialisations:
    """The variants of each Triton kernel that a check has had compiled, or would have on a GPU."""

    def __init__(self, limit: float = math.inf) -> None:
        self.limit = limit  # for each kernel, besides one for each further config
        self._keys: dict[str, set[Hashable]] = defaultdict(set)
        self._configs: dict[str, set[int]] = defaultdict(set)

    @property
    def counts(self) -> dict[str, int]:
        return {kernel: len(keys) for kernel, keys in self._keys.items() if keys}

    def admit(self, kernel: str, key: Hashable, config: int) -> None:
        """Count a launch, or raise `OverBudget` if its variant is one too many."""
        keys, configs = self._keys[kernel], self._configs[kernel]
        if key in keys:
            return
        is_new_config = config and config not in configs
        if not is_new_config and len(keys) - len(configs) >= self.limit:
            raise OverBudget(
                f"`{kernel}` would need one specialisation more than the profile allows"
            )
        keys.add(key)
        if config:
            configs.add(config)


@dataclass
class LaunchState:
    """What applies to the launches that are made now, on any thread."""

    config: int = 0  # the position of the config that each autotuner takes
    log: LaunchLog | None = None
    specialisations: Specialisations | None = None  # set for as long as a check runs
    most_steps: float = math.inf  # of the interpreter, in one run of the kernel
    steps_done: float = 0  # in this process


state = LaunchState()


@contextmanager
def launching(**changes: Any) -> Iterator[None]:
    """Change these fields of `state` for the block."""
    before = {name: getattr(state, name) for name in changes}
    vars(state).update(changes)
    try:
        yield
    finally:
        vars(state).update(before)


@contextmanager
def keeping_specialisations(count: int) -> Iterator[None]:
    """Keep so many of each kernel's specialisations for what comes after the block."""
    counted = state.specialisations or Specialisations()
    counted.limit -= count
    try:
        yield
    finally:
        counted.limit += count
