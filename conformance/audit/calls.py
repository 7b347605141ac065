"""What a recording holds: kernels, their calls in groups, and a few calls of each group."""

import enum
import inspect
import math
import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from conformance.audit.copies import copied, is_readable, sample, size_of
from conformance.boundary import Stage, users_code
from conformance.devices import device_among
from conformance.dtypes import ALL, REAL, roundoff
from conformance.execution.isolation import isolated
from conformance.subclasses import is_opaque
from conformance.trees import Tensors, leaves, map_leaves, output_tensors, tensors_among

MOST_GROUPS = 8  # of one kernel
MOST_KEPT = 4  # calls of one group
_MAGNITUDE_STEP = 16  # calls whose largest entries are further apart count as different
_BY_VALUE = (bool, int, float, str, enum.Enum, torch.dtype, type(None))


class Cell(NamedTuple):
    """What one result is about."""

    name: str
    device: str
    dtype: torch.dtype

    @classmethod
    def of(cls, name: str, tensors: list[torch.Tensor]) -> "Cell":
        dtypes = [each.dtype for each in tensors if each.requires_grad and each.dtype in ALL]
        return cls(name, device_among(tensors), max(dtypes, key=roundoff, default=torch.float32))


class Caller(NamedTuple):
    root: str = ""  # the class of the outermost module
    path: str = ""  # from there to the module that makes the call


@dataclass
class Call:
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    autocast: torch.dtype | None
    caller: Caller
    traits: frozenset[Hashable] = frozenset()
    size: int = 0  # bytes held
    is_packed: bool = False  # hooks stored what it saved, perhaps in a narrower dtype
    training: dict[torch.nn.Module, bool] = field(default_factory=dict)  # of a model's modules
    node: "weakref.ref[Any] | None" = None  # until its backward has run
    outputs: Tensors = field(default_factory=dict)  # samples
    cotangents: Tensors = field(default_factory=dict)
    # What its backward returned in the step, by position among the tensors of its arguments.
    gradients: dict[int, torch.Tensor] = field(default_factory=dict)

    @property
    def is_complete(self) -> bool:
        return self.node is None

    def cloned_arguments(self) -> Any:
        """`args` and `kwargs` for a run that may write to them."""

        def cloned(_: str, leaf: Any) -> Any:
            return leaf.clone() if torch.is_tensor(leaf) and not is_opaque(leaf) else leaf

        return map_leaves(cloned, (self.args, self.kwargs))

    def repeat(self, device: str) -> None:
        """Its forward and backward, on copies."""
        with isolated(device), users_code(Stage.FORWARD, device):
            args, kwargs = self.cloned_arguments()
            outputs = output_tensors(self.fn(*args, **kwargs))
            used = {outputs[name]: each.clone() for name, each in self.cotangents.items()}
            torch.autograd.backward([*used], [*used.values()])


@dataclass
class Group:
    """The calls that have the same options and the same kind of shapes."""

    kept: list[Call] = field(default_factory=list)
    callers: dict[Caller, None] = field(default_factory=dict)
    # Where what the forward saved had changed by the backward, by the saved tensor's name.
    overwritten: dict[str, list[Caller]] = field(default_factory=dict)

    def wants(self, traits: frozenset[Hashable]) -> bool:
        """Whether a call shows something that none of the kept ones does."""
        return len(self.kept) < MOST_KEPT and bool(
            traits.difference(*(e.traits for e in self.kept))
        )


@dataclass
class Kernel:
    place: str  # of its backward, as "file.py:12"
    groups: dict[Hashable, Group] = field(default_factory=dict)
    callers: dict[Caller, None] = field(default_factory=dict)
    backwards: int = 0
    builds_graph: bool = False  # the step differentiates its backward
    ungrouped: int = 0  # calls beyond the most groups
    unaffordable: int = 0  # calls that were wanted, and did not fit the memory budget
    # Where its backward overwrote a gradient that was waiting for another node, by that node.
    spoilt: dict[str, list[Caller]] = field(default_factory=dict)


@dataclass
class Unseen:
    """Hand-written code that cannot be called alone."""

    reason: str
    place: str = ""
    callers: dict[Caller, None] = field(default_factory=dict)


@dataclass
class Store:
    """The copies of the kept calls, within a budget of bytes."""

    budget: int
    held: int = 0

    def copy(self, call: Call, tree: Any) -> Any:
        """None if there is no room."""
        if self.held + (size := size_of(tree)) <= self.budget:
            with suppress(torch.OutOfMemoryError):
                copy = copied(tree)
                self.held, call.size = self.held + size, call.size + size
                return copy
        return None

    def drop(self, group: Group, call: Call) -> None:
        group.kept = [each for each in group.kept if each is not call]
        self.held -= call.size


def group_key(arguments: Any, autocast: torch.dtype | None) -> Hashable:
    return autocast, *((name, kind_of_argument(each)) for name, each in leaves(arguments))


def kind_of_argument(value: Any) -> Hashable:
    if inspect.isroutine(value):
        return getattr(value, "__code__", value.__qualname__)
    if not isinstance(value, torch.Tensor):
        return repr(value) if isinstance(value, _BY_VALUE) else type(value).__qualname__
    extents = tuple(n if n < 2 else "odd" if n % 2 else "even" for n in value.shape)
    is_contiguous = value.layout == torch.strided and value.is_contiguous()
    return value.dtype, value.device, value.requires_grad, is_contiguous, extents


def traits_of(arguments: Any) -> frozenset[Hashable]:
    """What tells the calls of a group apart: their shapes, signs, magnitudes and settings."""
    tensors = tensors_among(arguments)
    traits: set[Hashable] = {tuple(each.shape for each in tensors)}
    peak = 0.0
    for position, each in enumerate(tensors):
        if each.dtype in REAL and is_readable(each) and each.numel():
            low, high = torch.stack(sample(each).aminmax()).tolist()
            traits |= {(position, sign) for sign in (-1, 1) if max(sign * low, sign * high) > 0}
            if low == high and not each.requires_grad:  # an option, passed as a tensor
                traits.add((position, str(low)))
            peak = max([peak, *filter(math.isfinite, (-low, high))])
    return frozenset({*traits, math.floor(math.log(max(peak, 1.0), _MAGNITUDE_STEP))})


def variables(call: Call) -> int:
    return sum(each.requires_grad for each in tensors_among((call.args, call.kwargs)))


def generality(call: Call) -> tuple[int, ...]:
    """The engine keeps an example's signs, and links its equal extents."""
    tensors = tensors_among((call.args, call.kwargs))
    extents = {n for each in tensors for n in each.shape if n > 1}
    return variables(call), len(call.traits), len(extents), -call.size
