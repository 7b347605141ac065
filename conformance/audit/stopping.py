"""Stopping a training script in the middle, so that none of the rest of it runs.

An exception would run its `finally` blocks and exit handlers, which may save a checkpoint, and a
bare `except` would swallow it. So the script is held where it is, and then the process ends.
"""

import os
import signal
import sys
import threading
from typing import NoReturn

from conformance.audit.gradient_log import GradientLog
from conformance.process_trees import kill_started_by

_MARK = "GRADCONFORM_AUDIT"
WANTED_STEPS = 2  # of each optimizer
_BACKWARDS = 4  # if there is none
# An optimizer may wait for ever, or until late in the run.
_MOST_STEPS, MOST_BACKWARDS = 16, 256


def has_seen_enough(log: GradientLog, backwards: int) -> bool:
    """Return whether each optimizer has stepped twice, or else there is no use in waiting."""
    steps = [leaf.steps for optimizer in list(log.optimizers) for leaf in log.trained(optimizer)]
    if not steps:
        return backwards >= _BACKWARDS
    return min(steps) >= WANTED_STEPS or max(steps) >= _MOST_STEPS or backwards >= MOST_BACKWARDS


def disarm_signals() -> None:
    """Remove the script's handlers, which may save a checkpoint, or raise when a worker ends."""
    if threading.current_thread() is threading.main_thread():
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_DFL)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.default_int_handler)


def prepare_to_end(interrupted: int) -> None:
    """Mark the processes that the script starts, and have an interrupt end it with this status."""
    os.environ[_MARK] = str(os.getpid())
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)  # Windows has no SIGHUP
        if number and signal.getsignal(number) is not signal.SIG_IGN:  # as under `nohup`
            signal.signal(number, lambda *_: end_process(interrupted))


def end_process(status: int) -> NoReturn:
    """End this process and all that it has started, and run no exit handler."""
    try:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
    finally:
        kill_started_by(os.getpid(), _MARK, str(os.getpid()))
        os._exit(status)
