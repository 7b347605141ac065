"""Leaving the caller's objects, random state and torch settings as they were.

`SavedState` restores objects and tensors. `isolated` adds the random state and the settings.
"""

import copy
import inspect
import logging
import pickle
import random
import threading
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from operator import is_
from typing import Any

import numpy as np
import torch
from torch.nn import Module

from conformance.devices import made_current, random_states, random_states_kept, seed_device
from conformance.execution.dispatch import compiled_or_refused, is_plain
from conformance.execution.function import same_values
from conformance.generator.floats import examples_summarised_once
from conformance.trees import tensors_among

# Each check holds this, since it sets random states, warning filters and parameters that all
# threads share.
ONE_AT_A_TIME = threading.RLock()
_GENERATORS = (torch.Generator, np.random.RandomState, np.random.Generator, random.Random)
_DEPTH = 6  # of the attributes and containers in which objects are looked for


@contextmanager
def isolated(device: str, modules: Iterable[Module] = ()) -> Iterator[None]:
    """Run the block under the settings that a check needs, and then restore the caller's state."""
    with ExitStack() as stack:
        stack.enter_context(random_states_kept(device))
        stack.enter_context(made_current(device))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(modules_kept(modules))
        stack.enter_context(examples_summarised_once())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autograd.set_detect_anomaly(False))  # it turns NaN into a refusal
        stack.enter_context(compiled_or_refused())
        # Torch's test helpers forbid setting `torch.backends`.
        stack.enter_context(torch.backends.__allow_nonbracketed_mutation())
        # Odd inputs make kernels warn, and under `-W error` a warning would pass for a refusal.
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        # DTensor logs a whole traceback for each shape that it refuses.
        logger = logging.getLogger("torch._subclasses.fake_tensor")
        stack.callback(setattr, logger, "disabled", logger.disabled)
        logger.disabled = True
        stack.enter_context(np.errstate(all="ignore"))
        yield


class SavedState:
    """A snapshot of the user's state, which is restored at the end of a `with` block.

    Of `objects` it saves every attribute, and the items of the containers among them.
    Of `holders` it saves only which tensors their attributes name, and leaves the rest to change.
    Of `tensors` it saves the values, those of attributes such as `main_grad`, and `.grad`, which
    is None inside the block.
    """

    def __init__(
        self,
        objects: Iterable[object] = (),
        *,
        holders: Iterable[object] = (),
        tensors: Sequence[torch.Tensor] = (),
    ) -> None:
        containers = (live for owner in objects for live in _containers_within(vars(owner)))
        self._containers = [(live, _contents(live)) for live in containers]
        self._bindings = [(vars(holder), _tensor_attributes(holder)) for holder in holders]
        attached = [value for tensor in tensors for value in _tensor_attributes(tensor).values()]
        self._values = [
            (tensor, tensor.detach().clone()) for tensor in filter(is_plain, [*tensors, *attached])
        ]
        self._gradients = {tensor: tensor.grad for tensor in tensors if tensor.is_leaf}

    def __enter__(self) -> None:
        for tensor in self._gradients:
            tensor.grad = None

    def __exit__(self, *error: object) -> None:
        self.restore()

    def restore(self) -> None:
        for live, saved in self._containers:
            _restore_contents(live, saved)
        for attributes, tensors in self._bindings:
            attributes.update(tensors)
        restore_values(self._values)
        for tensor, gradient in self._gradients.items():
            tensor.grad = gradient


def _containers_within(container: Any, depth: int = _DEPTH) -> Iterator[Any]:
    """Yield a list, dict, set or deque, and those that are nested in it."""
    yield container
    for item in container.values() if isinstance(container, dict) else container:
        if depth and isinstance(item, (list, dict, set, deque)):
            yield from _containers_within(item, depth - 1)


def _contents(container: Any) -> list[Any]:
    """Return the items of a container. For a dict, they are its keys and values in turn."""
    return list(chain(*container.items()) if isinstance(container, dict) else container)


