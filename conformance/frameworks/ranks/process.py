"""The process of one rank: it joins the group, serves requests, and says where it waits."""

import linecache
import os
import pickle
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from conformance.boundary import Raised, Stage, users_code
from conformance.errors import UsageError, one_line
from conformance.frameworks.ranks.rank import Rank, users_place

BEAT = 0.1  # seconds between a busy rank's reports
_IDLE = 0.005  # processor seconds in a beat, under which a rank does nothing


@dataclass(frozen=True)
class Setup:
    fn: bytes
    count: int
    timeout: float
    folder: str
    gpus: int


def serve(setup: Setup, rank: int, store: Path, pipe: Connection, others: list[Any]) -> None:
    for each in others:
        each.close()
    watcher = _Watcher(pipe)
    try:
        with users_code(Stage.DECLARATION):
            device = _join(setup, rank, store)
            served = Rank(pickle.loads(setup.fn), device)
    except (Raised, UsageError) as error:
        return watcher.finish((one_line(getattr(error, "error", error)), True))
    watcher.finish(("", False))
    with suppress(EOFError):
        while True:
            request = pipe.recv_bytes()
            watcher.is_busy = True
            watcher.finish(served.serve(request))
    return None


def _join(setup: Setup, rank: int, store: Path) -> str:
    """Returns the rank's device."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(setup.count))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # the loopback
    device = f"cuda:{rank % setup.gpus}" if setup.gpus else "cpu"
    if setup.gpus:
        torch.cuda.set_device(device)
    # NCCL wants a GPU for each rank. Gloo takes CUDA tensors too.
    backend = "cpu:gloo,cuda:nccl" if setup.gpus >= setup.count else "gloo"
    dist.init_process_group(backend, store.as_uri(), world_size=setup.count, rank=rank)
    return device


class _Watcher:
    """A thread that tells the pool whether its rank sits in a collective, and where."""

    def __init__(self, pipe: Connection) -> None:
        self.is_busy = False
        self._pipe, self._lock = pipe, threading.Lock()
        self._watched = threading.get_ident()
        threading.Thread(target=self._watch, args=(os.getppid(),), daemon=True).start()

    def finish(self, reply: tuple[Any, bool]) -> None:
        with self._lock:
            self.is_busy = False
            self._pipe.send(reply)

    def _watch(self, pool: int) -> None:
        while os.getppid() == pool:
            used = time.process_time()
            time.sleep(BEAT)
            is_idle = time.process_time() - used < _IDLE
            with self._lock:
                if self.is_busy:
                    self._pipe.send(_wait_in(sys._current_frames()[self._watched], is_idle))
        os._exit(1)


def _wait_in(frame: FrameType, is_idle: bool) -> str | None:
    """A kernel that sleeps, or waits for a compiler, is idle too."""
    is_torch = frame.f_globals.get("__name__", "").startswith(("torch.distributed", "torch._ops"))
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    if is_idle and (is_torch or ".wait(" in line):
        return users_place(traceback.extract_stack(frame))
    return None
