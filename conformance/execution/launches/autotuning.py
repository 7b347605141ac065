"""What an autotuned launch does in a check: it takes the case's config, and nothing is timed."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from unittest import mock

import torch

from conformance.execution.dispatch import storage_of, unobserved
from conformance.execution.function import same_values
from conformance.execution.isolation import restore_values
from conformance.execution.launches.launch_log import Hazard, LaunchLog, launching, state

_TIMED_AGAIN = (
    "The autotuner times it on these same tensors, so the first call with each key is wrong. "
    "Name the tensor in `reset_to_zero` or `restore_value`."
)


def launch_one_config(
    run: Callable[..., Any],
    tuner: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    cpu_tensors: list[torch.Tensor] | None,
) -> Any:
    """Launch the config that the case has chosen, or the next that compiles."""
    from triton.compiler.errors import CompileTimeAssertionFailure
    from triton.runtime.errors import OutOfResources, PTXASError

    positional, is_on_cpu = dict(zip(tuner.arg_names, args, strict=False)), cpu_tensors is not None
    # Configs that differ only in warps or stages come last, and are all one to the interpreter.
    distinct: dict[str, Any] = {}
    others = []
    for config in _pruned_configs(tuner, positional, kwargs, is_on_cpu):
        if repr(config.kwargs) in distinct:
            others.append(config)
        else:
            distinct[repr(config.kwargs)] = config
    configs = [*distinct.values(), *([] if is_on_cpu else others)]
    chosen, log = state.config % len(configs), state.log
    for position in (*range(chosen, len(configs)), *range(chosen)):
        tuner.best_config = config = configs[position]
        if log and len(configs) > 1:
            log.config_count = max(log.config_count, len(configs))
            shown = config.kwargs if position < len(distinct) else config.all_kwargs()
            text = ", ".join(f"{name}={value}" for name, value in shown.items())
            log.configs[tuner.base_fn.__name__] = text
        if config.pre_hook:
            config.pre_hook(positional | kwargs | config.all_kwargs())
        launch = partial(tuner.fn.run, *args, **kwargs, **config.all_kwargs())
        has_hooks = config.pre_hook or tuner.user_defined_pre_hook or tuner.user_defined_post_hook
        try:
            with launching(config=position):
                if log and is_on_cpu and len(tuner.configs) > 1 and not has_hooks:
                    return _launch_and_repeat(tuner, positional | kwargs, launch, log)
                return launch()
        except (CompileTimeAssertionFailure, OutOfResources, PTXASError) as error:
            last_error = error  # the autotuner would pass over this config too
    raise last_error


def _pruned_configs(
    tuner: Any, positional: dict[str, Any], kwargs: dict[str, Any], is_on_cpu: bool
) -> list[Any]:
    """Return the configs that the autotuner would time for these arguments."""
    if len(tuner.configs) == 1:
        return tuner.configs
    model = None if is_on_cpu else tuner.perf_model  # it would ask the GPU for its clock rates
    with mock.patch.dict(vars(tuner), nargs=positional, perf_model=model):
        return tuner.prune_configs(kwargs)


def _launch_and_repeat(
    tuner: Any, arguments: dict[str, Any], launch: Callable[[], Any], log: LaunchLog
) -> Any:
    """Launch, and log a hazard if launching again, as timing does, would change the results.

    Only a launch that writes to a tensor which it also reads is repeated, and that is undone.
    """
    tensors = {name: value for name, value in arguments.items() if torch.is_tensor(value)}
    reset = [tensors.get(name) for name in (*tuner.reset_to_zero, *tuner.restore_value)]
    with unobserved():
        before = [(tensor, tensor.clone()) for tensor in reset if tensor is not None]
    result = launch()
    restored = {storage_of(tensor) for tensor, _ in before}
    updates = [update for storage, update in log.last_updates.items() if storage not in restored]
    if updates:
        with unobserved(), launching(log=None):
            after = [(tensor, tensor.clone()) for tensor in tensors.values()]
            restore_values(before)
            launch()
            is_repeatable = all(same_values(*pair) for pair in after)
            restore_values(after)
        if not is_repeatable:
            kernel, (name, line) = tuner.base_fn.__name__, updates[0]
            claim = f"`{kernel}` is autotuned, and updates `{name}` in place"
            log.add_hazard(Hazard("update", kernel, line, claim, _TIMED_AGAIN))
    return result
