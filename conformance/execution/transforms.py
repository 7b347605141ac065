"""Functions made from other functions. Every check and oracle applies to them as to a kernel."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch.autograd import forward_ad

from conformance.boundary import Stage, users_code
from conformance.devices import without_tf32
from conformance.execution.dispatch import Interceptor
from conformance.execution.function import (
    Function,
    Pullback,
    VjpResult,
    floating,
    promote,
    require_outputs,
)
from conformance.execution.wrapping import tangent_in
from conformance.generator.axes import cotangent_of
from conformance.generator.layouts import FAR, SELF_OVERLAPPING, Layout, place
from conformance.trees import Tensors

# Handing a small backward to the device's own thread takes longer than running it.
_on_this_thread = partial(torch.autograd.set_multithreading_enabled, False)


class Transformed(Function):
    """A function made from another, which is like that one in all that it does not override."""

    def __init__(self, function: Function) -> None:
        self.function, self.slots = function, function.slots
        self.device, self.seed, self.precision = function.device, function.seed, function.precision


class Widened(Transformed):
    """A function as an oracle runs it: in at least this precision, and never in TF32."""

    def __init__(self, function: Function, precision: torch.dtype) -> None:
        super().__init__(function)
        self.precision = precision

    def __call__(self, inputs: Tensors) -> Tensors:
        with without_tf32(self.device):
            return self.function(promote(inputs, self.precision))

    def vjp(self, inputs: Tensors, wrt: Sequence[str], seed: int | None = None) -> VjpResult:
        with without_tf32(self.device):
            outputs, pullback = self.function.vjp(promote(inputs, self.precision), wrt, seed)
        pullback.scopes += (partial(without_tf32, self.device), _on_this_thread)
        return outputs, pullback


class Intercepted(Transformed):
    """A function whose primitives, forward and backward, run through a fresh interceptor."""

    def __init__(self, function: Function, make: Callable[[], Interceptor]) -> None:
        super().__init__(function)
        self._make = make

    def vjp(self, inputs: Tensors, wrt: Sequence[str], seed: int | None = None) -> VjpResult:
        mode = self._make()
        with mode.active():
            outputs, pullback = self.function.vjp(inputs, wrt, seed)
        pullback.scopes += (mode.active,)
        return outputs, pullback


class LaidOut(Transformed):
    """A function whose inputs get these strides, on which its random draws may depend."""

    def __init__(self, function: Function, layouts: Mapping[str, Layout]) -> None:
        super().__init__(function)
        self._layouts = {
            name: layout
            for name, layout in layouts.items()
            if layout.name not in (*SELF_OVERLAPPING, FAR)
        }

    def vjp(self, inputs: Tensors, wrt: Sequence[str], seed: int | None = None) -> VjpResult:
        placed = {
            name: place(values, self._layouts[name])
            for name, values in inputs.items()
            if name in self._layouts
        }
        return self.function.vjp(inputs | placed, wrt, seed)


class Derivative(Transformed):
    """A function's backward, from its inputs and the `used` outputs' cotangents to gradients."""

    def __init__(self, function: Function, used: Sequence[str], wrt: Sequence[str]) -> None:
        super().__init__(function)
        self.used, self.wrt = used, wrt

    def vjp(self, inputs: Tensors, wrt: Sequence[str], seed: int | None = None) -> VjpResult:
        sources = {name: inputs[name].requires_grad_() for name in wrt}
        outputs, pullback = self.function.vjp(inputs, self.wrt, seed)
        cotangents = {name: inputs[cotangent_of(name)] for name in self.used}
        require_outputs(outputs, cotangents)
        cotangents = {name: cotangent.to(outputs[name]) for name, cotangent in cotangents.items()}
        gradients = {
            gradient_of(name): torch.zeros_like(inputs[name]) if gradient is None else gradient
            for name, gradient in pullback(cotangents, create_graph=True).items()
        }
        holders = list(sources.items())
        return gradients, replace(pullback, sources=sources, outputs=gradients, holders=holders)


def gradient_of(name: str) -> str:
    return f"the gradient of {name}"


def tangent_of(name: str) -> str:
    return f"the tangent of {name}"


class Tangent(Transformed):
    """A function in forward mode, which returns each floating output's tangent in its place.

    The inputs in `names` have tangents, which are further inputs named by `tangent_of`.
    """

    def __init__(
        self,
        function: Function,
        names: Sequence[str],
        is_nested: bool = False,  # inside or around another, which only `torch.func` can do
        fixed: Tensors | None = None,  # the tangents, if they are not among the inputs
    ) -> None:
        super().__init__(function)
        self.names, self._is_nested, self._fixed = names, is_nested, fixed

    def vjp(self, inputs: Tensors, wrt: Sequence[str], seed: int | None = None) -> VjpResult:
        sources = {name: inputs[name].requires_grad_() for name in wrt}
        # The function may overwrite its inputs, so it gets copies of the leaves.
        rest = inputs | {name: source.clone() for name, source in sources.items()}
        primals = {name: rest.pop(name) for name in self.names}
        if self._fixed:
            tangents = {
                name: self._fixed[name].to(primal.dtype, copy=True)
                for name, primal in primals.items()
            }
        else:
            tangents = {name: rest.pop(tangent_of(name)) for name in primals}

        def forward(duals: Tensors) -> Tensors:
            return floating(self.function.vjp(rest | duals, (), seed)[0])

        with users_code(Stage.FORWARD, self.device):
            if self._is_nested:
                outputs = torch.func.jvp(forward, (primals,), (tangents,))[1]
            else:
                with forward_ad.dual_level():
                    duals = {
                        name: forward_ad.make_dual(primals[name], tangents[name])
                        for name in primals
                    }
                    outputs = {name: tangent_in(dual) for name, dual in forward(duals).items()}
        return outputs, Pullback(sources, outputs, device=self.device)
