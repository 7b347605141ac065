"""Leaving the caller's random state, modules and torch settings as they were."""

import copy
import logging
import random
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from conformance.devices import made_current, random_states, random_states_kept, seed_device
from conformance.execution.dispatch import compiled_or_refused, flags_unfrozen, is_plain
from conformance.trees import leaves

_KINDS = (torch.Generator, np.random.RandomState, np.random.Generator, random.Random)


def held_generators(roots: Iterable[torch.nn.Module]) -> Iterator[tuple[dict[Any, Any], Any]]:
    """The table that holds each, and its key there. One for each device is often in a dict."""
    for attributes in (vars(each) for root in roots for each in root.modules()):
        for table in (attributes, *(each for each in attributes.values() if type(each) is dict)):
            yield from ((table, key) for key, each in table.items() if type(each) in _KINDS)


def copied(generator: Any) -> Any:
    is_torch = isinstance(generator, torch.Generator)
    return generator.clone_state() if is_torch else copy.deepcopy(generator)


def reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        bits: Any = generator.bit_generator
        bits.state = type(bits)(seed).state
    else:
        generator.seed(seed)


# Held by each check. It sets random states, warning filters and parameters that all threads share.
ONE_AT_A_TIME = threading.RLock()


def seed_generators(seed: int, device: str) -> None:
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    seed_device(seed, device)


def generator_state(device: str) -> tuple[object, ...]:
    """Equal before and after a call only if the call drew no random numbers."""
    states = (each.tolist() for each in random_states(device))
    return random.getstate(), repr(np.random.get_state()), *states


@contextmanager
def isolated(device: str, modules: Iterable[torch.nn.Module] = ()) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(random_states_kept(device))
        stack.enter_context(made_current(device))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(modules_kept(modules))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autograd.set_detect_anomaly(False))  # it turns NaN into a refusal
        stack.enter_context(compiled_or_refused())
        stack.enter_context(flags_unfrozen())
        # Odd inputs make kernels warn, and under `-W error` a warning would pass for a refusal.
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        # DTensor logs a whole traceback for each shape that it refuses.
        logger = logging.getLogger("torch._subclasses.fake_tensor")
        stack.callback(setattr, logger, "disabled", logger.disabled)
        logger.disabled = True
        stack.enter_context(np.errstate(all="ignore"))
        yield


@contextmanager
def modules_kept(roots: Iterable[torch.nn.Module]) -> Iterator[None]:
    """Their forwards work on copies of their generators, and of their unregistered tensors."""
    roots = list(roots)
    modules = list(dict.fromkeys(each for root in roots for each in root.modules()))
    with attributes_kept(modules):
        for table, key in list(held_generators(roots)):
            table[key] = copied(table[key])
        for attributes in map(vars, modules):
            for name, value in attributes.items():
                if isinstance(value, torch.Tensor) and not value.requires_grad:
                    attributes[name] = value.clone()
        yield


@contextmanager
def training_as(flags: Mapping[torch.nn.Module, bool]) -> Iterator[None]:
    """The flags alone are set, since a module's own `train` may change its weights for good."""
    before = {module: module.training for module in flags}
    try:
        for module, flag in flags.items():
            module.training = flag
        yield
    finally:
        for module, flag in before.items():
            module.training = flag


def in_mode(
    roots: Iterable[torch.nn.Module], training: bool | None
) -> AbstractContextManager[None]:
    roots = () if training is None else roots
    return training_as({module: bool(training) for root in roots for module in root.modules()})


@contextmanager
def attributes_kept(modules: Iterable[object]) -> Iterator[None]:
    """Undo what forwards do to the attributes of these modules, such as caching activations."""
    saved = [(vars(module), dict(vars(module))) for module in modules]
    containers: list[tuple[Any, Any]] = [
        (value, copy.copy(value))
        for _, attributes in saved
        for value in attributes.values()
        if isinstance(value, list | dict | set)
    ]
    try:
        yield
    finally:
        for live, before in [*saved, *containers]:
            live.clear()
            (live.extend if isinstance(live, list) else live.update)(before)


def restore_values(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Give each tensor the values of its copy, unseen by autograd, if it has lost them."""
    for tensor, before in pairs:
        if not torch.equal(tensor, before):
            tensor.data.resize_as_(before).copy_(before)


@contextmanager
def tensors_kept(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """Put back their values and `.grad`, and the values of attributes such as `main_grad`."""
    attributes = [v for each in tensors for v in vars(each).values() if isinstance(v, torch.Tensor)]
    values = [(each, each.detach().clone()) for each in filter(is_plain, [*tensors, *attributes])]
    gradients = {each: each.grad for each in tensors if each.is_leaf}
    for tensor in gradients:
        tensor.grad = None
    try:
        yield
    finally:
        restore_values(values)
        for tensor, gradient in gradients.items():
            tensor.grad = gradient


@contextmanager
def bindings_kept(holders: Iterable[object]) -> Iterator[None]:
    """Undo `self.mean = ...` on objects that are no modules."""
    saved = [
        (vars(holder), name, value)
        for holder in holders
        for name, value in vars(holder).items()
        if isinstance(value, torch.Tensor)
    ]
    try:
        yield
    finally:
        for attributes, name, value in saved:
            attributes[name] = value


class Leftovers:
    """What modules have stacked up for backwards that never came, since most of ours do not."""

    def __init__(self, roots: Iterable[torch.nn.Module]) -> None:
        self._saved = [
            (vars(m), _with_own_lists(vars(m))) for root in roots for m in root.modules()
        ]

    def clear(self) -> bool:
        """Put each module that has some back as it was. Returns whether one had."""
        stacked = [(live, old) for live, old in self._saved if _listed(live) > _listed(old)]
        for live, old in stacked:
            live.clear()
            live.update(_with_own_lists(old))
        return bool(stacked)


def _with_own_lists(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: each[:] if type(each) is list else each for name, each in attributes.items()}


def _listed(attributes: dict[str, Any]) -> int:
    lists = [each for each in attributes.values() if type(each) is list]
    return sum(isinstance(leaf, torch.Tensor) for _, leaf in leaves(lists))
