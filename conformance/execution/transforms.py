"""Functions made from other functions. Every check and oracle applies to them as to a kernel."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch

from conformance.devices import without_tf32
from conformance.execution.dispatch import Interceptor
from conformance.execution.function import Function, Pullback, promote, require_outputs
from conformance.generator.axes import cotangent_of
from conformance.generator.layouts import FAR, SELF_OVERLAPPING, Layout, place
from conformance.generator.sampling import Constraint
from conformance.trees import Tensors

# Handing a small backward to the device's own thread takes longer than running it.
_on_this_thread = partial(torch.autograd.set_multithreading_enabled, False)


class Transformed(Function):
    """What a transform does not override stays as it is in the function underneath."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.device, self.seed, self.precision = function.device, function.seed, function.precision

    def project(self, tensors: Tensors) -> Tensors:
        return self.function.project(tensors)

    @property
    def constraints(self) -> Mapping[str, Constraint]:
        return self.function.constraints


class Widened(Transformed):
    """The same function as an oracle: in at least this precision, and never in TF32."""

    def __init__(self, function: Function, precision: torch.dtype) -> None:
        super().__init__(function)
        self.precision = precision

    def __call__(self, inputs: Tensors) -> Tensors:
        with without_tf32(self.device):
            return self.function(promote(inputs, self.precision))

    def vjp(
        self, inputs: Tensors, wrt: Sequence[str], seed: int | None = None
    ) -> tuple[Tensors, Pullback]:
        with without_tf32(self.device):
            outputs, pullback = self.function.vjp(promote(inputs, self.precision), wrt, seed)
        pullback.scopes += (partial(without_tf32, self.device), _on_this_thread)
        return outputs, pullback


class Intercepted(Transformed):
    """With its primitives, forward and backward, run through a fresh interceptor."""

    def __init__(self, function: Function, make: Callable[[], Interceptor]) -> None:
        super().__init__(function)
        self._make = make

    def vjp(
        self, inputs: Tensors, wrt: Sequence[str], seed: int | None = None
    ) -> tuple[Tensors, Pullback]:
        mode = self._make()
        with mode.active():
            outputs, pullback = self.function.vjp(inputs, wrt, seed)
        pullback.scopes += (mode.active,)
        return outputs, pullback


class LaidOut(Transformed):
    """With its inputs at these strides, on which the order of its random draws may depend."""

    def __init__(self, function: Function, layouts: Mapping[str, Layout]) -> None:
        super().__init__(function)
        self._layouts = {k: v for k, v in layouts.items() if v.name not in (*SELF_OVERLAPPING, FAR)}

    def vjp(
        self, inputs: Tensors, wrt: Sequence[str], seed: int | None = None
    ) -> tuple[Tensors, Pullback]:
        placed = {k: place(v, self._layouts[k]) for k, v in inputs.items() if k in self._layouts}
        return self.function.vjp(inputs | placed, wrt, seed)


class Derivative(Transformed):
    """A backward: from the inputs, and the cotangents of the `used` outputs, to gradients."""

    def __init__(self, function: Function, used: Sequence[str], wrt: Sequence[str]) -> None:
        super().__init__(function)
        self.used, self.wrt = used, wrt

    def vjp(
        self, inputs: Tensors, wrt: Sequence[str], seed: int | None = None
    ) -> tuple[Tensors, Pullback]:
        sources = {name: inputs[name].requires_grad_() for name in wrt}
        outputs, pullback = self.function.vjp(inputs, self.wrt, seed)
        cotangents = {name: inputs[cotangent_of(name)] for name in self.used}
        require_outputs(outputs, cotangents)
        found = pullback({k: v.to(outputs[k]) for k, v in cotangents.items()}, create_graph=True)
        gradients = {
            gradient_of(name): torch.zeros_like(inputs[name]) if each is None else each
            for name, each in found.items()
        }
        holders = list(sources.items())
        return gradients, replace(pullback, sources=sources, outputs=gradients, holders=holders)


def gradient_of(name: str) -> str:
    return f"the gradient of {name}"
