"""Ending a pytest worker that hangs, and keeping the traceback of one that dies."""

import faulthandler
import os
import time
from pathlib import Path

_RESTART_AFTER = 0.02  # of the timeout


class Watchdog:
    """A timer that ends the process. It is faulthandler's, so it also ends a hang inside C."""

    def __init__(self, timeout: float | None, traceback_file: Path | None) -> None:
        self._timeout, self._restarted = timeout, 0.0
        if traceback_file:
            self._file = os.open(traceback_file, os.O_WRONLY | os.O_CREAT)
            faulthandler.enable(self._file)
        else:
            self._file = os.dup(2)  # before pytest captures it

    def restart(self, at_least: float = 0) -> None:
        if self._timeout:
            seconds = max(self._timeout, at_least)
            faulthandler.dump_traceback_later(seconds, file=self._file, exit=True)
            self._restarted = time.monotonic()

    def note_call(self) -> None:
        """Restart the timer once some of its time has gone, since a restart costs a thread."""
        if self._timeout and time.monotonic() - self._restarted > _RESTART_AFTER * self._timeout:
            self.restart()

    def stop(self) -> None:
        if self._timeout:
            faulthandler.cancel_dump_traceback_later()
