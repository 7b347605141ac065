"""One run of the kernel under watch, on tensors laid out as the recipe says."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from conformance.boundary import Raised, Stage, users_code
from conformance.devices import wait_for
from conformance.dtypes import widen
from conformance.execution.dispatch import Interceptor
from conformance.execution.function import Answer, Function, floating, require_outputs, snapshot
from conformance.execution.margins import Allocation
from conformance.execution.raw_backward import RawBackward
from conformance.generator.axes import cotangent_of
from conformance.generator.case import Case
from conformance.generator.layouts import Placed
from conformance.trees import Tensors


class Overrun(NamedTuple):
    stage: Stage
    side: str  # "before" or "after"
    target: str  # the output, or the input whose gradient it is; empty for any other tensor
    shape: tuple[int, ...]


@dataclass
class Observation:
    case: Case  # with its cotangents, once the forward has run
    raised: Raised | None = None  # then the rest is incomplete
    answer: Answer = field(default_factory=lambda: Answer({}, {}))
    tracked: tuple[str, ...] = ()  # the outputs that require a gradient
    # Tensors are named as in `Case.layouts`.
    written_in_forward: list[str] = field(default_factory=list)
    written_in_backward: list[str] = field(default_factory=list)
    written_around: list[str] = field(default_factory=list)
    overruns: list[Overrun] = field(default_factory=list)  # of what the kernel has allocated
    freed: list[str] = field(default_factory=list)
    aliases: dict[str, list[str]] = field(default_factory=dict)  # outputs in an input's storage
    returned: list[str] = field(default_factory=list)  # inputs returned with a bumped version
    written_gradients: set[str] = field(default_factory=set)  # found in `.grad`, not returned
    arguments: Tensors = field(default_factory=dict)  # as the kernel left them
    raw: RawBackward = field(default_factory=RawBackward)
    seconds: float = 0.0


def place_inputs(case: Case, gap: float = math.nan) -> dict[str, Placed]:
    return {name: Placed(values, case.layouts[name], gap) for name, values in case.inputs.items()}


def place_cotangents(case: Case, cotangents: Tensors, gap: float = math.nan) -> dict[str, Placed]:
    return {
        name: Placed(values, case.layouts[cotangent_of(name)], gap)
        for name, values in cotangents.items()
    }


def tensors_of(placed: dict[str, Placed]) -> Tensors:
    return {name: each.tensor for name, each in placed.items()}


def observe(function: Function, case: Case) -> Observation:
    observation, allocations = Observation(case), list[Allocation]()
    function.on_allocation = allocations.append
    try:
        _watch(function, observation, allocations)
    except Raised as raised:
        observation.raised = raised
    finally:
        function.on_allocation = None
        observation.raw.release()
    return observation


def _watch(function: Function, seen: Observation, allocations: list[Allocation]) -> None:
    case, device = seen.case, function.device
    placed = place_inputs(case)
    versions = {name: each.tensor._version for name, each in placed.items()}
    started = time.perf_counter()
    outputs, pullback = function.vjp(tensors_of(placed), case.wrt)
    with users_code(Stage.FORWARD, device):
        wait_for(device)
    seen.seconds = time.perf_counter() - started
    seen.answer.outputs = kept = snapshot(outputs)
    seen.tracked = tuple(name for name, output in outputs.items() if output.requires_grad)
    # A side output may take no gradient. A contract says so itself.
    updated = set(case.call.operator.discovered.updated).difference(seen.tracked)
    wanted = {name: each for name, each in floating(kept).items() if name not in updated}
    if seen.tracked and not case.call.operator.contract:
        names = {*seen.tracked, *case.call.operator.discovered.differentiable_outputs}
        wanted = {name: each for name, each in wanted.items() if name in names}
    seen.case = case = case.with_cotangents(wanted)
    seen.arguments, seen.written_gradients = pullback.arguments, pullback.written
    _note_aliases(seen, outputs, versions)
    seen.freed = [name for name, each in placed.items() if each.is_resized]
    _note_writes(placed, seen.written_in_forward, seen.written_around)
    seen.overruns += _overruns(Stage.FORWARD, allocations, outputs)

    cotangents = place_cotangents(case, case.cotangents)
    seen.raw.watch(outputs.values())
    started = time.perf_counter()
    seen.answer.gradients = pullback(tensors_of(cotangents))
    with users_code(Stage.BACKWARD, device):
        wait_for(device)
    seen.seconds += time.perf_counter() - started
    placed |= {cotangent_of(name): each for name, each in cotangents.items()}
    intact = {name: each for name, each in placed.items() if name not in seen.freed}
    _note_writes(intact, seen.written_in_backward, seen.written_around)
    seen.overruns += _overruns(Stage.BACKWARD, allocations, seen.answer.gradients)
    seen.written_in_backward += [
        name
        for name in seen.tracked
        if not seen.freed and not any(name in names for names in seen.aliases.values())
        if not same_values(outputs[name].detach(), kept[name])
    ]


def rerun(
    function: Function, case: Case, *, gap: float = math.nan, mode: Interceptor | None = None
) -> Answer:
    """The same call, unwatched, with one circumstance changed."""
    inputs = tensors_of(place_inputs(case, gap))
    cotangents = tensors_of(place_cotangents(case, case.cotangents, gap))
    with mode.active() if mode else nullcontext():
        outputs, pullback = function.vjp(inputs, case.wrt)
        require_outputs(outputs, cotangents)
        return Answer(snapshot(outputs), pullback(cotangents))


def same_values(first: torch.Tensor | None, second: torch.Tensor | None) -> bool:
    if first is None or second is None:
        return first is second
    if first.shape != second.shape:
        return False
    if first.dtype == torch.complex32:
        first, second = widen(first), widen(second)
    if torch.equal(first, second):
        return True
    return bool(((first == second) | (first.isnan() & second.isnan())).all())


def _note_writes(placed: dict[str, Placed], inside: list[str], around: list[str]) -> None:
    for name, each in placed.items():
        for changed, names in zip(each.changes(), (inside, around), strict=True):
            if changed:
                names.append(name)


def _overruns(
    stage: Stage, allocations: list[Allocation], results: Mapping[str, torch.Tensor | None]
) -> Iterator[Overrun]:
    """Yield those whose margins have changed, and take them off the list."""
    for each in list(allocations):
        if side := each.overwritten_side():
            allocations.remove(each)
            target = next((name for name, tensor in results.items() if each.holds(tensor)), "")
            yield Overrun(stage, side, target, each.shape)


def _note_aliases(seen: Observation, outputs: Tensors, versions: dict[str, int]) -> None:
    for name, argument in seen.arguments.items():
        storage = argument.untyped_storage()
        sharing = [key for key, output in outputs.items() if output.untyped_storage() is storage]
        if sharing:
            seen.aliases[name] = sharing
            if argument._version > versions[name] and any(outputs[k] is argument for k in sharing):
                seen.returned.append(name)
