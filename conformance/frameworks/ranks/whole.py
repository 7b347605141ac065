"""`on_ranks`: each call is scattered to the ranks, and their results are joined."""

import pickle
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from conformance.devices import autocast_dtype, device_among, kind_of
from conformance.errors import UsageError
from conformance.execution.dispatch import Interceptor, modes_set_aside
from conformance.execution.observation import same_values
from conformance.frameworks.adapter import Adapter, Arguments, Forward, Maybe, filled
from conformance.frameworks.ranks import placements
from conformance.frameworks.ranks.failures import Misplaced, OutputMisplaced, RankFailed, RankRaised
from conformance.frameworks.ranks.given_group import GivenGroup, is_given
from conformance.frameworks.ranks.messages import Reply, Request, Searched, Transport, packed
from conformance.frameworks.ranks.placements import Placement
from conformance.frameworks.ranks.workers import Workers
from conformance.generator.layouts import memory_of
from conformance.trees import output_tensors, tensors_among

MOST_RANKS = 64
_TIMEOUT = 60.0
running: list["OnRanks"] = []  # those whose `with` block has begun, and not ended


def on_ranks(
    fn: Callable[..., Any],
    ranks: int,
    inputs: Sequence[Any],
    outputs: Any,
    *,
    gradients: Sequence[Any] = (),
    timeout: float = _TIMEOUT,
) -> "OnRanks":
    """A context manager, which gives `fn` as an ordinary function of whole tensors.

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
    if type(ranks) is not int or not 1 <= ranks <= MOST_RANKS:
        raise UsageError(f"ranks must be a number from 1 to {MOST_RANKS}, not {ranks!r:.60}")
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


def with_one_driver(search: Callable[[], Searched]) -> Searched:
    """Under `torchrun` every rank reaches a check, and only one may decide what to try."""
    for each in running:
        if each.transport:
            each.transport.forget_hangs()
    groups = [each.transport for each in running if isinstance(each.transport, GivenGroup)]
    if len(groups) > 1:
        raise UsageError("under torchrun, only one on_ranks block can be open during a check")
    return groups[0].drive(search) if groups else search()


class OnRanks(Adapter):
    runs_elsewhere = True

    def __init__(
        self, fn: Any, ranks: int, inputs: Any, outputs: Any, gradients: Any, timeout: float
    ) -> None:
        super().__init__(fn)
        self.ranks, self.inputs, self.outputs = ranks, inputs, outputs
        self.gradients, self.timeout = gradients, timeout
        self.transport: Transport | None = None
        self.calls, self._released = 0, list[int]()
        # By output of the latest call: its placement, and the lengths of its shards.
        self.output_parts: dict[str, tuple[Placement, list[int]]] = {}

    def __enter__(self) -> Callable[..., Any]:
        if self in running:
            raise UsageError("this on_ranks block is open already")
        self._connect()
        running.append(self)
        return self.function

    def __exit__(self, *_: object) -> None:
        running.remove(self)
        self._disconnect()

    def _connect(self) -> Transport:
        kind = GivenGroup if is_given() else Workers
        self.transport = self.transport or kind(self.kernel, self.ranks, self.timeout)
        return self.transport

    def _disconnect(self) -> None:
        if self.transport:
            self.transport.close()
        self.transport = None

    def construction(self) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
        options = {"inputs": self.inputs, "outputs": self.outputs}
        options |= {"gradients": self.gradients} if self.gradients else {}
        options |= {"timeout": self.timeout} if self.timeout != _TIMEOUT else {}
        return on_ranks, (self.kernel, self.ranks), options

    def replica_name(self, replica: int) -> str:
        return f"on rank {replica}"

    def input_placements(self, arguments: Arguments) -> list[Placement]:
        placements.per_tensor({}, arguments[1], "kwargs")
        return placements.per_tensor(self.inputs, arguments[0], "inputs")

    def gradient_placements(self, arguments: Arguments) -> list[Placement]:
        """As their inputs lie, but each addend of a sum has the whole gradient."""
        from torch.distributed.tensor import Replicate

        stated = dict(enumerate(self.gradients))
        chosen = [stated.get(at) or each for at, each in enumerate(self.inputs)]
        found = placements.per_tensor(chosen, arguments[0], "gradients")
        pairs = zip(self.input_placements(arguments), found, strict=True)
        return [Replicate() if own.is_partial() and each is own else each for own, each in pairs]

    def forward(self, arguments: Arguments, needed: Sequence[bool]) -> Forward:
        if self not in running:
            raise UsageError("call on_ranks in a `with` block: with on_ranks(...) as whole: ...")
        self.calls += 1
        number, replica = self.calls, self.replica
        with modes_set_aside() as interceptors:
            pairs = zip(tensors_among(arguments), self.input_placements(arguments), strict=True)
            inputs = [_Scattered(whole, placement, self.ranks) for whole, placement in pairs]
            values = [filled(arguments, (e.sent[r] for e in inputs)) for r in range(self.ranks)]
            replies = self._exchange(number, values, tuple(needed), inputs, interceptors)
            named = [output_tensors(each.values) for each in replies]
            if odd := [rank for rank, each in enumerate(named) if each.keys() != named[0].keys()]:
                raise RankFailed(f"rank {odd[0]} returns other outputs than rank 0")
            try:
                where = placements.per_tensor(self.outputs, replies[0].values, "output")
            except Misplaced as error:
                raise OutputMisplaced(error) from None
            parts = {name: [each[name] for each in named] for name in named[0]}
            joined = zip(parts.items(), where, strict=True)
            outputs = [
                self._joined(f"`{k}`", v, placement, replica) for (k, v), placement in joined
            ]
        sizes = [
            [part.shape[placement.dim] for part in each] if placement.is_shard() else []
            for each, placement in zip(parts.values(), where, strict=True)
        ]
        self.output_parts = dict(zip(parts, zip(where, sizes, strict=True), strict=True))

        def pullback(cotangents: Maybe) -> Maybe:
            with modes_set_aside() as interceptors:
                seeds = [
                    each if each is None else _cotangent(each, placement, self.ranks, cut)
                    for each, placement, cut in zip(cotangents, where, sizes, strict=True)
                ]
                values = [[e and e.sent[rank] for e in seeds] for rank in range(self.ranks)]
                replies = self._exchange(number, values, None, [*inputs, *seeds], interceptors)
                found = zip(*(each.values for each in replies), strict=True)
                columns = zip(found, inputs, self.gradient_placements(arguments), strict=True)
                return [self._gradient(*each, replica) for each in columns]

        weakref.finalize(pullback, self._released.append, number)
        tracked = zip(*(each.tracked for each in replies), strict=True)
        detached = [at for at, flags in enumerate(tracked) if not any(flags)]
        return Forward(filled(replies[0].values, outputs), pullback, detached)

    def _gradient(
        self, found: Sequence[Any], source: "_Scattered", placement: Placement, replica: int
    ) -> torch.Tensor | None:
        if all(each is None for each in found):
            return None
        pairs = zip(found, source.sent, strict=True)
        parts = [torch.zeros_like(like) if each is None else each for each, like in pairs]
        return self._joined("a gradient", parts, placement, replica)

    def _joined(
        self, name: str, parts: list[torch.Tensor], placement: Placement, replica: int
    ) -> torch.Tensor:
        if not placements.can_join(parts, placement):
            forms = (f"{tuple(e.shape)} {e.dtype} on rank {r}" for r, e in enumerate(parts))
            raise RankFailed(f"ranks disagree on {name}, for {placement!r}: {', '.join(forms)}")
        if placement.is_replicate():
            self.differing |= {r for r, each in enumerate(parts) if not same_values(each, parts[0])}
        return placements.joined(parts, placement, replica)

    def _exchange(
        self,
        number: int,
        values: list[Any],
        needed: tuple[bool, ...] | None,
        given: Sequence["_Scattered | None"],
        interceptors: list[Interceptor],
    ) -> list[Reply]:
        """What the ranks do to their tensors and their circumstances is then done here too."""
        kind = kind_of(device_among(tensors_among(values[0])))
        autocast = autocast_dtype(kind), kind
        released = [self._released.pop() for _ in range(len(self._released))]
        state = bytearray(torch.get_rng_state().numpy())
        settings = torch.initial_seed(), state, autocast, torch.get_default_dtype()
        shared = released, interceptors, *settings
        requests = [packed(Request(number, each, needed, *shared)) for each in values]
        try:
            answered = self._connect().exchange(requests)
        except BaseException:  # after an interrupt, a late reply would be taken for the next one
            if isinstance(self.transport, Workers):
                self._disconnect()
            raise
        if answered.lost:
            is_uneven = any(len({e.shape for e in each.sent}) > 1 for each in given if each)
            raise RankFailed(answered.lost + ". The shards are uneven" * is_uneven)
        replies = {rank: pickle.loads(each) for rank, each in sorted(answered.replies.items())}
        for at, interceptor in enumerate(interceptors):
            interceptor.go_on_from([each.interceptors[at] for each in replies.values()])
        for rank, reply in replies.items():
            if reply.stopper:
                raise reply.stopper
            if reply.error:
                raise RankRaised(f"rank {rank} raises {reply.error}")
            if reply.random_state is not None:
                torch.set_rng_state(reply.random_state)
            for at, now in reply.written.items():
                if scattered := given[at]:
                    scattered.overwrite(rank, now)
        return list(replies.values())


class _Scattered:
    """A whole tensor, and what each rank gets of it."""

    def __init__(
        self, whole: torch.Tensor, placement: Placement, ranks: int, sizes: Sequence[int] = ()
    ) -> None:
        self._whole, self._is_sum = whole.data, placement.is_partial() and ranks > 1
        self._parts = placements.parts_of(self._whole, placement, ranks, sizes)
        # A real shard is dense. A whole that is not stands for shards with such strides.
        self.sent = [each.contiguous() if whole.is_contiguous() else each for each in self._parts]

    def overwrite(self, rank: int, values: torch.Tensor) -> None:
        part = self._whole if self._is_sum else self._parts[rank]
        if part.stride() == values.stride():  # its entries may overlap, which `copy_` refuses
            part, values = memory_of(part), memory_of(values)
        part.copy_(values)


def _cotangent(
    whole: torch.Tensor, placement: Placement, ranks: int, sizes: Sequence[int]
) -> _Scattered:
    from torch.distributed.tensor import Replicate

    if not placement.is_partial():
        return _Scattered(whole, placement, ranks, sizes)
    return _Scattered(whole / ranks if placement.reduce_op == "avg" else whole, Replicate(), ranks)
