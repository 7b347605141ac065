"""Triton's language as plain Python: its builtins, loops and reductions, on the builder's blocks.

The compiler gives each builtin its `_semantic`. Here `callee` does that, under whichever name a
kernel calls it. Operators and methods belong to classes, which `interpreting` patches.
"""

import ast
import builtins
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial, reduce
from types import MethodType, SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.language.semantic import TritonSemantic
from triton.runtime.interpreter import InterpretedFunction, TensorHandle
from triton.runtime.jit import JITFunction

from conformance.execution.launches import reductions
from conformance.execution.launches.builder import Builder
from conformance.execution.launches.launch_log import Uninterpretable
from conformance.execution.launches.memory import kernel_line
from conformance.execution.launches.rewriting import rewritten

_ABSENT = object()
_plain = tl.core._unwrap_if_constexpr


class Semantic(TritonSemantic):
    """Triton's own rules for types and shapes."""

    def binary_op_type_checking_impl(self, left: Any, right: Any, *flags: Any, **named: Any) -> Any:
        # Most operands need no conversion, and finding that out takes most of a launch's time.
        if type(left) is type(right) is tl.tensor and left.type.name == right.type.name:
            if left.dtype.name in ("fp32", "int32", "int64", "int1"):
                return left, right
        return super().binary_op_type_checking_impl(left, right, *flags, **named)

    def atomic_max(self, *operands: Any) -> Any:
        return self._atomic_extreme("max", *operands)

    def atomic_min(self, *operands: Any) -> Any:
        return self._atomic_extreme("min", *operands)

    def _atomic_extreme(self, name: str, pointers: Any, values: Any, mask: Any, *_: Any) -> Any:
        """Compare floats as floats. Triton compares their bits, which a wide run does not have."""
        pointers, values, mask = self.atom_red_typechecking_impl(pointers, values, mask, name)
        kind = SimpleNamespace(name=name.upper())
        old = self.builder.create_atomic_rmw(kind, pointers.handle, values.handle, mask.handle)
        return tl.tensor(old, values.type)

    def dot(self, left: Any, right: Any, *others: Any, **named: Any) -> Any:
        if self.builder.is_wide:  # there `type_as` does nothing, so two types may meet
            right = self.cast(right, left.dtype)
        return super().dot(left, right, *others, **named)


builder = Builder()
semantic = Semantic(builder)


# What the rewritten code calls


def callee(function: Any) -> Any:
    """Return what runs in place of a function that a kernel calls."""
    if replacement := _replacements().get(id(function)):
        return replacement
    if type(function) is not MethodType and tl.core.is_builtin(function):
        return partial(function, _semantic=semantic)
    return function.value if type(function) is tl.constexpr else function


def assigned(value: Any) -> Any:
    """Return a value as a variable holds it: a number becomes a scalar tensor."""
    if type(value) is tl.tensor:
        return value
    if type(value) is tuple:
        return tuple(map(assigned, value))
    value = _plain(value) if type(value) is tl.constexpr else value
    return semantic.to_tensor(value) if isinstance(value, int | float) else value


def logical(is_and: bool, *operands: Callable[[], Any]) -> Any:
    """Return `and` or `or`, which short-circuit on constants and are elementwise on tensors."""
    tensors = []
    for operand in operands:
        value = operand()
        if isinstance(value, tl.tensor):
            tensors.append(value)
        elif bool(value) != is_and:
            return value
    return reduce(semantic.logical_and if is_and else semantic.logical_or, tensors or [value])


def decided(condition: Any) -> bool:
    """Return which way a branch goes."""
    if isinstance(condition, tl.tensor) and condition.handle.data.size > 1:
        raise Uninterpretable("a branch depends on a whole block")  # as in a combining function
    return bool(condition.handle.data.item() if isinstance(condition, tl.tensor) else condition)


def negated(value: Any) -> Any:
    return semantic.not_(value) if isinstance(value, tl.tensor) else not value


def runnable(kernel: Any) -> Callable[..., Any]:
    """Return a Triton function as one that Python can call, while `interpreting`."""
    if "_runnable" not in vars(kernel) or kernel._runnable[0] is not kernel.src:
        helpers = [callee, assigned, logical, negated, decided]
        kernel._runnable = kernel.src, rewritten(kernel, helpers)
    return kernel._runnable[1]


def as_jit_function(kernel: Any) -> Any:
    """Return a kernel as it would be without `TRITON_INTERPRET`."""
    if isinstance(kernel, InterpretedFunction):
        if "_as_compiled" not in vars(kernel):
            kernel._as_compiled = JITFunction(kernel.fn, **kernel.kwargs)
        return kernel._as_compiled
    return kernel


def _bounds(arg1: Any, arg2: Any = None, step: Any = None, *_: Any, **__: Any) -> list[Any]:
    """Return start, stop and step. The parameters have the names that `tl.range` gives them."""
    start, stop = (0, arg1) if _plain(arg2) is None else (arg1, arg2)
    return [_plain(start), _plain(stop), 1 if _plain(step) is None else _plain(step)]


def _loop(*args: Any, **kwargs: Any) -> Iterator[Any]:
    """Yield the counter of a loop, which is a tensor of the widest type among its bounds."""
    bounds = [semantic.to_tensor(bound) for bound in _bounds(*args, **kwargs)]
    dtype = reduce(semantic.integer_promote_impl, [bound.dtype for bound in bounds])
    for counter in range(*bounds):
        yield semantic.scalar_constant(counter, dtype)


def _static_assert(condition: Any, message: str = "") -> None:
    if not condition:
        text = f"the static assertion at {kernel_line()} fails. {message}".strip()
        raise CompileTimeAssertionFailure(None, ast.Pass(), text)  # an autotuner goes on after it


