"""Saying how a process ended, from its exit status and the traceback that faulthandler left."""

import re
import signal
from pathlib import Path


def cause_of_death(last_words: str, exit_code: int | None = None) -> str:
    """Return a sentence on how a process ended, and in which line of the user's own code."""
    if fatal := re.search(r"^(?:Fatal Python error|Windows fatal exception): (.*)", last_words):
        # The faulting thread is marked.
        stack = last_words.partition("Current thread")[2] or last_words
        return f"The process crashed{_place(stack)}: {fatal[1]}."
    if timeout := re.match(r"Timeout \((\d+):(\d+):([\d.]+)\)", last_words):
        hours, minutes, seconds = map(float, timeout.groups())
        return hang(last_words, 3600 * hours + 60 * minutes + seconds)
    if exit_code is not None:
        return f"The process {exit_clause(exit_code)}."
    return "The process ended abruptly: it exited, or was killed, perhaps for lack of memory."


def hang(last_words: str, seconds: float) -> str:
    """Return a sentence on a process that hung, and in which line of the user's own code."""
    return f"The process hung{_place(last_words)}, and was stopped after {seconds:g} s."


def lost_device(reason: object) -> str:
    return f"The kernel left its device unusable: {reason}"


def exit_clause(exit_code: int) -> str:
    """Return how a process ended, as a clause that can follow its name."""
    if exit_code >= 0:
        return f"exited with status {exit_code}"
    return f"crashed: {signal.strsignal(-exit_code)}"


def _place(stacks: str) -> str:
    """Return words that name the user's innermost frame, or nothing if there is none."""
    engine = Path(__file__).parent
    for file, line, function in re.findall(r'File "(.+)", line (\d+) in (.+)', stacks):
        path = Path(file)
        is_library = "site-packages" in path.parts or path.is_relative_to(engine)
        if path.is_relative_to(Path.cwd()) and not is_library:
            return f" in `{function}` ({path.relative_to(Path.cwd()).as_posix()}:{line})"
    return ""
