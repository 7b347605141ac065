"""The memory that a case will need, foreseen from what the example took."""

import math
from dataclasses import dataclass, field, replace

import torch

from conformance.generator.call import CallSpec, working_bytes
from conformance.trees import Tensors


@dataclass(frozen=True)
class MemoryModel:
    inputs: dict[str, tuple[int, ...]] = field(default_factory=dict)  # the example's shapes
    outputs: tuple[tuple[torch.Size, torch.dtype], ...] = ()
    factor: float = 1.0  # by which its intermediates exceed the copies of either

    @classmethod
    def of(cls, example: CallSpec, outputs: Tensors) -> "MemoryModel":
        inputs = {name: slot.shape for name, slot in example.slots.items()}
        return cls(inputs, tuple((each.shape, each.dtype) for each in outputs.values()))

    def with_peak(self, example: CallSpec, peak: int) -> "MemoryModel":
        """`peak` is in the tested dtype, and the oracles run in float64."""
        wide = peak * 8 / example.draw.dtype.to_real().itemsize
        return replace(self, factor=self.factor * max(1.0, wide / max(self.need(example), 1)))

    def need(self, call: CallSpec) -> float:
        """An axis of an output is taken to follow the inputs' axes of the same length."""
        extents: dict[int, int] = {}
        for name in self.inputs.keys() & call.slots.keys():
            pairs = zip(self.inputs[name][::-1], call.slots[name].shape[::-1], strict=False)
            for was, now in pairs:
                extents[was] = max(now, extents.get(was, 0))
        outputs = sum(
            working_bytes(_elements(shape, extents), dtype) for shape, dtype in self.outputs
        )
        return self.factor * max(call.working_bytes, outputs)


def _elements(shape: torch.Size, extents: dict[int, int]) -> int:
    """Of several axes that had one length, only the first is taken to have grown."""
    return math.prod(
        extents.get(n, n) if n not in shape[:axis] else min(n, extents.get(n, n))
        for axis, n in enumerate(shape)
    )
