"""The pool is a process that forks the ranks, hands them requests, and replaces lost ones.

It has imported torch and done nothing else, so a fork of it is safe, and takes no time.
"""

import gc
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Container
from contextlib import ExitStack, suppress
from importlib import import_module
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch

from conformance.boundary import Raised, Stage, users_code
from conformance.crashes import exit_clause
from conformance.errors import UsageError
from conformance.execution.child import pickled
from conformance.frameworks.ranks.messages import Ending, Replies
from conformance.frameworks.ranks.rank import REPORT_INTERVAL, PoolSetup, RankStatus, run_rank

# Seconds for which all ranks must wait before it is a deadlock. After one, the check has failed.
_FIRST_GRACE, _LATER_GRACE = 2.0, 0.2
_START_TIMEOUT = 120.0  # seconds for the ranks to import the kernel and join their group
_EXIT_TIMEOUT = 2.0  # seconds, after which the pool is killed with its ranks
_WAIT_AFTER_ERROR = 0.02  # seconds: a death makes the other ranks raise, and may be heard of second
# Torch imports these on a first backward, which would cost each new rank a second.
_IMPORTED_LATE = ("torch.fx.experimental.symbolic_shapes", "torch.fx.experimental.proxy_tensor")
# Collecting garbage during the imports takes a fifth of their time. The pool resumes it.
_MAIN = (
    "import gc, sys; gc.disable(); sys.path[:] = sys.argv[2:]; "
    f"from {__name__} import main; main(int(sys.argv[1]))"
)
is_serving = False  # this process is a pool, or one of its ranks


class Pool:
    """The driver's end of a pool: it starts that process, and talks to it through a pipe."""

    def __init__(self, fn: Any, count: int, timeout: float) -> None:
        if not hasattr(os, "fork"):
            raise UsageError("on_ranks cannot start workers on this system; use torchrun")
        if is_serving:  # each new pool would import that module, and start another
            raise UsageError(
                "the kernel's module calls on_ranks as it is imported; move that into a function"
            )
        try:
            function = pickled(fn)
        except pickle.PicklingError as error:
            raise UsageError(f"the function cannot be sent to its ranks: {error}") from error
        self._has_hung = False
        with ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="gradconform-"))
            self._pipe, pools_end = multiprocessing.Pipe()
            with pools_end:  # `multiprocessing` would run the user's script again
                process = subprocess.Popen(
                    [sys.executable, "-c", _MAIN, str(pools_end.fileno()), *map(str, sys.path)],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[pools_end.fileno()],
                    start_new_session=True,
                )
            stack.callback(_wait_then_kill, process)
            stack.callback(self._pipe.close)
            self._pipe.send(PoolSetup(function, count, timeout, folder, torch.cuda.device_count()))
            self._finalizer = weakref.finalize(self, stack.pop_all().close)

    def exchange(self, requests: list[bytes]) -> Replies:
        try:
            self._pipe.send((requests, _LATER_GRACE if self._has_hung else _FIRST_GRACE))
            replies = self._pipe.recv()
        except (EOFError, OSError):
            raise UsageError("the process that supervises the ranks has ended") from None
        if isinstance(replies, UsageError):
            raise replies
        self._has_hung |= bool(replies.lost)
        return replies

    def forget_hangs(self) -> None:
        self._has_hung = False

    def close(self) -> None:
        self._finalizer()


def _wait_then_kill(process: "subprocess.Popen[bytes]") -> None:
    """End a pool whose pipe is closed. It leaves by itself, but a kernel's children may not."""
    with suppress(subprocess.TimeoutExpired):
        process.wait(_EXIT_TIMEOUT)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def main(descriptor: int) -> None:
    """Be the pool: serve the driver at this file descriptor until it closes its end."""
    global is_serving
    is_serving = True
    torch.set_num_threads(1)
    # Gloo's socket thread spins on a lock, for a whole time slice if it has preempted the holder.
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with suppress(OSError):  # a sandbox may forbid it, which only costs time
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    driver = Connection(descriptor)
    with suppress(EOFError, OSError):
        ranks = _RankProcesses(driver.recv(), driver)
        try:
            while True:
                driver.send(ranks.exchange(*driver.recv()))
        finally:
            ranks.stop()
    os._exit(0)  # unloading torch takes longer than all else


def _worst(raised: dict[int, Ending]) -> int:
    """Return the first rank that has lost its device, or else the first that has raised."""
    return max(sorted(raised), key=raised.__getitem__)