def _extreme(builtin: Callable[..., Any], elementwise: Callable[..., Any], *values: Any) -> Any:
    if any(isinstance(value, tl.tensor) for value in values):
        return reduce(partial(elementwise, _semantic=semantic), values)
    return builtin(*map(_plain, values))


@cache
def _replacements() -> dict[int, Callable[..., Any]]:
    """Return, by the id of each function that only the compiler can run, what runs instead."""
    hints = (tl.multiple_of, tl.max_contiguous, tl.max_constancy, tl.condition)
    ignored = (tl.assume, tl.static_print, tl.device_print, builtins.print)
    replacements: dict[Any, Callable[..., Any]] = {
        builtins.range: _loop,
        tl.range: _loop,
        tl.static_range: lambda *args, **kwargs: range(*_bounds(*args, **kwargs)),
        tl.static_assert: _static_assert,
        tl.reduce: partial(reductions.reduce, builder),
        tl.associative_scan: partial(reductions.scan, builder),
        builtins.min: partial(_extreme, min, tl.minimum),
        builtins.max: partial(_extreme, max, tl.maximum),
        builtins.float: lambda value: float(_plain(value)),
        builtins.isinstance: lambda value, kind: isinstance(_plain(value), kind),
        **dict.fromkeys(hints, lambda value, *_, **__: value),
        **dict.fromkeys(ignored, lambda *_, **__: None),
    }
    # The compiler resolves each of these stubs to its backend's function.
    for name, stub in inspect.getmembers(libdevice, inspect.isfunction):
        if hasattr(cuda_libdevice, name):
            replacements[stub] = partial(getattr(cuda_libdevice, name), _semantic=semantic)
    return {id(function): replacement for function, replacement in replacements.items()}


# The patches of Triton's classes


@cache
def _sizes(shape: tuple[int, ...]) -> tuple[Any, Any]:
    return tl.tuple([tl.constexpr(extent) for extent in shape]), tl.constexpr(math.prod(shape))


def _init_tensor(tensor: Any, handle: Any, type: Any) -> None:
    """Do as Triton's own constructor does, which spends most of its time on the same few shapes."""
    tensor.handle, tensor.type, tensor.dtype = handle, type, type.scalar
    tensor.shape, tensor.numel = _sizes(type.shape.key if type.is_block() else ())


_init_block_type = tl.block_type.__init__
_block_types: dict[tuple[str, tuple[int, ...]], dict[str, Any]] = {}


def _init_known_block_type(block: Any, element: Any, shape: Sequence[Any]) -> None:
    extents = getattr(shape, "key", None) or tuple(map(_plain, shape))
    if (key := (element.name, extents)) not in _block_types:
        _init_block_type(block, element, shape)
        block.shape.key = extents
        _block_types[key] = dict(vars(block))
    vars(block).update(_block_types[key])


def _is_true(tensor: Any) -> bool:
    # Triton's own code asks this of a block to learn that it is not None.
    return tensor.type.is_block() or bool(tensor.handle.data.item())


def _of_held_tensor(constant: Any, name: str) -> Any:
    """Return an attribute of the tensor in a constant, as `(CONSTANT * x).to` needs."""
    value = vars(constant).get("value")
    if not isinstance(value, tl.tensor):
        raise AttributeError(f"a constant has no attribute {name!r}")
    return getattr(value, name)


def _with_semantic(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, _semantic: Any = None, **kwargs: Any) -> Any:
        return method(*args, _semantic=semantic, **kwargs)

    return call


def _call_kernel(kernel: Any, *args: Any, **kwargs: Any) -> Any:
    return runnable(as_jit_function(kernel))(*args, **kwargs)


def _bound(kernel: Any, instance: Any, owner: Any = None) -> Any:
    return kernel if instance is None else partial(_call_kernel, kernel, instance)


@cache
def _patches() -> list[tuple[Any, str, Any]]:
    """Return each owner, name and value that is set while a launch is interpreted."""
    reducing = partial(reductions.reduce, builder)
    patches: list[tuple[Any, str, Any]] = [
        (owner, name, _with_semantic(method))
        for owner in (tl.tensor, tl.core.tensor_descriptor_base)
        for name, method in vars(owner).items()
        if tl.core.is_builtin(method)
    ]
    return [
        *patches,
        (tl.tensor, "__init__", _init_tensor),
        (tl.tensor, "__index__", lambda tensor: int(tensor.handle.data.item())),
        (tl.tensor, "__bool__", _is_true),
        (tl.tensor, "T", property(lambda tensor: semantic.permute(tensor, (1, 0)))),
        (tl.tensor, "reduce", lambda *args, **kwargs: reducing(*args, **kwargs)),
        (tl.core, "reduce", reducing),
        (tl.constexpr, "__getattr__", _of_held_tensor),
        (tl.block_type, "__init__", _init_known_block_type),
        *(
            (kind, "to_ir", lambda dtype, _: dtype)
            for kind in (tl.dtype, tl.pointer_type, tl.block_type)
        ),
        (TensorHandle, "__post_init__", lambda handle: None),  # it expects a format's own bits
        (JITFunction, "__call__", _call_kernel),
        (JITFunction, "__get__", _bound),
        (InterpretedFunction, "__call__", _call_kernel),
    ]


@contextmanager
def interpreting() -> Iterator[None]:
    """Patch Triton's classes for the block, so that its compiler never sees them changed."""
    before = [(owner, name, vars(owner).get(name, _ABSENT)) for owner, name, _ in _patches()]
    for owner, name, value in _patches():
        setattr(owner, name, value)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        for owner, name, value in before:
            if value is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, value)
