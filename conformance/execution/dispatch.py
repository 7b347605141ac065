"""`Interceptor`, which watches or changes torch's primitives as they run.

The functions after it wrap the other private interfaces of torch's dispatcher and compiler.
"""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any, TypeVar
from unittest import mock

import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode_stack,
)

from conformance.dtypes import is_float8, is_inexact
from conformance.errors import InternalError, UsageError
from conformance.execution.launches.launch_log import Launch
from conformance.subclasses import has_own_dispatch, values_of
from conformance.trees import tensors_among

Code = TypeVar("Code", bound=Callable[..., Any])
ALLOCATORS = frozenset(
    ["empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"]
)
_FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE


def never_compiled(function: Code, with_callees: bool = True) -> Code:
    """Mark a function for the compiler to skip, even at a graph break, and return it.

    `torch.compiler.disable` does the same, but spends seconds on importing the compiler.
    """
    frames = torch._C._dynamo.eval_frame
    skip, usual = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    strategy = frames._FrameExecStrategy(skip, skip if with_callees else usual)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


@dataclass
class Cost:
    """What a run cost, in counts that are the same on every machine."""

    calls: int = 0  # of primitives
    elements: int = 0  # in all their results, views apart
    largest: int = 0  # elements in one result


class Exhausted(RuntimeError):
    """An interceptor raises this inside a call that has run more primitives than it may."""


