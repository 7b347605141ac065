"""The process that forks the ranks, hands them requests, and replaces them when one is lost.

It has imported torch and done nothing else, so a fork of it is safe, and takes no time.
"""

import multiprocessing
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from multiprocessing.connection import Connection, wait
from pathlib import Path
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from conformance.boundary import Raised, Stage, users_code
from conformance.errors import UsageError, one_line
from conformance.frameworks.ranks.messages import Answered
from conformance.frameworks.ranks.rank import Rank, users_place

_BEAT = 0.1  # seconds between a busy rank's reports
_IDLE = 0.005  # processor seconds in a beat, under which a rank does nothing
# Seconds for which all must wait before it is a deadlock. After the first, the check has failed.
_FIRST_GRACE, _LATER_GRACE = 2.0, 0.2
_LAST_WORDS = 0.02  # seconds: a death makes the other ranks raise, and may be heard of second
# Torch imports these on a first backward, which would cost each new rank a second.
_IMPORTED_LATE = ("torch.fx.experimental.symbolic_shapes", "torch.fx.experimental.proxy_tensor")


@dataclass(frozen=True)
class Setup:
    fn: bytes
    count: int
    timeout: float
    folder: str
    gpus: int


def main(descriptor: int) -> None:
    torch.set_num_threads(1)
    driver = Connection(descriptor)
    with suppress(EOFError, OSError):
        ranks = _Ranks(driver.recv(), driver)
        try:
            while True:
                driver.send(ranks.exchange(driver.recv()))
        finally:
            ranks.stop()
    os._exit(0)  # unloading torch takes longer than all else


class _Ranks:
    def __init__(self, setup: Setup, driver: Connection) -> None:
        self._setup, self._driver = setup, driver
        self._processes: list[Any] = []
        self._pipes: list[Connection] = []
        self._starts, self._grace = 0, _FIRST_GRACE
        for name in _IMPORTED_LATE:
            import_module(name)
        if not setup.gpus:  # the user's imports could start CUDA, which no fork survives
            with suppress(Raised), users_code(Stage.DECLARATION):
                pickle.loads(setup.fn)

    def exchange(self, requests: list[bytes]) -> Answered | UsageError:
        if not self._processes and (refusal := self._start()):
            self.stop()
            return UsageError(f"the ranks cannot start: {refusal}")
        for pipe, request in zip(self._pipes, requests, strict=True):
            with suppress(OSError):  # a death shows below
                pipe.send_bytes(request)
        replies, errors, lost = self._collect()
        # If only some have raised, the others are waiting for them, or are a collective ahead.
        if lost or 0 < len(errors) < self._setup.count:
            self.stop()
        return Answered({min(errors): replies[min(errors)]} if errors else replies, lost)

    def _start(self) -> str:
        self._starts += 1
        store, fork = (
            Path(self._setup.folder, str(self._starts)),
            multiprocessing.get_context("fork"),
        )
        for rank in range(self._setup.count):
            ours, theirs = fork.Pipe()
            self._pipes.append(ours)
            arguments = self._setup, rank, store, theirs, [self._driver, *self._pipes]
            self._processes.append(fork.Process(target=_serve, args=arguments))
            self._processes[-1].start()
            theirs.close()
        replies, errors, lost = self._collect()
        return replies[min(errors)] if errors else lost

    def _collect(self) -> tuple[dict[int, Any], list[int], str]:
        """The replies, the ranks among them that raised, and what became of a lost one."""
        replies, errors = dict[int, Any](), list[int]()
        waiting: dict[int, tuple[float, str]] = {}  # since when, and where
        deadline = time.monotonic() + self._setup.timeout
        while pending := {self._pipes[r]: r for r in range(len(self._pipes)) if r not in replies}:
            now = time.monotonic()
            since = max(waiting.get(rank, (now,))[0] for rank in pending.values())
            if now > deadline or now - since > self._grace:
                return replies, errors, "" if errors else self._hang(replies, waiting)
            for pipe in wait([self._driver, *pending], min(_BEAT, deadline - now)):
                if pipe is self._driver:
                    raise EOFError  # it says nothing while it waits, so it has gone
                rank = pending[pipe]  # type: ignore[index]
                try:
                    message = self._pipes[rank].recv()
                except (EOFError, OSError):
                    return {}, [], self._death(rank)
                if isinstance(message, tuple):
                    replies[rank] = message[0]
                    if message[1]:
                        errors.append(rank)
                        deadline = min(deadline, time.monotonic() + _LAST_WORDS)
                elif message is None:
                    waiting.pop(rank, None)
                else:
                    waiting.setdefault(rank, (now, message))
        return replies, errors, ""

    def _death(self, rank: int) -> str:
        self._processes[rank].join(1)
        code = self._processes[rank].exitcode or 0
        cause = signal.strsignal(-code) if code < 0 else f"it exits with status {code}"
        return f"rank {rank} dies: {cause}"

    def _hang(self, replies: dict[int, Any], waiting: dict[int, tuple[float, str]]) -> str:
        self._grace = _LATER_GRACE
        ranks, timeout = range(self._setup.count), self._setup.timeout
        is_deadlock = all(rank in replies or rank in waiting for rank in ranks)

        def state(rank: int) -> str:
            if rank in replies:
                return "has returned"
            if rank in waiting:
                return f"waits{' forever' * is_deadlock}{waiting[rank][1]}"
            return f"is still running after the timeout of {timeout:g} s"

        ordered = sorted(ranks, key=replies.__contains__)
        return ", and ".join(f"rank {rank} {state(rank)}" for rank in ordered)

    def stop(self) -> None:
        for process in self._processes:
            process.kill()
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.join()
            pipe.close()
        self._processes, self._pipes = [], []


def _serve(setup: Setup, rank: int, store: Path, pipe: Connection, others: list[Any]) -> None:
    for each in others:
        each.close()
    watcher = _Watcher(pipe)
    try:
        with users_code(Stage.DECLARATION):
            device = _join(setup, rank, store)
            served = Rank(pickle.loads(setup.fn), device)
    except Raised as raised:
        return watcher.finish((one_line(raised.error), True))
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
    """A thread that tells the supervisor whether its rank sits in a collective, and where."""

    def __init__(self, pipe: Connection) -> None:
        self.is_busy = False
        self._pipe, self._lock = pipe, threading.Lock()
        self._watched = threading.get_ident()
        threading.Thread(target=self._watch, args=(os.getppid(),), daemon=True).start()

    def finish(self, reply: tuple[Any, bool]) -> None:
        with self._lock:
            self.is_busy = False
            self._pipe.send(reply)

    def _watch(self, supervisor: int) -> None:
        while os.getppid() == supervisor:
            used = time.process_time()
            time.sleep(_BEAT)
            is_idle = time.process_time() - used < _IDLE
            with self._lock:
                if self.is_busy:
                    self._pipe.send(_wait_in(sys._current_frames()[self._watched], is_idle))
        os._exit(1)


def _wait_in(frame: FrameType, is_idle: bool) -> str | None:
    """A kernel that sleeps, or waits for a compiler, is idle too."""
    is_torch = frame.f_globals.get("__name__", "").startswith(("torch.distributed", "torch._ops"))
    if is_idle and (is_torch or "wait" in frame.f_code.co_names):
        return users_place(traceback.extract_stack(frame))
    return None
