"""Running one launch on CPU tensors, and telling the kernel's errors from the interpreter's."""

import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from os.path import basename
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.interpreter import TensorHandle
from triton.runtime.jit import create_function_from_signature
from triton.tools.tensor_descriptor import TensorDescriptor

from conformance.errors import one_line
from conformance.execution.dispatch import active_interceptors, is_ordinary
from conformance.execution.launches.addresses import tensor_behind
from conformance.execution.launches.formats import TORCH_DTYPES
from conformance.execution.launches.language import builder, interpreting, runnable, semantic
from conformance.execution.launches.launch_log import (
    Launch,
    LaunchLog,
    OverBudget,
    Uninterpretable,
    state,
)
from conformance.execution.launches.memory import LaunchMemory

TARGET = GPUTarget("cuda", 90, 32)  # an H100, whose compiled code the interpreter imitates
_backend = make_backend(TARGET)
_TYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}
_MOST_PROGRAMS = (2**31 - 1, 65535, 65535)  # along each axis of a grid
_one_at_a_time = threading.RLock()


class BoundLaunch:
    """A launch's arguments by name, with the type and the properties that each is compiled for."""

    def __init__(self, kernel: Any, args: Sequence[Any], kwargs: dict[str, Any], grid: Any) -> None:
        if "_binder" not in vars(kernel):
            kernel._binder = create_function_from_signature(
                kernel.signature, kernel.params, _backend
            )
            kernel._binder.__globals__["__name__"] = __name__  # the pointers that it takes are ours
        self.kernel, self._kwargs = kernel, kwargs
        self.arguments, self.specialisation, self.options = kernel._binder(*args, **kwargs)
        extents = grid(self.arguments) if callable(grid) else grid
        self.grid = (*map(int, extents), 1, 1)[:3]

    @property
    def constants(self) -> dict[str, Any]:
        return {
            parameter.name: tl.core._unwrap_if_constexpr(self.arguments[parameter.name])
            for parameter in self.kernel.params
            if parameter.is_constexpr
        }

    def compile_front_end(self) -> str:
        """Return the text of Triton's first IR, or raise as its compiler would. It needs no GPU."""
        options, signature, constants, attributes = self.kernel._pack_args(
            _backend, self._kwargs, self.arguments, self.specialisation, self.options
        )
        context = ir.context()
        ir.load_dialects(context)
        _backend.load_dialects(context)
        functions, modules = _backend.get_codegen_implementation(options), _backend.get_module_map()
        source = ASTSource(self.kernel, signature, constants, attributes)
        return str(source.make_ir(TARGET, options, functions, modules, context))


def interpret(bound: BoundLaunch, tensors: list[torch.Tensor], log: LaunchLog | None) -> None:
    """Run every program of a launch. A log gets its hazards."""
    steps_left = state.most_steps - (log.steps if log else 0)
    launch = Launch(bound.kernel.__name__, tensors, most_steps=steps_left)
    if not all(map(is_ordinary, tensors)):
        raise Uninterpretable(f"`{launch.kernel}` is given a tensor that has no memory")
    if any(extent > most for extent, most in zip(bound.grid, _MOST_PROGRAMS, strict=True)):
        raise RuntimeError(f"the grid {bound.grid} of `{launch.kernel}` is larger than CUDA allows")
    interceptors = active_interceptors()
    for interceptor in interceptors:
        interceptor.before_launch(launch)
    memory = LaunchMemory(launch, log)
    try:
        with _one_at_a_time, _untraced(), interpreting():
            builder.start(launch, memory)
            _run_programs(bound, memory, finds_races=log is not None)
    except (OverBudget, CompileTimeAssertionFailure):
        raise
    except Exception as error:
        raise _explained(error, bound, launch) from error
    finally:
        state.steps_done += launch.steps
    if log:
        log.steps += launch.steps
        log.last_updates = memory.updates
    if launch.undefined:
        launch.partial_store = memory.partial_store()
    for interceptor in interceptors:
        interceptor.after_launch(launch)


def _run_programs(bound: BoundLaunch, memory: LaunchMemory, finds_races: bool) -> None:
    function = runnable(bound.kernel)
    arguments = {
        name: _converted(name, value, kind, memory)
        for (name, value), (kind, _) in zip(
            bound.arguments.items(), bound.specialisation, strict=True
        )
    }
    memory.finds_races = finds_races and bound.grid != (1, 1, 1)
    builder.set_grid_dim(*bound.grid)
    for program in product(*map(range, bound.grid)):
        builder.set_grid_idx(*program)
        memory.start_program(program)
        function(**arguments)


def _converted(name: str, value: Any, kind: Any, memory: LaunchMemory) -> Any:
    """Return an argument as the kernel sees it. `kind` is its type, as the compiler names it."""
    if isinstance(kind, tuple):
        items = [_converted(name, *pair, memory) for pair in zip(value, kind, strict=True)]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if kind == "constexpr":
        return value.value if isinstance(value, tl.constexpr) else value
    if isinstance(value, TensorDescriptor):
        base = _converted(name, value.base, "*" + kind.partition("<")[2].partition("[")[0], memory)
        shape = [semantic.to_tensor(extent) for extent in value.shape]
        strides = [*map(semantic.to_tensor, value.strides[:-1]), tl.constexpr(1)]
        block = list(map(tl.constexpr, value.block_shape))
        return semantic.make_tensor_descriptor(base, shape, strides, block, value.padding)
    dtype = tl.str_to_ty(kind, None)
    if not dtype.is_ptr():
        return semantic.scalar_constant(value, dtype)
    if (tensor := tensor_behind(value)) is None:
        raise Uninterpretable(f"it is not known which tensor `{name}` points into")
    region = memory.region_for(name, tensor)
    if region.is_widened:
        dtype = tl.pointer_type(tl.dtype(_TYPE_NAMES[region.nominal]))
    return tl.tensor(TensorHandle(np.array([region.pointer], np.uint64), dtype), dtype)


def _explained(error: Exception, bound: BoundLaunch, launch: Launch) -> Exception:
    """Return the interpreter's error as its own. If the compiler has one too, raise that."""
    if isinstance(error, MemoryError):
        return torch.OutOfMemoryError(str(error))
    if not (isinstance(error, Uninterpretable) or launch.nominal_dtype):
        bound.compile_front_end()
    lines = [
        f" at {basename(frame.f_code.co_filename)}:{number}"
        for frame, number in traceback.walk_tb(error.__traceback__)
        if not frame.f_globals.get("__name__", "").startswith(("conformance.", "triton.", "numpy"))
    ]
    why = str(error) if isinstance(error, Uninterpretable) else one_line(error)
    return Uninterpretable(
        f"the interpreter cannot run `{launch.kernel}`{''.join(lines[-1:])}: {why}"
    )


@contextmanager
def _untraced() -> Iterator[None]:
    """Suspend the tracing of the kernel's lines, which would triple a launch's time."""
    tracer = sys.gettrace()
    is_ours = getattr(tracer, "__module__", "").startswith("conformance.")
    sys.settrace(None if is_ours else tracer)
    try:
        yield
    finally:
        sys.settrace(tracer)


def is_wide_run() -> bool:
    """Return whether launches compute in float64 now, for which nothing would be compiled."""
    return any(interceptor.widens_launches for interceptor in active_interceptors())
