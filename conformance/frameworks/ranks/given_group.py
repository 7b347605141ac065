"""Ranks that `torchrun` started. Every process runs the same script, and rank 0 drives."""

import os
import pickle
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist

from conformance.errors import UsageError
from conformance.execution.collectives import default_group_as, has_ranks
from conformance.frameworks.ranks.messages import Answered, Searched
from conformance.frameworks.ranks.rank import Rank

_LATER_TIMEOUT = 2.0  # seconds; after the first deadlock, the check has failed


def is_given() -> bool:
    if has_ranks():
        return dist.get_world_size() > 1
    return dist.is_torchelastic_launched() and int(os.environ["WORLD_SIZE"]) > 1


class GivenGroup:
    """Calls run in a twin of the default group, which can be replaced if they leave it stuck."""

    def __init__(self, fn: Callable[..., Any], count: int, timeout: float) -> None:
        if not has_ranks():
            if torch.cuda.is_available():
                torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
            dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
        if (given := dist.get_world_size()) != count:
            raise UsageError(f"on_ranks asks for {count} ranks, but the process group has {given}")
        self._rank = Rank(fn, "cuda" if torch.cuda.is_available() else "cpu")
        self._timeout = self._full_timeout = timeout
        self._control = dist.new_group(backend="gloo")
        self._twin = dist.new_group(timeout=timedelta(seconds=timeout))

    def exchange(self, requests: list[bytes]) -> Answered:
        """Outside a search every rank calls this, and rank 0's arguments count."""
        return self._serve(self._received(requests))

    def drive(self, search: Callable[[], Searched]) -> Searched:
        """Rank 0 searches, and the others serve it. All return or raise the same."""
        if dist.get_rank():
            while isinstance(message := self._received(None), bytes):
                self._serve(message)
            ending = pickle.loads(message[0])
            if isinstance(ending, BaseException):
                raise ending
            return ending
        try:
            ending = search()
        except BaseException as error:
            ending = (
                error if type(error) is UsageError else RuntimeError(f"rank 0 raised {error!r}")
            )
            raise
        finally:
            self._received([(cloudpickle.dumps(ending),)] * dist.get_world_size())
        return ending

    def forget_hangs(self) -> None:
        if self._timeout < self._full_timeout:
            self._timeout = self._full_timeout
            self._drop_twin()
            self._twin = dist.new_group(timeout=timedelta(seconds=self._timeout))

    def close(self) -> None:
        for group in (self._twin, self._control):
            dist.destroy_process_group(group)

    def _received(self, messages: list[Any] | None) -> Any:
        own: list[Any] = [None]
        dist.scatter_object_list(own, messages, src=0, group=self._control)
        return own[0]

    def _serve(self, request: bytes) -> Answered:
        started = time.monotonic()
        with default_group_as(self._twin):
            reply, has_raised = self._rank.serve(request)
        seconds = time.monotonic() - started
        if has_raised:  # which wakes the ranks that wait for this one
            self._drop_twin()
        every: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(every, (reply, has_raised, seconds), group=self._control)
        errors = {
            rank: seconds for rank, (_, has_raised, seconds) in enumerate(every) if has_raised
        }
        if not errors:
            return Answered({rank: each[0] for rank, each in enumerate(every)})
        first, lost = min(errors, key=errors.__getitem__), ""
        if errors[first] >= self._timeout:
            lost = f"rank {first} still waits in a collective after {self._timeout:g} s"
            self._timeout = min(self._timeout, _LATER_TIMEOUT)
        if not has_raised:
            self._drop_twin()
        self._twin = dist.new_group(timeout=timedelta(seconds=self._timeout))
        return Answered({first: every[first][0]}, lost)

    def _drop_twin(self) -> None:
        dist.destroy_process_group(self._twin)
        del self._twin
