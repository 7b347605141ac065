"""What a recording holds: kernels, their calls in groups, and copies of a few of each group."""

import enum
import inspect
import math
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from conformance.audit.samples import is_readable, sample
from conformance.boundary import Stage, users_code
from conformance.devices import autocast_to, device_among
from conformance.dtypes import ALL, REAL, roundoff
from conformance.errors import one_line
from conformance.execution.dispatch import is_ordinary, unobserved
from conformance.execution.isolation import isolated
from conformance.generator.layouts import memory_of, span_of
from conformance.inference.callables import parameters_behind
from conformance.subclasses import is_opaque
from conformance.trees import Tensors, leaves, map_tensors, output_tensors, tensors_among

MOST_GROUPS = 8  # of one kernel
_MOST_KEPT = 4  # calls of one group
_MAGNITUDE_STEP = 16  # calls whose largest entries are further apart count as different
_BY_VALUE = (bool, int, float, str, enum.Enum, torch.dtype, type(None))

Arguments = tuple[tuple[Any, ...], dict[str, Any]]  # `args` and `kwargs`
Usage = tuple[str, Hashable]  # a way to use a kernel, after the name of the check that tests it


class AuditKey(NamedTuple):
    """What one result is about: a kernel or a module, on one device, in one dtype."""

    name: str
    device: str
    dtype: torch.dtype

    @classmethod
    def of(cls, name: str, tensors: list[torch.Tensor]) -> "AuditKey":
        """Return the key of a call with these tensors. Its dtype is their narrowest."""
        dtypes = [
            tensor.dtype for tensor in tensors if tensor.requires_grad and tensor.dtype in ALL
        ]
        return cls(name, device_among(tensors), max(dtypes, key=roundoff, default=torch.float32))


class Caller(NamedTuple):
    """The module that makes a call. Both texts are empty for a call outside any module."""

    root: str = ""  # the class of the outermost module
    path: str = ""  # from there to the module that makes the call

    def name(self, attribute: str = "") -> str:
        """Return the dotted name of the module, or of this attribute, from its model's class on."""
        return ".".join(filter(None, [self.root, self.path, attribute]))


@dataclass
class RecordedCall:
    """A copy of one call of a kernel or a module, and of what its backward got and returned."""

    fn: Callable[..., Any]
    arguments: Arguments
    autocast: torch.dtype | None
    caller: Caller
    traits: frozenset[Hashable] = frozenset()
    usages: frozenset[Usage] = frozenset()  # known once its backward has begun
    size: int = 0  # bytes held
    is_packed: bool = False  # hooks stored what it saved, perhaps in a narrower dtype
    training: dict[torch.nn.Module, bool] = field(default_factory=dict)  # of a model's modules
    node: "weakref.ref[Any] | None" = None  # until its backward has run
    output_samples: Tensors = field(default_factory=dict)
    cotangents: Tensors = field(default_factory=dict)
    # What its backward returned in the step, by position among the tensors of its arguments.
    gradients: dict[int, torch.Tensor] = field(default_factory=dict)

    @property
    def variable_count(self) -> int:
        return sum(tensor.requires_grad for tensor in tensors_among(self.arguments))

    @property
    def generality(self) -> tuple[int, ...]:
        """Return a rank that is higher where a search around this call would cover more.

        The search keeps an example's signs, and keeps its equal extents equal.
        """
        tensors = tensors_among(self.arguments)
        extents = {extent for tensor in tensors for extent in tensor.shape if extent > 1}
        return self.variable_count, len(self.traits), len(extents), -self.size

    def tensor_names(self, positional: Sequence[str]) -> list[str]:
        """Return the name of each of its tensors. One that is passed twice goes by its first."""
        args, kwargs = self.arguments
        arguments = dict(zip(positional, args, strict=True)) | kwargs
        names = {id(leaf): name for name, leaf in reversed([*leaves(arguments)])}
        return [names[id(tensor)] for tensor in tensors_among(self.arguments)]

    def cloned_arguments(self) -> Any:
        """Return `args` and `kwargs` for a run that may write to them."""
        return _map_copyable(torch.clone, self.arguments)

    def repeat(self, device: str) -> None:
        """Run its forward and backward again, on copies."""
        with isolated(device), users_code(Stage.FORWARD, device):
            args, kwargs = self.cloned_arguments()
            with autocast_to(self.autocast, device):
                outputs = output_tensors(self.fn(*args, **kwargs))
            used = {outputs[name]: cotangent.clone() for name, cotangent in self.cotangents.items()}
            torch.autograd.backward([*used], [*used.values()])


