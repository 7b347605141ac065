"""A whole gradient by finite differences, entry by entry."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from conformance.execution.function import Answer, Function, Gradients, promote
from conformance.oracles.differences import Differences, as_vector, flat, step_scales, unflat
from conformance.oracles.sources import Point
from conformance.trees import Tensors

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
