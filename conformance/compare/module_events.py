"""Recording the tensors that enter and leave each module, forward and backward."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from conformance.audit.callers import Callers, unwrapped
from conformance.audit.parameters import Leaves
from conformance.audit.recorded_calls import RecordingErrors
from conformance.audit.samples import is_readable, sketch
from conformance.compare.perturbation import Perturbation
from conformance.compare.traces import Call, EventKey, ModuleEvent, Role, Trace
from conformance.devices import autocast_dtype, device_among, has_tf32, random_states
from conformance.dtypes import TF32_ROUNDOFF, dtype_name, roundoff
from conformance.execution.dispatch import is_tracing, never_compiled
from conformance.execution.graph import running_node
from conformance.trees import map_leaves, tensors_among

_MOST_EVENTS = 2**15  # of 2 kB each
_MOST_TENSORS = 4  # among the inputs of one call, or its outputs


class ModuleEvents:
    """The wrapper of each call of a module, which adds to a trace."""

    def __init__(
        self,
        trace: Trace,
        callers: Callers,
        leaves: Leaves,
        errors: RecordingErrors,
        perturbation: Perturbation | None,
    ) -> None:
        self._trace, self._callers, self._errors = trace, callers, errors
        self._leaves, self._perturbation = leaves, perturbation
        self._stack: list[Call] = []  # the running calls, the innermost last
        self._counts: Counter[str] = Counter()
        # The calls that had no graph. A reentrant checkpoint will repeat them, the last one first.
        self._unhooked: dict[str, list[tuple[Call, ...]]] = defaultdict(list)
        self._random_state = 0  # at the latest event

    def wrapped(self, call_module: Callable[..., Any]) -> Callable[..., Any]:
        """Return a replacement for torch's function that calls a module."""

        def watched(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return call_module(module, *args, **kwargs)
            depth = len(self._stack)
            calls, args, kwargs = self._enter(module, args, kwargs)
            try:
                result = call_module(module, *args, **kwargs)
            finally:
                del self._stack[depth:]
            return self._leave(calls, result) if calls else result

        return never_compiled(watched, with_callees=False)

    @never_compiled
    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
        """Record a call's inputs. Return the calls that are running with it, and its arguments."""
        calls: tuple[Call, ...] = ()
        is_graphed = torch.is_grad_enabled()
        with self._errors.caught():
            calls = self._begin(module, is_graphed)
            if calls and not running_node():
                self._note_inputs(module, calls, [*args, *kwargs.values()])
        if not (calls and is_graphed):
            return calls, args, kwargs
        # A view of its own gets only this module's share of a tensor's cotangent.
        views = {}
        for key, tensor in _keyed(calls[-1], Role.INPUT_COTANGENT, [*args, *kwargs.values()]):
            if tensor.requires_grad and type(tensor) is torch.Tensor and not vars(tensor):
                views[id(tensor)] = view = tensor.view_as(tensor)
                view.register_hook(partial(self._on_cotangent, key, calls))
        args = [views.get(id(value), value) for value in args]
        return calls, args, {name: views.get(id(value), value) for name, value in kwargs.items()}

    def _begin(self, module: nn.Module, is_graphed: bool) -> tuple[Call, ...]:
        """Return the running calls with a new one, or nothing if that is not to be recorded."""
        if is_tracing() or not (is_graphed or self._stack):
            return ()
        name = self._callers.of(unwrapped(module)).name()
        if self._stack and self._stack[-1][0] == name:  # its wrapper stands for it
            return ()
        if running_node():
            return self._unhooked[name].pop() if self._unhooked[name] else ()
        self._stack.append((name, self._counts[name]))
        self._counts[name] += 1
        if not is_graphed:
            self._unhooked[name].append(tuple(self._stack))
        return tuple(self._stack)

    def _note_inputs(self, module: nn.Module, calls: tuple[Call, ...], values: list[Any]) -> None:
        for parameter in module._parameters.values():
            if parameter is not None and parameter.requires_grad:
                self._leaves.of(parameter)  # a sharded module holds the whole one only now
        device = device_among(values)
        self.note_dtype(autocast_dtype(device))
        if has_tf32(device) and _may_use_tf32(module):
            self._trace.roundoff = max(self._trace.roundoff, TF32_ROUNDOFF)
        if len(calls) == 1:
            self._random_state = _random_digest(device)
            data = [tensor for tensor in tensors_among(values) if not tensor.requires_grad]
            for key, tensor in _keyed(calls[-1], Role.DATA, data):
                numbers = tensor.float()
                totals = torch.stack([numbers.sum(), numbers.square().sum()])
                self._add(key, calls, tensor if tensor.is_floating_point() else numbers, totals)
        for key, tensor in _keyed(calls[-1], Role.INPUT, values):
            self._add(key, calls, tensor)

    @never_compiled
    def _leave(self, calls: tuple[Call, ...], result: Any) -> Any:
        """Record a call's outputs, and return them as the run is to get them."""
        if perturbation := self._perturbation:
            result = map_leaves(partial(_perturbed, perturbation), result)
        with self._errors.caught():
            for key, tensor in _keyed(calls[-1], Role.OUTPUT, tensors_among(result)):
                if not running_node():
                    self._add(key, calls, tensor)
                if tensor.grad_fn is not None:
                    key = key._replace(role=Role.OUTPUT_COTANGENT)
                    tensor.register_hook(partial(self._on_cotangent, key, calls))
        return result

    @never_compiled
    def _on_cotangent(self, key: EventKey, calls: tuple[Call, ...], cotangent: Any) -> Any:
        if cotangent is None or not is_readable(cotangent):
            return None
        if self._perturbation and key.role is Role.OUTPUT_COTANGENT:
            cotangent = _perturbed(self._perturbation, "", cotangent)
        with self._errors.caught():
            self._add(key, calls, cotangent)
        return cotangent if self._perturbation else None

    def _add(
        self, key: EventKey, calls: tuple[Call, ...], tensor: torch.Tensor, totals: Any = None
    ) -> None:
        trace = self._trace
        self.note_dtype(tensor.dtype)
        trace.is_cut |= len(trace.events) == _MOST_EVENTS
        if not trace.is_cut:
            event = ModuleEvent(key, calls[:-1], sketch(tensor), totals=totals)
            if not key.role.is_backward:
                event.random_state = _random_digest(str(tensor.device))
                event.has_drawn = event.random_state != self._random_state
                self._random_state = event.random_state
            trace.events.insert(_place_of(event, trace.events), event)

    def note_dtype(self, dtype: torch.dtype | None) -> None:
        if dtype and dtype.is_floating_point and roundoff(dtype) > self._trace.roundoff:
            self._trace.dtype, self._trace.roundoff = dtype_name(dtype), roundoff(dtype)


def _place_of(event: ModuleEvent, events: list[ModuleEvent]) -> int:
    """Return where a new event belongs, which is nearly always last.

    Nested modules may return one tensor. Its hooks run from the inside out, unlike the backward.
    """
    place = len(events)
    while place and event.key.role is events[place - 1].key.role is Role.OUTPUT_COTANGENT:
        if event.key.call not in events[place - 1].callers:
            break
        place -= 1
    return place


def _keyed(call: Call, role: Role, values: list[Any]) -> Iterator[tuple[EventKey, Any]]:
    """Yield the first few tensors that can be compared, each once, with its key."""
    tensors = {id(value): value for value in values if isinstance(value, torch.Tensor)}
    counts: Counter[tuple[int, ...]] = Counter()
    for tensor in tensors.values():
        is_wanted = _is_real(tensor) or (role is Role.DATA and not tensor.is_complex())
        if is_wanted and is_readable(tensor) and tensor.numel() and counts.total() < _MOST_TENSORS:
            shape = tuple(tensor.shape)
            yield EventKey(*call, role, shape, counts[shape]), tensor
            counts[shape] += 1


def _is_real(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize > 1


def _perturbed(perturbation: Perturbation, _: str, value: Any) -> Any:
    is_wanted = isinstance(value, torch.Tensor) and _is_real(value) and is_readable(value)
    return value + perturbation.error_for(value) if is_wanted else value


def _random_digest(device: str) -> int:
    return zlib.crc32(b"".join(state.numpy().tobytes() for state in random_states(device)))


def _may_use_tf32(module: nn.Module) -> bool:
    backends: Any = torch.backends
    uses_cudnn = isinstance(module, nn.modules.conv._ConvNd | nn.RNNBase)
    return (backends.cudnn.conv if uses_cudnn else backends.cuda.matmul).fp32_precision == "tf32"
