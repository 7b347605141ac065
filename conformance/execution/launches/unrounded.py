"""The wide run of an interpreted kernel: the same code path as in the tested dtype, in float64.

Many Triton kernels take only half precision, or cast to it. So here every floating tensor holds
float64, and stands for the dtype that it would have had. The user's code and the Triton kernel
both see that nominal dtype, and the interpreter leaves out its rounding.
"""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any
from unittest import mock

import torch

from conformance.execution.dispatch import Interceptor, is_custom_operator, is_plain
from conformance.execution.function import Function, VjpResult
from conformance.execution.launches.launch_log import Launch
from conformance.execution.lines import is_user_calling
from conformance.execution.transforms import Intercepted, Transformed
from conformance.trees import Tensors, map_tensors, tensors_among

_NARROW = (torch.float32, torch.float16, torch.bfloat16)


class Unrounded(Transformed):
    """A function whose float64 inputs stand for tensors of these dtypes."""

    def __init__(
        self, function: Function, dtypes: Mapping[str, torch.dtype], tested: torch.dtype
    ) -> None:
        super().__init__(function)
        self._dtypes, self._tested = dtypes, tested

    def vjp(self, inputs: Tensors, wrt: Sequence[str], seed: int | None = None) -> VjpResult:
        mode = _InFloat64(self._tested)
        for name in inputs.keys() & self._dtypes.keys():
            mode.mark(inputs[name], self._dtypes[name])
        return Intercepted(self.function, lambda: mode).vjp(inputs, wrt, seed)


class _InFloat64(Interceptor):
    """An interceptor that makes every floating result float64, and remembers its nominal dtype."""

    widens_launches, is_counting = True, False

    def __init__(self, tested: torch.dtype) -> None:
        super().__init__()
        self._tested = tested  # it is the nominal dtype of what is not marked, such as a cotangent
        self._marks: weakref.WeakKeyDictionary[Any, torch.dtype] = weakref.WeakKeyDictionary()

    def mark(self, tensor: torch.Tensor, dtype: torch.dtype) -> None:
        if tensor.dtype == torch.float64 and is_plain(tensor):
            self._marks.setdefault(tensor.untyped_storage(), dtype)

    def nominal_dtype(self, tensor: torch.Tensor) -> torch.dtype:
        if tensor.dtype != torch.float64 or not is_plain(tensor):
            return tensor.dtype
        return self._marks.get(tensor.untyped_storage(), self._tested)

    @contextmanager
    def active(self) -> Iterator[None]:
        real: Any = torch._C.TensorBase.dtype

        def dtype(tensor: torch.Tensor) -> torch.dtype:
            return self.nominal_dtype(tensor) if is_user_calling() else real.__get__(tensor)

        with mock.patch.object(torch.Tensor, "dtype", property(dtype)), super().active():
            yield

    def before_launch(self, launch: Launch) -> None:
        launch.nominal_dtype = self.nominal_dtype

    def intercept(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if is_custom_operator(primitive):
            return self.run_inside(primitive, args, kwargs)
        # Inside a custom operator, a call such as `to` has not been taken apart yet.
        if primitive.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:
                return self.run(primitive.decompose, *args, **kwargs)
        if primitive is torch.ops.aten.view.dtype:
            is_real = args[0].dtype == self.nominal_dtype(args[0])
            self.run(torch._check, is_real, lambda: "the bits of a widened tensor are read")
        if primitive.is_view or primitive._schema.is_mutable:
            return self.run(primitive, *args, **kwargs)
        floats = [tensor for tensor in tensors_among(args) if _is_float(tensor)]
        nominal = kwargs.get("dtype")
        if nominal in _NARROW and torch.Tag.nondeterministic_seeded not in primitive.tags:
            kwargs = kwargs | {"dtype": torch.float64}
        elif floats and nominal not in _NARROW:
            leading = [tensor for tensor in floats if tensor.ndim] or floats
            nominal = reduce(torch.promote_types, map(self.nominal_dtype, leading))
        if any(tensor.dtype in _NARROW for tensor in floats):
            args = map_tensors(self._widened, args)
        result = self.run(primitive, *args, **kwargs)
        return map_tensors(lambda tensor: self._widened(tensor, nominal), result)

    def _widened(self, tensor: torch.Tensor, nominal: torch.dtype | None = None) -> torch.Tensor:
        if tensor.dtype in _NARROW:
            tensor, nominal = tensor.double(), tensor.dtype
        if nominal:
            self.mark(tensor, nominal)
        return tensor


def _is_float(tensor: torch.Tensor) -> bool:
    return tensor.dtype in _NARROW or tensor.dtype == torch.float64
