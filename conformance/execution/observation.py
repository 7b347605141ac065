"""One watched run of the kernel, on tensors that are laid out as the recipe says."""

import math
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch

from conformance.boundary import Raised, Stage, our_code
from conformance.execution.dispatch import Interceptor
from conformance.execution.function import (
    Answer,
    Function,
    Pullback,
    floating,
    require_outputs,
    same_values,
    snapshot,
)
from conformance.execution.graph import function_of, node_name, nodes_behind
from conformance.execution.launches.launch_log import LaunchLog, launching
from conformance.execution.raw_access import Allocation
from conformance.execution.torch_function import NonLeaf
from conformance.generator.axes import cotangent_of
from conformance.generator.case import Case
from conformance.generator.layouts import Placed, place
from conformance.trees import Tensors

_MOST_NODES = 200  # only this many, nearest to the outputs, are watched


class RawBackward:
    """A record, in sentences, of what hand-written backwards return before autograd repairs it."""

    def __init__(self) -> None:
        self.repaired: list[str] = []  # gradients of the wrong shape or dtype
        self.unneeded: list[str] = []  # gradients computed for inputs that require none
        self._nodes: list[Any] = []

    def watch(self, outputs: Iterable[torch.Tensor]) -> None:
        """Watch the hand-written nodes behind these outputs, until `release` is called."""
        for node in islice(nodes_behind(outputs), _MOST_NODES):
            if function_of(node) not in (None, NonLeaf):
                vars(node)["apply"] = partial(self._apply, node)
                self._nodes.append(node)

    def release(self) -> None:
        while self._nodes:
            del vars(self._nodes.pop())["apply"]

    def _apply(self, node: Any, *cotangents: Any) -> Any:
        result = type(node).apply(node, *cotangents)
        with our_code():
            self._inspect(node, cotangents, result if isinstance(result, tuple) else (result,))
        return result

    def _inspect(self, node: Any, cotangents: tuple[Any, ...], returned: tuple[Any, ...]) -> None:
        edges = (edge for edge in node.next_functions if edge[0] is not None)
        pairs = zip(node.needs_input_grad, returned, strict=False)
        for position, (needed, gradient) in enumerate(pairs):
            successor, number = next(edges, (None, 0)) if needed else (None, 0)
            if not isinstance(gradient, torch.Tensor):
                continue
            where = f"{node_name(node)} returns for its argument {position} a gradient"
            if successor is not None:
                wanted = successor._input_metadata[number]
                shape, wanted_shape = tuple(gradient.shape), tuple(wanted.shape)
                if (shape, gradient.dtype) != (wanted_shape, wanted.dtype):
                    repair = f"which autograd turns into {wanted_shape} in {wanted.dtype}"
                    self.repaired.append(f"{where} of shape {shape} in {gradient.dtype}, {repair}")
            # Passing a cotangent on costs nothing.
            elif not any(gradient is cotangent for cotangent in cotangents):
                self.unneeded.append(f"{where} that was not asked for")


class Overrun(NamedTuple):
    """A store just outside a tensor that the kernel allocated."""

    stage: Stage
    side: str  # "before" or "after"
    target: str  # the output, or the input whose gradient it is; empty for any other tensor
    shape: tuple[int, ...]


@dataclass
class Observation:
    """The kernel's answer to one case, and what it did to memory on the way."""

    case: Case  # with its cotangents, once the forward has run
    raised: Raised | None = None  # then the rest is incomplete
    answer: Answer = field(default_factory=lambda: Answer({}, {}))
    tracked: tuple[str, ...] = ()  # the outputs that require a gradient
    # Tensors are named as in `Case.layouts`.
    written_in_forward: list[str] = field(default_factory=list)
    written_in_backward: list[str] = field(default_factory=list)
    written_around: list[str] = field(default_factory=list)  # in their gaps or margins
    overruns: list[Overrun] = field(default_factory=list)
    freed: list[str] = field(default_factory=list)  # the inputs whose storage was resized
    aliases: dict[str, list[str]] = field(default_factory=dict)  # outputs in an input's storage
    returned: list[str] = field(default_factory=list)  # inputs returned with a bumped version
    written_gradients: set[str] = field(default_factory=set)  # found in `.grad`, not returned
    arguments: Tensors = field(default_factory=dict)  # as the kernel left them
    raw: RawBackward = field(default_factory=RawBackward)
    triton: LaunchLog = field(default_factory=LaunchLog)
    seconds: float = 0.0


def observe(function: Function, case: Case) -> Observation:
    """Return what one forward and backward do. An error of the kernel's is recorded, not raised."""
    run = _WatchedRun(function, case)
    seen, function.on_allocation = run.seen, run.allocations.append
    try:
        with launching(log=seen.triton):
            run.backward(*run.forward())
    except Raised as raised:
        seen.raised = raised
    finally:
        function.on_allocation = None
        seen.raw.release()
    if seen.triton.refusal:  # or a fallback that has caught it would pass for the Triton kernel
        stage = seen.raised.stage if seen.raised else Stage.FORWARD
        seen.raised = Raised(stage, seen.triton.refusal)
    return seen


