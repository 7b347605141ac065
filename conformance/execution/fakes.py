"""Custom operators beside their fake kernels and their schemas, and which rules they have."""

from typing import Any

import torch

from conformance.boundary import Raised, Stage, users_code
from conformance.execution.dispatch import Interceptor, is_custom_operator


def has_fake(operator: Any) -> bool:
    if definition := torch._library.custom_ops.OPDEFS.get(operator.name()):
        return definition._abstract_fn is not None
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "Meta")


def has_vmap(operator: Any) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "FuncTorchBatched")


def schema_fault(operator: Any, run: Any, args: Any, kwargs: Any) -> tuple[Any, str]:
    """The operator's result, and what it does that its schema does not say."""
    leaves, schema = torch.utils._pytree.tree_leaves, operator._schema
    given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
    inputs = [
        (each, tensor, tensor.clone())
        for each in schema.arguments
        for tensor in leaves(given.get(each.name))
        if torch.is_tensor(tensor) and tensor.layout == torch.strided
    ]
    result = run(*args, **kwargs)
    results = result if len(schema.returns) > 1 else [result]
    for argument, tensor, before in inputs:
        if not argument.is_write and ((tensor != before) & (before == before)).any():
            return result, f"overwrites `{argument.name}`, which its schema does not declare"
        for declared, output in zip(schema.returns, results, strict=False):
            tensors = [
                each
                for each in leaves(output)
                if torch.is_tensor(each) and each.numel() and each.layout == torch.strided
            ]
            if not declared.alias_info and any(
                e.untyped_storage() is tensor.untyped_storage() for e in tensors
            ):
                return result, f"returns a view of `{argument.name}`, which its schema denies"
    return result, ""


def fake_fault(operator: Any, result: Any, args: Any, kwargs: Any) -> str:
    """How the fake kernel's outputs differ from the real ones. A data-dependent size is free."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    trees, mode = torch.utils._pytree, FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
    args, kwargs = trees.tree_map_only(
        torch.Tensor, lambda e: mode.from_tensor(e.detach()), (args, kwargs)
    )
    with mode:
        fakes = list(filter(torch.is_tensor, trees.tree_leaves(operator(*args, **kwargs))))
    reals = list(filter(torch.is_tensor, trees.tree_leaves(result)))
    if len(fakes) != len(reals):
        return f"gives {len(fakes)} tensors, and the real one {len(reals)}"
    for fake, real in zip(fakes, reals, strict=True):
        # The stride of an axis that has one entry, or of an empty tensor, means nothing.
        long = [axis for axis, n in enumerate(real.shape) if n > 1 and real.numel()]
        aspects: Any = {
            "rank": lambda t: [t.ndim],
            "dtype": lambda t: [t.dtype],
            "device": lambda t: [t.device.type],
            "shape": lambda t: list(t.shape),
            "strides": lambda t, long=long: [t.stride(axis) for axis in long],
        }
        for name, of in aspects.items():
            pairs = zip(of(fake), of(real), strict=True)
            if any(not isinstance(ours, torch.SymInt) and ours != theirs for ours, theirs in pairs):
                shown = [(tuple(t.shape), t.stride(), t.dtype, t.device.type) for t in (fake, real)]
                return f"gives the wrong {name}: {shown[0]}, where the real one gives {shown[1]}"
    return ""


class FakeComparison(Interceptor):
    is_counting = False

    def __init__(self, needs_fake: bool) -> None:
        super().__init__()
        self.faults: dict[str, str] = {}  # by operator
        self.errors: dict[str, Exception] = {}  # of fake kernels
        self.compared = 0
        self._needs_fake = needs_fake

    def intercept(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            return self.run(primitive, *args, **kwargs)

        if not is_custom_operator(primitive):
            return run(*args, **kwargs)
        result, fault = schema_fault(primitive, run, args, kwargs)
        name, self.compared = primitive._schema.name, self.compared + 1
        if fault:
            self.faults.setdefault(name, f"The operator `{name}` {fault}")
        elif self._needs_fake or has_fake(primitive):
            try:
                with users_code(Stage.FORWARD):
                    fault = fake_fault(primitive, result, args, kwargs)
            except Raised as raised:
                self.errors.setdefault(name, raised.error)
            if fault:
                self.faults.setdefault(name, f"The fake kernel of `{name}` {fault}")
        return result
