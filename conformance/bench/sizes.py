"""Calls whose largest tensor, input or output, has a wanted size."""

import math
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from conformance.boundary import Raised
from conformance.declaration.operator import Operator
from conformance.execution.dispatch import Interceptor
from conformance.execution.torch_function import TorchFunction
from conformance.generator.case import Case
from conformance.generator.sizing import case_of_size

_PROBES = (2**6, 2**8, 2**10, 2**12, 2**14)
_INTERMEDIATE_ROOM = 16  # times the wanted size


class _Largest(NamedTuple):
    input: int
    output: int
    intermediate: int


@dataclass
class Sizer:
    """Two small calls show how outputs and intermediates grow, so that no call runs out of memory.

    An outer product of inputs with 2^20 elements each would take terabytes.
    """

    operator: Operator
    device: str
    dtype: torch.dtype

    def case(self, elements: int) -> Case | None:
        wanted = elements
        if len(self._probes) == 2:
            small, large = self._probes
            limits = _Largest(elements, elements, _INTERMEDIATE_ROOM * elements)
            for before, after, limit in zip(small, large, limits, strict=True):
                power = math.log(after / before, large.input / small.input)
                if power > 0.5:  # below that, it stays small
                    wanted = min(wanted, round(large.input * (limit / after) ** (1 / power)))
        return case_of_size(self.operator, self.device, self.dtype, wanted)

    @cached_property
    def _probes(self) -> list[_Largest]:
        found: dict[int, _Largest] = {}
        for elements in _PROBES:
            case = case_of_size(self.operator, self.device, self.dtype, elements)
            if case and (largest := self._probe(case)):
                found[largest.input] = largest
            if len(found) == 2:
                break
        return list(found.values())

    def _probe(self, case: Case) -> _Largest | None:
        sizes = []
        watcher = Interceptor()
        with watcher.active():
            for function in filter(None, [self.operator.implementation, self.operator.framework]):
                with suppress(Raised):  # a refusal; the timed call will report its own
                    outputs = TorchFunction(function, case.call).outputs(case.inputs)
                    sizes += [max(1, output.numel()) for output in outputs.values()]
        return _Largest(case.call.largest, max(sizes), watcher.cost.largest) if sizes else None
