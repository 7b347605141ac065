"""The process that forks the ranks, hands them requests, and replaces them when one is lost.

It has imported torch and done nothing else, so a fork of it is safe, and takes no time.
"""

import gc
import multiprocessing
import os
import pickle
import sys
import time
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch

from conformance.boundary import Raised, Stage, users_code
from conformance.crashes import exit_clause
from conformance.errors import UsageError
from conformance.frameworks.ranks.messages import Answered
from conformance.frameworks.ranks.process import BEAT, Setup, serve

# Seconds for which all must wait before it is a deadlock. After the first, the check has failed.
_FIRST_GRACE, _LATER_GRACE = 2.0, 0.2
_STARTING = 120.0  # seconds for the ranks to import the kernel and join their group
_LAST_WORDS = 0.02  # seconds: a death makes the other ranks raise, and may be heard of second
# Torch imports these on a first backward, which would cost each new rank a second.
_IMPORTED_LATE = ("torch.fx.experimental.symbolic_shapes", "torch.fx.experimental.proxy_tensor")
is_serving = False  # this process is a pool, or one of its ranks


def main(descriptor: int) -> None:
    global is_serving
    is_serving = True
    torch.set_num_threads(1)
    _never_preempt()
    driver = Connection(descriptor)
    with suppress(EOFError, OSError):
        ranks = _Ranks(driver.recv(), driver)
        try:
            while True:
                driver.send(ranks.exchange(*driver.recv()))
        finally:
            ranks.stop()
    os._exit(0)  # unloading torch takes longer than all else


def _never_preempt() -> None:
    """Gloo's socket thread spins on a lock, for a whole time slice if it displaced the holder."""
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with suppress(OSError):  # a sandbox may forbid it, which only costs time
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


class _Ranks:
    def __init__(self, setup: Setup, driver: Connection) -> None:
        self._setup, self._driver = setup, driver
        self._processes: list[Any] = []
        self._pipes: list[Connection] = []
        self._starts = 0
        for name in _IMPORTED_LATE:
            import_module(name)
        if not setup.gpus:  # the user's imports could start CUDA, which no fork survives
            with suppress(Raised, UsageError), users_code(Stage.DECLARATION):
                pickle.loads(setup.fn)
        gc.freeze()  # or each rank would search, and so copy, all that was imported
        gc.enable()

    def exchange(self, requests: list[bytes], has_hung: bool) -> Answered | UsageError:
        if not self._processes and (refusal := self._start()):
            self.stop()
            return UsageError(f"the ranks cannot start: {refusal}")
        for pipe, request in zip(self._pipes, requests, strict=True):
            with suppress(OSError):  # a death shows below
                pipe.send_bytes(request)
        grace = _LATER_GRACE if has_hung else _FIRST_GRACE
        replies, errors, lost = self._collect(self._setup.timeout, grace)
        # If only some have raised, the others are waiting for them, or are a collective ahead.
        if lost or 0 < len(errors) < self._setup.count:
            self.stop()
        return Answered({min(errors): replies[min(errors)]} if errors else replies, lost)

    def _start(self) -> str:
        self._starts += 1
        store = Path(self._setup.folder, str(self._starts))
        fork = multiprocessing.get_context("fork")
        for rank in range(self._setup.count):
            ours, theirs = fork.Pipe()
            self._pipes.append(ours)
            arguments = self._setup, rank, store, theirs, [self._driver, *self._pipes]
            self._processes.append(fork.Process(target=serve, args=arguments))
            self._processes[-1].start()
            theirs.close()
        replies, errors, lost = self._collect(_STARTING, _STARTING)
        return replies[min(errors)] if errors else lost

    def _collect(self, timeout: float, grace: float) -> tuple[dict[int, Any], list[int], str]:
        """The replies, the ranks among them that raised, and what became of a lost one."""
        replies, errors = dict[int, Any](), list[int]()
        waiting: dict[int, tuple[float, str]] = {}  # since when, and where
        deadline = time.monotonic() + timeout
        while pending := {self._pipes[r]: r for r in range(len(self._pipes)) if r not in replies}:
            now = time.monotonic()
            since = max(waiting.get(rank, (now,))[0] for rank in pending.values())
            if now > deadline or now - since > grace:
                return replies, errors, "" if errors else self._hang(replies, waiting, timeout)
            for pipe in wait([self._driver, *pending], min(BEAT, deadline - now)):
                if pipe is self._driver:
                    raise EOFError  # it says nothing while it waits, so it has gone
                rank = pending[pipe]  # type: ignore[index]
                try:
                    message = self._pipes[rank].recv()
                except (EOFError, OSError):
                    return {}, [], self._death(rank)
                if isinstance(message, tuple):
                    replies[rank] = message[0]
                    # Its last collective may just have ended the others' wait.
                    waiting = {r: (time.monotonic(), place) for r, (_, place) in waiting.items()}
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
        return f"rank {rank} {exit_clause(self._processes[rank].exitcode or 0)}"

    def _hang(
        self, replies: dict[int, Any], waiting: dict[int, tuple[float, str]], timeout: float
    ) -> str:
        ranks = range(self._setup.count)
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