@dataclass(eq=False)
class CallGroup:
    """The calls that have the same options and the same kind of shapes."""

    kept: list[RecordedCall] = field(default_factory=list)
    callers: dict[Caller, None] = field(default_factory=dict)
    # By the name of a saved tensor, the callers for which it had changed before the backward.
    overwritten_saves: dict[str, list[Caller]] = field(default_factory=dict)

    @property
    def complete_calls(self) -> list[RecordedCall]:
        return [call for call in self.kept if call.node is None]

    def wants(self, traits: frozenset[Hashable]) -> bool:
        """Return whether there is room for a call, and it has a trait that no kept one has."""
        new_traits = traits.difference(*(call.traits | call.usages for call in self.kept))
        return len(self.kept) < _MOST_KEPT and bool(new_traits)


@dataclass
class RecordedKernel:
    """The calls of one kernel, on one device, in one dtype."""

    place: str  # of its backward, as "file.py:12"
    groups: dict[Hashable, CallGroup] = field(default_factory=dict)
    callers: dict[Caller, None] = field(default_factory=dict)
    # Those of every call whose backward has run, kept or not.
    usages: dict[Caller, frozenset[Usage]] = field(default_factory=dict)
    is_differentiated_twice: bool = False  # the step builds a graph of its backward
    ungrouped_calls: int = 0  # beyond the most groups
    calls_over_budget: int = 0  # that were wanted, and did not fit the memory budget
    # By the name of another node, the callers for which it overwrote that node's cotangent.
    overwritten_gradients: dict[str, list[Caller]] = field(default_factory=dict)
    # The positions of the tensors that outlive the step, and of those that a later call reads.
    lasting: set[int] = field(default_factory=set)
    reread: set[int] = field(default_factory=set)

    @property
    def complete_calls(self) -> list[RecordedCall]:
        return [call for group in self.groups.values() for call in group.complete_calls]

    @property
    def unsettled_checks(self) -> set[str]:
        """Return the checks of the usages that the step has, and that no kept call has."""
        kept = frozenset().union(*(call.usages for call in self.complete_calls))
        return {check for usages in self.usages.values() for check, _ in usages - kept}


@dataclass
class UncallableCode:
    """Hand-written code that cannot be called alone."""

    reason: str
    place: str = ""
    callers: dict[Caller, None] = field(default_factory=dict)


@dataclass
class CopyBudget:
    """The bytes that the copies of the kept calls may take, and those that they do take."""

    limit: int
    used: int = 0

    def copy(self, call: RecordedCall, tree: Any) -> Any:
        """Return a copy of the tree, charged to the call, or None if there is no room."""
        size = size_of(tree)
        if self.used + size <= self.limit:
            with suppress(torch.OutOfMemoryError):
                copy = copied(tree)
                self.used += size
                call.size += size
                return copy
        return None

    def drop(self, group: CallGroup, call: RecordedCall) -> None:
        group.kept = [other for other in group.kept if other is not call]
        self.used -= call.size


class RecordingErrors:
    """The errors that recording has met. They make the audit inconclusive, and spare the step."""

    def __init__(self) -> None:
        self.messages: dict[str, None] = {}
        self._lock = threading.RLock()  # steps may run on several threads

    @contextmanager
    def caught(self) -> Iterator[None]:
        """Run a block unseen by the step's dispatch modes, and only note any error."""
        try:
            with self._lock, unobserved():
                yield
        except Exception as error:  # it reads objects of the user's, which may do anything
            self.messages[one_line(error)] = None


