"""The driver scatters each call of whole tensors to the ranks, and joins their results."""

import pickle
import weakref
from collections.abc import Callable, Sequence
from functools import partial, wraps
from itertools import zip_longest
from typing import Any, ParamSpec

import torch

from conformance.devices import autocast_dtype, device_among, kind_of
from conformance.errors import UsageError
from conformance.execution.dispatch import Interceptor, modes_set_aside
from conformance.execution.function import same_values
from conformance.frameworks.adapter import (
    Adapter,
    Arguments,
    Construction,
    ForwardResult,
    OptionalTensors,
    with_tensors_replaced,
)
from conformance.frameworks.ranks import placements
from conformance.frameworks.ranks.given_group import GivenGroup, Returned, is_given
from conformance.frameworks.ranks.messages import (
    Misplaced,
    OutputMisplaced,
    RankFailed,
    RankRaised,
    Reply,
    Request,
    Transport,
    packed,
)
from conformance.frameworks.ranks.placements import Placement
from conformance.frameworks.ranks.pool import Pool
from conformance.generator.layouts import memory_of
from conformance.trees import output_tensors, tensors_among

Parameters = ParamSpec("Parameters")

_MOST_RANKS = 64
_DEFAULT_TIMEOUT = 60.0
open_blocks: list["OnRanks"] = []  # those whose `with` block has begun, and not ended


def on_ranks(
    fn: Callable[..., Any],
    ranks: int,
    inputs: Sequence[Any],
    outputs: Any,
    *,
    gradients: Sequence[Any] = (),
    timeout: float = _DEFAULT_TIMEOUT,
) -> "OnRanks":
    """Return a context manager, which gives `fn` as an ordinary function of whole tensors.

    Args:
        fn: What each rank runs, on its own parts. It may call any collective.
        ranks: How many. They are started here, unless `torchrun` has started them.
        inputs: A DTensor placement for each positional argument, or None if it holds no tensor.
        outputs: The placement of the output, or one for each of its parts.
        gradients: Where an input's gradient lies, if not as DTensor has it. `Partial()` is for a
            replicated weight whose gradients are summed later. None keeps the default.
        timeout: Seconds that one forward or backward may take.
    """
    if not callable(fn):
        raise UsageError(f"on_ranks needs a function, not {type(fn).__name__}")
    if type(ranks) is not int or not 1 <= ranks <= _MOST_RANKS:
        raise UsageError(f"ranks must be a number from 1 to {_MOST_RANKS}, not {ranks!r:.60}")
    if type(timeout) not in (int, float) or not timeout > 0:
        raise UsageError(f"timeout must be a positive number of seconds, not {timeout!r:.60}")
    if not torch.distributed.is_available():
        raise UsageError("on_ranks needs torch.distributed, which this build of torch lacks")
    for role, given in (("inputs", inputs), ("gradients", gradients)):
        if not isinstance(given, list | tuple):
            raise UsageError(f"{role} must be a list, with a placement for each argument")
    placements.validate("inputs", inputs, ["sum"])
    placements.validate("gradients", gradients, ["sum", "avg"])
    placements.validate("outputs", outputs, ["sum", "avg"])
    if len(gradients) > len(inputs):
        raise UsageError(f"there are {len(gradients)} gradients for {len(inputs)} inputs")
    return OnRanks(fn, ranks, inputs, outputs, gradients, timeout)


