"""Leaving the objects of a recorded call, such as a cache of keys and values, as they are."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch

from conformance.execution.isolation import attributes_kept

_DEPTH = 6  # of attributes and containers


def objects_kept(arguments: Any) -> AbstractContextManager[None]:
    return attributes_kept({id(each): each for each in _objects(arguments, _DEPTH)}.values())


def _objects(value: Any, depth: int) -> Iterator[Any]:
    is_code = inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value)
    if is_code or not depth or isinstance(value, torch.Tensor | torch.nn.Module):
        return
    if has_attributes := bool(getattr(value, "__dict__", None)):
        yield value
    parts = [*vars(value).values()] if has_attributes else []
    parts += value.values() if isinstance(value, Mapping) else []
    parts += value if isinstance(value, list | tuple) else []
    for each in parts:
        yield from _objects(each, depth - 1)