def _restore_contents(container: Any, saved: list[Any]) -> None:
    """Refill a container, but only if it has changed, since a frozen one would raise."""
    contents = _contents(container)
    if len(contents) == len(saved) and all(map(is_, contents, saved)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(saved[::2], saved[1::2], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(saved)
    else:
        container.extend(saved)


def restore_values(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Give each tensor the values of its copy, unseen by autograd, if it has lost them."""
    for tensor, saved in pairs:
        if not same_values(tensor, saved):
            tensor.data.resize_as_(saved).copy_(saved)


def _tensor_attributes(owner: object) -> dict[str, torch.Tensor]:
    return {name: value for name, value in vars(owner).items() if isinstance(value, torch.Tensor)}


def _modules_within(roots: Iterable[Module]) -> list[Module]:
    return list(dict.fromkeys(module for root in roots for module in root.modules()))


def objects_within(value: Any, depth: int = _DEPTH) -> Iterator[object]:
    """Yield the plain objects in a value, such as a cache of keys among a call's arguments."""
    is_code = inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value)
    if is_code or not depth or isinstance(value, torch.Tensor | Module):
        return
    parts: list[Any] = []
    if getattr(value, "__dict__", None):
        yield value
        parts += vars(value).values()
    if isinstance(value, Mapping):
        parts += value.values()
    elif isinstance(value, list | tuple):
        parts += value
    for part in parts:
        yield from objects_within(part, depth - 1)


@contextmanager
def modules_kept(roots: Iterable[Module]) -> Iterator[None]:
    """Undo what forwards do to these modules and their children, such as caching activations."""
    modules = _modules_within(roots)
    with SavedState(modules):
        for module in modules:
            _give_copies(module)
        yield


def _give_copies(module: Module) -> None:
    """Replace the generators and unregistered tensors of a module, which change in place."""
    for table, key in list(_own_generators(module)):
        generator = table[key]
        is_torchs = isinstance(generator, torch.Generator)
        table[key] = generator.clone_state() if is_torchs else copy.deepcopy(generator)
    for name, tensor in _tensor_attributes(module).items():
        if not tensor.requires_grad:
            vars(module)[name] = tensor.clone()


class StackedActivations:
    """The tensors that modules push onto lists for a backward, which most of our forwards lack."""

    def __init__(self, roots: Iterable[Module]) -> None:
        self._saved = [
            (module, _count_listed_tensors(module), SavedState([module]))
            for module in _modules_within(roots)
        ]

    def clear(self) -> bool:
        """Restore each module whose lists have gained tensors, and return whether any had."""
        has_cleared = False
        for module, count, state in self._saved:
            if _count_listed_tensors(module) > count:
                state.restore()
                _give_copies(module)
                has_cleared = True
        return has_cleared


def _count_listed_tensors(module: Module) -> int:
    return len(tensors_among([value for value in vars(module).values() if type(value) is list]))


def set_training(flags: Mapping[Module, bool]) -> dict[Module, bool]:
    """Set each module's `training`, and return the earlier flags.

    A module's own `train` is not called, since it may change the weights for good.
    """
    earlier = {module: module.training for module in flags}
    for module, flag in flags.items():
        if earlier[module] != flag:  # setting a module's attribute is slow
            module.training = flag
    return earlier


@contextmanager
def training_as(flags: Mapping[Module, bool]) -> Iterator[None]:
    earlier = set_training(flags)
    try:
        yield
    finally:
        set_training(earlier)


def seed_generators(seed: int, device: str) -> None:
    """Seed the global generators of torch, Python, NumPy and the device."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    seed_device(seed, device)


def generator_state(device: str) -> tuple[object, ...]:
    """Return a value that changes whenever one of the global generators draws a number."""
    torchs = (state.tolist() for state in random_states(device))
    return random.getstate(), pickle.dumps(np.random.get_state()), *torchs


def held_generators(roots: Iterable[Module]) -> Iterator[tuple[dict[Any, Any], Any]]:
    """Yield the table that holds each generator of these modules, and its key there."""
    for module in _modules_within(roots):
        yield from _own_generators(module)


def _own_generators(module: Module) -> Iterator[tuple[dict[Any, Any], Any]]:
    # A module often keeps one for each device, in a dict.
    dicts = [value for value in vars(module).values() if type(value) is dict]
    for table in (vars(module), *dicts):
        yield from ((table, key) for key, value in table.items() if type(value) in _GENERATORS)


def reseed(generator: Any, seed: int) -> None:
    """Seed a generator of torch, NumPy or Python."""
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        bits: Any = generator.bit_generator
        bits.state = type(bits)(seed).state
    else:
        generator.seed(seed)