def driven_by_rank_zero(check: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
    """Decorate `check`. Under `torchrun` all ranks call it, and rank 0 runs it for them all."""

    @wraps(check)
    def driven(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Returned:
        transports = [block.transport for block in open_blocks if block.transport]
        for transport in transports:
            transport.forget_hangs()
        groups = [transport for transport in transports if isinstance(transport, GivenGroup)]
        if not groups:
            return check(*args, **kwargs)
        if len(groups) > 1:
            raise UsageError("under torchrun, only one on_ranks block can be open during a check")
        return groups[0].drive(lambda: check(*args, **kwargs))

    return driven


class OnRanks(Adapter):
    """A function on several ranks, which are there while its `with` block is open."""

    runs_elsewhere = True

    def __init__(
        self, fn: Any, ranks: int, inputs: Any, outputs: Any, gradients: Any, timeout: float
    ) -> None:
        super().__init__(fn)
        self.ranks, self.inputs, self.outputs = ranks, inputs, outputs
        self.gradients, self.timeout = gradients, timeout
        self.transport: Transport | None = None
        self.calls = 0
        self._released: list[int] = []  # the calls that the ranks may forget, by number
        # By output of the latest call: its placement, and the lengths of its shards.
        self.output_parts: dict[str, tuple[Placement, list[int]]] = {}

    def __enter__(self) -> Callable[..., Any]:
        if self in open_blocks:
            raise UsageError("this on_ranks block is open already")
        self._connect()
        open_blocks.append(self)
        return self.function

    def __exit__(self, *_: object) -> None:
        open_blocks.remove(self)
        self._disconnect()

    def _connect(self) -> Transport:
        kind = GivenGroup if is_given() else Pool
        self.transport = self.transport or kind(self.kernel, self.ranks, self.timeout)
        return self.transport

    def _disconnect(self) -> None:
        if self.transport:
            self.transport.close()
        self.transport = None

    def construction(self) -> Construction:
        options = {"inputs": self.inputs, "outputs": self.outputs}
        if self.gradients:
            options["gradients"] = self.gradients
        if self.timeout != _DEFAULT_TIMEOUT:
            options["timeout"] = self.timeout
        return on_ranks, (self.kernel, self.ranks), options

    def replica_name(self, replica: int) -> str:
        return f"on rank {replica}"

    def input_placements(self, arguments: Arguments) -> list[Placement]:
        """Return the placement of each tensor of a call. Raises Misplaced if one has none."""
        args, kwargs = arguments
        placements.per_tensor({}, kwargs, "kwargs")  # a tensor among these can have none
        return placements.per_tensor(self.inputs, args, "inputs")

    def gradient_placements(self, arguments: Arguments) -> list[Placement]:
        """Return where each gradient lies. By default that is where its input does."""
        from torch.distributed.tensor import Replicate

        by_argument = [stated or own for stated, own in zip_longest(self.gradients, self.inputs)]
        by_tensor = placements.per_tensor(by_argument, arguments[0], "gradients")
        return [
            Replicate() if own.is_partial() and placement is own else placement  # of each addend
            for own, placement in zip(self.input_placements(arguments), by_tensor, strict=True)
        ]

    def forward(self, arguments: Arguments, needed: Sequence[bool]) -> ForwardResult:
        if self not in open_blocks:
            raise UsageError("call on_ranks in a `with` block: with on_ranks(...) as whole: ...")
        self.calls += 1
        number, replica = self.calls, self.replica
        with modes_set_aside() as interceptors:
            pairs = zip(tensors_among(arguments), self.input_placements(arguments), strict=True)
            inputs = [_Scattered(whole, placement, self.ranks) for whole, placement in pairs]
            values = [with_tensors_replaced(arguments, parts) for parts in self._by_rank(inputs)]
            replies = self._exchange(number, values, tuple(needed), inputs, interceptors)
            outputs = self._joined_outputs(replies, replica)
        layouts = list(self.output_parts.values())

        def pullback(cotangents: OptionalTensors) -> OptionalTensors:
            with modes_set_aside() as interceptors:
                scattered = [
                    None
                    if whole is None
                    else _scattered_cotangent(whole, placement, self.ranks, sizes)
                    for whole, (placement, sizes) in zip(cotangents, layouts, strict=True)
                ]
                values, sent = self._by_rank(scattered), [*inputs, *scattered]
                replies = self._exchange(number, values, None, sent, interceptors)
                gradients = zip(*(reply.values for reply in replies), strict=True)
                by_input = zip(gradients, inputs, self.gradient_placements(arguments), strict=True)
                return [
                    self._joined_gradient(parts, source, placement, replica)
                    for parts, source, placement in by_input
                ]

        weakref.finalize(pullback, self._released.append, number)
        tracked = zip(*(reply.tracked for reply in replies), strict=True)
        detached = [position for position, flags in enumerate(tracked) if not any(flags)]
        return ForwardResult(with_tensors_replaced(replies[0].values, outputs), pullback, detached)

    def _by_rank(self, tensors: Sequence["_Scattered | None"]) -> list[OptionalTensors]:
        return [
            [None if tensor is None else tensor.sent[rank] for tensor in tensors]
            for rank in range(self.ranks)
        ]

    def _joined_outputs(self, replies: list[Reply], replica: int) -> list[torch.Tensor]:
        """Return the whole outputs, and record in `output_parts` how they were cut."""
        by_rank = [output_tensors(reply.values) for reply in replies]
        for rank, named in enumerate(by_rank):
            if named.keys() != by_rank[0].keys():
                raise RankFailed(f"rank {rank} returns other outputs than rank 0")
        try:
            stated = placements.per_tensor(self.outputs, replies[0].values, "output")
        except Misplaced as error:
            raise OutputMisplaced(error) from None
        outputs, layouts = [], {}
        for name, placement in zip(by_rank[0], stated, strict=True):
            parts = [named[name] for named in by_rank]
            outputs.append(self._joined(f"`{name}`", parts, placement, replica))
            sizes = [part.shape[placement.dim] for part in parts] if placement.is_shard() else []
            layouts[name] = placement, sizes
        self.output_parts = layouts
        return outputs

    def _joined_gradient(
        self, parts: Sequence[Any], source: "_Scattered", placement: Placement, replica: int
    ) -> torch.Tensor | None:
        """Return the whole gradient of `source`. A rank that has none counts as having zeros."""
        if all(part is None for part in parts):
            return None
        pairs = zip(parts, source.sent, strict=True)
        dense = [torch.zeros_like(sent) if part is None else part for part, sent in pairs]
        return self._joined("a gradient", dense, placement, replica)

    def _joined(
        self, name: str, parts: list[torch.Tensor], placement: Placement, replica: int
    ) -> torch.Tensor:
        """Return the whole tensor, and record the ranks whose replica is not that of rank 0."""
        if not placements.can_join(parts, placement):
            forms = [
                f"{tuple(part.shape)} {part.dtype} on rank {rank}"
                for rank, part in enumerate(parts)
            ]
            raise RankFailed(f"ranks disagree on {name}, for {placement!r}: {', '.join(forms)}")
        if placement.is_replicate():
            for rank, part in enumerate(parts):
                if not same_values(part, parts[0]):
                    self.differing.add(rank)
        return placements.joined(parts, placement, replica)

    def _exchange(
        self,
        number: int,
        values: list[Any],
        needed: tuple[bool, ...] | None,
        sent: Sequence["_Scattered | None"],
        interceptors: list[Interceptor],
    ) -> list[Reply]:
        """Return each rank's reply to its `values`, and repeat here the side effects they had."""
        kind = kind_of(device_among(tensors_among(values[0])))
        request = partial(
            Request,
            number,
            needed=needed,
            released=[self._released.pop() for _ in range(len(self._released))],
            interceptors=interceptors,
            seed=torch.initial_seed(),
            random_state=bytearray(torch.get_rng_state().numpy()),
            device=kind,
            autocast=autocast_dtype(kind),
            default_dtype=torch.get_default_dtype(),
        )
        requests = [packed(request(own)) for own in values]
        try:
            by_rank, lost = self._connect().exchange(requests)
        except BaseException:  # after an interrupt, a late reply would be taken for the next one
            if isinstance(self.transport, Pool):
                self._disconnect()
            raise
        if lost:
            is_uneven = any(tensor.is_uneven for tensor in sent if tensor)
            raise RankFailed(f"{lost}. The shards are uneven" if is_uneven else lost)
        replies = {rank: pickle.loads(reply) for rank, reply in sorted(by_rank.items())}
        returned = [reply.interceptors for reply in replies.values()]
        # A rank that could not read its request returns none.
        for interceptor, *copies in zip(interceptors, *returned, strict=False):
            interceptor.go_on_from(copies)
        for rank, reply in replies.items():
            if reply.fatal_error:
                raise reply.fatal_error
            if reply.error:
                raise RankRaised(f"rank {rank} raises {reply.error}")
            if reply.random_state is not None:
                torch.set_rng_state(reply.random_state)
            for position, written in reply.written.items():
                if tensor := sent[position]:
                    tensor.overwrite(rank, written)
        return list(replies.values())


class _Scattered:
    """A whole tensor, and what each rank gets of it."""

    def __init__(
        self, whole: torch.Tensor, placement: Placement, ranks: int, sizes: Sequence[int] = ()
    ) -> None:
        self._whole, self._is_sum = whole.data, placement.is_partial() and ranks > 1
        self._parts = placements.parts_of(self._whole, placement, ranks, sizes)
        # A real shard is dense. A whole that is not stands for shards with such strides.
        self.sent = [part.contiguous() if whole.is_contiguous() else part for part in self._parts]
        self.is_uneven = len({part.shape for part in self._parts}) > 1

    def overwrite(self, rank: int, values: torch.Tensor) -> None:
        """Write into the whole tensor what a rank has written into its part."""
        part = self._whole if self._is_sum else self._parts[rank]
        if part.stride() == values.stride():  # its entries may overlap, which `copy_` refuses
            part, values = memory_of(part), memory_of(values)
        part.copy_(values)


def _scattered_cotangent(
    whole: torch.Tensor, placement: Placement, ranks: int, sizes: Sequence[int]
) -> _Scattered:
    """Return a cotangent, cut as its output was. Each addend of a sum gets all of it."""
    from torch.distributed.tensor import Replicate

    if not placement.is_partial():
        return _Scattered(whole, placement, ranks, sizes)
    return _Scattered(whole / ranks if placement.reduce_op == "avg" else whole, Replicate(), ranks)
