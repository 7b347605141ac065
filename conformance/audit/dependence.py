"""Following which parameters each value depends on, also where autograd does not."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from conformance.audit.parameters import Leaf, Leaves
from conformance.audit.samples import local_part
from conformance.audit.step_records import LostTerm
from conformance.dtypes import is_inexact
from conformance.execution.dispatch import is_ordinary, storage_of
from conformance.execution.graph import leaves_behind, node_of

_SUMS = frozenset("add radd iadd sub rsub isub stack".split())
_SCALINGS = frozenset("mul rmul imul div truediv itruediv".split())
_LINEAR = _SUMS | frozenset("neg sum mean to float double clone view reshape squeeze".split())
# These take only a shape, a dtype or a device from their other tensor.
_READING_THE_FIRST = frozenset("to type_as expand_as view_as reshape_as".split())
_MOST_NUMBERS = 32  # that are remembered, of those that `item` gave and of a scalar's ancestors


@dataclass(eq=False)
class Lineage:
    """Where the values in one storage come from. Sets of parameters are bits."""

    followed: int = 0  # the parameters to which autograd leads from a tensor that is in its graph
    cuts: dict[str, int] = field(default_factory=dict)  # other ones, by the line that cut them off
    detached_at: str = ""  # the line that has made a view of it outside the graph
    gradient_of: Leaf | None = None
    # The rest is only for a scalar. It has a token for itself and each scalar that it comes from.
    scalars: frozenset[object] = frozenset()
    # Those of its addends that have left autograd, each with its own `scalars`.
    lost: tuple[tuple[LostTerm, frozenset[object]], ...] = ()

    @property
    def parameters(self) -> int:
        bits = self.followed
        for cut in self.cuts.values():
            bits |= cut
        return bits

    @property
    def lost_terms(self) -> list[LostTerm]:
        """Return the addends without a gradient, apart from those that cancel one which has it."""
        return [term for term, scalars in self.lost if self.scalars.isdisjoint(scalars)]


class Dependence:
    """The lineage of every storage that has some."""

    def __init__(self, leaves: Leaves) -> None:
        self.detaching_lines: set[str] = set()  # outside any module
        self._leaves = leaves
        self._lineages: weakref.WeakKeyDictionary[Any, Lineage] = weakref.WeakKeyDictionary()
        self._numbers: dict[float, Lineage] = {}  # a float from `item` is known only by its value

    def of(self, tensor: torch.Tensor) -> Lineage | None:
        if isinstance(tensor, nn.Parameter):
            return Lineage(self._leaves.of(tensor).bit) if tensor.requires_grad else None
        local = _local(tensor)
        return None if local is None else self._lineages.get(local.untyped_storage())

    def mark_gradient(self, gradient: torch.Tensor, leaf: Leaf) -> None:
        if (local := _local(gradient)) is not None:
            self._lineages[local.untyped_storage()] = Lineage(gradient_of=leaf)

    def add_call(
        self, name: str, given: Sequence[Any], results: Sequence[Any], line: str, in_module: bool
    ) -> None:
        """Give each result of a call the lineage of its arguments. `__add__` is named "add"."""
        if name == "broadcast_tensors" and len(results) > 1:
            for value, result in zip(given, results, strict=True):
                self.add_call(name, [value], [result], line, in_module)
            return
        sources: list[tuple[Any, Lineage]] = []
        for value in given[:1] if name in _READING_THE_FIRST else given:
            if isinstance(value, torch.Tensor) and (lineage := self.of(value)):
                sources.append((value, lineage))
            elif type(value) is float and value in self._numbers:
                sources.append((value, self._numbers[value]))
        for result in results if sources else ():
            if type(result) is float and not result.is_integer():
                self._numbers[result] = _joined(name, sources, result, line)
                if len(self._numbers) > _MOST_NUMBERS:
                    del self._numbers[next(iter(self._numbers))]
            elif isinstance(result, torch.Tensor) and is_inexact(result.dtype):
                self._add_result(name, sources, result, line, in_module)

    def narrow_to_graph(self, derivatives: Sequence[Any]) -> None:
        """Drop the parameters that differentiating has removed, as it does a final bias."""
        for tensor in filter(_is_followed, derivatives):
            if lineage := self.of(tensor):
                reached = map(self._leaves.known, leaves_behind([tensor]))
                lineage.followed &= sum({leaf.bit for leaf in reached if leaf})

    def add_function(self, given: list[torch.Tensor], outputs: Sequence[Any]) -> None:
        """Join the outputs of a Function to its inputs, whatever its forward has done with them."""
        lineages = [(tensor, lineage) for tensor in given if (lineage := self.of(tensor))]
        for output in filter(torch.is_tensor, outputs):
            if is_inexact(output.dtype) and (local := _local(output)) is not None:
                inner = self._lineages.get(local.untyped_storage()) or Lineage()
                joined = Lineage(inner.parameters, scalars=inner.scalars)
                for tensor, lineage in lineages:
                    joined.followed |= lineage.followed if _is_followed(tensor) else 0
                    joined.cuts |= lineage.cuts
                    joined.scalars |= lineage.scalars
                self._lineages[local.untyped_storage()] = joined

    def _add_result(
        self,
        name: str,
        sources: list[tuple[Any, Lineage]],
        result: torch.Tensor,
        line: str,
        in_module: bool,
    ) -> None:
        if isinstance(result, nn.Parameter) or (local := _local(result)) is None:
            return
        first, lineage = sources[0]
        base = _local(first) if len(sources) == 1 and isinstance(first, torch.Tensor) else None
        if base is not None and storage_of(base) == storage_of(local):  # the result is a view
            if _is_followed(first) and not _is_followed(result):
                lineage.detached_at = line
                if not in_module and name in ("detach", "data"):
                    self.detaching_lines.add(line)
        else:
            lineage = _joined(name, sources, result, line)
        self._lineages[local.untyped_storage()] = lineage


def _local(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return the plain tensor that holds a tensor's values on this rank, if there is one."""
    local = local_part(tensor)
    return local if is_ordinary(local) else None


