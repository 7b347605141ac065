"""Random generators that modules keep for themselves. Each call must draw the same from them."""

import copy
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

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
