"""Calls whose largest tensor, input or output, has a wanted size."""

import math
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from conformance.boundary import Raised
from conformance.declaration.draw import Kind, OutsideDomain
from conformance.declaration.operator import Operator
from conformance.execution.dispatch import Interceptor
from conformance.execution.torch_function import TorchFunction
from conformance.generator.call import specify_call
from conformance.generator.case import Case, build_case
from conformance.generator.recipe import Recipe

_MOST_DOUBLINGS = 24.0
_BISECTIONS = 16


def case_of_size(operator: Operator, device: str, dtype: torch.dtype, elements: int) -> Case | None:
    """Return the plain case with all extents scaled alike, to about this many elements.

    Return None if the domain has no call within a factor of two of it.
    """
    plain = best = specify_call(operator, Recipe(0), dtype, device)
    extents = [axis for axis in plain.draw.axes.values() if axis.kind == Kind.EXTENT]
    low, high = -_MOST_DOUBLINGS, _MOST_DOUBLINGS
    for _ in range(_BISECTIONS):
        exponent = (low + high) / 2
        choices = {axis.name: max(1, round(int(axis.plain) * 2**exponent)) for axis in extents}
        try:
            # Shapes alone are wanted, and a domain's modules may be vast at this scale.
            with torch.device("meta"):
                scaled = specify_call(operator, Recipe(0, choices), dtype, device)
        except (OutsideDomain, Raised):
            low, high = (low, exponent) if exponent > 0 else (exponent, high)
            continue
        if abs(scaled.largest - elements) < abs(best.largest - elements):
            best = scaled
        low, high = (exponent, high) if scaled.largest < elements else (low, exponent)
    if not elements / 2 <= best.largest <= elements * 2:
        return None
    try:
        return build_case(operator, best.recipe, dtype, device)
    except OutsideDomain:
        return None


_PROBE_SIZES = (2**6, 2**8, 2**10, 2**12, 2**14)
_INTERMEDIATE_ROOM = 16  # times the wanted size
_LEAST_POWER = 0.5  # a tensor that grows more slowly than this power of the input stays small


class _Largest(NamedTuple):
    """The elements in the largest tensor of each kind, in one call."""

    input: int
    output: int
    intermediate: int


@dataclass
class CaseScaler:
    """The maker of an operator's cases of a wanted size.

    Two small calls show how outputs and intermediates grow, so that no call runs out of memory:
    an outer product of inputs with 2^20 elements each would take terabytes.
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
                if power > _LEAST_POWER:
                    wanted = min(wanted, round(large.input * (limit / after) ** (1 / power)))
        return case_of_size(self.operator, self.device, self.dtype, wanted)

    @cached_property
    def _probes(self) -> list[_Largest]:
        by_input_size: dict[int, _Largest] = {}
        for elements in _PROBE_SIZES:
            case = case_of_size(self.operator, self.device, self.dtype, elements)
            if case and (largest := self._probe(case)):
                by_input_size[largest.input] = largest
            if len(by_input_size) == 2:
                break
        return list(by_input_size.values())

    def _probe(self, case: Case) -> _Largest | None:
        sizes = []
        watcher = Interceptor()
        with watcher.active():
            for function in filter(None, [self.operator.implementation, self.operator.framework]):
                with suppress(Raised):  # a refusal; the timed call will report its own
                    outputs = TorchFunction(function, case.call).outputs(case.inputs)
                    sizes += [max(1, output.numel()) for output in outputs.values()]
        return _Largest(case.call.largest, max(sizes), watcher.cost.largest) if sizes else None
