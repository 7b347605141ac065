"""The caller's function, whose inputs are moved in place, as torch's `gradcheck` moves them.

So a function may close over its parameters, and ignore its arguments.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from conformance.boundary import Stage, users_code
from conformance.dtypes import is_inexact, roundoff
from conformance.execution.function import Answer, Function, Gradients, Pullback, snapshot
from conformance.oracles.differences import Differences, unflat
from conformance.trees import Tensors, leaves


def as_tuple(values: Any) -> tuple[Any, ...]:
    return tuple(values) if isinstance(values, tuple | list) else (values,)


def named_tensors(values: tuple[Any, ...], word: str) -> Tensors:
    """Return the real and complex tensors among some values, under names such as "output 0"."""
    return {
        name: leaf
        for position, value in enumerate(values)
        for name, leaf in leaves(value, f"{word} {position}")
        if isinstance(leaf, torch.Tensor) and is_inexact(leaf.dtype)
    }


class InPlaceFunction(Function):
    """The caller's function at the caller's inputs. `place(point)` restores them after use."""

    def __init__(self, func: Callable[..., Any], inputs: tuple[Any, ...]) -> None:
        self.func, self.inputs = func, inputs
        self.variables = _variables_among(inputs)
        self.point = {
            name: tensor.detach().resolve_conj().clone(memory_format=torch.contiguous_format)
            for name, tensor in self.variables.items()
        }
        self.roundoff = max(roundoff(tensor.dtype) for tensor in self.point.values())

    def place(self, values: Tensors) -> None:
        """Write these values into the caller's tensors."""
        for name, tensor in self.variables.items():
            tensor.data.copy_(values[name])

    def call(self) -> Tensors:
        """Return the outputs, with their graph, at the values that are in place."""
        with users_code(Stage.FORWARD):
            returned = as_tuple(self.func(*self.inputs))
        return named_tensors(returned, "output")

    def backward(self, outputs: Tensors, cotangents: Tensors) -> Tensors:
        """Return the gradients, with zeros for missing ones, and keep the graph."""
        return self._filled(Pullback(self.variables, outputs)(snapshot(cotangents), retain=True))

    def vjp(
        self, inputs: Tensors, wrt: Sequence[str], seed: int | None = None
    ) -> tuple[Tensors, Pullback]:
        self.place(inputs)
        outputs = self.call()
        return outputs, Pullback(self.variables, outputs)

    def answer(self, inputs: Tensors, cotangents: Tensors, wrt: Sequence[str]) -> Answer:
        answer = super().answer(inputs, cotangents, wrt)
        return Answer(answer.outputs, {**self._filled(answer.gradients)})

    def _filled(self, gradients: Gradients) -> Tensors:
        """Return copies, since a gradient may be a view of an input or of a reused buffer."""
        return {
            name: torch.zeros_like(self.point[name]) if gradient is None else gradient.clone()
            for name, gradient in gradients.items()
        }


def _variables_among(inputs: tuple[Any, ...]) -> Tensors:
    """Return the inputs that require a gradient. A tensor that is passed twice is one variable."""
    variables: Tensors = {}
    for name, tensor in named_tensors(inputs, "input").items():
        if not tensor.requires_grad or any(tensor is known for known in variables.values()):
            continue
        if any(tensor.shape[axis] > 1 and not tensor.stride(axis) for axis in range(tensor.ndim)):
            raise RuntimeError(
                f"{name} has a dimension with stride 0, so its entries cannot be moved one by "
                "one. Call .contiguous() on it before passing it to gradcheck."
            )
        variables[name] = tensor
    if not variables:
        raise ValueError(
            "gradcheck expects at least one input tensor to require gradient, "
            "but none of them have requires_grad=True."
        )
    return dict(sorted(variables.items()))


class InPlaceDifferences(Differences):
    """Differences that write each step straight into the caller's tensors, to spare two copies."""

    def __init__(
        self, function: InPlaceFunction, point: Tensors, cotangents: Tensors, unit: float
    ) -> None:
        self._function = function
        super().__init__(function, point, cotangents, unit)

    def _outputs_at(self, direction: Tensors, step: float) -> Tensors:
        for name, variable in self._function.variables.items():
            centre = self.point[name]
            if name in direction:
                torch.add(centre, unflat(direction[name], centre), alpha=step, out=variable.data)
            else:
                variable.data.copy_(centre)
        return {name: output.detach() for name, output in self._function.call().items()}
