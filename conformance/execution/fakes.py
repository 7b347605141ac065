"""Comparing custom operators with their fake kernels and their schemas."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from conformance.boundary import Raised, Stage, users_code
from conformance.execution.dispatch import Interceptor, is_custom_operator
from conformance.trees import map_tensors, tensors_among


def has_fake(operator: Any) -> bool:
    if definition := torch._library.custom_ops.OPDEFS.get(operator.name()):
        return definition._abstract_fn is not None
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "Meta")


def has_vmap(operator: Any) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "FuncTorchBatched")


class FakeComparison(Interceptor):
    """An interceptor that holds each custom operator against its schema and its fake kernel.

    With `needs_fake`, an operator that has no fake kernel gets an entry in `errors`.
    """

    is_counting = False

    def __init__(self, needs_fake: bool) -> None:
        super().__init__()
        self.faults: dict[str, str] = {}  # a sentence, by the operator's name
        self.errors: dict[str, Exception] = {}  # what fake kernels have raised
        self.compared = 0  # calls
        self._needs_fake = needs_fake

    def intercept(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if not is_custom_operator(primitive):
            return self.run(primitive, *args, **kwargs)
        result, fault = _schema_fault(primitive, partial(self.run, primitive), args, kwargs)
        name = primitive._schema.name
        self.compared += 1
        if fault:
            self.faults.setdefault(name, f"The operator `{name}` {fault}")
        elif self._needs_fake or has_fake(primitive):
            try:
                with users_code(Stage.FORWARD):
                    fault = _fake_fault(primitive, result, args, kwargs)
            except Raised as raised:
                self.errors.setdefault(name, raised.error)
            if fault:
                self.faults.setdefault(name, f"The fake kernel of `{name}` {fault}")
        return result


def _schema_fault(
    operator: Any, run: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> tuple[Any, str]:
    """Return the result of `run`, and words on anything it does that the schema does not say."""
    schema = operator._schema
    given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    inputs = [
        (argument, tensor, tensor.clone())
        for argument in schema.arguments
        for tensor in _strided_tensors(given.get(argument.name))
    ]
    result = run(*args, **kwargs)
    results = result if len(schema.returns) > 1 else [result]
    declared_new = [
        output.untyped_storage()
        for declared, returned in zip(schema.returns, results, strict=False)
        for output in _strided_tensors(returned)
        if output.numel() and not declared.alias_info
    ]
    for argument, tensor, before in inputs:
        # An entry that was NaN is not compared.
        if not argument.is_write and ((tensor != before) & (before == before)).any():
            return result, f"overwrites `{argument.name}`, which its schema does not declare"
        if any(storage is tensor.untyped_storage() for storage in declared_new):
            return result, f"returns a view of `{argument.name}`, which its schema denies"
    return result, ""


def _strided_tensors(tree: Any) -> list[torch.Tensor]:
    return [tensor for tensor in tensors_among(tree) if tensor.layout == torch.strided]


def _fake_fault(operator: Any, result: Any, args: Any, kwargs: dict[str, Any]) -> str:
    """Return words on how the fake kernel's outputs differ from `result`, if they do."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
    args, kwargs = map_tensors(lambda tensor: mode.from_tensor(tensor.detach()), (args, kwargs))
    with mode:
        fakes = tensors_among(operator(*args, **kwargs))
    reals = tensors_among(result)
    if len(fakes) != len(reals):
        return f"gives {len(fakes)} tensors, and the real one {len(reals)}"
    for fake, real in zip(fakes, reals, strict=True):
        if aspect := _differing_aspect(fake, real):
            wrong, right = _metadata(fake), _metadata(real)
            return f"gives the wrong {aspect}: {wrong}, where the real one gives {right}"
    return ""


def _differing_aspect(fake: torch.Tensor, real: torch.Tensor) -> str:
    """Return the name of the first thing in which they differ, or nothing if they agree."""

    def differ(fake_size: Any, real_size: int) -> bool:
        # A size that depends on the data is symbolic, and may be anything.
        return not isinstance(fake_size, torch.SymInt) and fake_size != real_size

    if fake.ndim != real.ndim:
        return "rank"
    if fake.dtype != real.dtype:
        return "dtype"
    if fake.device.type != real.device.type:
        return "device"
    if any(map(differ, fake.shape, real.shape)):
        return "shape"
    # The stride of an axis that has one entry, or of an empty tensor, means nothing.
    axes = [axis for axis, extent in enumerate(real.shape) if extent > 1 and real.numel()]
    return "strides" if any(differ(fake.stride(axis), real.stride(axis)) for axis in axes) else ""


def _metadata(tensor: torch.Tensor) -> tuple[object, ...]:
    return tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device.type
