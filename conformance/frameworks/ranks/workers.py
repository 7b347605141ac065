"""Ranks of our own, as the driver sees them: the pool, a process, behind a pipe."""

import os
import signal
import subprocess
import sys
import tempfile
import weakref
from contextlib import ExitStack, suppress
from multiprocessing import Pipe
from pickle import PicklingError
from typing import Any

import torch

from conformance.errors import UsageError
from conformance.execution.pickling import pickled
from conformance.frameworks.ranks import pool
from conformance.frameworks.ranks.messages import Answered
from conformance.frameworks.ranks.process import Setup

_LEAVING = 2  # seconds, after which the pool is killed with its ranks
# Collecting garbage during the imports takes a fifth of their time. The pool resumes it.
_MAIN = (
    "import gc, sys; gc.disable(); sys.path[:] = sys.argv[2:]; "
    "from {0} import main; main(int(sys.argv[1]))"
)


class Workers:
    def __init__(self, fn: Any, count: int, timeout: float) -> None:
        if not hasattr(os, "fork"):
            raise UsageError("on_ranks cannot start workers on this system; use torchrun")
        if pool.is_serving:  # each new pool would import that module, and start another
            raise UsageError(
                "the kernel's module calls on_ranks as it is imported; move that into a function"
            )
        try:
            function, self._has_hung = pickled(fn), False
        except PicklingError as error:
            raise UsageError(f"the function cannot be sent to its ranks: {error}") from error
        with ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="gradconform-"))
            self._pipe, theirs = Pipe()
            # Not `multiprocessing`, which would run the user's script again.
            command = [sys.executable, "-c", _MAIN.format(pool.__name__), str(theirs.fileno())]
            with theirs:
                process = subprocess.Popen(
                    [*command, *map(str, sys.path)],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            stack.callback(_end, process)
            stack.callback(self._pipe.close)
            self._pipe.send(Setup(function, count, timeout, folder, torch.cuda.device_count()))
            self._finalizer = weakref.finalize(self, stack.pop_all().close)

    def exchange(self, requests: list[bytes]) -> Answered:
        try:
            self._pipe.send((requests, self._has_hung))
            answered = self._pipe.recv()
        except (EOFError, OSError):
            raise UsageError("the process that supervises the ranks has ended") from None
        if isinstance(answered, UsageError):
            raise answered
        self._has_hung |= bool(answered.lost)
        return answered

    def forget_hangs(self) -> None:
        self._has_hung = False

    def close(self) -> None:
        self._finalizer()


def _end(process: "subprocess.Popen[bytes]") -> None:
    """Its pipe is closed, so it stops its ranks and leaves. A kernel's own children may not."""
    with suppress(subprocess.TimeoutExpired):
        process.wait(_LEAVING)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
