"""This transport uses the ranks of `torchrun`. All run the same script, and rank 0 drives."""

import os
import pickle
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import cloudpickle
import torch
import torch.distributed as dist

from conformance.errors import UsageError
from conformance.execution.collectives import default_group_as, has_ranks
from conformance.frameworks.ranks.messages import Ending, Replies
from conformance.frameworks.ranks.rank import Rank

Returned = TypeVar("Returned")

_LATER_TIMEOUT = 2.0  # seconds; after the first deadlock, the check has failed


def is_given() -> bool:
    """Return whether this process is one of several ranks already."""
    if has_ranks():
        return dist.get_world_size() > 1
    return dist.is_torchelastic_launched() and int(os.environ["WORLD_SIZE"]) > 1


class GivenGroup:
    """The user's own ranks. Calls run in a twin of their group, which is replaced if stuck."""

    def __init__(self, fn: Callable[..., Any], count: int, timeout: float) -> None:
        if not has_ranks():
            if torch.cuda.is_available():
                torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
            dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
        given = dist.get_world_size()
        if given != count:
            raise UsageError(f"on_ranks asks for {count} ranks, but the process group has {given}")
        self._rank = Rank(fn, "cuda" if torch.cuda.is_available() else "cpu")
        self._timeout = self._full_timeout = timeout
        self._control = dist.new_group(backend="gloo")
        self._make_twin()

    def exchange(self, requests: list[bytes]) -> Replies:
        """Return the replies to rank 0's requests. Outside `drive`, every rank calls this."""
        return self._serve(self._scatter(requests))

    def drive(self, work: Callable[[], Returned]) -> Returned:
        """Run `work` on rank 0 while the other ranks serve it. All return or raise the same."""
        if dist.get_rank() > 0:
            return self._serve_until_done()
        ending: Any
        try:
            ending = work()
        except BaseException as error:
            is_usage = type(error) is UsageError
            ending = error if is_usage else RuntimeError(f"rank 0 raised {error!r}")
            raise
        finally:  # the tuple tells this message from a request
            self._scatter([(cloudpickle.dumps(ending),)] * dist.get_world_size())
        return ending

    def forget_hangs(self) -> None:
        if self._timeout < self._full_timeout:
            self._timeout = self._full_timeout
            self._drop_twin()
            self._make_twin()

    def close(self) -> None:
        for group in (self._twin, self._control):
            dist.destroy_process_group(group)

    def _scatter(self, messages: list[Any] | None) -> Any:
        """Return this rank's own message. Only rank 0 gives the messages, one for each rank."""
        received: list[Any] = [None]
        dist.scatter_object_list(received, messages, src=0, group=self._control)
        return received[0]

    def _serve_until_done(self) -> Any:
        while isinstance(message := self._scatter(None), bytes):
            self._serve(message)
        ending = pickle.loads(message[0])
        if isinstance(ending, BaseException):
            raise ending
        return ending

    def _serve(self, request: bytes) -> Replies:
        """Answer this rank's request, and return the replies of all."""
        started = time.monotonic()
        with default_group_as(self._twin):
            reply, ending = self._rank.serve(request)
        has_raised = ending is not Ending.RETURNED
        raised_after = time.monotonic() - started if has_raised else None
        if ending is Ending.LOST_DEVICE:
            raised_after = 0  # so that no other rank's error counts as the first
        if has_raised:
            self._drop_twin()  # this wakes the ranks that wait for this one
        gathered: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(gathered, (reply, raised_after), group=self._control)
        replies, delays = zip(*gathered, strict=True)
        errors = [(delay, rank) for rank, delay in enumerate(delays) if delay is not None]
        if not errors:
            return Replies(dict(enumerate(replies)))
        delay, first = min(errors)
        lost = ""
        if delay >= self._timeout:
            lost = f"rank {first} still waits in a collective after {self._timeout:g} s"
            self._timeout = min(self._timeout, _LATER_TIMEOUT)
        if not has_raised:
            self._drop_twin()
        self._make_twin()
        return Replies({first: replies[first]}, lost)

    def _make_twin(self) -> None:
        self._twin = dist.new_group(timeout=timedelta(seconds=self._timeout))

    def _drop_twin(self) -> None:
        dist.destroy_process_group(self._twin)
        del self._twin
