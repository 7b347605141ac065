"""A whole gradient by differences, entry by entry. It explains a failure; it decides none."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from conformance.dtypes import widen
from conformance.execution.function import Answer, Function, Gradients, promote
from conformance.oracles.differences import Differences, step_scales, unflat
from conformance.trees import Tensors

MOST_ENTRIES = 160


@dataclass
class Entrywise:
    function: Function

    @property
    def precision(self) -> torch.dtype:
        return self.function.precision

    def answer(self, inputs: Tensors, cotangents: Tensors, wrt: Sequence[str]) -> Answer:
        point = promote(inputs, self.precision)
        differences = Differences(self.function, point, cotangents, 0.0)
        gradients: Gradients = {}
        for name in wrt:
            scales = step_scales(point[name])
            slopes = [differences.slope({name: row}, differences.step) for row in scales.diag()]
            values = [each.value if each.error < torch.inf else torch.nan for each in slopes]
            gradients[name] = unflat(scales.new_tensor(values) / scales, widen(point[name]))
        return Answer(self.function.outputs(inputs), gradients)