class _RankProcesses:
    """The ranks as the pool sees them. They are forked for the first request that needs them."""

    def __init__(self, setup: PoolSetup, driver: Connection) -> None:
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

    def exchange(self, requests: list[bytes], grace: float) -> Replies | UsageError:
        """Return the replies to one request for each rank. Ranks that are stuck are stopped."""
        if not self._processes and (obstacle := self._start()):
            self.stop()
            return UsageError(f"the ranks cannot start: {obstacle}")
        for pipe, request in zip(self._pipes, requests, strict=True):
            with suppress(OSError):  # a death shows below
                pipe.send_bytes(request)
        replies, raised, lost = self._collect(self._setup.timeout, grace)
        # If only some have raised, the others are waiting for them, or are a collective ahead.
        if lost or 0 < len(raised) < self._setup.count or Ending.LOST_DEVICE in raised.values():
            self.stop()
        return Replies({_worst(raised): replies[_worst(raised)]} if raised else replies, lost)

    def _start(self) -> str:
        """Fork the ranks. Return why they cannot start, or "" if they have."""
        self._starts += 1
        store = Path(self._setup.folder, str(self._starts))
        fork = multiprocessing.get_context("fork")
        for rank in range(self._setup.count):
            pools_end, ranks_end = fork.Pipe()
            self._pipes.append(pools_end)
            arguments = self._setup, rank, store, ranks_end, [self._driver, *self._pipes]
            self._processes.append(fork.Process(target=run_rank, args=arguments))
            self._processes[-1].start()
            ranks_end.close()
        replies, raised, lost = self._collect(_START_TIMEOUT, _START_TIMEOUT)
        return replies[min(raised)] if raised else lost

    def _collect(
        self, timeout: float, grace: float
    ) -> tuple[dict[int, Any], dict[int, Ending], str]:
        """Return the replies by rank, the ranks that raised, and what became of a lost one.

        Until it replies, a rank keeps reporting where it is.
        """
        replies: dict[int, Any] = {}
        raised: dict[int, Ending] = {}
        places: dict[int, str] = {}
        waits: dict[int, float] = {}  # since when each has been in a collective
        pending: dict[Any, int] = {pipe: rank for rank, pipe in enumerate(self._pipes)}
        deadline = time.monotonic() + timeout
        while pending:
            now = time.monotonic()
            is_deadlock = all(
                rank in waits and now - waits[rank] > grace for rank in pending.values()
            )
            if now > deadline or is_deadlock:
                lost = "" if raised else self._describe_hang(replies, places, waits, timeout)
                return replies, raised, lost
            for pipe in wait([self._driver, *pending], min(REPORT_INTERVAL, deadline - now)):
                if pipe is self._driver:
                    raise EOFError  # it says nothing while it waits, so it has gone
                rank = pending[pipe]
                try:
                    message = self._pipes[rank].recv()
                except (EOFError, OSError):
                    return {}, {}, self._describe_death(rank)
                if isinstance(message, RankStatus):
                    places[rank] = message.place
                    since = waits.pop(rank, now)
                    if message.is_waiting:
                        waits[rank] = since
                else:
                    replies[rank], ending = message
                    del pending[pipe]
                    # Its last collective may just have ended the others' wait.
                    replied = time.monotonic()
                    waits = dict.fromkeys(waits, replied)
                    if ending:
                        raised[rank] = ending
                        deadline = min(deadline, replied + _WAIT_AFTER_ERROR)
        return replies, raised, ""

    def _describe_death(self, rank: int) -> str:
        self._processes[rank].join(1)
        return f"rank {rank} {exit_clause(self._processes[rank].exitcode or 0)}"

    def _describe_hang(
        self, replies: Container[int], places: dict[int, str], waits: Container[int], timeout: float
    ) -> str:
        stuck = [rank for rank in range(self._setup.count) if rank not in replies]
        verb = "waits forever" if all(rank in waits for rank in stuck) else "waits"
        running = f"is still running after the timeout of {timeout:g} s"
        clauses = [
            f"rank {rank} {verb if rank in waits else running}{places.get(rank, '')}"
            for rank in stuck
        ]
        returned = [rank for rank in range(self._setup.count) if rank in replies]
        return ", and ".join([*clauses, *(f"rank {rank} has returned" for rank in returned)])

    def stop(self) -> None:
        for process in self._processes:
            process.kill()
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.join()
            pipe.close()
        self._processes, self._pipes = [], []
