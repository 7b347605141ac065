"""Watching each call of torch that a training script makes, above autograd."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from conformance.audit.callers import Callers, users_line
from conformance.audit.dependence import Dependence
from conformance.audit.gradient_log import GradientLog
from conformance.audit.recorded_calls import RecordingErrors
from conformance.audit.samples import LateComparisons, is_readable, sketch
from conformance.audit.saved_tensors import SavedTensors
from conformance.audit.step_records import Entropy
from conformance.devices import is_capturing
from conformance.execution.collectives import watching_collectives
from conformance.execution.dispatch import is_tracing, never_compiled
from conformance.execution.graph import SHAPE_ONLY, node_of
from conformance.explain.location import place_of
from conformance.inference.source import package_of

_ENTROPIES: dict[Any, inspect.Signature] = {
    loss: inspect.signature(loss) for loss in (F.cross_entropy, F.nll_loss)
}
_WRITES = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")


class ChangingHook(NamedTuple):
    """A hook on an activation that has changed its gradient."""

    place: str
    line: str  # at which it was registered


class OperationWatcher(TorchFunctionMode):
    """A mode that makes every call as it is, and tells the other watchers of it."""

    def __init__(
        self, log: GradientLog, callers: Callers, errors: RecordingErrors, late: LateComparisons
    ) -> None:
        super().__init__()
        self.dependence, self.saved = Dependence(log.leaves), SavedTensors(errors, late)
        self.changing_hooks: dict[ChangingHook, None] = {}
        self.is_paused = False
        self.on_values_read: Callable[[list[Any]], None] = lambda values: None
        self._log, self._callers, self._errors, self._late = log, callers, errors, late

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_paused or is_tracing():
            return func(*args, **kwargs)
        if func is torch.Tensor.register_hook and not args[0].is_leaf:
            return func(args[0], self._watched_hook(*args[1:], **kwargs))
        result = func(*args, **kwargs)
        if not isinstance(result, int | torch.Size | torch.dtype | torch.device):
            with self._errors.caught():
                self._note(func, args, kwargs, result)
        return result

    @never_compiled
    def _note(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        name = getattr(func, "__name__", "")
        given = list(_flattened([*args, *kwargs.values()]))
        first = next((value for value in given if isinstance(value, torch.Tensor)), None)
        if first is not None and not first.is_cpu:
            if first.is_meta or is_capturing(str(first.device)):
                return
        if name in ("__get__", "__set__"):
            attribute = getattr(func.__self__, "__name__", "")  # a `property` has none
            self._note_attribute(attribute, name == "__set__", args[0], result)
            return
        if name.startswith(SHAPE_ONLY):
            return
        results, line = list(_flattened([args[0] if name in _WRITES else result])), users_line()
        if name in _WRITES or (name.endswith("_") and not name.endswith("__")):
            for tensor in filter(torch.is_tensor, _flattened(args[:1])):
                if (lineage := self.dependence.of(tensor)) and lineage.gradient_of:
                    self._log.note_write(lineage.gradient_of)
        self.dependence.add_call(name.strip("_"), given, results, line, self._callers.is_in_module)
        if func is torch.autograd.grad:
            self.dependence.narrow_to_graph(results)
        for tensor in filter(torch.is_tensor, results):
            if (node := node_of(tensor)) is not None:
                self.saved.note_nodes(node, line)
                if not tensor._is_view():
                    self.on_values_read(given)
        if func in _ENTROPIES and result.grad_fn is not None and is_readable(result):
            self._watch_entropy(_ENTROPIES[func].bind(*args, **kwargs), result, line)

    def _note_attribute(self, name: str, is_set: bool, tensor: torch.Tensor, value: Any) -> None:
        if name in ("grad", "_grad"):
            leaf = self._log.leaves.known(tensor)
            if leaf and is_set:
                self._log.note_write(leaf)
            elif leaf and value is not None:
                self._log.note_read(leaf)
                self.dependence.mark_gradient(value, leaf)
        elif isinstance(value, torch.Tensor):
            in_module = self._callers.is_in_module
            self.dependence.add_call(name, [tensor], [value], users_line(), in_module)

    def _watch_entropy(self, call: inspect.BoundArguments, loss: Any, line: str) -> None:
        """Have the backward record the weight that each token of a cross entropy gets."""
        call.apply_defaults()
        scores, target, by_class = (call.arguments[name] for name in ("input", "target", "weight"))
        if not (is_readable(target) and target.numel()):
            return
        if target.is_floating_point():  # it holds probabilities
            counted = torch.ones_like(target.select(min(1, target.ndim - 1), 0))
        else:
            counted = target != call.arguments["ignore_index"]
            if by_class is not None:
                counted = counted * by_class[target.where(counted, 0)]
        reduction = call.arguments["reduction"]
        entropy = Entropy(line, scores.shape[min(1, scores.ndim - 1)], reduction == "mean", None)
        counted = counted.float() if reduction == "none" else counted.sum(dtype=torch.float32)
        loss.grad_fn.register_prehook(partial(self._weigh, entropy, counted))

    @never_compiled
    def _weigh(self, entropy: Entropy, counted: torch.Tensor, cotangents: Any) -> None:
        with self._errors.caught():
            if (backward := self._log.running) and (cotangent := cotangents[0]) is not None:
                each = cotangent.float().reshape(counted.shape)
                each = each / counted if entropy.is_mean else each
                counted = counted * (each != 0)
                largest = (each.abs() * (counted != 0)).max()
                weights = torch.stack([(each * counted).sum(), counted.sum(), largest])
                backward.entropies.append(entropy._replace(weights=weights))

    def _watched_hook(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        """Return a hook that does the same, and notes whether that changes the gradient."""
        function = inspect.unwrap(getattr(hook, "func", hook))
        if not package_of(getattr(function, "__globals__", {"__name__": "a callable object"})):
            return hook
        found = ChangingHook(place_of(function) or type(hook).__name__, users_line())

        def watched(gradient: Any) -> Any:
            if gradient is None or not is_readable(gradient):
                return hook(gradient)
            with self._errors.caught():
                before = sketch(gradient)
            with watching_collectives(refuses=False) as groups:
                result = hook(gradient)
            with self._errors.caught():
                after = gradient if result is None else result
                if is_readable(after) and groups.largest_group < 2:  # or it sums over the ranks
                    note = partial(self.changing_hooks.setdefault, found)
                    self._late.if_different(before, sketch(after), note, gradient.dtype)
            return result

        return watched


def _flattened(values: Any) -> Iterator[Any]:
    """Yield the values, with the items of each list or tuple in its place."""
    for value in values:
        if isinstance(value, list | tuple):
            yield from value
        else:
            yield value
