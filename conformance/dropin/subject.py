"""The caller's function at the caller's inputs, as named tensors."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from conformance.boundary import Stage, users_code
from conformance.dtypes import is_inexact, roundoff
from conformance.execution.function import Answer, Function, Pullback, snapshot
from conformance.oracles.differences import Differences, unflat
from conformance.trees import Tensors, leaves


def as_tuple(values: Any) -> tuple[Any, ...]:
    return tuple(values) if isinstance(values, tuple | list) else (values,)


def floating_outputs(returned: tuple[Any, ...]) -> Tensors:
    return {
        name: leaf
        for position, each in enumerate(returned)
        for name, leaf in leaves(each, f"output {position}")
        if isinstance(leaf, torch.Tensor) and is_inexact(leaf.dtype)
    }


def zeros_for(tensor: torch.Tensor) -> torch.Tensor:
    """Expanded, since for large tensors fresh memory costs more than the arithmetic."""
    return tensor.new_zeros(()).expand(tensor.shape)


class Subject:
    """Inputs are moved in place, as torch moves them: a function may close over its parameters."""

    def __init__(self, func: Callable[..., Any], inputs: tuple[Any, ...]) -> None:
        self.func, self.inputs = func, inputs
        named = {
            id(leaf): (name, leaf)
            for position, each in reversed(list(enumerate(inputs)))
            for name, leaf in reversed(list(leaves(each, f"input {position}")))
            if isinstance(leaf, torch.Tensor) and leaf.requires_grad
        }
        # A tensor that is passed twice is one variable.
        self.variables: Tensors = dict(sorted(named.values(), key=lambda each: each[0]))
        if not self.variables:
            raise ValueError(
                "gradcheck expects at least one input tensor to require gradient, "
                "but none of them have requires_grad=True."
            )
        for name, tensor in self.variables.items():
            if any(
                n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
            ):
                raise RuntimeError(
                    f"{name} has a dimension with stride 0, so its entries cannot be moved one by "
                    "one. Call .contiguous() on it before passing it to gradcheck."
                )
        self.point = {
            name: tensor.detach().resolve_conj().clone(memory_format=torch.contiguous_format)
            for name, tensor in self.variables.items()
        }
        self.roundoff = max(roundoff(each.dtype) for each in self.point.values())

    def call(self) -> Tensors:
        with users_code(Stage.FORWARD):
            returned = as_tuple(self.func(*self.inputs))
        return floating_outputs(returned)

    def place(self, values: Tensors) -> None:
        for name, tensor in self.variables.items():
            tensor.data.copy_(values[name])

    @contextmanager
    def restoring(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.place(self.point)

    def backward(self, outputs: Tensors, cotangents: Tensors) -> Tensors:
        """Zeros stand for missing gradients. The graph is kept, and may reuse their memory."""
        found = Pullback(self.variables, outputs, keeps_layout=True)(cotangents, retain=True)
        return {k: zeros_for(self.point[k]) if v is None else v for k, v in found.items()}


class InPlaceFunction(Function):
    """The subject as a `Function`. Use it inside `Subject.restoring`."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject

    def vjp(
        self, inputs: Tensors, wrt: Sequence[str], seed: int | None = None
    ) -> tuple[Tensors, Pullback]:
        self.subject.place(inputs)
        outputs = self.subject.call()
        return outputs, Pullback(self.subject.variables, outputs)

    def answer(self, inputs: Tensors, cotangents: Tensors, wrt: Sequence[str]) -> Answer:
        answer = super().answer(inputs, cotangents, wrt)
        # A gradient may be a view of an input, which the next point overwrites.
        filled = {
            k: torch.zeros_like(inputs[k]) if v is None else v for k, v in answer.gradients.items()
        }
        return Answer(answer.outputs, {**snapshot(filled)})


class InPlaceDifferences(Differences):
    """Writes each step straight into the caller's tensors, which spares two copies of it."""

    def __init__(self, subject: Subject, point: Tensors, cotangents: Tensors, unit: float) -> None:
        self._subject = subject
        super().__init__(lambda _: self._subject.call(), point, cotangents, unit)

    def _outputs_at(self, direction: Tensors, step: float) -> Tensors:
        for name, variable in self._subject.variables.items():
            centre = self.point[name]
            if name in direction:
                torch.add(centre, unflat(direction[name], centre), alpha=step, out=variable.data)
            else:
                variable.data.copy_(centre)
        return {name: each.detach() for name, each in self.forward({}).items()}
