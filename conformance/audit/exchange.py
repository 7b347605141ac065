"""Bringing the records of all ranks together.

They go through the store of the process group. A collective could meet one of the script's own,
or wait for a rank that has stopped elsewhere.
"""

import pickle
from contextlib import suppress
from datetime import timedelta
from itertools import count
from typing import Any

import torch.distributed as dist

from conformance.execution.collectives import world_size

_PATIENCE = timedelta(seconds=60)
_CHUNK = 2**22  # bytes; a store takes no long values
_numbers = count(1)  # so that each recording of a process has keys of its own


class Exchange:
    """This rank's place among the others. It still works once the script has left its group."""

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), world_size()
        store = dist.distributed_c10d._get_default_store()
        self._store = dist.PrefixStore(f"gradconform {next(_numbers)}", store)

    def post(self, record: Any) -> None:
        data = pickle.dumps(record)
        starts = range(0, len(data), _CHUNK)
        with suppress(dist.DistError):  # the rank that holds the store has gone
            for start in starts:
                self._store.set(f"{self.rank} {start}", data[start : start + _CHUNK])  # type: ignore[arg-type]
            self._store.set(f"{self.rank}", str(len(data)))

    def collect(self) -> list[Any]:
        """Return the record of every rank, or no record if one has not been posted in time."""
        with suppress(dist.DistError):
            if self.wait_for_all():
                return [self._record_of(rank) for rank in range(self.size)]
        return []

    def _record_of(self, rank: int) -> Any:
        starts = range(0, int(self._store.get(str(rank))), _CHUNK)
        return pickle.loads(b"".join(self._store.get(f"{rank} {start}") for start in starts))

    def wait_for_all(self) -> bool:
        """Return whether each rank posts its record in time, and so needs this one no more."""
        with suppress(dist.DistError):
            self._store.wait([str(rank) for rank in range(self.size)], _PATIENCE)
            return True
        return False
