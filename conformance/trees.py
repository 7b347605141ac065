"""Nested arguments and outputs, whose leaves are named as in Python: `qkv[0]`, `output.lse`.

Unlike torch's pytrees, these include any dataclass or mapping without its being registered.
"""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from conformance.declaration.specs import Spec

Tensors = dict[str, torch.Tensor]
_LEAVES = (torch.Tensor, Spec, int, float, str, torch.Size, type, torch.nn.Module)


def _children(tree: Any, name: str) -> dict[Any, tuple[str, Any]] | None:
    """Return the name and the value of each child by its key, or None for a leaf."""
    if tree is None or isinstance(tree, _LEAVES):
        return None
    dot = f"{name}." if name else ""
    if isinstance(tree, list | tuple):
        return {index: (f"{name}[{index}]", item) for index, item in enumerate(tree)}
    if isinstance(tree, Mapping):
        return {key: (f"{dot}{key}", item) for key, item in tree.items()}
    if dataclasses.is_dataclass(tree):
        keys = [field.name for field in dataclasses.fields(tree) if hasattr(tree, field.name)]
        return {key: (f"{dot}{key}", getattr(tree, key)) for key in keys}
    return None


def leaves(tree: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each leaf with its name, which begins with `name`."""
    children = _children(tree, name)
    if children is None:
        yield name, tree
    else:
        for child_name, child in children.values():
            yield from leaves(child, child_name)


def map_leaves(function: Callable[[str, Any], Any], tree: Any, name: str = "") -> Any:
    """Return a copy of the tree with each leaf replaced by `function(its name, leaf)`."""
    children = _children(tree, name)
    if children is None:
        return function(name, tree)
    mapped = {key: map_leaves(function, child, path) for key, (path, child) in children.items()}
    is_unchanged = all(mapped[key] is child for key, (_, child) in children.items())
    if is_unchanged and type(tree) not in (list, dict):
        return tree  # a class of the user's may have its own way to be built
    if isinstance(tree, list | tuple):
        return getattr(tree, "_make", type(tree))(list(mapped.values()))
    if isinstance(tree, Mapping) and not isinstance(tree, dict | UserDict):
        return mapped
    rebuilt = copy.copy(tree)
    for key, value in mapped.items():
        if isinstance(rebuilt, dict | UserDict):
            rebuilt[key] = value
        else:
            object.__setattr__(rebuilt, key, value)
    return rebuilt


def map_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    """Return a copy of the tree with each tensor replaced by `function(tensor)`."""
    return map_leaves(lambda _, leaf: function(leaf) if torch.is_tensor(leaf) else leaf, tree)


def tensors_among(tree: Any) -> list[torch.Tensor]:
    """Return the leaves that are tensors."""
    return [leaf for _, leaf in leaves(tree) if isinstance(leaf, torch.Tensor)]


def output_tensors(output: Any) -> Tensors:
    """Return the tensors in what a kernel returned, by names such as `output[0]`."""
    return {name: leaf for name, leaf in leaves(output, "output") if isinstance(leaf, torch.Tensor)}
