"""The sources of a whole answer at a point: any `Function`, a closed form, or differences."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from conformance.boundary import Stage, users_code
from conformance.declaration.operator import Analytic
from conformance.dtypes import is_inexact, widen
from conformance.execution.function import Answer, Function, Gradients, promote, require_outputs
from conformance.execution.torch_function import TorchFunction
from conformance.oracles.differences import Differences, as_vector, flat, step_scales, unflat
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


MOST_ENTRIES = 160


@dataclass
class Entrywise:
    """An oracle that takes a difference for each entry. It explains failures, and decides none."""

    function: Function
    point: Point  # its Jacobian is kept, so that other cotangents cost no call

    @property
    def precision(self) -> torch.dtype:
        return self.function.precision

    def answer(self, inputs: Tensors, cotangents: Tensors, wrt: Sequence[str]) -> Answer:
        if inputs is not self.point.inputs:
            other = Entrywise(self.function, Point(inputs, cotangents, wrt))
            return other.answer(inputs, cotangents, wrt)
        own = self.point.cotangents
        weights = torch.cat([as_vector(cotangents.get(name, 0 * own[name])) for name in own])
        gradients: Gradients = {
            name: unflat(self._jacobians[name] @ weights, inputs[name]) for name in wrt
        }
        return Answer(self.function.outputs(inputs), gradients)

    @cached_property
    def _jacobians(self) -> Tensors:
        """By input, a row for each of its real numbers, with NaN where a step leaves the domain."""
        point = promote(self.point.inputs, self.precision)
        differences = Differences(self.function, point, self.point.cotangents, 0.0)
        width = sum(len(flat(cotangent)) for cotangent in self.point.cotangents.values())
        jacobians = {}
        for name in self.point.wrt:
            scales = step_scales(point[name])
            jacobians[name] = scales.new_full((len(scales), width), torch.nan)
            for position, direction in enumerate(scales.diag()):
                row = differences.quotients({name: direction}, differences.step)
                if row is not None:
                    jacobians[name][position] = row / scales[position]
        return jacobians
