"""Random numbers depend on the dtype that they are drawn in. A wide run must draw the same ones."""

from functools import partial
from typing import Any

import torch

from conformance.dtypes import with_precision
from conformance.execution.dispatch import Interceptor
from conformance.execution.function import Function
from conformance.execution.transforms import Intercepted
from conformance.trees import Tensors

_FACTORIES = frozenset(["rand", "rand_like", "randn", "randn_like"])
_FILLERS = frozenset(["cauchy_", "exponential_", "log_normal_", "normal_", "uniform_"])
_MASKS = frozenset(["bernoulli_", "native_dropout"])  # which on the CPU are alike in every dtype


class _Drawing(Interceptor):
    is_counting = False

    def __init__(self, narrow: torch.dtype | None = None) -> None:
        super().__init__()
        self._narrow = narrow
        self.drawn: set[torch.dtype] = set()

    def intercept(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        is_mask = name in _MASKS and not args[0].is_cpu
        if name not in _FACTORIES and name not in _FILLERS and not is_mask:
            return self.run(primitive, *args, **kwargs)
        like = args[0].dtype if isinstance(args[0], torch.Tensor) else torch.get_default_dtype()
        dtype = kwargs.get("dtype") or like
        self.drawn.add(dtype.to_real())
        if not self._narrow or dtype.to_real() != torch.float64:
            return self.run(primitive, *args, **kwargs)
        narrow = with_precision(dtype, self._narrow)
        if name in _FACTORIES:
            return self.run(primitive, *args, **kwargs | {"dtype": narrow}).to(dtype)
        drawn = self.run(primitive, _laid_out_like(args[0], narrow), *args[1:], **kwargs)
        if name != "native_dropout":
            return args[0].copy_(drawn)
        x, p, is_training = args
        return x * drawn[1] * (1 if is_training is False or p == 1 else 1 / (1 - p)), drawn[1]


def _laid_out_like(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Strides and alignment decide which entry gets which number."""
    memory = tensor.new_empty(tensor.untyped_storage().nbytes() // tensor.itemsize, dtype=dtype)
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def draws_in(dtype: torch.dtype, function: Function, inputs: Tensors) -> bool:
    """Whether a forward draws in this narrow dtype, and never in float64."""
    watcher = _Drawing()
    with watcher.active():
        function.outputs(inputs)
    return dtype in watcher.drawn and torch.float64 not in watcher.drawn


def with_draws_in(function: Function, dtype: torch.dtype) -> Function:
    return Intercepted(function, partial(_Drawing, dtype))