def numbered(name: str, counts: Counter[str]) -> str:
    """Count a name, and return it with its number if it has been counted before: "Net (2)"."""
    counts[name] += 1
    return name if counts[name] == 1 else f"{name} ({counts[name]})"


def kind_of_argument(value: Any) -> Hashable:
    """Return what two arguments must share, for their calls to be in one group."""
    if inspect.isroutine(value):
        return getattr(value, "__code__", value.__qualname__)
    if not isinstance(value, torch.Tensor):
        return repr(value) if isinstance(value, _BY_VALUE) else type(value).__qualname__
    parities = tuple(
        extent if extent < 2 else ("even", "odd")[extent % 2] for extent in value.shape
    )
    is_contiguous = value.layout == torch.strided and value.is_contiguous()
    return value.dtype, value.device, value.requires_grad, is_contiguous, parities


def traits_of(arguments: Any, caller: Caller) -> frozenset[Hashable]:
    """Return what tells the calls of a group apart: shapes, signs, magnitudes and settings.

    Reading values from a device would wait for it, so there the caller stands in for them.
    """
    tensors = tensors_among(arguments)
    traits: set[Hashable] = {tuple(tensor.shape for tensor in tensors)}
    peak = 1.0
    for position, tensor in enumerate(tensors):
        if not tensor.is_cpu:
            traits.add(caller)
        elif tensor.dtype in REAL and is_readable(tensor) and tensor.numel():
            low, high = torch.stack(sample(tensor).aminmax()).tolist()
            if low < 0:
                traits.add((position, "negative"))
            if high > 0:
                traits.add((position, "positive"))
            if low == high and not tensor.requires_grad:  # an option, passed as a tensor
                traits.add((position, str(low)))
            peak = max([peak, *filter(math.isfinite, (-low, high))])
    return frozenset({*traits, math.floor(math.log(peak, _MAGNITUDE_STEP))})


def usages_of(role: str, tensors: Sequence[torch.Tensor | None]) -> frozenset[Usage]:
    """Return which of a call's inputs or cotangents need a gradient, and their unusual layouts."""
    needs = tuple(tensor is not None and tensor.requires_grad for tensor in tensors)
    usages: set[Usage] = {("subset", (role, needs))}
    for position, tensor in enumerate(tensors):
        if tensor is not None and is_ordinary(tensor) and not tensor.is_contiguous():
            order = sorted(range(tensor.ndim), key=tensor.stride)
            expanded = [stride == 0 for stride in tensor.stride()]
            has_gaps = span_of(tensor) > tensor.numel()
            usages.add(("layout", (role, position, *order, *expanded, has_gaps)))
    return frozenset(usages)


def size_of(tree: Any) -> int:
    """Return the bytes that `copied` would take."""
    tensors = {id(tensor): tensor for tensor in tensors_among(tree)}
    return sum(
        span_of(tensor) * tensor.itemsize for tensor in tensors.values() if is_readable(tensor)
    )


def copied(tree: Any) -> Any:
    """Return a copy with each tensor's strides and attributes. A repeated one is copied once."""
    copies: dict[int, torch.Tensor] = {}

    def copy(leaf: torch.Tensor) -> torch.Tensor:
        if id(leaf) not in copies:
            copies[id(leaf)] = _copy(leaf.detach()).requires_grad_(leaf.requires_grad)
            vars(copies[id(leaf)]).update(vars(leaf))
        return copies[id(leaf)]

    return _map_copyable(copy, tree)


def _map_copyable(copy: Callable[[torch.Tensor], torch.Tensor], tree: Any) -> Any:
    """Return the tree with `copy` applied to each tensor for which a copy can stand."""
    in_modules = parameters_behind(tree)
    return map_tensors(
        lambda tensor: tensor if is_opaque(tensor) or id(tensor) in in_modules else copy(tensor),
        tree,
    )


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    if not is_readable(tensor):
        return tensor
    return memory_of(tensor).clone().as_strided(tensor.shape, tensor.stride())