def _is_followed(value: Any) -> bool:
    """Return whether it is a parameter, or a tensor with a history in autograd."""
    is_tensor = isinstance(value, torch.Tensor)
    return is_tensor and (node_of(value) is not None or isinstance(value, nn.Parameter))


def _is_scalar(value: Any) -> bool:
    return not isinstance(value, torch.Tensor) or value.numel() == 1


def _joined(name: str, sources: list[tuple[Any, Lineage]], result: Any, line: str) -> Lineage:
    """Return the lineage of a result that was computed from these values."""
    joined, has_graph = Lineage(), _is_followed(result)
    for value, lineage in sources:
        cuts = lineage.cuts
        if has_graph and _is_followed(value):
            joined.followed |= lineage.followed
        elif lineage.followed:
            place = line if _is_followed(value) else lineage.detached_at or line
            cuts = cuts | {place: cuts.get(place, 0) | lineage.followed}
        for place, bits in cuts.items():
            joined.cuts[place] = joined.cuts.get(place, 0) | bits
        joined.gradient_of = lineage.gradient_of if value is result else joined.gradient_of
    if _is_scalar(result) or name in _LINEAR:
        _add_terms(joined, name, sources, has_graph, line)
    return joined


def _add_terms(
    joined: Lineage, name: str, sources: list[tuple[Any, Lineage]], has_graph: bool, line: str
) -> None:
    """Note in a result's lineage the scalars that it comes from, and those that it merely adds."""
    followed = [lineage for value, lineage in sources if _is_followed(value)]
    is_linear = name in _LINEAR or (name in _SCALINGS and len(followed) == 1)
    ancestors = followed if has_graph else [lineage for _, lineage in sources]
    scalars = frozenset().union(*(lineage.scalars for lineage in ancestors))
    joined.scalars = scalars | {object()} if len(scalars) < _MOST_NUMBERS else scalars
    if not (has_graph and is_linear):
        return
    lost = [term for lineage in followed for term in lineage.lost]
    if name in _SUMS and all(_is_scalar(value) for value, _ in sources):
        for value, lineage in sources:
            if not _is_followed(value) and lineage.parameters:
                place = lineage.detached_at or next(reversed(lineage.cuts), line)
                lost.append((LostTerm(place, lineage.parameters), lineage.scalars))
    joined.lost = tuple(lost[:_MOST_NUMBERS])
