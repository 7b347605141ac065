"""What one rank has seen of its backwards and optimizer steps, as plain data."""

from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, NamedTuple

import torch

from conformance.audit.samples import Piece
from conformance.audit.sketch_arrays import Sketch

BEFORE_RECORDING = -1  # in place of the number of a backward


class Entropy(NamedTuple):
    """One cross entropy, as a backward has weighted it."""

    line: str
    classes: int
    is_mean: bool
    weights: Sketch  # the sum of its tokens' weights, their number, and the largest weight


class LostTerm(NamedTuple):
    """A number that was added to a loss after it had left autograd."""

    line: str
    parameters: int  # on which it depends, as bits


@dataclass
class BackwardRecord:
    """One outermost call of `backward`."""

    number: int
    line: str
    reached: set[str] = field(default_factory=set)  # the parameters that got a gradient from it
    is_read: bool = False  # the script has taken from it the gradient of something else
    entropies: list[Entropy] = field(default_factory=list)
    # The sum of each gradient that a node has returned, in order, and that node in words. They
    # show where a NaN begins.
    totals: Sketch = field(default_factory=list)
    sources: list[str] = field(default_factory=list)


class Clipping(NamedTuple):
    """What one call of torch's clipping has done to one gradient."""

    before: Sketch
    after: Sketch
    backward: int  # the latest at the time


@dataclass
class GradientRecord:
    """The history of one parameter's gradient, from one step of its optimizer to the next."""

    produced: dict[int, Sketch] = field(default_factory=dict)  # by backward, before any hook
    clippings: list[Clipping] = field(default_factory=list)
    writes: dict[str, int] = field(default_factory=dict)  # by line, the latest backward then
    hook: str = ""  # the place of one that the script has set on the parameter
    dtypes: set[torch.dtype] = field(default_factory=set)
    # These are set at the step.
    received: Sketch = None  # nothing if `.grad` was None
    piece: Piece | None = Piece()  # nothing if some gradient could not be read
    size: int = 0
    weights: Sketch = None  # these two only at a first step among several ranks
    extremes: Sketch = None


@dataclass
class StepRecord:
    """What an optimizer was given for one step."""

    optimizer: int
    line: str
    after: int  # the number of the latest backward
    gradients: dict[str, GradientRecord]
    backwards: dict[int, BackwardRecord]  # those that gave any of these parameters a gradient
    scale: Sketch = None  # these two are a loss scaler's, if the optimizer itself is to unscale
    overflows: Sketch = None


@dataclass
class RankRecord:
    """All that the checks of the gradients need from one rank."""

    steps: list[StepRecord] = field(default_factory=list)
    backwards: dict[int, BackwardRecord] = field(default_factory=dict)  # the latest ones
    pending: dict[str, GradientRecord] = field(default_factory=dict)  # what no step has taken
    held: set[str] = field(default_factory=set)  # the parameters of any optimizer
    step_count: int = 0  # with those that were not kept
    backward_count: int = 0
    has_scaler: bool = False


def read_back(value: Any) -> Any:
    """Return a record with arrays in place of its tensors. A dataclass is changed in place."""
    if isinstance(value, torch.Tensor):
        return value.detach().cpu().double().numpy()
    if is_dataclass(value):
        for each in fields(value):
            setattr(value, each.name, read_back(getattr(value, each.name)))
    elif isinstance(value, dict):
        return {key: read_back(item) for key, item in value.items()}
    elif isinstance(value, list):
        return list(map(read_back, value))
    elif isinstance(value, Clipping | Entropy):
        return type(value)(*map(read_back, value))
    return value
