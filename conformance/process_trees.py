"""Ending a user's script, and every process that it has started."""

import os
import sys
from contextlib import suppress
from typing import NoReturn

import psutil

_MARK = "GRADCONFORM_AUDIT"


def kill_started_by(pid: int, variable: str, value: str) -> None:
    """Kill a process's descendants. Those that have left its tree still have this variable."""
    descendants = []
    with suppress(psutil.Error):
        descendants += psutil.Process(pid).children(recursive=True)
    for other in psutil.process_iter(["environ"]):
        if other.pid != pid and (other.info["environ"] or {}).get(variable) == value:
            descendants.append(other)
    for other in descendants:
        with suppress(psutil.Error):
            other.kill()


def mark_descendants() -> None:
    """Have `end_process` find the processes that this one starts, even if they leave its tree."""
    os.environ[_MARK] = str(os.getpid())


def end_process(status: int) -> NoReturn:
    """End this process and all that it has started.

    An exception would run a script's `finally` blocks and exit handlers, which may save a
    checkpoint, and a bare `except` would swallow it. This runs none of them.
    """
    try:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
    finally:
        kill_started_by(os.getpid(), _MARK, str(os.getpid()))
        os._exit(status)
