"""A whole gradient by differences, entry by entry. It explains a failure; it decides none."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from conformance.dtypes import widen
from conformance.execution.function import Answer, Function, Gradients, promote
from conformance.oracles.differences import Differences, flat, step_scales, unflat
from conformance.oracles.sources import Point
from conformance.trees import Tensors

MOST_ENTRIES = 160


@dataclass
class Entrywise:
    function: Function
    point: Point  # its Jacobian is kept, so that other cotangents cost no call

    @property
    def precision(self) -> torch.dtype:
        return self.function.precision

    def answer(self, inputs: Tensors, cotangents: Tensors, wrt: Sequence[str]) -> Answer:
        if inputs is not self.point.inputs:
            other = Entrywise(self.function, Point(inputs, cotangents, wrt))
            return other.answer(inputs, cotangents, wrt)
        known = self.point.cotangents.items()
        weights = torch.cat([flat(widen(cotangents.get(k, 0 * v))) for k, v in known])
        gradients: Gradients = {
            name: unflat(self._jacobians[name] @ weights, widen(inputs[name])) for name in wrt
        }
        return Answer(self.function.outputs(inputs), gradients)

    @cached_property
    def _jacobians(self) -> Tensors:
        """A row for each real number of an input. It is NaN where a step leaves the domain."""
        point = promote(self.point.inputs, self.precision)
        differences = Differences(self.function, point, self.point.cotangents, 0.0)
        step, width = differences.step, sum(len(flat(e)) for e in self.point.cotangents.values())

        def row(direction: Tensors) -> torch.Tensor | float:
            ahead, behind = (differences.change(direction, way * step) for way in (1, -1))
            return torch.nan if ahead is None or behind is None else (ahead - behind) / (2 * step)

        jacobians = {}
        for name in self.point.wrt:
            scales = step_scales(point[name])
            jacobians[name] = rows = scales.new_empty(len(scales), width)
            for position, push in enumerate(scales.diag()):
                rows[position] = row({name: push}) / scales[position]
        return jacobians
