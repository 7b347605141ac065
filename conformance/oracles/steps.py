"""Holding a quantiser on one stair. To differences, fine steps look like a ramp or like noise."""

from functools import partial
from typing import Any

import torch

from conformance.dtypes import is_float8, is_inexact
from conformance.execution.dispatch import Interceptor
from conformance.execution.function import Function
from conformance.execution.transforms import Intercepted
from conformance.oracles.differences import Forward
from conformance.oracles.primitives import STEPPING
from conformance.trees import Tensors


class _Replaying(Interceptor):
    stays_local = True

    def __init__(self, steps: list[torch.Tensor], is_first: bool) -> None:
        super().__init__()
        self._steps, self._is_first, self._pending = steps, is_first, iter(steps)
        self.has_held = False

    def intercept(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        result = self.run(primitive, *args, **kwargs)
        # Torch may also cast a plain number.
        is_cast = name == "_to_copy" and torch.is_tensor(args[0])
        truncates = is_cast and is_inexact(args[0].dtype) > is_inexact(result.dtype)
        # Autograd takes a cast to float8 for the identity, but does not see one in a Function.
        truncates |= is_cast and is_float8(result.dtype) and not torch.is_grad_enabled()
        if truncates or name.rstrip("_") in STEPPING or kwargs.get("rounding_mode"):
            if self._is_first:
                self._steps.append(result.clone())
            elif (kept := next(self._pending, None)) is not None and kept.shape == result.shape:
                self.has_held |= not torch.equal(result, kept)
                result.copy_(kept)
        return result


class OnOneStair:
    """A forward in which each rounding to whole numbers gives what it gave in the first call."""

    def __init__(self, forward: Forward) -> None:
        self._forward, self._is_first = forward, True
        self.steps: list[torch.Tensor] = []
        self.has_held = False  # the latest call would have left the stair
        self.dtypes: set[torch.dtype] = set()  # of all that the latest call computed

    def __call__(self, inputs: Tensors) -> Tensors:
        mode, self._is_first = _Replaying(self.steps, self._is_first), False
        self.dtypes = mode.dtypes
        with mode.active():
            outputs = self._forward(inputs)
        self.has_held = mode.has_held
        return outputs

    def holding(self, function: Function) -> Function:
        """A function with the same roundings, on the same stair."""
        return Intercepted(function, partial(_Replaying, self.steps, False))