class Interceptor(TorchDispatchMode):
    """A dispatch mode that sees every primitive, in the backward too, and counts their cost.

    A subclass overrides `intercept`, and runs the primitive through `run`.
    """

    patience = math.inf  # the number of primitives after which `Exhausted` is raised
    is_counting = True  # off in those that wrap every call of an oracle
    sees_collectives = False  # otherwise they run without `intercept`
    stays_local = False  # otherwise a copy of it goes with each call to every rank
    widens_launches = False  # under it, Triton's interpreter computes in float64

    def __init__(self) -> None:
        super().__init__()
        self.cost = Cost()
        self.dtypes: set[torch.dtype] = set()  # of all that was computed
        self.primitives: list[str] = []  # those that computed it, in order
        self._primitive_error: Exception | None = None
        self._own_error: Exception | None = None

    @contextmanager
    def active(self) -> Iterator[None]:
        """Intercept the block. Compiled code runs eagerly, or the compiler would trace this too."""
        try:
            with run_eagerly(), self:
                yield
        finally:
            # It has passed through the kernel, which may have caught it or been blamed for it.
            if self._own_error:
                raise InternalError(self._own_error) from self._own_error

    @property
    def is_exhausted(self) -> bool:
        return self.cost.calls > self.patience

    def __getstate__(self) -> dict[str, Any]:
        """Return what it has seen, without torch's record of where it is active."""
        torchs = vars(TorchDispatchMode())
        state = {name: value for name, value in vars(self).items() if name not in torchs}
        return state | {"_primitive_error": None, "_own_error": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(TorchDispatchMode()), **state)

    def go_on_from(self, copies: "list[Interceptor]") -> None:
        """Adopt the state of the first of its copies, and any flag that another has set."""
        for copy in reversed(copies):
            for name, value in copy.__getstate__().items():
                if vars(self).get(name) is not True:
                    vars(self)[name] = value

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first use spends seconds on importing the compiler

    @never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        # A collective's results are still being written when it returns.
        is_hidden = is_collective(func) and not self.sees_collectives
        # Under a fake mode, as when DTensor works out its shapes, tensors have no values.
        if is_hidden or torch._C._get_dispatch_mode(_FAKE_MODE) is not None:
            return func(*args, **kwargs)
        if types and any(map(has_own_dispatch, types)):  # it will come back with plain tensors
            return NotImplemented
        if self.is_exhausted:
            raise Exhausted("the call runs far more primitives than it does undisturbed")
        if name == "_efficientzerotensor":  # it has no memory, and reading it in here would crash
            return torch.zeros(*args, **kwargs)
        try:
            result = self.intercept(func, name, args, kwargs)
        except Exception as error:
            is_expected = isinstance(error, torch.OutOfMemoryError | Exhausted)
            if error is not self._primitive_error and not is_expected:
                self._own_error = error
            raise
        if self.is_counting:
            self.cost.calls += 1
            if not func.is_view:
                self._record(name, result)
        return result

    def _record(self, name: str, result: Any) -> None:
        self.primitives.append(name)
        for tensor in tensors_in(result):
            self.dtypes.add(tensor.dtype)
            self.cost.elements += tensor.numel()
            self.cost.largest = max(self.cost.largest, tensor.numel())

    def intercept(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Return the result of one primitive, whose `name` lacks namespace and overload."""
        return self.run(primitive, *args, **kwargs)

    def before_launch(self, launch: Launch) -> None:
        """Adjust an interpreted Triton launch, which runs no primitive."""

    def after_launch(self, launch: Launch) -> None:
        self.cost.elements += launch.elements

    def run(self, primitive: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Return the primitive's result. An error in it counts as the kernel's, and not as ours."""
        try:
            return primitive(*args, **kwargs)
        except Exception as error:
            self._primitive_error = error
            raise

    def run_inside(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Return a custom operator's result, and intercept the primitives inside it too."""
        tensors = tensors_among((args, kwargs))
        if not tensors:
            return self.run(operator, *args, **kwargs)
        keys = reduce(or_, map(torch._C._dispatch_keys, tensors))
        below_modes = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.Python)
        with self:
            return self.run(operator.redispatch, keys & below_modes, *args, **kwargs)


class Poison(Interceptor):
    """An interceptor that fills what `torch.empty` and its kin return with one value.

    The masked lanes of a Triton load without `other` get it too. Given `nan_lines`, they are NaN
    at those lines instead, and zero elsewhere.
    """

    def __init__(self, fill: float, nan_lines: list[str] | None = None) -> None:
        super().__init__()
        self.fill, self._nan_lines = fill, nan_lines
        self.was_used = False
        self.masked_loads: dict[str, None] = {}  # their lines, in order
        self.first_nan_load = self.partial_store = ""  # as in `Launch`

    def before_launch(self, launch: Launch) -> None:
        launch.undefined = self._masked_lane

    def _masked_lane(self, line: str) -> float:
        self.was_used, self.masked_loads[line] = True, None
        if self._nan_lines is None:
            return self.fill
        return math.nan if line in self._nan_lines else 0

    def after_launch(self, launch: Launch) -> None:
        super().after_launch(launch)
        self.first_nan_load = self.first_nan_load or launch.first_nan_load
        self.partial_store = self.partial_store or launch.partial_store

    def intercept(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if is_custom_operator(primitive):
            return self.run_inside(primitive, args, kwargs)
        result = self.run(primitive, *args, **kwargs)
        if name in ALLOCATORS and _can_hold_nan(result) and result.numel():
            self.was_used = True
            result.fill_(self.fill)
        return result


def _can_hold_nan(tensor: torch.Tensor) -> bool:
    return is_inexact(tensor.dtype) and tensor.dtype != torch.float4_e2m1fn_x2 and is_plain(tensor)


def active_interceptors() -> list[Interceptor]:
    return [mode for mode in _get_current_dispatch_mode_stack() if isinstance(mode, Interceptor)]


def tensors_in(values: Any) -> list[torch.Tensor]:
    """Return the tensors in a flat sequence, or in a single value, such as a primitive's result."""
    if isinstance(values, torch.Tensor):
        return [values]
    if isinstance(values, (list, tuple)):
        return [item for item in values if isinstance(item, torch.Tensor)]
    return []


def is_plain(tensor: torch.Tensor) -> bool:
    """Return whether its values lie in ordinary strided memory."""
    if type(tensor) is not torch.Tensor and has_own_dispatch(type(tensor)):
        return False
    has_no_memory = tensor.is_nested or tensor.is_meta or tensor._is_zerotensor()
    return tensor.layout is torch.strided and not has_no_memory


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Return whether it is plain, and neither quantised nor wrapped by a transform like vmap."""
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    is_wrapped |= torch._C._functorch.is_legacy_batchedtensor(tensor)
    return not (is_wrapped or tensor.is_quantized) and is_plain(tensor)


def as_plain(tensor: torch.Tensor) -> torch.Tensor:
    """Return its values as a dense tensor of no subclass, or else raise `UsageError`."""
    values = values_of(tensor)
    if values is None:
        raise UsageError(f"the kernel gives a {type(tensor).__name__}, whose values cannot be read")
    if values.is_nested:
        return values.to_padded_tensor(0)
    if values.is_quantized:
        return values.dequantize()
    if values.dtype == torch.float4_e2m1fn_x2:  # torch cannot even cast it
        return values.view(torch.uint8)
    if is_float8(values.dtype):  # torch has no arithmetic for it
        return values.float()
    return values if is_plain(values) else values.to_dense().clone()


def storage_of(tensor: torch.Tensor) -> int:
    """Return a number that is equal for tensors that share memory, and for no other live ones."""
    return tensor.untyped_storage()._cdata


def is_custom_operator(primitive: Any) -> bool:
    is_stock = primitive.namespace in ("aten", "prim", "prims", "profiler")
    return not (is_stock or is_collective(primitive))


def is_collective(primitive: Any) -> bool:
    return "c10d" in primitive.namespace


def is_mutating(primitive: Any) -> bool:
    return primitive._schema.is_mutable


def decomposition_of(primitive: Any) -> Callable[..., Any] | None:
    """Return torch's own definition of a primitive by simpler ones, if it has one."""
    return decomposition_table.get(primitive)


@contextmanager
def modes_set_aside() -> Iterator[list[Interceptor]]:
    """Suspend all dispatch modes, and yield the interceptors that follow a call to the ranks."""
    with _disable_current_modes() as modes:
        interceptors = [mode for mode in reversed(modes) if isinstance(mode, Interceptor)]
        yield [mode for mode in interceptors if not mode.stays_local]


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide the block from the user's modes and from autograd, for our work inside their step."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


def run_eagerly() -> AbstractContextManager[Any]:
    """Return a context in which compiled functions run uncompiled."""
    is_compiling = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if is_compiling else nullcontext()


def noting_compiled_calls(note: Callable[[], None]) -> AbstractContextManager[Any]:
    """Return a context in which `note` is called whenever a compiled function is."""
    frames = torch._dynamo.eval_frame
    choose = frames._callback_from_stance

    def watched(callback: Any) -> Any:
        if callback:
            note()
        return choose(callback)

    return mock.patch.object(frames, "_callback_from_stance", watched)


def is_tracing() -> bool:
    """Return whether the compiler, or an exporter, is running code to learn what it does."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    return torch._guards.TracingContext.try_get() is not None


def compiled_or_refused() -> AbstractContextManager[Any]:
    """Return a context in which a kernel raises when it passes its recompile limit.

    It would otherwise run eagerly, and its compiled form would pass for checked.
    """
    if "torch._dynamo" not in sys.modules:
        return nullcontext()
    return torch._dynamo.config.patch(recompile_limit=32, fail_on_recompile_limit_hit=True)
