"""Ending a process that hangs, and saying afterwards how a process ended."""

import faulthandler
import os
import re
import time
from pathlib import Path
from typing import NoReturn

_LOST = "Device lost: "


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
        os.write(self._file, f"{_LOST}{error}\n".encode(errors="replace"))
        os._exit(1)


def cause_of_death(last_words: str) -> str:
    """A sentence on how a worker ended, and in which line of the user's own code."""
    if lost := re.search(f"^{_LOST}(.*)", last_words, re.MULTILINE):
        return lost_device(lost[1])
    if fatal := re.search(r"^(?:Fatal Python error|Windows fatal exception): (.*)", last_words):
        return f"The process crashed{_place(last_words)}: {fatal[1]}."
    if timeout := re.match(r"Timeout \((\d+):(\d+):([\d.]+)\)", last_words):
        seconds = 3600 * int(timeout[1]) + 60 * int(timeout[2]) + float(timeout[3])
        return f"The process hung{_place(last_words)}, and was stopped after {seconds:g} s."
    return "The process ended abruptly: it exited, or was killed, perhaps for lack of memory."


def lost_device(reason: object) -> str:
    return f"The kernel left its device unusable: {reason}"


def _place(last_words: str) -> str:
    # The faulting thread is marked; a timeout marks none. Each stack starts at its innermost frame.
    stacks = last_words.partition("Current thread")[2] or last_words
    engine = Path(__file__).parents[1]
    for file, line, function in re.findall(r'File "(.+)", line (\d+) in (.+)', stacks):
        path = Path(file)
        is_library = "site-packages" in path.parts or path.is_relative_to(engine)
        if path.is_relative_to(Path.cwd()) and not is_library:
            return f" in `{function}` ({path.relative_to(Path.cwd()).as_posix()}:{line})"
    return ""
