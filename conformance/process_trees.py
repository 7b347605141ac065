"""Ending every process that a user's script has started."""

from contextlib import suppress

import psutil


def kill_started_by(pid: int, variable: str, value: str) -> None:
    """Kill a process's descendants. Those that have left its tree still have this variable."""
    doomed = []
    with suppress(psutil.Error):
        doomed += psutil.Process(pid).children(recursive=True)
    for other in psutil.process_iter(["environ"]):
        if other.pid != pid and (other.info["environ"] or {}).get(variable) == value:
            doomed.append(other)
    for other in doomed:
        with suppress(psutil.Error):
            other.kill()
