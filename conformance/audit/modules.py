"""Finding and judging the modules in whose own code values leave autograd.

Stock operators differentiate themselves. So a module's gradient can be wrong, while those of its
parts are right, only if a value that needs a gradient is read where autograd does not follow.
"""

import inspect
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from traceback import walk_stack
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from conformance import policy
from conformance.audit.kernel_result import (
    DeclaredArguments,
    apply_rule,
    finished,
    raise_if_declared,
    trial_of_call,
)
from conformance.audit.recorded_calls import Arguments, RecordedCall, copied, kind_of_argument
from conformance.boundary import Stage, users_code
from conformance.devices import autocast_to, device_among
from conformance.dtypes import is_inexact
from conformance.errors import UsageError
from conformance.execution.collectives import watching_collectives
from conformance.execution.dispatch import run_eagerly, unobserved
from conformance.execution.graph import POINTERS, SHAPE_ONLY, Forward, around_forwards, is_native
from conformance.execution.isolation import SavedState, isolated
from conformance.facts import Fact
from conformance.inference.source import line_in, package_of
from conformance.results import CHECKS, Result
from conformance.search.trials import run_to_the_end
from conformance.trees import leaves, map_leaves, tensors_among
from conformance.trial import Trial


@dataclass
class ModuleCall:
    """One call of a module."""

    module: nn.Module
    arguments: Arguments
    escapes: dict[str, None] = field(default_factory=dict)  # as "file.py:12"

    @property
    def kind(self) -> tuple[Any, ...]:
        """Return what equivalent modules share. They may differ in weights and in integers."""
        settings = [
            kind_of_argument(value)
            for value in vars(self.module).values()
            if isinstance(value, float | bool | str) or inspect.isroutine(value)
        ]
        return type(self.module), *self.escapes, *settings


class EscapeFinder(TorchFunctionMode):
    """The watcher of one forward, which notes each place where a value leaves autograd."""

    def __init__(self) -> None:
        super().__init__()
        self.by_kind: dict[Any, list[ModuleCall]] = {}  # a module comes after those inside it
        self._stack: list[ModuleCall] = []
        self._is_in_kernel = False

    @contextmanager
    def watching(self, root: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            for module in root.modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    before = module.register_forward_pre_hook(self._enter, with_kwargs=True)
                    stack.enter_context(before)
                    stack.enter_context(module.register_forward_hook(self._leave, always_call=True))
            stack.enter_context(around_forwards(self._run_kernel))
            stack.enter_context(self)
            stack.callback(sys.setprofile, sys.getprofile())
            sys.setprofile(self._on_event)
            yield

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._stack.append(ModuleCall(module, (args, kwargs)))

    def _leave(self, *_: Any) -> None:
        call = self._stack.pop()
        if call.escapes:
            alike = self.by_kind.setdefault(call.kind, [])
            with unobserved():
                call.arguments = alike[0].arguments if alike else copied(call.arguments)
            alike.append(call)

    def _run_kernel(self, forward: Forward) -> Any:
        """Run a Function's forward without looking inside, since it has a result of its own."""
        if issubclass(forward.function, CheckpointFunction):  # or its layers would have no graph
            layers, _, *args = forward.arguments
            with torch.enable_grad():
                outputs = layers(*args)
            with unobserved():
                return map_leaves(_detached, outputs)
        before, self._is_in_kernel = self._is_in_kernel, True
        try:
            return forward.run()
        finally:
            self._is_in_kernel = before

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not self._is_in_kernel and _escapes(func, (args, kwargs), result):
            self._note(sys._getframe())
        return result

    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        """Note a call of a compiled extension, which takes tensors without torch seeing it."""
        if event == "c_call" and not self._is_in_kernel:
            if package_of({"__name__": function.__module__ or ""}):
                self._note(frame)

    def _note(self, innermost: FrameType) -> None:
        """Note the innermost line of the user's code as an escape of the running module."""
        for frame, line in walk_stack(innermost):
            if frame.f_code is nn.Module._call_impl.__code__:
                return  # the module's code is torch's
            if package_of(frame.f_globals) and self._stack:
                self._stack[-1].escapes[line_in(frame.f_code, line)] = None
                return


def _detached(_: str, leaf: Any) -> Any:
    return leaf.detach() if torch.is_tensor(leaf) else leaf


def _escapes(function: Any, arguments: Any, result: Any) -> bool:
    """Return whether a call of torch reads a value that needs a gradient, unseen by autograd."""
    name = getattr(function, "__name__", "")
    needs_gradient = any(tensor.requires_grad for tensor in tensors_among(arguments))
    if name.startswith(SHAPE_ONLY) or not needs_gradient:
        return False
    values = [value for _, value in leaves(result)]
    tensors = [value for value in values if torch.is_tensor(value) and is_inexact(value.dtype)]
    if isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket) and not tensors:
        return True  # it writes its answer into an argument
    if not torch.is_grad_enabled() and (tensors or name == "__setitem__"):
        return True
    is_detached = bool(tensors) and not any(tensor.requires_grad for tensor in tensors)
    is_read = name in POINTERS or any(isinstance(value, float | complex) for value in values)
    return is_detached or is_read or any(is_native(tensor.grad_fn) for tensor in tensors)


def has_own_forward(module: nn.Module) -> bool:
    """Return whether its forward is not torch's."""
    return bool(package_of(getattr(module.forward, "__globals__", {"__name__": "compiled"})))


def calls_with_escapes(root: nn.Module, call: RecordedCall) -> list[list[ModuleCall]]:
    """Return the calls in which values leave autograd, innermost first, grouped by kind.

    Raises `Raised` if the model's forward cannot be repeated.
    """
    if not any(map(has_own_forward, root.modules())):
        return []
    device = device_among([*tensors_among(call.arguments), *nn.Module.parameters(root)])
    autocast = autocast_to(call.autocast, device)
    finder = EscapeFinder()
    with (
        isolated(device, [root]),
        SavedState(tensors=[*nn.Module.buffers(root)]),
        watching_collectives(refuses=True),
    ):
        args, kwargs = call.cloned_arguments()
        with users_code(Stage.FORWARD, device), run_eagerly(), autocast, finder.watching(root):
            root(*args, **kwargs)
    return list(finder.by_kind.values())


def judge_module(
    call: RecordedCall, places: list[str], declaration: DeclaredArguments, trial: Trial
) -> Result:
    """Judge only the gradient of one call, since the other checks would test stock torch."""
    where = f"Values leave autograd at {', '.join(places)}."
    other_checks = [check for check in CHECKS if check != "gradient"]
    try:
        own = trial_of_call(trial, call, declaration)
        # The large profile measures the resolution on the example itself, however large.
        own = replace(
            own, example_only=True, modes=(), profile="large", allow=(*trial.allow, *other_checks)
        )
        result = replace(run_to_the_end(own), profile=trial.profile)
    except UsageError as error:
        raise_if_declared(trial, declaration, error)
        result = replace(trial.blank_result("skipped"), notes=[f"{error}."])
    result.allow = list(trial.allow)
    waived = [finding for finding in result.waived if finding.check not in other_checks]
    if len(waived) < len(result.waived):
        result = apply_rule(replace(result, waived=waived), Fact.BESIDE_GRADIENT) or result
    for finding in result.findings:
        finding.message = f"{where} {finding.message}"
    if not result.findings:
        result.notes.insert(0, where)
    if result.verdict in policy.UNJUDGED:
        result = apply_rule(result, Fact.UNJUDGED_MODULE) or result
    return finished(result, trial)
