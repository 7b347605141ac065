"""The hooks on Triton's launches and autotuners, which are set once the user's code imports it."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch

from conformance import devices
from conformance.after_import import after_import
from conformance.errors import one_line
from conformance.execution.launches.addresses import tensor_behind
from conformance.execution.launches.autotuning import launch_one_config
from conformance.execution.launches.launch_log import Geometry, OverBudget, Uninterpretable, state

SUPPORTED = "3.6 to 3.9"
_LEAST_BLOCK = 16


@cache
def watch_launches() -> None:
    """From now on, interpret each launch on CPU tensors, and let a check see those on any."""
    after_import("triton", _set_hooks)


def _set_hooks() -> None:
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    JITFunction.run = _hooked(JITFunction.run, _launch)
    InterpretedFunction.run = _hooked(InterpretedFunction.run, _launch)
    _hook_autotuner(Autotuner)
    Autotuner.__init_subclass__ = classmethod(_hook_autotuner)


def _hook_autotuner(kind: Any) -> None:
    """Hook a class and its subclasses, apart from those that leave the tuning to their parent."""
    run = vars(kind).get("run")
    if run and "super" not in run.__code__.co_names:
        kind.run = _hooked(run, launch_one_config)
    for subclass in kind.__subclasses__():
        _hook_autotuner(subclass)


def _hooked(run: Callable[..., Any], hook: Callable[..., Any]) -> Callable[..., Any]:
    """Return a `run` method that leaves a device's launches alone, outside a check."""

    def hooked_run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        tensors = list(_tensors_among([*args, *kwargs.values()]))
        is_on_cpu = all(tensor.is_cpu for tensor in tensors) and (
            bool(tensors) or not torch.cuda.is_available()
        )
        if state.log:
            state.log.is_interpreted |= is_on_cpu
        if not is_on_cpu and (state.specialisations is None or _mismatch()):
            return run(kernel, *args, **kwargs)
        try:
            if mismatch := _mismatch():
                raise Uninterpretable(mismatch)
            return hook(run, kernel, args, kwargs, tensors if is_on_cpu else None)
        except (Uninterpretable, OverBudget) as error:
            if state.log:
                state.log.refusal = error
            raise

    return hooked_run


def _tensors_among(values: Sequence[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, tuple):
            yield from _tensors_among(value)
        elif (tensor := tensor_behind(value)) is not None:
            yield tensor


@cache
def _mismatch() -> str:
    """Return why the hooks cannot be relied on with this Triton, or "" if they can."""
    try:
        from conformance.execution.launches.self_test import finds_what_it_should

        why = "" if finds_what_it_should() else "its result is wrong"
    except Exception as error:
        why = one_line(error)
    version = sys.modules["triton"].__version__
    return why and (
        f"the internals of Triton {version} differ from those of {SUPPORTED}, which gradconform "
        f"is written for, and its self-test fails: {why}"
    )


def _launch(
    run: Callable[..., Any],
    kernel: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    cpu_tensors: list[torch.Tensor] | None,
) -> Any:
    """Count and log one launch, and then interpret it or hand it to its device."""
    from conformance.execution.launches.interpreter import BoundLaunch, interpret, is_wide_run
    from conformance.execution.launches.language import as_jit_function

    options = {name: value for name, value in kwargs.items() if name not in ("grid", "warmup")}
    function = as_jit_function(kernel)
    if kwargs["warmup"] and cpu_tensors is None:
        return run(kernel, *args, **kwargs)
    if kwargs["warmup"]:
        return _AsIfCompiled(function, args, options)
    bound = BoundLaunch(function, args, options, kwargs["grid"])
    name, log = bound.kernel.__name__, state.log
    if state.specialisations and not (cpu_tensors and is_wide_run()):
        state.specialisations.admit(name, repr((bound.specialisation, bound.options)), state.config)
    if log:
        blocks = {
            parameter: value
            for parameter, value in bound.constants.items()
            if type(value) is int and value >= _LEAST_BLOCK and value.bit_count() == 1
        }
        log.launches.append(Geometry(name, math.prod(bound.grid), blocks))
    if cpu_tensors is None:
        return _launch_on_device(run, kernel, args, kwargs)
    for hook in kernel.pre_run_hooks:
        hook(*args, **options)
    interpret(bound, cpu_tensors, log)
    return _AsIfCompiled(function, args, options)


def _launch_on_device(
    run: Callable[..., Any], kernel: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Hand a launch to its device. In a run of an oracle, `dot` then defaults to full float32."""
    if not devices.is_tf32_off:
        return run(kernel, *args, **kwargs)
    knobs = sys.modules["triton"].knobs.language
    with knobs.scope():
        knobs.fp32_default = "ieee"
        # The key of Triton's cache in memory leaves that setting out, but has every option.
        return run(kernel, *args, **kwargs | {"default_dot_input_precision": "ieee"})


class _AsIfCompiled:
    """What a launch returns. Code may keep it, to launch it again or to work out an occupancy."""

    n_regs, n_spills, metadata = 32, 0, SimpleNamespace(shared=1024, num_warps=4)

    def __init__(self, kernel: Any, args: Sequence[Any], options: dict[str, Any]) -> None:
        given = dict(zip(kernel.arg_names, args, strict=False)) | options
        self._kernel = kernel
        self._variables = [each.name for each in kernel.params if not each.is_constexpr]
        self._constants = {name: given[name] for name in given.keys() - self._variables}

    def _init_handles(self) -> None:
        """Do nothing, where Triton would load the machine code."""

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        def launch(*args: Any, stream: Any = None) -> None:
            has_all = len(args) == len(self._kernel.arg_names)
            names = self._kernel.arg_names if has_all else self._variables
            self._kernel[grid](**self._constants | dict(zip(names, args, strict=True)))

        return launch
