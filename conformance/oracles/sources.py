"""The sources of a whole answer at a point: any `Function`, a closed form, or differences."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from conformance.boundary import Stage, users_code
from conformance.declaration.operator import Analytic
from conformance.dtypes import is_inexact, widen
from conformance.execution.function import Answer, Gradients, require_outputs
from conformance.execution.torch_function import TorchFunction
from conformance.trees import Tensors, leaves


class Point(NamedTuple):
    """Where a function is differentiated, and with respect to which of its inputs."""

    inputs: Tensors
    cotangents: Tensors
    wrt: Sequence[str]


class Oracle(Protocol):
    """A source of the right outputs and gradients."""

    @property
    def precision(self) -> torch.dtype: ...

    def answer(self, inputs: Tensors, cotangents: Tensors, wrt: Sequence[str]) -> Answer: ...


@dataclass
class ClosedForm:
    """A forward and its vector-Jacobian product in NumPy."""

    analytic: Analytic
    kernel: TorchFunction  # for its arguments and modules
    precision: torch.dtype = torch.float64

    def answer(self, inputs: Tensors, cotangents: Tensors, wrt: Sequence[str]) -> Answer:
        call = self.kernel.call
        wide = {name: widen(tensor).to("cpu", copy=True) for name, tensor in inputs.items()}
        with self.kernel.installed(wide), users_code(Stage.DECLARATION):
            arrays = {name: tensor.numpy() for name, tensor in wide.items()}
            result, pullback = self.analytic(**call.arguments(arrays))
            outputs = {
                name: _tensor(leaf) for name, leaf in leaves(result, "output") if leaf is not None
            }
            seeds = [
                (widen(cotangents[name]).cpu() if name in cotangents else torch.zeros_like(output))
                for name, output in outputs.items()
                if is_inexact(output.dtype)
            ]
            returned: Any = {}
            if wrt and cotangents:
                returned = pullback(*(seed.numpy().copy() for seed in seeds))
        require_outputs(outputs, cotangents)
        gradients: Gradients = dict.fromkeys(wrt)
        for place, leaf in leaves(returned):
            name = call.slot_of.get(place, place)
            if name in gradients and leaf is not None:
                gradient, so_far = _tensor(leaf).to(inputs[name].device), gradients[name]
                gradients[name] = gradient if so_far is None else so_far + gradient
        return Answer(outputs, gradients)


def _tensor(array: Any) -> torch.Tensor:
    return torch.from_numpy(np.array(array, order="C"))
