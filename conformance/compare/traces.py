"""What one rank records of a run that is to be compared, as plain data."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

Values = Any  # a sketch or a sample: a tensor while the run lasts, and then an array
SUFFIX = ".trace"


class Passage(StrEnum):
    """The ways in which a tensor passes a module."""

    DATA = "data"  # an input of the outermost module that needs no gradient
    INPUT = "input"
    OUTPUT = "output"
    OUTPUT_COTANGENT = "output cotangent"
    INPUT_COTANGENT = "input cotangent"

    @property
    def is_backward(self) -> bool:
        return self in (Passage.OUTPUT_COTANGENT, Passage.INPUT_COTANGENT)

    @property
    def is_result(self) -> bool:
        """Return whether the module itself makes such a tensor, and not its caller."""
        return self in (Passage.OUTPUT, Passage.INPUT_COTANGENT)


class EventKey(NamedTuple):
    """What makes an event the same one in another run."""

    module: str  # the model, and after a dot any path in it
    call: int  # of that module
    passage: Passage
    shape: tuple[int, ...]
    position: int  # among the call's tensors of that shape


@dataclass
class ModuleEvent:
    """One tensor, as it enters or leaves a module."""

    key: EventKey
    callers: tuple[tuple[str, int], ...]  # the calls around it, the innermost last
    sketch: Values
    random_state: int = 0  # a digest of torch's generators
    has_drawn: bool = False  # since the event before it
    totals: Values = None  # of data: its sum and that of its squares, whatever the order of rows


@dataclass
class ParameterStep:
    """One parameter in one step of its optimizer. Each array is of this rank's piece."""

    after: int  # the number of events before it
    order: int  # in which the backward has reached the parameters
    ranks: tuple[int, ...]  # that hold the pieces, if it is distributed
    roundoff: float
    produced: Values  # by this rank's own backwards
    unclipped: Values
    received: Values
    weights: Values  # this and the rest are samples
    gradient: Values = None
    update: Values = None


@dataclass
class InitialWeights:
    shape: tuple[int, ...]
    ranks: tuple[int, ...]
    sample: Values


@dataclass
class Trace:
    rank: int = 0
    ranks: int = 1
    device: str = "cpu"
    hardware: str = ""
    dtype: str = "float64"  # the narrowest that was seen, and its roundoff
    roundoff: float = 0.0
    backwards: int = 0  # before the first step
    events: list[ModuleEvent] = field(default_factory=list)
    parameters: dict[tuple[str, int], ParameterStep] = field(default_factory=dict)  # and its step
    initial: dict[str, InitialWeights] = field(default_factory=dict)
    held: set[str] = field(default_factory=set)  # by an optimizer that has made a step
    is_stopped: bool = False  # by us, and not by its own end or error
    is_cut: bool = False  # there were more events than are kept
    is_compiled: bool = False  # in some region
    is_altered: bool = False  # a region ran uncompiled or without its checkpoint, as ordered
    errors: list[str] = field(default_factory=list)
