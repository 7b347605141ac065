"""Constants that a function picks by its dtype, such as `eps`. A wide run must keep them."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch

from conformance.execution.dispatch import Interceptor, is_plain
from conformance.execution.function import Function
from conformance.execution.transforms import Intercepted
from conformance.trees import Tensors

Constant = tuple[str, float]  # a primitive, and a number that it is given
Substitutes = Mapping[Constant, float]
_NEAR = 2.0**-6  # the epsilon of bfloat16 is half of this


class _Substituting(Interceptor):
    is_counting = False

    def __init__(self, substitutes: Substitutes) -> None:
        super().__init__()
        self.substitutes = substitutes
        self.seen: dict[Constant, None] = {}  # in order

    def intercept(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        def chosen(value: Any) -> Any:
            if type(value) is not float or not 0 < _distance(value) <= _NEAR:
                return value
            self.seen[name, value] = None
            return self.substitutes.get((name, value), value)

        if name == "lift_fresh" and args[0].numel() == 1 and is_plain(args[0]):  # `torch.tensor`
            if (value := args[0].item()) is not (other := chosen(value)):
                return torch.full_like(args[0], other)
        if float not in map(type, (*args, *kwargs.values())):
            return self.run(primitive, *args, **kwargs)
        return self.run(primitive, *map(chosen, args), **{k: chosen(v) for k, v in kwargs.items()})


def _distance(value: float) -> float:
    """From the nearest of the places that a guard keeps clear of: zero, one and infinity."""
    size = abs(value)
    return min(size, abs(1 - size), 1 / size if size else math.inf)


def dtype_constants(
    narrow: Function, wide: Function, inputs: Tensors, cotangents: Tensors, wrt: Sequence[str]
) -> Substitutes:
    """For each guard that only the wide run uses, the one that the narrow run has in its place."""
    seen = []
    for function in (narrow, wide):
        watcher = _Substituting({})
        with watcher.active():
            function.answer(inputs, cotangents, wrt)
        seen.append(watcher.seen)
    pairs: list[tuple[Constant, Constant]] = []
    # By primitive, so that one guard without a partner does not cost the others theirs.
    for name in dict.fromkeys(name for name, _ in seen[1]):
        own = [each for each in seen[0] if each[0] == name and each not in seen[1]]
        others = [each for each in seen[1] if each[0] == name and each not in seen[0]]
        pairs += zip(others, own, strict=True) if len(own) == len(others) else ()
    return {
        other: value
        for other, (_, value) in pairs
        # The same constant, rounded to each dtype, is no choice.
        if not math.isclose(_distance(other[1]), _distance(value), rel_tol=1 / 4)
    }


def with_constants(function: Function, substitutes: Substitutes) -> Function:
    return Intercepted(function, partial(_Substituting, substitutes))
