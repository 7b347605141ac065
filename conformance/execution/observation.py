"""One run of the kernel under watch, on tensors laid out as the recipe says."""

import math
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch

from conformance.devices import wait_for
from conformance.dtypes import widen
from conformance.errors import one_line
from conformance.execution.dispatch import Interceptor
from conformance.execution.program import Answer, Program, Run, floating
from conformance.execution.raw_backward import RawBackward
from conformance.generator.axes import cotangent_of
from conformance.generator.case import Case
from conformance.generator.layouts import Placed
from conformance.trees import Tensors


class KernelRaised(Exception):
    def __init__(self, stage: str, error: Exception) -> None:
        super().__init__(f"the {stage} raises {one_line(error)}")
        self.stage, self.error = stage, error


@dataclass
class Observation:
    answer: Answer
    cotangents: Tensors
    tracked: tuple[str, ...]  # the outputs that require a gradient
    # Tensors are named as in `Case.layouts`.
    written_in_forward: list[str] = field(default_factory=list)
    written_in_backward: list[str] = field(default_factory=list)
    written_around: list[str] = field(default_factory=list)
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


def observe(program: Program, case: Case) -> Observation:
    placed = place_inputs(case)
    run = Run(program, tensors_of(placed), case.wrt)
    versions = {name: tensor._version for name, tensor in run.arguments.items()}
    with program.installed(run.arguments):
        started = time.perf_counter()
        try:
            outputs = run.forward()
            wait_for(case.outline.draw.device)
        except Exception as error:
            raise KernelRaised("forward", error) from error
        seconds = time.perf_counter() - started
        kept = {name: output.detach().clone() for name, output in outputs.items()}
        tracked = tuple(name for name, output in outputs.items() if output.requires_grad)
        # A kernel may mark a side output non-differentiable. A contract says so itself.
        wanted = floating(kept)
        if tracked and not case.outline.operator.contract:
            wanted = {name: kept[name] for name in tracked}
        seen = Observation(Answer(kept, {}), case.cotangents(wanted), tracked)
        seen.arguments, seen.written_gradients = run.arguments, run.written
        _note_aliases(seen, outputs, versions)
        seen.freed = [name for name, each in placed.items() if each.is_resized]
        _note_writes(placed, seen.written_in_forward, seen.written_around)
        placed_cotangents = place_cotangents(case, seen.cotangents)
        seen.raw.watch(outputs.values())
        started = time.perf_counter()
        try:
            seen.answer.gradients = run.backward(tensors_of(placed_cotangents))
            wait_for(case.outline.draw.device)
        except Exception as error:
            raise KernelRaised("backward", error) from error
        finally:
            seen.raw.release()
        seen.seconds = seconds + time.perf_counter() - started
    placed |= {cotangent_of(name): each for name, each in placed_cotangents.items()}
    intact = {name: each for name, each in placed.items() if name not in seen.freed}
    _note_writes(intact, seen.written_in_backward, seen.written_around)
    seen.written_in_backward += [
        name
        for name in tracked
        if not seen.freed and not any(name in names for names in seen.aliases.values())
        if not same_values(outputs[name].detach(), kept[name])
    ]
    return seen


def rerun(
    program: Program,
    case: Case,
    cotangents: Tensors,
    *,
    wrt: Sequence[str] | None = None,
    gap: float = math.nan,
    mode: Interceptor | None = None,
) -> Answer:
    """The same call, unwatched, with one circumstance changed."""
    inputs = tensors_of(place_inputs(case, gap))
    seeds = tensors_of(place_cotangents(case, cotangents, gap))
    run = Run(program, inputs, case.wrt if wrt is None else wrt)
    with program.installed(run.arguments), mode.active() if mode else nullcontext():
        outputs = {name: output.detach().clone() for name, output in run.forward().items()}
        return Answer(outputs, run.backward(seeds))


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


def _note_aliases(seen: Observation, outputs: Tensors, versions: dict[str, int]) -> None:
    for name, argument in seen.arguments.items():
        storage = argument.untyped_storage()
        sharing = [key for key, output in outputs.items() if output.untyped_storage() is storage]
        if sharing:
            seen.aliases[name] = sharing
            if argument._version > versions[name] and any(outputs[k] is argument for k in sharing):
                seen.returned.append(name)
