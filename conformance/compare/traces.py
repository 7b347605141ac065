"""What one rank records of a run that is to be compared, as plain data."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from conformance.audit.sketch_arrays import Sketch

SUFFIX = ".trace"
Call = tuple[str, int]  # a module's name, and how often it had been called before


class Role(StrEnum):
    """What a tensor is to a module."""

    DATA = "data"  # an input of the outermost module that needs no gradient
    INPUT = "input"
    OUTPUT = "output"
    OUTPUT_COTANGENT = "output cotangent"
    INPUT_COTANGENT = "input cotangent"

    @property
    def is_backward(self) -> bool:
        return self in (Role.OUTPUT_COTANGENT, Role.INPUT_COTANGENT)

    @property
    def is_result(self) -> bool:
        """Return whether the module itself makes such a tensor, and not its caller."""
        return self in (Role.OUTPUT, Role.INPUT_COTANGENT)


class EventKey(NamedTuple):
    """What makes an event the same one in another run."""

    module: str  # the model, and after a dot any path in it
    number: int  # of the call, among those of that module
    role: Role
    shape: tuple[int, ...]
    position: int  # among the call's tensors of that shape

    @property
    def call(self) -> Call:
        return self.module, self.number


@dataclass
class ModuleEvent:
    """One tensor, as it enters or leaves a module."""

    key: EventKey
    callers: tuple[Call, ...]  # the calls around it, the innermost last
    sketch: Sketch
    random_state: int = 0  # a digest of torch's generators
    has_drawn: bool = False  # since the event before it
    totals: Sketch = None  # of data: its sum and that of its squares, whatever the order of rows


@dataclass
class ParameterStep:
    """One parameter in one step of its optimizer. Each array is of this rank's piece."""

    after: int  # the number of events before it
    order: int  # in which the backward has reached the parameters
    ranks: tuple[int, ...]  # that hold the pieces, if it is distributed
    roundoff: float
    produced: Sketch  # by this rank's own backwards
    unclipped: Sketch  # after any reduction over the ranks
    received: Sketch  # by the optimizer
    weights: Sketch  # this and the rest are samples of entries, and no sums
    gradient: Sketch = None
    update: Sketch = None


@dataclass
class InitialWeights:
    """One parameter, trained or not, before the first step."""

    shape: tuple[int, ...]
    ranks: tuple[int, ...]
    sample: Sketch


@dataclass
class Trace:
    """All that one rank has recorded."""

    rank: int = 0
    ranks: int = 1
    device: str = "cpu"
    hardware: str = ""
    dtype: str = "float64"  # the narrowest that was seen, and its roundoff
    roundoff: float = 0.0
    backwards: int = 0  # before the first step
    events: list[ModuleEvent] = field(default_factory=list)
    # By the parameter's name, and the number of steps that it has had before.
    parameters: dict[tuple[str, int], ParameterStep] = field(default_factory=dict)
    initial: dict[str, InitialWeights] = field(default_factory=dict)
    held: set[str] = field(default_factory=set)  # by an optimizer that has made a step
    is_stopped: bool = False  # by us, and not by its own end or error
    is_cut: bool = False  # there were more events than are kept
    is_compiled: bool = False  # in some region
    is_altered: bool = False  # we ran a region uncompiled, or without its checkpoint
    errors: list[str] = field(default_factory=list)
