"""Judging a gradient by the parts of its graph, which is far cheaper than differences of the whole.

Autograd differentiates stock operations itself. So a gradient is right if no value leaves autograd
on the way, and each hand-written backward is right on the very call that it got. This only ever
clears a gradient. Wherever it is in doubt, finite differences of the whole function decide.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from conformance.boundary import Raised, Stage, users_code
from conformance.dtypes import roundoff
from conformance.execution.dispatch import is_plain, storage_of, tensors_in, unobserved
from conformance.execution.function import (
    Answer,
    Function,
    Pullback,
    floating,
    require_outputs,
    same_values,
)
from conformance.execution.graph import Forward, around_forwards, stays_in_autograd
from conformance.execution.torch_function import NonLeaf
from conformance.oracles.consistency import self_consistency
from conformance.oracles.problem import Problem
from conformance.oracles.sources import Point
from conformance.trees import Tensors, tensors_among

_MOST_CALLS = 8  # of hand-written Functions; more cost as much as the whole does
_SHARP_ROOTS = 16  # the resolution that clears a call, in roots of the roundoff


def is_right_by_parts(problem: Problem) -> bool:
    """Return whether the parts of the graph show the oracle's own gradients to be right."""
    if not all(gradient.isfinite().all() for gradient in problem.true_gradients.values()):
        return False
    function, (inputs, cotangents, wrt) = problem.model, problem.point
    inputs, watcher = function.copies(inputs), _GraphWatcher()
    with suppress(Raised):
        with around_forwards(watcher.run_forward), watcher:
            outputs, pullback = function.vjp(inputs, wrt)
        watcher.check_origins(list(outputs.values()))
        if watcher.is_in_doubt or len(watcher.calls) > _MOST_CALLS:
            return False
        if watcher.calls:
            pullback({name: seed.to(outputs[name], copy=True) for name, seed in cotangents.items()})
        return all(call.is_right(problem) for call in watcher.calls)
    return False


class _GraphWatcher(TorchFunctionMode):
    """Watches a forward for anything that autograd's own formulas do not account for."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_HandWrittenCall] = []
        self.is_in_doubt = False
        self._nodes: set[Any] = {None}  # those that were made in plain sight
        self._given: set[int] | None = None  # inside a Function, the storages of its arguments

    def run_forward(self, forward: Forward) -> Any:
        """Return what a Function's forward gives, and record the call if it has a backward."""
        tensors, given, call = tensors_in(forward.arguments), set[int](), None
        with unobserved():
            self.check_origins(tensors)
            self.is_in_doubt |= bool(forward.keywords) or not all(map(is_plain, tensors))
            if not self.is_in_doubt and any(tensor.requires_grad for tensor in tensors):
                given = set(map(storage_of, tensors))
                call = None if forward.function is NonLeaf else _HandWrittenCall(forward)
        self._nodes.add(forward.node)
        outer, self._given = self._given, given
        try:
            result = forward.run()
        finally:
            self._given = outer
        if call:
            with unobserved():
                call.record_outputs(result)
            self.calls.append(call)
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracked = [tensor for tensor in tensors_among((args, kwargs)) if tensor.requires_grad]
        if self.is_in_doubt or not tracked:
            return func(*args, **kwargs or {})
        if self._given is not None:  # no gradient is returned for what it was not given
            self.is_in_doubt = not all(
                is_plain(tensor) and storage_of(tensor) in self._given for tensor in tracked
            )
            return func(*args, **kwargs or {})
        self.check_origins(tracked)
        result = func(*args, **kwargs or {})
        self.is_in_doubt |= not stays_in_autograd(func, result)
        self._nodes.update(tensor.grad_fn for tensor in (*tracked, *tensors_among(result)))
        return result

    def check_origins(self, tensors: list[torch.Tensor]) -> None:
        """Doubt a tensor that comes from unseen code, such as TorchScript or an extension."""
        self.is_in_doubt |= not self._nodes.issuperset(tensor.grad_fn for tensor in tensors)


class _HandWrittenCall(Function):
    """One call of an `autograd.Function` within a larger run, which can be repeated alone."""

    def __init__(self, forward: Forward) -> None:
        self._function, self._arguments = forward.function, forward.arguments
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []  # each beside its original
        tensors = {
            str(position): argument
            for position, argument in enumerate(forward.arguments)
            if isinstance(argument, torch.Tensor)
        }
        self._inputs = self._copied(tensors)
        self._wrt = tuple(name for name, tensor in tensors.items() if tensor.requires_grad)
        self._answer, self._cotangents = Answer({}, {}), dict[str, torch.Tensor]()
        forward.node.register_prehook(self._record_cotangents)
        forward.node.register_hook(self._record_gradients)

    def _copied(self, tensors: Mapping[str, Any]) -> Tensors:
        copies = {}
        for name, tensor in tensors.items():
            if isinstance(tensor, torch.Tensor):
                copies[name] = tensor.detach().clone()
                self._copies.append((tensor, copies[name]))
        return copies

    def record_outputs(self, result: Any) -> None:
        self._answer.outputs = self._copied(_by_position(result))

    def _record_cotangents(self, cotangents: tuple[Any, ...]) -> None:
        self._cotangents = self._copied(_by_position(cotangents))

    def _record_gradients(self, gradients: tuple[Any, ...], _: Any) -> None:
        returned = self._copied(dict(zip(self._inputs, gradients, strict=True)))
        self._answer.gradients = {name: returned.get(name) for name in self._wrt}

    def vjp(
        self, inputs: Tensors, wrt: Sequence[str], seed: int | None = None
    ) -> tuple[Tensors, Pullback]:
        sources = {name: inputs[name].requires_grad_() for name in wrt}
        arguments = [inputs.get(name, own) for name, own in _by_position(self._arguments).items()]
        with users_code(Stage.FORWARD, self.device):
            result = _by_position(self._function.apply(*arguments))
        outputs = {name: output for name, output in result.items() if torch.is_tensor(output)}
        return outputs, Pullback(sources, outputs, inputs, self.device)

    def is_right(self, whole: Problem) -> bool:
        """Return whether it gave the derivative of its forward, and overwrote nothing."""
        if not all(is_plain(own) and same_values(own.detach(), copy) for own, copy in self._copies):
            return False
        # An output with no cotangent may have reached the result by a way that has no gradient.
        if self._cotangents.keys() != floating(self._answer.outputs).keys():
            return False
        self.device, self.seed = whole.model.device, whole.model.seed
        unit = max(roundoff(tensor.dtype) for tensor in floating(self._inputs).values())
        point = Point(self._inputs, self._cotangents, self._wrt)
        alone = Problem(self, "itself", self, whole.arithmetic, point, unit)
        require_outputs(alone.truth.outputs, self._answer.outputs)
        if alone.assess_outputs(self._answer.outputs).mismatches:
            return False
        if alone.assess_gradients(self._answer, self._wrt).mismatches:
            return False
        resolutions, mismatches = self_consistency(alone, self._wrt)
        coarsest = max(resolutions.get(name, math.inf) for name in self._wrt)
        return not mismatches and coarsest < _SHARP_ROOTS * unit**0.5


def _by_position(values: Any) -> dict[str, Any]:
    items = values if isinstance(values, tuple) else (values,)
    return {str(position): item for position, item in enumerate(items)}
