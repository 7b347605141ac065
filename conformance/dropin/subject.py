"""The caller's function at the caller's inputs, as named tensors."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from conformance.dtypes import is_inexact, roundoff
from conformance.execution.program import Answer
from conformance.oracles.differences import Differences, unflat
from conformance.trees import Tensors, leaves


def as_tuple(values: Any) -> tuple[Any, ...]:
    return tuple(values) if isinstance(values, tuple | list) else (values,)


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
        """The floating outputs, by position."""
        return {
            name: leaf
            for position, each in enumerate(as_tuple(self.func(*self.inputs)))
            for name, leaf in leaves(each, f"output {position}")
            if isinstance(leaf, torch.Tensor) and is_inexact(leaf.dtype)
        }

    def place(self, values: Tensors) -> None:
        for name, tensor in self.variables.items():
            tensor.data.copy_(values[name])

    @contextmanager
    def restoring(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.place(self.point)

    def backward(
        self, outputs: Sequence[torch.Tensor], cotangents: Sequence[torch.Tensor]
    ) -> Tensors:
        """Zeros stand for missing gradients. The graph is kept, and may reuse their memory."""
        found: Sequence[torch.Tensor | None] = [None] * len(self.variables)
        if outputs[0].requires_grad:
            sources = list(self.variables.values())
            found = torch.autograd.grad(outputs, sources, cotangents, True, allow_unused=True)
        return {
            name: torch.zeros_like(like) if each is None else each.detach()
            for (name, like), each in zip(self.point.items(), found, strict=True)
        }


@dataclass
class Output:
    """One output as a function of the inputs. Use it inside `Subject.restoring`."""

    subject: Subject
    name: str
    precision: torch.dtype = torch.bfloat16  # the narrowest, so that no input is ever widened

    def attached(self, inputs: Tensors) -> torch.Tensor:
        self.subject.place(inputs)
        return self.subject.call()[self.name]

    def answer(self, inputs: Tensors, cotangents: Tensors, wrt: Sequence[str] = ()) -> Answer:
        output = self.attached(inputs)
        kept = {self.name: output.detach().clone()}
        cotangent = cotangents[self.name].to(output.dtype, copy=True)
        gradients = self.subject.backward([output], [cotangent])
        return Answer(kept, {name: each.clone() for name, each in gradients.items()})


class InPlaceDifferences(Differences):
    """Writes each step straight into the caller's tensors, which spares two copies of it."""

    def __init__(self, output: Output, point: Tensors, cotangents: Tensors, unit: float) -> None:
        self._subject = output.subject
        super().__init__(lambda _: self._subject.call(), point, cotangents, unit)

    def _outputs_at(self, direction: Tensors, step: float) -> Tensors:
        for name, variable in self._subject.variables.items():
            centre = self.point[name]
            if name in direction:
                torch.add(centre, unflat(direction[name], centre), alpha=step, out=variable.data)
            else:
                variable.data.copy_(centre)
        return {name: each.detach() for name, each in self._forward({}).items()}
