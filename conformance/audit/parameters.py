"""Naming the tensors that gradients accumulate in.

A sharded model has several tensors for one parameter, which take turns in one place of a module.
So a parameter is known by that place.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from conformance.audit.callers import Callers
from conformance.audit.recorded_calls import numbered
from conformance.audit.step_records import GradientRecord


@dataclass(eq=False)
class Leaf:
    """A parameter, or any other tensor that has got a gradient."""

    name: str = ""  # the model, a dot, and the path in it; other tensors have none
    bit: int = 0  # a set of named leaves is an integer, in which this is its bit
    gradient: GradientRecord = field(default_factory=GradientRecord)
    is_placed: bool = False  # it has been found in a module
    arrival: int = 0  # its first gradient was the n-th of all; 0 if it has had none
    steps: int = 0  # of an optimizer that holds it


class Leaves:
    """The `Leaf` of each tensor. It keeps no tensor and no module alive."""

    def __init__(self, callers: Callers) -> None:
        self.named: list[Leaf] = []
        self._callers = callers
        self._by_tensor: Any = WeakIdKeyDictionary()
        self._by_place: Any = WeakIdKeyDictionary()  # by module, and then by attribute
        self._counts: Counter[str] = Counter()
        self._version = 0  # that of the callers, at the latest search

    def known(self, tensor: torch.Tensor) -> Leaf | None:
        return self._by_tensor.get(tensor)

    def of(self, tensor: torch.Tensor, is_trained: bool = False) -> Leaf:
        """Return a tensor's leaf. It is named if it is a parameter, or an optimizer holds it."""
        is_trained |= isinstance(tensor, nn.Parameter)
        if is_trained and (tensor not in self._by_tensor or self._version != self._callers.version):
            self._search_modules()
        leaf: Leaf = self._by_tensor.get(tensor) or self._by_tensor.setdefault(tensor, Leaf())
        if is_trained and not leaf.name:
            self._name(leaf, f"a tensor of shape {tuple(tensor.shape)}")
        return leaf

    def _search_modules(self) -> None:
        """Give each parameter of the known modules the leaf of its place."""
        self._version = self._callers.version
        for module, caller in self._callers.known():
            places = self._by_place.setdefault(module, {})
            for key, tensor in module._parameters.items():
                if tensor is None or not tensor.requires_grad:
                    continue
                leaf = self._by_tensor.get(tensor) or places.get(key) or Leaf()
                # One that was met as it was initialised had no model yet.
                if not (leaf.is_placed or leaf.arrival or leaf.steps):
                    self._name(leaf, caller.name(key))
                    leaf.is_placed = True
                self._by_tensor[tensor] = places[key] = leaf

    def _name(self, leaf: Leaf, name: str) -> None:
        leaf.name = numbered(name, self._counts)
        if not leaf.bit:
            leaf.bit = 1 << len(self.named)
            self.named.append(leaf)
