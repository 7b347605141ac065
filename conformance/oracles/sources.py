"""The oracles that give a whole answer: a torch function under autograd, and a closed form."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch

from conformance.declaration.operator import Analytic
from conformance.dtypes import is_inexact, roundoff, widen, with_precision
from conformance.execution.isolation import without_tf32
from conformance.execution.program import Answer, Gradients, Program
from conformance.trees import Tensors, leaves


class Oracle(Protocol):
    @property
    def precision(self) -> torch.dtype: ...

    def answer(self, inputs: Tensors, cotangents: Tensors, wrt: Sequence[str]) -> Answer: ...


def promote(tensors: Tensors, precision: torch.dtype) -> Tensors:
    """At least this precision. The values stay exactly what they were."""
    return {
        name: tensor.to(with_precision(tensor.dtype, precision))
        if is_inexact(tensor.dtype) and roundoff(tensor.dtype) > roundoff(precision)
        else tensor
        for name, tensor in tensors.items()
    }


@dataclass
class Autograd:
    """A torch function, run in the widest precision that it takes."""

    program: Program
    precision: torch.dtype

    def outputs(self, inputs: Tensors) -> Tensors:
        return self.consume({k: v.clone() for k, v in promote(inputs, self.precision).items()})

    def consume(self, tensors: Tensors) -> Tensors:
        with without_tf32(self.program.outline.draw.device):
            return self.program.consume(tensors)

    def answer(self, inputs: Tensors, cotangents: Tensors, wrt: Sequence[str]) -> Answer:
        with without_tf32(self.program.outline.draw.device):
            return self.program.answer(promote(inputs, self.precision), cotangents, wrt)


@dataclass
class ClosedForm:
    """A forward and its vector-Jacobian product in NumPy."""

    analytic: Analytic
    program: Program  # of the kernel, for its arguments
    precision: torch.dtype = torch.float64

    def answer(self, inputs: Tensors, cotangents: Tensors, wrt: Sequence[str]) -> Answer:
        outline = self.program.outline
        wide = {name: widen(tensor).to("cpu", copy=True) for name, tensor in inputs.items()}
        with self.program.installed(wide):
            arrays = {name: tensor.numpy() for name, tensor in wide.items()}
            result, pullback = self.analytic(**outline.arguments(arrays))
            outputs = {
                name: _tensor(leaf) for name, leaf in leaves(result, "output") if leaf is not None
            }
            seeds = [
                (widen(cotangents[name]).cpu() if name in cotangents else torch.zeros_like(output))
                for name, output in outputs.items()
                if is_inexact(output.dtype)
            ]
            found = pullback(*(seed.numpy().copy() for seed in seeds)) if wrt and cotangents else {}
        gradients: Gradients = dict.fromkeys(wrt)
        for place, leaf in leaves(found):
            name = outline.slot_of.get(place, place)
            if name in gradients and leaf is not None:
                gradient, so_far = _tensor(leaf).to(inputs[name].device), gradients[name]
                gradients[name] = gradient if so_far is None else so_far + gradient
        return Answer(outputs, gradients)


def _tensor(array: Any) -> torch.Tensor:
    return torch.from_numpy(np.array(array, order="C"))