class _WatchedRun:
    """The two halves of `observe`, which fill in `seen`."""

    def __init__(self, function: Function, case: Case) -> None:
        self.function, self.seen = function, Observation(case)
        self.inputs = {name: Placed(case.inputs[name], case.layouts[name]) for name in case.inputs}
        self.allocations: list[Allocation] = []  # those whose margins are still intact

    def forward(self) -> tuple[Tensors, Pullback]:
        seen, inputs = self.seen, {name: placed.tensor for name, placed in self.inputs.items()}
        versions = {name: tensor._version for name, tensor in inputs.items()}
        started = time.perf_counter()
        outputs, pullback = self.function.vjp(inputs, seen.case.wrt)
        seen.seconds += time.perf_counter() - started
        seen.answer.outputs = snapshot(outputs)
        seen.tracked = tuple(name for name, output in outputs.items() if output.requires_grad)
        seen.case = seen.case.with_cotangents(self._outputs_with_cotangents())
        seen.arguments, seen.written_gradients = pullback.arguments, pullback.written
        self._note_aliases(outputs, versions)
        seen.freed = [name for name, placed in self.inputs.items() if placed.is_resized]
        self._note_writes(self.inputs, seen.written_in_forward)
        seen.overruns += self._overruns(Stage.FORWARD, outputs)
        seen.triton.has_forward_hazard = bool(seen.triton.hazards)
        return outputs, pullback

    def backward(self, outputs: Tensors, pullback: Pullback) -> None:
        seen = self.seen
        cotangents = {
            name: Placed(values, seen.case.layouts[cotangent_of(name)])
            for name, values in seen.case.cotangents.items()
        }
        seen.raw.watch(outputs.values())
        started = time.perf_counter()
        seen.answer.gradients = pullback({name: cotangents[name].tensor for name in cotangents})
        seen.seconds += time.perf_counter() - started
        watched = {name: placed for name, placed in self.inputs.items() if name not in seen.freed}
        watched |= {cotangent_of(name): placed for name, placed in cotangents.items()}
        self._note_writes(watched, seen.written_in_backward)
        seen.overruns += self._overruns(Stage.BACKWARD, seen.answer.gradients)
        if not seen.freed:  # or an output may have lost its memory
            aliases = {name for names in seen.aliases.values() for name in names}
            seen.written_in_backward += [
                name
                for name in seen.tracked
                if name not in aliases
                and not same_values(outputs[name].detach(), seen.answer.outputs[name])
            ]

    def _outputs_with_cotangents(self) -> Tensors:
        """Return the outputs that get a cotangent. Without a contract, a side output gets none."""
        operator, tracked = self.seen.case.call.operator, self.seen.tracked
        outputs = floating(self.seen.answer.outputs)
        names = outputs.keys() - set(operator.discovered.updated).difference(tracked)
        if tracked and not operator.contract:
            names &= {*tracked, *operator.discovered.differentiable_outputs}
        return {name: output for name, output in outputs.items() if name in names}

    def _note_aliases(self, outputs: Tensors, versions: dict[str, int]) -> None:
        storages = {name: output.untyped_storage() for name, output in outputs.items()}
        for name, argument in self.seen.arguments.items():
            own = argument.untyped_storage()
            if sharing := [output for output, storage in storages.items() if storage is own]:
                self.seen.aliases[name] = sharing
                is_returned = any(outputs[output] is argument for output in sharing)
                if is_returned and argument._version > versions[name]:
                    self.seen.returned.append(name)

    def _note_writes(self, watched: dict[str, Placed], written: list[str]) -> None:
        for name, placed in watched.items():
            has_changed_values, has_changed_gaps = placed.changes()
            if has_changed_values:
                written.append(name)
            if has_changed_gaps:
                self.seen.written_around.append(name)

    def _overruns(
        self, stage: Stage, results: Mapping[str, torch.Tensor | None]
    ) -> Iterator[Overrun]:
        """Yield one for each allocation whose margins have changed, and stop watching that."""
        for allocation in list(self.allocations):
            if side := allocation.overwritten_side():
                self.allocations.remove(allocation)
                targets = (name for name, tensor in results.items() if allocation.holds(tensor))
                yield Overrun(stage, side, next(targets, ""), allocation.shape)


def rerun(
    function: Function, case: Case, *, gap: float = math.nan, mode: Interceptor | None = None
) -> Answer:
    """Return the answer of an unwatched run, with another value in the gaps or under a mode."""
    inputs, cotangents = place_inputs(case, gap), place_cotangents(case, case.cotangents, gap)
    with mode.active() if mode else nullcontext():
        outputs, pullback = function.vjp(inputs, case.wrt)
        require_outputs(outputs, cotangents)
        return Answer(snapshot(outputs), pullback(cotangents))


def place_inputs(case: Case, gap: float = math.nan) -> Tensors:
    """Return copies of the case's inputs, in their layouts."""
    return {name: place(values, case.layouts[name], gap) for name, values in case.inputs.items()}


def place_cotangents(case: Case, cotangents: Tensors, gap: float = math.nan) -> Tensors:
    """Return copies of these cotangents, in the layouts that the case gives its own."""
    return {
        name: place(values, case.layouts[cotangent_of(name)], gap)
        for name, values in cotangents.items()
    }
