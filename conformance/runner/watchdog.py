"""Ending a pytest worker that hangs, and keeping its last words."""

import faulthandler
import os
import time
from pathlib import Path
from typing import NoReturn

from conformance.crashes import LOST


class Watchdog:
    """faulthandler's timer runs without the GIL, so it also ends a hang inside C."""

    def __init__(self, timeout: float | None, last_words: Path | None) -> None:
        self._timeout, self._restarted = timeout, 0.0
        if last_words:
            self._file = os.open(last_words, os.O_WRONLY | os.O_CREAT)
            faulthandler.enable(self._file)
        else:
            self._file = os.dup(2)  # before pytest captures it

    def restart(self, at_least: float = 0) -> None:
        if self._timeout:
            seconds = max(self._timeout, at_least)
            faulthandler.dump_traceback_later(seconds, file=self._file, exit=True)
            self._restarted = time.monotonic()

    def note_call(self) -> None:
        """Restarting costs a thread, so it is done only once some of the time has gone."""
        if self._timeout and time.monotonic() - self._restarted > self._timeout / 50:
            self.restart()

    def stop(self) -> None:
        if self._timeout:
            faulthandler.cancel_dump_traceback_later()

    def abandon(self, error: BaseException) -> NoReturn:
        """Only a fresh process gets a working device again."""
        os.write(self._file, f"{LOST}{error}\n".encode(errors="replace"))
        os._exit(1)
